"""The launches of one pass of the tiled paths: sort, first GEMM, second GEMM, sum."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tuner.core.fields import cdiv, next_power_of_two
from tuner.core.target import Target
from tuner.kernels.fp8.planner import quantize
from tuner.kernels.fp8.scheme import BLOCK, LARGEST
from tuner.kernels.moe.arguments import Layer, weight_scales
from tuner.kernels.moe.config import Gemm, Tiles, most_pairs
from tuner.kernels.moe.device import grouped, routing
from tuner.kernels.moe.plan_constants import activation_constants, constant
from tuner.kernels.runtime.options import launch_options
from tuner.kernels.runtime.plan import Call, Descriptor, Launch, Operand, Plan, Pointer, Unfit

_ONE_CHUNK = 2048  # pairs that one launch sorts by itself
_CHUNK = 512
_SUMMED = 1024  # elements of the output for each program of the sum


class Constants(NamedTuple):
    """What `expert_gemm` is compiled for."""

    BLOCK_M: int
    WIDTH: int
    DEPTH: int
    SWAP: bool
    PERSISTENT: bool
    EVEN_K: bool
    OFFSET: int  # bits in an offset within one expert's weights
    SCALED: str  # "no", "after" the loop, or in it: by "halves" of the tile or by its "lanes"
    W_TMA: bool
    X_TMA: bool = False
    OUT_TMA: bool = False
    HALVED_STORE: bool = False
    PAIRS: int = 0
    GATED: bool = False
    ROW_STEP: int = 1
    FUNCTION: str = ""  # none, in the second GEMM
    ALPHA: float = 1.0
    BETA: float = 0.0
    LIMIT: float = 0.0
    DTYPE: str = ""
    LARGEST: float = 0.0


class Rows(NamedTuple):
    """A GEMM's left operand, with its scales if it is fp8."""

    start: Pointer
    matrix: Operand
    scales: Pointer | None = None
    scale_strides: tuple[int, ...] = (0, 0)


