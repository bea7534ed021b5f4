"""The schedule `gemv`: 4-bit weights and a few tokens, with a program for each `block_n` rows."""
# mypy: disable-error-code="assignment"

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tuner.core.fields import cdiv
from tuner.core.target import Target
from tuner.kernels.gemm.arguments import as_matrix, packed_arguments
from tuner.kernels.gemm.config import Tiles
from tuner.kernels.quant.arguments import packing_of
from tuner.kernels.quant.kernel.gemv import (
    TOKENS,
    gemv_constants,
    index,
    multiply_rows,
    total_indices,
)
from tuner.kernels.quant.kernel.packed import PackedConstants
from tuner.kernels.runtime.device import await_previous_kernel
from tuner.kernels.runtime.options import launch_options
from tuner.kernels.runtime.plan import Call, Launch, Plan, Pointer


class Constants(NamedTuple):
    DEPENDENT: bool
    BLOCK_N: int
    BLOCK_K: int
    PACKED: PackedConstants


@gluon.jit(do_not_specialize=["m"])
def packed_gemv(
    x, w, bias, out, m, n, k, x_stride, bias_stride, out_row_stride, out_n_stride, C: gl.constexpr
):
    await_previous_kernel(C.DEPENDENT)
    first, biases = gl.program_id(0) * C.BLOCK_N, 0.0
    column, token = total_indices(C.BLOCK_N)
    column = (first + column).to(gl.int64)
    if bias is not None:
        biases = gl.load(bias + column * bias_stride, column < n, 0.0).to(gl.float32)
    w_rows = gl.minimum(first + index(1, C.BLOCK_N), n - 1)
    sums = multiply_rows((x, index(1, TOKENS) * x_stride, m), (w, w_rows, n), k, C)
    ptrs = out + (token.to(gl.int64) * out_row_stride + column * out_n_stride)
    gl.store(ptrs, (sums + biases).to(out.dtype.element_ty), (token < m) & (column < n))


def plan_gemv(call: Call, tiles: Tiles, target: Target) -> Plan:
    x, out = (as_matrix(call.operands[name]) for name in ("x", "out"))
    packing = packing_of(call, "w")
    assert packing
    arguments = {
        **packed_arguments(call),
        "w": Pointer("w"),
        "out_row_stride": out.strides[0],
        "out_n_stride": out.strides[1],
        "C": Constants(**gemv_constants(tiles.gemv, packing, x, target)),
    }
    grid = (cdiv(packing.rows, tiles.block_n),)
    return Plan([Launch(packed_gemv, grid, arguments, launch_options(target, tiles.num_warps))])
