"""Collects the kernel calls that one rank makes, and the layers that are left out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tuner.core.errors import BadInput
from tuner.kernels.quant.base import QuantScheme
from tuner.kernels.quant.scheme import INT4_SCHEMES
from tuner.models.architecture import Architecture
from tuner.models.modules import in_every_block
from tuner.models.quantization import Quantization, Unsupported
from tuner.models.serving import Batch, Serving

# Problems that end where the server is forced to take tuner's kernel.
UNLESS_FORCED = {
    "attention": "MLA stays on vLLM's kernels, unless TUNER_VLLM names attention",
    "linear": "quantized linear layers stay on vLLM's kernels, unless TUNER_VLLM names linear",
    "moe": "4-bit experts stay on vLLM's kernels, unless TUNER_VLLM names moe",
}
ZERO_POINTS = "int4 linears with zero points stay on vLLM's kernels, unless TUNER_VLLM names linear"


def ends_if_forced(kernel: str, problem: str | None) -> bool:
    return problem in (UNLESS_FORCED.get(kernel), ZERO_POINTS)


class Call(NamedTuple):
    """A call, before its shape is checked and bucketed."""

    layer: str
    kernel: str
    fields: dict[str, Any]
    tokens: int
    repeats: int  # in one step
    problem: str | None  # why the server does not send it to tuner's kernel


class Calls:
    def __init__(self, model: Architecture, serving: Serving, quantization: Quantization) -> None:
        self.model, self.serving, self.quantization = model, serving, quantization
        self.notes: list[str] = []
        self._repeats: Counter[tuple[Any, ...]] = Counter()
        self._left_out: dict[str, dict[str, None]] = defaultdict(dict)

    def shard(self, size: int, what: str) -> int:
        if size % self.serving.tp:
            raise BadInput(f"{what} ({size}) cannot be split over {self.serving.tp} ranks")
        return size // self.serving.tp

    def add(
        self,
        layer: str,
        kernel: str,
        fields: dict[str, Any],
        steps: Iterable[int | Batch],
        problem: str | None = None,
        repeats: int = 1,
    ) -> None:
        """`steps` are the token counts, or attention's batches, that the layer meets."""
        self._repeats[layer, kernel, tuple(fields.items()), tuple(steps), problem] += repeats

    def leave_out(self, path: str, reason: str) -> None:
        self._left_out[reason][in_every_block(path)] = None

    def leave_quantized(self, layer: str, scheme: Unsupported) -> None:
        self.leave_out(layer, f"tuner has no kernel for {scheme.name}")

    def problem_of(self, kernel: str, scheme: QuantScheme) -> str | None:
        """Why the server does not send a layer of this scheme to tuner."""
        if scheme.is_packed and (method := self.quantization.unread):
            return f"4-bit layers of {method} checkpoints stay on vLLM's kernels"
        if kernel == "linear" and scheme in INT4_SCHEMES and self.quantization.has_zero_points:
            return ZERO_POINTS
        stays = scheme.is_packed or (scheme.is_quantized and kernel == "linear")
        return UNLESS_FORCED[kernel] if stays else None

    def merge(self, other: "Calls") -> None:
        self.notes += other.notes
        self._repeats += other._repeats
        for reason, paths in other._left_out.items():
            self._left_out[reason] |= paths

    def uncovered(self) -> list[str]:
        return self.notes + [
            f"{reason}, so these are left out: {', '.join(paths)}."
            for reason, paths in self._left_out.items()
        ]

    def __iter__(self) -> Iterator[Call]:
        for (layer, kernel, fields, steps, problem), repeats in self._repeats.items():
            for step in steps:
                sizes = step._asdict() if isinstance(step, Batch) else {"m": step}
                tokens = step.q_tokens if isinstance(step, Batch) else step
                shape = {**sizes, "dtype": self.serving.dtype, **dict(fields)}
                yield Call(layer, kernel, shape, tokens, repeats, problem)