@dataclass
class Pass:
    """`tokens` tokens from `first` on. No pass of the call has more than `most_tokens`."""

    call: Call
    layer: Layer
    tiles: Tiles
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

    def _experts(self, x: Rows) -> Rows:
        return self._down(self._up(x))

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
        alone = self._pairs_in_bucket <= _ONE_CHUNK
        chunk = max(self._pairs_in_bucket, 256) if alone else _CHUNK
        span = 16 if alone else 128
        bins = max(next_power_of_two(self.layer.experts), 64)
        common = {**self._routing(), "CHUNK": chunk, "EXPERTS": bins}
        common["counts"] = None if alone else Pointer("counts")
        options = launch_options(self.target, warps=8)
        if not alone:
            chunks = cdiv(self._pairs, chunk)
            self._scratch["counts"] = Operand.dense("i32", chunks, bins)
            self._launch(routing.count_pairs, chunks, options, **common)
        self._scratch["tokens"] = Operand.dense("i32", self._pairs)
        self._scratch["sorted_weights"] = Operand.dense("fp32", self._pairs)
        self._launch(
            routing.sort_pairs, 1 + cdiv(self._pairs, span), options, **common,
            weights=self._tokens_of("topk_weights") if self.layer.weigh_input else None,
            sorted_weights=Pointer("sorted_weights"), top_k=self.layer.top_k,
            tokens=Pointer("tokens"), places=Pointer("places"), table=Pointer("table"),
            progress=Pointer("progress") if "progress" in self._scratch else None,
            most_tiles=self._most_tiles, block_m=self.tiles.block_m, SPAN=span,
        )  # fmt: skip

    def _sorted_rows(self, name: str, dtype: str, columns: int) -> Rows:
        """A new buffer with a row for each pair, and the spare rows that descriptors need."""
        spare = self.tiles.block_m
        self._scratch[name] = Operand.dense(dtype, spare + self._pairs, columns)
        return Rows(Pointer(name, spare * columns), Operand.dense(dtype, self._pairs, columns))

    def _quantized(self, rows: Rows, name: str, fixed_scale: str) -> Rows:
        made = quantize(
            rows.start, rows.matrix, name, self.layer.quant, self.target,
            fixed_scale=self._optional(fixed_scale),
        )  # fmt: skip
        values = self._sorted_rows(name, made.values.dtype, made.values.shape[1])
        if name == "x8":  # a row for each token, which no descriptor reads
            self._scratch[name], values = made.values, Rows(Pointer(name), made.values)
        self._scratch[f"{name}_scale"] = made.scales
        arguments = {**made.launch.arguments, "quantized": values.start}
        self._launches.append(replace(made.launch, arguments=arguments))
        return values._replace(scales=Pointer(f"{name}_scale"), scale_strides=made.scales.strides)

    def _up(self, x: Rows) -> Rows:
        layer, gemm, activation = self.layer, self.tiles.up, self.layer.activation
        columns, fp8 = gemm.width // activation.parts, x.matrix.dtype
        constants = self._constants("w1", gemm)._replace(
            **activation_constants(layer),
        )  # fmt: skip
        arguments: dict[str, Any] = {"x": x.start, "top_k": layer.top_k}
        quantizes = layer.quant == "fp8_block" and columns == BLOCK
        hidden = self._sorted_rows("hidden", fp8 if quantizes else layer.dtype, layer.n)
        if quantizes:
            scales = Operand.dense("fp32", self._pairs, cdiv(layer.n, BLOCK))
            self._scratch["hidden_scale"] = scales
            hidden = hidden._replace(scales=Pointer("hidden_scale"), scale_strides=scales.strides)
            constants = constants._replace(DTYPE=layer.dtype, LARGEST=LARGEST[fp8])
        arguments |= {"out": hidden.start, "out_scale": hidden.scales}
        if self.tiles.path == "sorted":
            arguments["tokens"], weights = Pointer("tokens"), Pointer("sorted_weights")
        else:
            arguments |= {**self._routing(), "places": Pointer("places")}
            constants = constants._replace(PAIRS=max(self._pairs_in_bucket, 32))
            weights = self._tokens_of("topk_weights")
        if layer.weigh_input:
            arguments["weights"] = weights
        if self.tiles.short_tiles and not gemm.resident:
            arguments |= {"short_x": x.start, "short_out": hidden.start}
        self._gemm("w1", gemm, x, layer.n, columns, constants, arguments)
        if layer.quant == "none" or quantizes:
            return hidden
        return self._quantized(hidden, "hidden8", "a2_scale")

    def _down(self, hidden: Rows) -> Rows:
        gemm, height = self.tiles.down, self.tiles.block_m
        results = self._sorted_rows("results", self.layer.dtype, self.layer.k)
        halved = height * gemm.width >= 128 * 128 and not self.tiles.swap
        constants = self._constants("w2", gemm)._replace(
            X_TMA=gemm.tma, OUT_TMA=gemm.tma, HALVED_STORE=halved
        )

        def address(rows: Rows, *block: int) -> Pointer | Descriptor:
            if not gemm.tma:
                return rows.start
            count, columns = rows.matrix.shape
            shape = (count + 1, height, columns)
            return Descriptor(Pointer(rows.start.name), shape, (columns, columns, 1), (1, *block))

        stored = gemm.width // 2 if halved else gemm.width
        arguments = {"x": address(hidden, height, gemm.depth)}
        arguments["out"] = address(results, height, stored)
        if self.tiles.short_tiles and not gemm.resident:
            arguments["short_x"] = address(hidden, height // 2, gemm.depth)
            arguments["short_out"] = address(results, height // 2, stored)
        self._gemm("w2", gemm, hidden, self.layer.k, gemm.width, constants, arguments)
        return results

    def _constants(self, name: str, gemm: Gemm) -> Constants:
        weights = self.call.operands[name]
        one_expert = Operand(weights.dtype, weights.shape[1:], weights.strides[1:])
        return Constants(
            BLOCK_M=self.tiles.block_m, WIDTH=gemm.width, DEPTH=gemm.depth, SWAP=self.tiles.swap,
            PERSISTENT=gemm.resident > 0, EVEN_K=weights.shape[2] % gemm.depth == 0,
            OFFSET=64 if one_expert.span >= 2**31 else 32, SCALED=self._scaling(name, gemm),
            W_TMA=gemm.tma,
        )  # fmt: skip

    def _scaling(self, name: str, gemm: Gemm) -> str:
        layer = self.layer
        if layer.quant != "fp8_block":
            return "no" if layer.quant == "none" else "after"
        if name == "w2" or not layer.activation.gated:
            return "halves"
        if layer.activation.interleaved:
            return "halves" if gemm.width <= BLOCK else "lanes"
        return "lanes" if layer.n % (gemm.width // 2) else "halves"

    def _gemm(
        self, name: str, gemm: Gemm, x: Rows, n: int, columns: int, constants: Constants,
        own: dict[str, Any],
    ) -> None:  # fmt: skip
        weights, bias = self.call.operands[name], self.call.operands.get(f"{name}_bias")
        scales = weight_scales(self.call, name)
        arguments = {
            **dict.fromkeys(grouped.expert_gemm.arg_names),
            "w": self._weight_tiles(name, gemm, constants.GATED) if gemm.tma else Pointer(name),
            "bias": self._optional(f"{name}_bias"),
            "table": Pointer("table"),
            "x_scale": x.scales,
            "w_scale": self._optional(f"{name}_scale"),
            "n": n,
            "k": weights.shape[2],
            "part_rows": self.layer.part_rows,
            "x_stride": x.matrix.strides[0],
            "w_expert_stride": weights.strides[0],
            "w_row_stride": weights.strides[1],
            "w_k_stride": weights.strides[2],
            "bias_expert_stride": bias.strides[0] if bias else 0,
            "bias_stride": bias.strides[1] if bias else 0,
            "x_scale_stride": x.scale_strides[0],
            "x_scale_k_stride": x.scale_strides[1],
            "scale_expert_stride": scales.leading[0],
            "scale_row_stride": scales.row,
            "scale_k_stride": scales.column,
            "C": constant(constants),
            **own,
        }
        programs = self._most_tiles * cdiv(n, columns)
        if gemm.resident:
            programs = min(programs, gemm.resident * self.target.units)
        options = self.tiles.options(self.target, gemm.warps, gemm.stages)
        self._launch(grouped.expert_gemm, programs, options, **arguments)

    def _weight_tiles(self, name: str, gemm: Gemm, gated: bool) -> Descriptor:
        weights, layer = self.call.operands[name], self.layer
        if not weights.tileable:
            raise Unfit(f"tensor descriptors need the rows of {name} dense and aligned to 16 bytes")
        if not gated:
            block = (1, gemm.width, gemm.depth)
            return Descriptor(Pointer(name), weights.shape, weights.strides, block)
        of_expert, of_row, _ = weights.strides
        strides = (of_expert, layer.part_rows * of_row, layer.row_step * of_row, 1)
        shape = (layer.experts, 2, layer.n, layer.k)
        return Descriptor(Pointer(name), shape, strides, (1, 2, gemm.width // 2, gemm.depth))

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
