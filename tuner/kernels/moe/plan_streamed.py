"""The launches of one pass of the streamed path: sort, both GEMMs at once, sum."""

from typing import Any, NamedTuple

from tuner.core.dtypes import DTYPES
from tuner.core.fields import cdiv
from tuner.kernels.moe.arguments import weight_scales
from tuner.kernels.moe.config import Stream
from tuner.kernels.moe.device.routing import GROUP
from tuner.kernels.moe.device.stream import stream_experts
from tuner.kernels.moe.device.stream_products import STRIP
from tuner.kernels.moe.device.stream_rings import ROWS, swizzled
from tuner.kernels.moe.plan_constants import activation_constants
from tuner.kernels.moe.plan_pass import Pass, Rows
from tuner.kernels.quant.scheme import BLOCK, FP8_MAX
from tuner.kernels.runtime.options import launch_options
from tuner.kernels.runtime.plan import Descriptor, Operand, Plan, Pointer, Unfit

_REGISTERS = 168  # a thread, on average over the roles


class Constants(NamedTuple):
    """What `stream_experts` is compiled for."""

    WORKERS: int
    WIDTH: int
    COLUMNS: int  # of hidden values in a tile
    DEPTH: int
    STAGES: int
    GATED: bool
    ROW_STEP: int
    FUNCTION: str
    ALPHA: float
    BETA: float
    LIMIT: float
    FP8_MAX: float


class StreamedPass(Pass[Stream]):
    def plan(self) -> Plan:
        self._scratch["progress"] = Operand.dense("i32", 1 + self._most_tiles)
        return super().plan()

    def _experts(self, x: Rows) -> Rows:
        layer, tiles, activation = self.layer, self.tiles, self.layer.activation
        if not x.matrix.aligned or x.matrix.strides[0] % 16:
            raise Unfit("the streamed path needs the rows of x aligned to 16 elements")
        if x.matrix.span >= 2**31:
            raise Unfit("the streamed path needs the rows of x within 2**31 elements")
        dtype, columns = x.matrix.dtype, tiles.width // activation.parts
        hidden = self._sorted_rows("hidden", dtype, layer.n)
        results = self._sorted_rows("results", layer.dtype, layer.k)
        if x.scales:
            self._scratch["hidden_scale"] = Operand.dense("fp32", self._pairs, layer.n // BLOCK)
        constants = Constants(
            WORKERS=self.tiles.block_m // ROWS.value, WIDTH=tiles.width, COLUMNS=columns,
            DEPTH=tiles.depth, STAGES=tiles.stages,
            **activation_constants(layer),
            FP8_MAX=FP8_MAX.get(dtype, 0.0),
        )  # fmt: skip
        options = launch_options(self.target) | {"maxnreg": _REGISTERS}
        ups = cdiv(layer.n, columns)
        pieces = self._most_tiles * (ups + cdiv(layer.k, self.tiles.span * tiles.width))
        self._launch(
            stream_experts, min(pieces, self.target.units), options,
            x=x.start, hidden=hidden.start, hidden_tiles=self._clipping(hidden, tiles.depth),
            results=self._clipping(results, STRIP.value),
            table=Pointer("table"), tokens=Pointer("tokens"), progress=Pointer("progress"),
            weights=Pointer("sorted_weights") if layer.weigh_input else None,
            x_scale=x.scales, hidden_scale=Pointer("hidden_scale") if x.scales else None,
            n=layer.n, k=layer.k, lag=self._lag(ups), span=self.tiles.span,
            part_rows=layer.part_rows, x_stride=x.matrix.strides[0], C=constants,
            **self._matrix("w1", gated=True), **self._matrix("w2", gated=False),
        )  # fmt: skip
        return results

    def _lag(self, ups: int) -> int:
        """Tiles. A whole group must be claimed first; a wave more, and it has finished too."""
        if not self.tiles.mixed:
            return self._most_tiles
        return int(GROUP.value) + cdiv(self.target.units, ups)

    def _clipping(self, rows: Rows, width: int) -> Descriptor:
        layout = swizzled(DTYPES[rows.matrix.dtype].bits, 3)
        return rows.clipping(ROWS.value, ROWS.value, width)._replace(layout=layout)

    def _matrix(self, name: str, gated: bool) -> dict[str, Any]:
        tiles = self._weight_tiles(name, self.tiles.width, self.tiles.depth, gated)
        bits = DTYPES[self.call.operands[name].dtype].bits
        bias, scales = self.call.operands.get(f"{name}_bias"), weight_scales(self.call, name)
        return {
            name: tiles._replace(layout=swizzled(bits, len(tiles.block))),
            f"{name}_bias": self._optional(f"{name}_bias"),
            f"{name}_bias_expert_stride": bias.strides[0] if bias else 0,
            f"{name}_bias_stride": bias.strides[1] if bias else 0,
            f"{name}_scale": self._optional(f"{name}_scale"),
            f"{name}_scale_expert_stride": scales.leading[0],
            f"{name}_scale_row_stride": scales.row,
            f"{name}_scale_k_stride": scales.column,
        }
