"""The least time in which a card could make a call, going by its nominal peaks."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.core.fields import Shape
from tuner.core.target import Device
from tuner.core.tunable import Cost
from tuner.exchange.cards import cards_of


@dataclass(frozen=True)
class Peaks:
    tflops: float  # dense, in 16 bits
    gigabytes_per_second: float
    origin: str

    def least_us(self, cost: Cost, shape: Shape) -> float:
        tflops = self.tflops * (2 if str(shape.get("quant")).startswith("fp8") else 1)
        return max(cost.flops / tflops / 1e6, cost.bytes / self.gigabytes_per_second / 1e3)


def peaks_of(
    target: str, devices: Sequence[Device], tflops: float | None, bandwidth: float | None
) -> Peaks | None:
    """Those of the card that is here. Without one, the target's fastest, which flatters nothing."""
    names = [_letters(device.name) for device in devices if str(device.target) == target]
    cards = cards_of(target)
    here = [card for card in cards if any(_letters(card.name) in name for name in names)]
    if tflops and bandwidth:
        return Peaks(tflops, bandwidth, "as given")
    if not cards:
        return None
    card = max(here or cards, key=lambda card: card.gigabytes_per_second)
    origin = card.name.replace("_", " ") + (", in part as given" if tflops or bandwidth else "")
    return Peaks(tflops or card.tflops, bandwidth or card.gigabytes_per_second, origin)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.upper()))
