"""The path `gemv`: as `tokenwise`, for 4-bit weights on Hopper.

An up program makes a few columns of one pair's hidden vector. A down program makes a few columns
of one token's output, and its warps share out the token's experts too.
"""
# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tuner.core.fields import cdiv
from tuner.core.target import Target
from tuner.kernels.moe.arguments import Layer
from tuner.kernels.moe.config import Gemv
from tuner.kernels.moe.kernel.chunk import bias_arguments, optional
from tuner.kernels.moe.kernel.epilogue import activate, activate_gated, activation_constants
from tuner.kernels.moe.kernel.routing import experts_of
from tuner.kernels.quant.arguments import packing_of
from tuner.kernels.quant.gemv import GemvTile
from tuner.kernels.quant.kernel.gemv import (
    TOKENS,
    add_chunk,
    gemv_constants,
    index,
    multiply_rows,
    to_sums,
    total_indices,
    total_of,
    zero_sums,
)
from tuner.kernels.quant.kernel.packed import PackedConstants
from tuner.kernels.quant.kernel.unpack import factor_of
from tuner.kernels.runtime.device import await_previous_kernel
from tuner.kernels.runtime.options import launch_options
from tuner.kernels.runtime.plan import Call, Launch, Operand, Plan, Pointer

_UNSPECIALIZED = ["top_k", "experts", "global_experts"]


class Constants(NamedTuple):
    DEPENDENT: bool
    BLOCK_N: int
    BLOCK_K: int
    PACKED: PackedConstants
    GATED: bool = False
    ROW_STEP: int = 1
    ACTIVATION: str = ""  # down has none
    ALPHA: float = 1.0
    BETA: float = 0.0
    LIMIT: float = 0.0


