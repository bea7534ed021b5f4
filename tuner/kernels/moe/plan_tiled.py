"""The launches of the paths `sorted` and `unsorted`, which have one for each GEMM."""

from typing import Any, NamedTuple

from tuner.core.fields import cdiv
from tuner.kernels.moe.arguments import weight_scales
from tuner.kernels.moe.config import Gemm, Tiles
from tuner.kernels.moe.device import grouped
from tuner.kernels.moe.plan_constants import activation_constants
from tuner.kernels.moe.plan_pass import Pass, Rows
from tuner.kernels.quant.scheme import BLOCK, FP8_MAX
from tuner.kernels.runtime.plan import Descriptor, Operand, Pointer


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
    FP8_MAX: float = 0.0


class TiledPass(Pass[Tiles]):
    def _experts(self, x: Rows) -> Rows:
        return self._down(self._up(x))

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
            constants = constants._replace(DTYPE=layer.dtype, FP8_MAX=FP8_MAX[fp8])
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
            return rows.clipping(height, *block) if gemm.tma else rows.start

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
        w: Pointer | Descriptor = Pointer(name)
        if gemm.tma:
            w = self._weight_tiles(name, gemm.width, gemm.depth, constants.GATED)
        arguments = {
            **dict.fromkeys(grouped.expert_gemm.arg_names),
            "w": w,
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
            "C": constants,
            **own,
        }
        programs = self._most_tiles * cdiv(n, columns)
        if gemm.resident:
            programs = min(programs, gemm.resident * self.target.units)
        options = self.tiles.options(self.target, gemm.warps, gemm.stages)
        self._launch(grouped.expert_gemm, programs, options, **arguments)
