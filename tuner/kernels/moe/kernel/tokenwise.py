"""The paths `tokenwise` and `joined`: the whole layer as GEMVs, with nothing sorted.

An up program makes a few columns of one pair's hidden vector. A down program makes a few columns
of one token's output, from all its experts at once, so nothing is left to combine. Both cut their
inner axis into segments of BLOCK elements, which are also fp8's scale blocks.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tuner.core.fields import cdiv
from tuner.core.target import Target
from tuner.kernels.moe.arguments import Layer
from tuner.kernels.moe.config import Tokenwise
from tuner.kernels.moe.kernel.chunk import bias_and_scale_arguments, optional
from tuner.kernels.moe.kernel.epilogue import activate, activate_gated, activation_constants
from tuner.kernels.moe.kernel.routing import experts_of
from tuner.kernels.quant.kernel.fp8 import BLOCK, scale_for, to_fp8
from tuner.kernels.quant.scheme import FP8_MAX
from tuner.kernels.runtime.device import await_previous_kernel, narrow
from tuner.kernels.runtime.plan import COUNTERS, Call, Launch, Operand, Plan, Pointer, Unfit

_VEC = tl.constexpr(8)  # elements of one thread's vector load, which add up without shuffles


class Constants(NamedTuple):
    DEPENDENT: bool
    PHASES: str  # "up", "down" or "both"
    GATED: bool
    ROW_STEP: int
    ACTIVATION: str
    ALPHA: float
    BETA: float
    LIMIT: float
    WEIGHTS_ON_INPUT: bool
    FP8_MAX: float
    # A phase leaves the other's tile at 1, so that its binary does not depend on it.
    UP_BLOCK_N: int = 1  # hidden columns
    UP_BLOCK_K: int = 1
    DOWN_BLOCK_N: int = 1
    DOWN_BLOCK_K: int = 1


@triton.jit
def _zero_acc(BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr):
    return tl.zeros((BLOCK_K // BLOCK, BLOCK_N, BLOCK // _VEC), tl.float32)


@triton.jit
def _products(weights, vector, factors, C: tl.constexpr):
    """weights [segments, rows, BLOCK] times vector [segments, 1, BLOCK], reduced within threads."""
    vector = vector.to(tl.float32)
    if C.FP8_MAX != 0.0:
        scale, factor = scale_for(tl.max(tl.abs(vector), 2, keep_dims=True), C.FP8_MAX)
        vector = to_fp8(vector, factor, weights.dtype, C.FP8_MAX).to(tl.float32) * scale
    products = weights.to(tl.float32) * (vector * factors)
    return tl.sum(products.reshape(weights.shape[0], weights.shape[1], BLOCK // _VEC, _VEC), 3)


@triton.jit
def _reduce(acc):
    return tl.sum(acc.permute(1, 0, 2).reshape(acc.shape[1], acc.shape[0] * acc.shape[2]), 1)


@triton.jit
def _up_gemv(x, w1, bias, w_scale, expert, first, n, k, factor, strides, C: tl.constexpr):
    """UP_BLOCK_N columns of one pair's hidden vector. `x` points to the token."""
    expert_stride, row_stride, up_offset, bias_strides, scale_strides = strides
    PARTS: tl.constexpr = 2 if C.GATED else 1
    lane = tl.arange(0, PARTS * C.UP_BLOCK_N)
    rows = (first + lane % C.UP_BLOCK_N) * C.ROW_STEP + lane // C.UP_BLOCK_N * up_offset
    valid = first + lane % C.UP_BLOCK_N < n
    w_ptrs = w1 + expert * expert_stride + rows.to(tl.int64)[None, :, None] * row_stride
    acc = _zero_acc(C.UP_BLOCK_K, PARTS * C.UP_BLOCK_N)
    for first_segment in range(0, tl.cdiv(k, BLOCK), C.UP_BLOCK_K // BLOCK):
        segment = first_segment + tl.arange(0, C.UP_BLOCK_K // BLOCK)[:, None, None]
        ks = segment * BLOCK + tl.arange(0, BLOCK)[None, None, :]
        mask = valid[None, :, None] & (ks < k)
        weights = tl.load(w_ptrs + ks, mask, 0.0, eviction_policy="evict_first")
        scales = 1.0
        if w_scale is not None:
            scale_ptrs = w_scale + expert * scale_strides[0] + segment * scale_strides[2]
            scale_ptrs += (rows // BLOCK)[None, :, None] * scale_strides[1]
            scales = tl.load(scale_ptrs, valid[None, :, None] & (segment * BLOCK < k), 0.0)
        acc += _products(weights, tl.load(x + ks, ks < k, 0.0), scales, C)
    values = _reduce(acc) * factor
    if bias is not None:
        bias_ptrs = bias + expert * bias_strides[0] + rows * bias_strides[1]
        values += tl.load(bias_ptrs, valid, 0.0).to(tl.float32)
    if C.GATED:
        gate, up = values.reshape(2, C.UP_BLOCK_N).permute(1, 0).split()
        return activate_gated(gate, up, C)
    else:
        return activate(values, C)


@triton.jit
def _load_segments(w2, w_scale, routing, token, columns, first, n, k, strides, C: tl.constexpr):
    """The weights for segments of the token's concatenated hidden vectors, and their offsets."""
    ids, expert_map, router_weights, top_k, experts, global_experts = routing
    expert_stride, row_stride, _, scale_strides = strides
    segment = first + tl.arange(0, C.DOWN_BLOCK_K // BLOCK)[:, None, None]
    slot, block = segment // tl.cdiv(n, BLOCK), segment % tl.cdiv(n, BLOCK)
    pair, ns = token * top_k + slot, block * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    expert = experts_of(ids, expert_map, pair, slot < top_k, experts, global_experts).to(tl.int64)
    rows = columns.to(tl.int64)[None, :, None]
    mask = (expert >= 0) & (ns < n)
    w_ptrs = w2 + expert * expert_stride + rows * row_stride + ns
    weights = tl.load(w_ptrs, mask & (rows < k), 0.0, eviction_policy="evict_first")
    factors = tl.where(expert >= 0, 1.0, 0.0)
    if not C.WEIGHTS_ON_INPUT:
        factors = tl.load(router_weights + pair, expert >= 0, 0.0).to(tl.float32)
    if w_scale is not None:
        scale_ptrs = w_scale + expert * scale_strides[0] + block * scale_strides[2]
        scale_ptrs += tl.min(columns) // BLOCK * scale_strides[1]
        factors *= tl.load(scale_ptrs, expert >= 0, 0.0)
    return weights, factors, pair * n + ns, mask


@triton.jit
def _down_gemv(hidden, w2, bias, w_scale, counter, expected, routing, token, columns, sizes,
               C: tl.constexpr):  # fmt: skip
    """DOWN_BLOCK_N columns of one token's output, once `counter` has reached `expected`."""
    ids, expert_map, router_weights, top_k, experts, global_experts = routing
    n, k, strides = sizes
    acc = _zero_acc(C.DOWN_BLOCK_K, C.DOWN_BLOCK_N)
    STEP: tl.constexpr = C.DOWN_BLOCK_K // BLOCK
    if counter is not None:
        prefetched = _load_segments(w2, w_scale, routing, token, columns, 0, n, k, strides, C)
        while tl.atomic_add(counter, 0, sem="acquire", scope="gpu") < expected:
            pass
        acc += _down_products(hidden, prefetched, C)
    for first in range(0 if counter is None else STEP, top_k * tl.cdiv(n, BLOCK), STEP):
        segments = _load_segments(w2, w_scale, routing, token, columns, first, n, k, strides, C)
        acc += _down_products(hidden, segments, C)
    values = _reduce(acc)
    if bias is not None:
        for pair in range(token * top_k, (token + 1) * top_k):
            expert = experts_of(ids, expert_map, pair, True, experts, global_experts)
            bias_ptrs = bias + expert.to(tl.int64) * strides[2][0] + columns * strides[2][1]
            term = tl.load(bias_ptrs, (expert >= 0) & (columns < k), 0.0).to(tl.float32)
            if not C.WEIGHTS_ON_INPUT:
                term *= tl.load(router_weights + pair, expert >= 0, 0.0).to(tl.float32)
            values += term
    return values


@triton.jit
def _down_products(hidden, segments, C: tl.constexpr):
    weights, factors, offsets, mask = segments
    vector = tl.load(hidden + offsets, mask, 0.0, cache_modifier=".cg")
    return _products(weights, vector, factors, C)


@triton.jit(
    do_not_specialize=[
        "tokens", "top_k", "experts", "global_experts", "up_offset",
        "w1_scale_expert_stride", "w1_scale_row_stride", "w1_scale_k_stride",
        "w2_scale_expert_stride", "w2_scale_row_stride", "w2_scale_k_stride",
    ]
)  # fmt: skip
def tokenwise_moe(
    x, w1, w2, router_weights, ids, expert_map, w1_bias, w2_bias, w1_scale, w2_scale,
    hidden, out, counters, tokens, top_k, experts, global_experts, n, k, up_offset,
    x_stride, out_stride, w1_expert_stride, w1_row_stride, w2_expert_stride, w2_row_stride,
    w1_bias_expert_stride, w1_bias_stride, w2_bias_expert_stride, w2_bias_stride,
    w1_scale_expert_stride, w1_scale_row_stride, w1_scale_k_stride,
    w2_scale_expert_stride, w2_scale_row_stride, w2_scale_k_stride, C: tl.constexpr,
):  # fmt: skip
    """With both phases in one launch, memory stays busy between them.

    A down program prefetches its weights, and only then spins on its token's counter. It cannot
    deadlock, since it waits only for lower program ids, which the card has started before it. The
    last to leave clears the counter.
    """
    await_previous_kernel(C.DEPENDENT)
    per_pair, per_token = tl.cdiv(n, C.UP_BLOCK_N), tl.cdiv(k, C.DOWN_BLOCK_N)
    pid = tl.program_id(0)
    if C.PHASES == "both":
        first_down = tokens * top_k * per_pair
        is_up = pid < first_down
    else:
        first_down = 0
        is_up: tl.constexpr = C.PHASES == "up"  # type: ignore[no-redef]
    if is_up:
        pair, first = pid // per_pair, pid % per_pair * C.UP_BLOCK_N
        expert = experts_of(ids, expert_map, pair, True, experts, global_experts).to(tl.int64)
        if expert >= 0:
            factor = tl.load(router_weights + pair).to(tl.float32) if C.WEIGHTS_ON_INPUT else 1.0
            bias_steps = w1_bias_expert_stride, w1_bias_stride
            scale_steps = w1_scale_expert_stride, w1_scale_row_stride, w1_scale_k_stride
            strides = w1_expert_stride, w1_row_stride, up_offset, bias_steps, scale_steps
            row = x + (pair // top_k).to(tl.int64) * x_stride
            values = _up_gemv(row, w1, w1_bias, w1_scale, expert, first, n, k, factor, strides, C)
            ns = first + tl.arange(0, C.UP_BLOCK_N)
            tl.store(hidden + pair * n + ns, narrow(values, hidden.dtype.element_ty), ns < n)
        if C.PHASES == "both":
            tl.debug_barrier()
            tl.atomic_add(counters + pair // top_k, 1, sem="release", scope="gpu")
    else:
        token = (pid - first_down) // per_token
        columns = (pid - first_down) % per_token * C.DOWN_BLOCK_N + tl.arange(0, C.DOWN_BLOCK_N)
        bias_strides = w2_bias_expert_stride, w2_bias_stride
        scale_strides = w2_scale_expert_stride, w2_scale_row_stride, w2_scale_k_stride
        result = _down_gemv(
            hidden, w2, w2_bias, w2_scale,
            counters + token if C.PHASES == "both" else None, top_k * per_pair,
            (ids, expert_map, router_weights, top_k, experts, global_experts), token, columns,
            (n, k, (w2_expert_stride, w2_row_stride, bias_strides, scale_strides)), C,
        )  # fmt: skip
        target = out + token.to(tl.int64) * out_stride + columns
        tl.store(target, narrow(result, out.dtype.element_ty), columns < k)
        if C.PHASES == "both":
            arrived = tl.atomic_add(counters + token, 1, sem="relaxed", scope="gpu")
            if arrived == top_k * per_pair + per_token - 1:
                tl.store(counters + token, 0)


def plan_tokenwise(call: Call, layer: Layer, tiles: Tokenwise, target: Target) -> Plan:
    up = {"UP_BLOCK_N": tiles.up.block_n // layer.activation.parts, "UP_BLOCK_K": tiles.up.block_k}
    down = {"DOWN_BLOCK_N": tiles.down.block_n, "DOWN_BLOCK_K": tiles.down.block_k}
    ups = layer.m * layer.top_k * cdiv(layer.n, up["UP_BLOCK_N"])
    downs = layer.m * cdiv(layer.k, tiles.down.block_n)
    scratch = {"hidden": Operand.dense(layer.dtype, layer.m * layer.top_k, layer.n)}
    arguments, options = _arguments(call, layer), tiles.options(target, tiles.warps, 1)

    def launch(phases: str, programs: int, blocks: dict[str, Any]) -> Launch:
        constants = Constants(
            target.has_dependent_launch, phases, **activation_constants(layer), **blocks,
            WEIGHTS_ON_INPUT=layer.weights_on_input,
            FP8_MAX=FP8_MAX.get(call.operands["w1"].dtype, 0.0),
        )  # fmt: skip
        own = {"counters": Pointer(COUNTERS) if phases == "both" else None, "C": constants}
        return Launch(tokenwise_moe, (programs,), arguments | own, options)

    if tiles.path == "joined":
        return Plan([launch("both", ups + downs, up | down)], scratch, layer.m)
    return Plan([launch("up", ups, up), launch("down", downs, down)], scratch)


def _arguments(call: Call, layer: Layer) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        **{name: Pointer(name) for name in ("x", "w1", "w2", "hidden", "out")},
        "router_weights": Pointer("topk_weights"),
        "ids": Pointer("topk_ids"),
        "expert_map": optional(call, "expert_map"),
        "tokens": layer.m,
        "top_k": layer.top_k,
        "experts": layer.experts,
        "global_experts": layer.global_experts,
        "n": layer.n,
        "k": layer.k,
        "up_offset": layer.up_offset,
        "x_stride": call.operands["x"].strides[0],
        "out_stride": call.operands["out"].strides[0],
    }
    for name in ("w1", "w2"):
        weights = call.operands[name]
        if weights.strides[2] != 1 and weights.shape[2] > 1:
            raise Unfit(f"working token by token needs the rows of {name} dense")
        arguments |= {
            **bias_and_scale_arguments(call, name, name),
            f"{name}_expert_stride": weights.strides[0],
            f"{name}_row_stride": weights.strides[1],
        }
    return arguments
