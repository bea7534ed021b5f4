"""The roofline: the shortest time that a card's nominal peaks allow a call."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.core.fields import Shape
from tuner.core.target import Device
from tuner.core.tunable import Cost
from tuner.exchange.gpus import gpus_of
from tuner.kernels.quant.scheme import SCHEMES, Fp8Scheme


@dataclass(frozen=True)
class Peaks:
    tflops: float  # dense, in 16 bits
    gigabytes_per_second: float
    origin: str

    def roofline_us(self, cost: Cost, shape: Shape) -> float:
        is_fp8 = isinstance(SCHEMES.get(shape.get("quant", "")), Fp8Scheme)
        tflops = self.tflops * (2 if is_fp8 else 1)
        return max(cost.flops / tflops / 1e6, cost.bytes / self.gigabytes_per_second / 1e3)


def peaks_of(
    target: str, devices: Sequence[Device], tflops: float | None, bandwidth: float | None
) -> Peaks | None:
    """The local card's, or else those of the target's fastest, so that no share is overstated."""
    names = [_normalized(device.name) for device in devices if str(device.target) == target]
    cards = gpus_of(target)
    local = [card for card in cards if any(_normalized(card.name) in name for name in names)]
    if tflops and bandwidth:
        return Peaks(tflops, bandwidth, "as given")
    if not cards:
        return None
    card = max(local or cards, key=lambda card: card.gigabytes_per_second)
    origin = card.name.replace("_", " ") + (", in part as given" if tflops or bandwidth else "")
    return Peaks(tflops or card.tflops, bandwidth or card.gigabytes_per_second, origin)


def _normalized(name: str) -> str:
    return "".join(filter(str.isalnum, name.upper()))
