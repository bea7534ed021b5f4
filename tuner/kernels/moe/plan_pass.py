"""What the paths that work in tiles share: sorting before their GEMMs, and the sum after them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

from tuner.core.fields import cdiv, next_power_of_two
from tuner.core.target import Target
from tuner.kernels.moe.arguments import Layer
from tuner.kernels.moe.config import Stream, Tiles, most_pairs
from tuner.kernels.moe.device import routing
from tuner.kernels.quant.kernel import quantize
from tuner.kernels.quant.scheme import SCHEMES
from tuner.kernels.runtime.options import launch_options
from tuner.kernels.runtime.plan import Call, Descriptor, Launch, Operand, Plan, Pointer, Unfit

_ONE_CHUNK = 2048  # pairs that one launch sorts by itself
_CHUNK = 512
_SPAN_OF_FEW, _SPAN = 16, 32  # pairs that one program compares with their chunk
_SUMMED = 1024  # elements of the output for each program of the sum

Settings = TypeVar("Settings", Tiles, Stream)


class Rows(NamedTuple):
    """A GEMM's left operand, with its scales if it is fp8."""

    start: Pointer
    matrix: Operand
    scales: Pointer | None = None
    scale_strides: tuple[int, ...] = (0, 0)

    def clipping(self, height: int, *block: int) -> Descriptor:
        """For sorted rows: a descriptor that clips tiles of up to `height`, as grouped.py says."""
        count, columns = self.matrix.shape
        base = Pointer(self.start.name, self.start.offset - height * columns)
        return Descriptor(base, (count + 1, height, columns), (columns, columns, 1), (1, *block))


