"""The plan of one chunk of tokens as it is built, and the arguments that several kernels take."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tuner.core.fields import next_power_of_two
from tuner.core.target import Target
from tuner.kernels.moe.arguments import Layer, weight_scales
from tuner.kernels.moe.config import Gemm, max_pairs
from tuner.kernels.quant.kernel.fp8 import quantize
from tuner.kernels.runtime.plan import Call, Descriptor, Launch, Operand, Pointer, Unfit


class Rows(NamedTuple):
    """A GEMM's left operand or result, with its scales if it is fp8."""

    start: Pointer
    matrix: Operand
    scales: Pointer | None = None
    scale_strides: tuple[int, ...] = (0, 0)

    def ragged_descriptor(self, block_m: int, *block: int) -> Descriptor:
        """For `Chunk.sorted_rows`: a descriptor whose bounds check clips a tile to its expert.

        Its shape is [rows + 1, block_m, columns], with one stride for both of the first axes, and
        it begins `block_m` rows before the data. So a copy at [first_row + count, block_m - count]
        starts at `first_row` and leaves the second axis after `count` rows.
        """
        count, columns = self.matrix.shape
        base = Pointer(self.start.name, self.start.offset - block_m * columns)
        return Descriptor(base, (count + 1, block_m, columns), (columns, columns, 1), (1, *block))

    def require_vector_loads(self, path: str) -> None:
        """Of x, which Hopper's producers gather 16 bytes at a time, by offsets of 32 bits."""
        if not self.matrix.aligned or self.matrix.strides[0] % 16:
            raise Unfit(f"the {path} path needs the rows of x aligned to 16 elements")
        if self.matrix.span >= 2**31:
            raise Unfit(f"the {path} path needs the rows of x within 2**31 elements")


@dataclass
class Chunk:
    """Up to `max_tokens` tokens from `first` on. Each step adds its launches and scratch."""

    call: Call
    layer: Layer
    target: Target
    block_m: int
    is_sorted: bool
    first: int
    max_tokens: int
    launches: list[Launch] = field(default_factory=list)
    scratch: dict[str, Operand] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return min(self.max_tokens, self.layer.m - self.first)

    @property
    def pairs(self) -> int:
        return self.tokens * self.layer.top_k

    @property
    def bucket_pairs(self) -> int:
        """A bound on `pairs` that is the same for every chunk and every size in the bucket."""
        return next_power_of_two(max_pairs(self.max_tokens, self.layer.top_k))

    @property
    def max_tiles(self) -> int:
        """Row tiles under the worst routing, which the host never reads."""
        if not self.is_sorted:
            return self.pairs
        ragged = min(self.layer.experts, self.pairs)
        return (self.pairs + ragged * (self.block_m - 1)) // self.block_m

    def pointer(self, name: str) -> Pointer:
        """To this chunk's part of an operand that has a row for each token."""
        return Pointer(name, self.first * self.call.operands[name].strides[0])

    def allocate(self, name: str, dtype: str, *shape: int) -> Pointer:
        self.scratch[name] = Operand.dense(dtype, *shape)
        return Pointer(name)

    def launch(self, kernel: Any, programs: int, options: Any, **arguments: Any) -> None:
        self.launches.append(Launch(kernel, (programs,), arguments, options))

    def routing_arguments(self) -> dict[str, Any]:
        return {
            "ids": self.pointer("topk_ids"),
            "expert_map": optional(self.call, "expert_map"),
            "pairs": self.pairs,
            "experts": self.layer.experts,
            "global_experts": self.layer.global_experts,
        }

    def sorted_rows(self, name: str, dtype: str, columns: int) -> Rows:
        """A new buffer with a row for each pair, after the spare rows of a ragged descriptor."""
        self.allocate(name, dtype, self.block_m + self.pairs, columns)
        matrix = Operand.dense(dtype, self.pairs, columns)
        return Rows(Pointer(name, self.block_m * columns), matrix)

    def quantize(self, rows: Rows, name: str, fixed_scale: str, is_sorted: bool) -> Rows:
        launch, values, scales = quantize(
            rows.start, rows.matrix, name, self.layer.scheme, self.target,
            fixed_scale=optional(self.call, fixed_scale),
        )  # fmt: skip
        if is_sorted:
            start = self.sorted_rows(name, values.dtype, values.shape[1]).start
        else:
            start = self.allocate(name, values.dtype, *values.shape)
        self.scratch[f"{name}_scale"] = scales
        self.launches.append(replace(launch, arguments={**launch.arguments, "quantized": start}))
        return Rows(start, values, Pointer(f"{name}_scale"), scales.strides)

    def queue_arguments(self, x: Rows, down_tiles: int) -> tuple[dict[str, Any], Rows, Rows]:
        """What the kernels that claim tiles from a queue all take, then `hidden` and `results`."""
        layer = self.layer
        hidden = self.sorted_rows("hidden", x.matrix.dtype, layer.n)
        results = self.sorted_rows("results", layer.dtype, layer.k)
        arguments = {
            **{name: Pointer(name) for name in ("table", "tokens", "progress")},
            "x": x.start,
            "x_stride": x.matrix.strides[0],
            "hidden": hidden.start,
            "results": results.start,
            "weights": Pointer("sorted_weights") if layer.weights_on_input else None,
            "n": layer.n,
            "k": layer.k,
            "lag": self.max_tiles,  # row tiles by which down follows up
            "down_tiles": down_tiles,
            "up_offset": layer.up_offset,
        }
        return arguments, hidden, results

    def tileable_weights(self, name: str) -> Operand:
        if not (weights := self.call.operands[name]).tileable:
            raise Unfit(f"tensor descriptors need the rows of {name} dense and aligned to 16 bytes")
        return weights

    def weight_descriptor(self, name: str, gemm: Gemm, gated: bool) -> Descriptor:
        """If `gated`, a tile is block_n / 2 gate rows and then their up rows."""
        weights, layer = self.tileable_weights(name), self.layer
        if not gated:
            block = (1, gemm.block_n, gemm.block_k)
            return Descriptor(Pointer(name), weights.shape, weights.strides, block)
        expert_stride, row_stride, _ = weights.strides
        strides = (expert_stride, layer.up_offset * row_stride, layer.row_step * row_stride, 1)
        shape = (layer.experts, 2, layer.n, layer.k)
        return Descriptor(Pointer(name), shape, strides, (1, 2, gemm.block_n // 2, gemm.block_k))


def optional(call: Call, name: str) -> Pointer | None:
    return Pointer(name) if name in call.operands else None


def bias_arguments(call: Call, name: str, prefix: str) -> dict[str, Any]:
    """Of the weights `name`, for the kernel parameters that begin with `prefix`."""
    bias = call.operands.get(f"{name}_bias")
    return {
        f"{prefix}_bias": optional(call, f"{name}_bias"),
        f"{prefix}_bias_expert_stride": bias.strides[0] if bias else 0,
        f"{prefix}_bias_stride": bias.strides[1] if bias else 0,
    }


def bias_and_scale_arguments(call: Call, name: str, prefix: str) -> dict[str, Any]:
    scales = weight_scales(call, name)
    return {
        **bias_arguments(call, name, prefix),
        f"{prefix}_scale": optional(call, f"{name}_scale"),
        f"{prefix}_scale_expert_stride": scales.leading[0],
        f"{prefix}_scale_row_stride": scales.row,
        f"{prefix}_scale_k_stride": scales.column,
    }
