"""Collects the calls that one rank makes, as the readers of a model's layers name them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tuner.core.errors import BadInput
from tuner.models.quantization import Quantization
from tuner.models.serving import Batch, Serving


class Part(NamedTuple):
    """A call, before its shape is checked and bucketed."""

    layer: str
    kernel: str
    fields: dict[str, Any]
    tokens: int
    repeats: int  # in one step; 0 if only another form of the checkpoint makes this call


class Parts:
    def __init__(self, serving: Serving, quantization: Quantization) -> None:
        self.serving, self.quantization = serving, quantization
        self.found: list[Part] = []
        self.uncovered: list[str] = []
        self.left_quantized: list[str] = []

    def shard(self, size: int, what: str) -> int:
        if size % self.serving.tp:
            raise BadInput(f"{what} ({size}) cannot be split over {self.serving.tp} ranks")
        return size // self.serving.tp

    def linear(
        self, layer: str, n: int, k: int, modules: Sequence[str], counts: Iterable[int] = ()
    ) -> None:
        """`modules` names the weight in each block that has it."""
        counts = list(counts) or self.serving.token_counts()
        for quantized, repeats in Counter(map(self.quantization.applies_to, modules)).items():
            if quantized and not self.quantization.is_covered:
                self.left_quantized.append(layer)
                continue
            quant = self.quantization.scheme if quantized else "none"
            self.over_tokens(layer, "linear", {"n": n, "k": k, "quant": quant}, repeats, counts)

    def plain_linear(
        self, layer: str, n: int, k: int, repeats: int, counts: Iterable[int] = ()
    ) -> None:
        """One that vLLM never quantizes."""
        self.over_tokens(layer, "linear", {"n": n, "k": k}, repeats, counts)

    def over_tokens(
        self,
        layer: str,
        kernel: str,
        fields: dict[str, Any],
        repeats: int,
        counts: Iterable[int] = (),
    ) -> None:
        for m in list(counts) or self.serving.token_counts():
            sizes = {"m": m, "dtype": self.serving.dtype, **fields}
            self.found.append(Part(layer, kernel, sizes, m, repeats))

    def attention(self, layer: str, batches: Iterable[Batch], repeats: int, **fields: Any) -> None:
        for batch in batches:
            sizes = {**batch._asdict(), "dtype": self.serving.dtype, **fields}
            self.found.append(Part(layer, "attention", sizes, batch.q_tokens, repeats))


def modules(blocks: Iterable[int], name: str) -> list[str]:
    return [f"layers.{block}.{name}" for block in blocks]