@dataclass
class Pass(ABC, Generic[Settings]):
    """`tokens` tokens from `first` on. No pass of the call has more than `most_tokens`."""

    call: Call
    layer: Layer
    tiles: Settings
    target: Target
    first: int
    tokens: int
    most_tokens: int
    _launches: list[Launch] = field(default_factory=list)
    _scratch: dict[str, Operand] = field(default_factory=dict)

    def plan(self) -> Plan:
        self._scratch["places"] = Operand.dense("i32", self._pairs)
        self._scratch["table"] = Operand.dense("i32", 1 + self._most_tiles, routing.ENTRY.value)
        x = self.call.operands["x"]
        rows = Rows(self._tokens_of("x"), x._replace(shape=(self.tokens, self.layer.k)))
        if self.tiles.path != "unsorted":
            self._sort()
        if self.layer.quant != "none":
            rows = self._quantized(rows, "x8", "a1_scale")
        self._sum(self._experts(rows))
        return Plan(self._launches, self._scratch)

    @abstractmethod
    def _experts(self, x: Rows) -> Rows:
        """Add the launches of both GEMMs. Returns each pair's result, in sorted order."""

    @property
    def _pairs(self) -> int:
        return self.tokens * self.layer.top_k

    @property
    def _most_tiles(self) -> int:
        if self.tiles.path == "unsorted":
            return self._pairs
        ragged = min(self.layer.experts, self._pairs)
        return (self._pairs + ragged * (self.tiles.block_m - 1)) // self.tiles.block_m

    @property
    def _pairs_in_bucket(self) -> int:
        return next_power_of_two(most_pairs(self.most_tokens, self.layer.top_k))

    def _tokens_of(self, name: str) -> Pointer:
        return Pointer(name, self.first * self.call.operands[name].strides[0])

    def _optional(self, name: str) -> Pointer | None:
        return Pointer(name) if name in self.call.operands else None

    def _launch(self, kernel: Any, programs: int, options: Any, **arguments: Any) -> None:
        arguments["DEPENDENT"] = self.target.has_dependent_launch
        self._launches.append(Launch(kernel, (programs,), arguments, options))

    def _routing(self) -> dict[str, Any]:
        return {
            "ids": self._tokens_of("topk_ids"),
            "expert_map": self._optional("expert_map"),
            "pairs": self._pairs,
            "experts": self.layer.experts,
            "global_experts": self.layer.global_experts,
        }

    def _sort(self) -> None:
        bins = max(next_power_of_two(self.layer.experts), 64)
        writers = cdiv(self._most_tiles, routing.TILES.value)
        common = {**self._routing(), "EXPERTS": bins}
        self._scratch["tokens"] = Operand.dense("i32", self._pairs)
        self._scratch["sorted_weights"] = Operand.dense("fp32", self._pairs)
        results = {
            **{name: Pointer(name) for name in ("tokens", "places", "sorted_weights", "table")},
            "progress": Pointer("progress") if "progress" in self._scratch else None,
            "weights": self._tokens_of("topk_weights") if self.layer.weigh_input else None,
            "top_k": self.layer.top_k,
            "most_tiles": self._most_tiles,
            "block_m": self.tiles.block_m,
        }
        options = launch_options(self.target, warps=8)
        if self._pairs_in_bucket <= _ONE_CHUNK:
            self._launch(
                routing.sort_few, writers + cdiv(self._pairs, _SPAN_OF_FEW), options,
                **common, **results, CHUNK=max(self._pairs_in_bucket, 256), SPAN=_SPAN_OF_FEW,
            )  # fmt: skip
            return
        chunks = cdiv(self._pairs, _CHUNK)
        self._scratch["counts"] = Operand.dense("i32", chunks, bins)
        common |= {"counts": Pointer("counts"), "CHUNK": _CHUNK}
        self._launch(
            routing.count_pairs, chunks + cdiv(self._pairs, _SPAN), options,
            **common, places=Pointer("places"), SPAN=_SPAN,
        )  # fmt: skip
        self._launch(routing.sort_counted, chunks + writers, options, **common, **results)

    def _sorted_rows(self, name: str, dtype: str, columns: int) -> Rows:
        """A new buffer with a row for each pair, and the spare rows that descriptors need."""
        spare = self.tiles.block_m
        self._scratch[name] = Operand.dense(dtype, spare + self._pairs, columns)
        return Rows(Pointer(name, spare * columns), Operand.dense(dtype, self._pairs, columns))

    def _quantized(self, rows: Rows, name: str, fixed_scale: str) -> Rows:
        made = quantize(
            rows.start, rows.matrix, name, SCHEMES[self.layer.quant], self.target,
            fixed_scale=self._optional(fixed_scale),
        )  # fmt: skip
        values = self._sorted_rows(name, made.values.dtype, made.values.shape[1])
        if name == "x8":  # a row for each token, which no descriptor reads
            self._scratch[name], values = made.values, Rows(Pointer(name), made.values)
        self._scratch[f"{name}_scale"] = made.scales
        arguments = {**made.launch.arguments, "quantized": values.start}
        self._launches.append(replace(made.launch, arguments=arguments))
        return values._replace(scales=Pointer(f"{name}_scale"), scale_strides=made.scales.strides)

    def _weight_tiles(self, name: str, width: int, depth: int, gated: bool) -> Descriptor:
        weights, layer = self.call.operands[name], self.layer
        if not weights.tileable:
            raise Unfit(f"tensor descriptors need the rows of {name} dense and aligned to 16 bytes")
        if not gated:
            block = (1, width, depth)
            return Descriptor(Pointer(name), weights.shape, weights.strides, block)
        of_expert, of_row, _ = weights.strides
        strides = (of_expert, layer.part_rows * of_row, layer.row_step * of_row, 1)
        shape = (layer.experts, 2, layer.n, layer.k)
        return Descriptor(Pointer(name), shape, strides, (1, 2, width // 2, depth))

    def _sum(self, results: Rows) -> None:
        layer = self.layer
        block = min(next_power_of_two(layer.k), _SUMMED)
        programs = cdiv(self.tokens, _SUMMED // block) * cdiv(layer.k, block)
        options = launch_options(self.target)
        if self.target.vendor == "nvidia":  # or ptxas saves registers by loading slot after slot
            options["maxnreg"] = 80
        self._launch(
            routing.sum_pairs, programs, options,
            results=results.start, places=Pointer("places"), out=self._tokens_of("out"),
            weights=None if layer.weigh_input else self._tokens_of("topk_weights"),
            k=layer.k, top_k=layer.top_k, out_stride=self.call.operands["out"].strides[0],
            m=self.tokens, SLOTS=min(layer.top_k, 16), TOKENS=_SUMMED // block, BLOCK=block,
        )  # fmt: skip