@gluon.jit
def _weight_rows(first, lane, n, C: gl.constexpr):
    """In their order in memory. Past the last column they repeat it."""
    if not C.GATED:
        return gl.minimum(first + lane, n - 1)
    elif C.ROW_STEP == 2:
        return 2 * gl.minimum(first + lane // 2, n - 1) + lane % 2
    else:
        return gl.minimum(first + lane % (C.BLOCK_N // 2), n - 1) + lane // (C.BLOCK_N // 2) * n


@gluon.jit
def _activated(values, C: gl.constexpr):
    if C.GATED:
        if C.ROW_STEP == 2:
            pairs = values.reshape(C.BLOCK_N // 2, 2, TOKENS).permute(0, 2, 1)
        else:
            pairs = values.reshape(2, C.BLOCK_N // 2, TOKENS).permute(1, 2, 0)
        within_threads: gl.constexpr = gl.BlockedLayout(
            [1, 1, 2], [32, 1, 1], [1, gl.num_warps(), 1], [2, 0, 1]
        )
        gate, up = gl.convert_layout(pairs, within_threads).split()
        return gl.convert_layout(activate_gated(gate, up, C), values.type.layout)
    else:
        return activate(values, C)


@gluon.jit(do_not_specialize=_UNSPECIALIZED)
def gemv_up(
    x, w, w_bias, out, router_weights, ids, expert_map, top_k, experts, global_experts, n, k,
    x_stride, out_stride, w_stride, w_bias_expert_stride, w_bias_stride, C: gl.constexpr,
):  # fmt: skip
    await_previous_kernel(C.DEPENDENT)
    PARTS: gl.constexpr = 2 if C.GATED else 1
    pair, first = gl.program_id(1), gl.program_id(0) * (C.BLOCK_N // PARTS)
    expert = experts_of(ids, expert_map, pair, True, experts, global_experts).to(gl.int64)
    if expert >= 0:
        weight, biases = 1.0, 0.0
        if router_weights is not None:
            weight = gl.load(router_weights + pair).to(gl.float32)
        if w_bias is not None:
            rows = _weight_rows(first, total_indices(C.BLOCK_N)[0], n, C)
            biases = gl.load(w_bias + expert * w_bias_expert_stride + rows * w_bias_stride)
        matrix = w + expert * w_stride, _weight_rows(first, index(1, C.BLOCK_N), n, C), PARTS * n
        sums = multiply_rows((x, pair // top_k * x_stride, 1), matrix, k, C)
        column, token = total_indices(C.BLOCK_N // PARTS)
        values = _activated(sums * weight + biases, C)
        ptrs, mask = out + pair * out_stride + (first + column + token), first + column < n
        gl.store(ptrs, values.to(out.dtype.element_ty), mask & (token == 0))


@gluon.jit(do_not_specialize=_UNSPECIALIZED)
def gemv_down(
    x, w, w_bias, out, router_weights, ids, expert_map, top_k, experts, global_experts, n, k,
    x_stride, out_stride, w_stride, w_bias_expert_stride, w_bias_stride, C: gl.constexpr,
):  # fmt: skip
    """`n` counts the columns of the result here, and `k` those of a hidden vector."""
    await_previous_kernel(C.DEPENDENT)
    first, chunks, total = gl.program_id(0) * C.BLOCK_N, gl.cdiv(k, C.BLOCK_K), zero_sums(C)
    w_rows = _weight_rows(first, index(1, C.BLOCK_N), n, C)
    for start in range(0, top_k * chunks, gl.num_warps()):
        unit = start + index(0, gl.num_warps())
        pair, chunk = gl.program_id(1) * top_k + unit // chunks, unit % chunks
        expert = experts_of(ids, expert_map, pair, unit < top_k * chunks, experts, global_experts)
        matrix, exists, weight = w + expert.to(gl.int64) * w_stride, expert >= 0, 1.0
        if router_weights is not None:
            weight = to_sums(gl.load(router_weights + pair, exists, 0.0).to(gl.float32))
        biases, factor = 0.0, to_sums(factor_of(gl.load(matrix, exists, 0), x.dtype.element_ty, C))
        if w_bias is not None:
            ptrs = w_bias + expert.to(gl.int64) * w_bias_expert_stride + w_rows * w_bias_stride
            biases = to_sums(gl.load(ptrs, exists & (chunk == 0), 0.0))
        tokens = x, pair * x_stride, 1
        sums = add_chunk(zero_sums(C), tokens, (matrix, w_rows, n), chunk, k, exists, C)
        total += (sums * factor + biases) * weight
    column, token = total_indices(C.BLOCK_N)
    ptrs = out + gl.program_id(1).to(gl.int64) * out_stride + (first + column + token)
    gl.store(ptrs, total_of(total).to(out.dtype.element_ty), (first + column < n) & (token == 0))


def plan_gemv(call: Call, layer: Layer, config: Gemv, target: Target) -> Plan:
    hidden = Operand.dense(layer.dtype, layer.m * layer.top_k, layer.n)
    buffers = {**call.operands, "hidden": hidden}

    def launch(name: str, x: str, out: str, tile: GemvTile, **constants: Any) -> Launch:
        packing, is_up, result = packing_of(call, name), name == "w1", buffers[out]
        assert packing
        rows = buffers[x]._replace(shape=(buffers[x].shape[0], packing.k))
        arguments = {
            "x": Pointer(x),
            "w": Pointer(name),
            "out": Pointer(out),
            "router_weights": Pointer("topk_weights") if is_up == layer.weights_on_input else None,
            "ids": Pointer("topk_ids"),
            "expert_map": optional(call, "expert_map"),
            "top_k": layer.top_k,
            "experts": layer.experts,
            "global_experts": layer.global_experts,
            "n": layer.n if is_up else layer.k,
            "k": packing.k,
            "x_stride": rows.strides[0],
            "out_stride": result.strides[0],
            "w_stride": packing.words,
            **bias_arguments(call, name, "w"),
            "C": Constants(**gemv_constants(tile, packing, rows, target), **constants),
        }
        grid = cdiv(packing.rows, tile.block_n), result.shape[0]
        options = launch_options(target, tile.num_warps)
        return Launch(gemv_up if is_up else gemv_down, grid, arguments, options)

    up = launch("w1", "x", "hidden", config.up, **activation_constants(layer))
    return Plan([up, launch("w2", "hidden", "out", config.down)], {"hidden": hidden})
