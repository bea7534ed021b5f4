"""The whole layer for a few tokens, as matrix-vector products. Nothing is sorted.

A program of the first phase makes a few columns of one pair's hidden vector. One of the second
makes a few columns of one token's output, from all its experts at once, so no sum is left to do.
Both cut their long axis into segments of BLOCK elements, which are also fp8's blocks.
"""

import triton
import triton.language as tl

from tuner.kernels.moe.device.activation import activate, activate_gated
from tuner.kernels.moe.device.routing import experts_of
from tuner.kernels.quant.kernel import BLOCK, scale_for, to_fp8
from tuner.kernels.runtime.device import await_previous_kernel, narrow

_RUN = tl.constexpr(8)  # neighbouring elements, which one thread loads and so can add up alone


@triton.jit
def _no_sums(DEPTH: tl.constexpr, ROWS: tl.constexpr):
    return tl.zeros((DEPTH // BLOCK, ROWS, BLOCK // _RUN), tl.float32)


@triton.jit
def _products(weights, vector, factors, C: tl.constexpr):
    """weights [segments, rows, BLOCK] times vector [segments, 1, BLOCK], added up in runs."""
    vector = vector.to(tl.float32)
    if C.FP8_MAX != 0.0:
        scale, factor = scale_for(tl.max(tl.abs(vector), 2, keep_dims=True), C.FP8_MAX)
        vector = to_fp8(vector, factor, weights.dtype, C.FP8_MAX).to(tl.float32) * scale
    products = weights.to(tl.float32) * (vector * factors)
    return tl.sum(products.reshape(weights.shape[0], weights.shape[1], BLOCK // _RUN, _RUN), 3)


@triton.jit
def _add_up(sums):
    return tl.sum(sums.permute(1, 0, 2).reshape(sums.shape[1], sums.shape[0] * sums.shape[2]), 1)


@triton.jit
def _hidden_columns(x, w1, bias, w_scale, expert, first, n, k, factor, strides, C: tl.constexpr):
    """UP_N columns of one pair's hidden vector. `x` points to the token."""
    expert_stride, row_stride, part_rows, bias_strides, scale_strides = strides
    PARTS: tl.constexpr = 2 if C.GATED else 1
    lane = tl.arange(0, PARTS * C.UP_N)
    rows = (first + lane % C.UP_N) * C.ROW_STEP + lane // C.UP_N * part_rows
    exists = first + lane % C.UP_N < n
    starts = w1 + expert * expert_stride + rows.to(tl.int64)[None, :, None] * row_stride
    sums = _no_sums(C.UP_K, PARTS * C.UP_N)
    for first_segment in range(0, tl.cdiv(k, BLOCK), C.UP_K // BLOCK):
        segment = first_segment + tl.arange(0, C.UP_K // BLOCK)[:, None, None]
        ks = segment * BLOCK + tl.arange(0, BLOCK)[None, None, :]
        inside = exists[None, :, None] & (ks < k)
        weights = tl.load(starts + ks, inside, 0.0, eviction_policy="evict_first")
        scales = 1.0
        if w_scale is not None:
            blocks = w_scale + expert * scale_strides[0] + segment * scale_strides[2]
            blocks += (rows // BLOCK)[None, :, None] * scale_strides[1]
            scales = tl.load(blocks, exists[None, :, None] & (segment * BLOCK < k), 0.0)
        sums += _products(weights, tl.load(x + ks, ks < k, 0.0), scales, C)
    total = _add_up(sums) * factor
    if bias is not None:
        of_rows = bias + expert * bias_strides[0] + rows * bias_strides[1]
        total += tl.load(of_rows, exists, 0.0).to(tl.float32)
    if C.GATED:
        gate, up = total.reshape(2, C.UP_N).permute(1, 0).split()
        return activate_gated(gate, up, C)
    else:
        return activate(total, C)


@triton.jit
def _segments(w2, w_scale, routing, token, columns, first, n, k, strides, C: tl.constexpr):
    """Segments of the token's hidden vectors, laid end to end, and the weights that they meet."""
    ids, expert_map, router_weights, top_k, experts, global_experts = routing
    expert_stride, row_stride, _, scale_strides = strides
    segment = first + tl.arange(0, C.DOWN_K // BLOCK)[:, None, None]
    slot, block = segment // tl.cdiv(n, BLOCK), segment % tl.cdiv(n, BLOCK)
    pair, ns = token * top_k + slot, block * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    expert = experts_of(ids, expert_map, pair, slot < top_k, experts, global_experts).to(tl.int64)
    rows = columns.to(tl.int64)[None, :, None]
    inside = (expert >= 0) & (ns < n)
    cells = w2 + expert * expert_stride + rows * row_stride + ns
    weights = tl.load(cells, inside & (rows < k), 0.0, eviction_policy="evict_first")
    factors = tl.where(expert >= 0, 1.0, 0.0)
    if not C.WEIGH_INPUT:
        factors = tl.load(router_weights + pair, expert >= 0, 0.0).to(tl.float32)
    if w_scale is not None:
        blocks = w_scale + expert * scale_strides[0] + block * scale_strides[2]
        factors *= tl.load(blocks + tl.min(columns) // BLOCK * scale_strides[1], expert >= 0, 0.0)
    return weights, factors, pair * n + ns, inside


@triton.jit
def _output_columns(hidden, w2, bias, w_scale, counter, expected, routing, token, columns, sizes,
                    C: tl.constexpr):  # fmt: skip
    """DOWN_N columns of one token's output, once `counter` has reached `expected`."""
    ids, expert_map, router_weights, top_k, experts, global_experts = routing
    n, k, strides = sizes
    sums = _no_sums(C.DOWN_K, C.DOWN_N)
    STEP: tl.constexpr = C.DOWN_K // BLOCK
    if counter is not None:
        fetched = _segments(w2, w_scale, routing, token, columns, 0, n, k, strides, C)
        while tl.atomic_add(counter, 0, sem="acquire", scope="gpu") < expected:
            pass
        sums += _weigh(hidden, fetched, C)
    for first in range(0 if counter is None else STEP, top_k * tl.cdiv(n, BLOCK), STEP):
        segments = _segments(w2, w_scale, routing, token, columns, first, n, k, strides, C)
        sums += _weigh(hidden, segments, C)
    total = _add_up(sums)
    if bias is not None:
        for pair in range(token * top_k, (token + 1) * top_k):
            expert = experts_of(ids, expert_map, pair, True, experts, global_experts)
            of_columns = bias + expert.to(tl.int64) * strides[2][0] + columns * strides[2][1]
            values = tl.load(of_columns, (expert >= 0) & (columns < k), 0.0).to(tl.float32)
            if not C.WEIGH_INPUT:
                values *= tl.load(router_weights + pair, expert >= 0, 0.0).to(tl.float32)
            total += values
    return total


@triton.jit
def _weigh(hidden, segments, C: tl.constexpr):
    weights, factors, cells, inside = segments
    return _products(
        weights, tl.load(hidden + cells, inside, 0.0, cache_modifier=".cg"), factors, C
    )


@triton.jit(
    do_not_specialize=[
        "tokens", "top_k", "experts", "global_experts", "part_rows",
        "w1_scale_expert_stride", "w1_scale_row_stride", "w1_scale_k_stride",
        "w2_scale_expert_stride", "w2_scale_row_stride", "w2_scale_k_stride",
    ]
)  # fmt: skip
def tokenwise_moe(
    x, w1, w2, router_weights, ids, expert_map, w1_bias, w2_bias, w1_scale, w2_scale,
    hidden, out, counters, tokens, top_k, experts, global_experts, n, k, part_rows,
    x_stride, out_stride, w1_expert_stride, w1_row_stride, w2_expert_stride, w2_row_stride,
    w1_bias_expert_stride, w1_bias_stride, w2_bias_expert_stride, w2_bias_stride,
    w1_scale_expert_stride, w1_scale_row_stride, w1_scale_k_stride,
    w2_scale_expert_stride, w2_scale_row_stride, w2_scale_k_stride,
    PHASES: tl.constexpr, C: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """PHASES is "up", "down" or "both".

    With both in one launch, memory stays busy between them: a program of the second phase fetches
    its weights, and only then waits for its token's counter. It waits for programs with lower
    numbers alone, which the card has started before it. The last to leave clears the counter.
    """
    await_previous_kernel(DEPENDENT)
    per_pair, per_token = tl.cdiv(n, C.UP_N), tl.cdiv(k, C.DOWN_N)
    own = tl.program_id(0)
    if PHASES == "both":
        first_down = tokens * top_k * per_pair
        is_up = own < first_down
    else:
        first_down = 0
        is_up: tl.constexpr = PHASES == "up"  # type: ignore[no-redef]
    if is_up:
        pair, first = own // per_pair, own % per_pair * C.UP_N
        expert = experts_of(ids, expert_map, pair, True, experts, global_experts).to(tl.int64)
        if expert >= 0:
            factor = tl.load(router_weights + pair).to(tl.float32) if C.WEIGH_INPUT else 1.0
            values = _hidden_columns(
                x + (pair // top_k).to(tl.int64) * x_stride, w1, w1_bias, w1_scale,
                expert, first, n, k, factor,
                (
                    w1_expert_stride, w1_row_stride, part_rows,
                    (w1_bias_expert_stride, w1_bias_stride),
                    (w1_scale_expert_stride, w1_scale_row_stride, w1_scale_k_stride),
                ),
                C,
            )  # fmt: skip
            ns = first + tl.arange(0, C.UP_N)
            tl.store(hidden + pair * n + ns, narrow(values, hidden.dtype.element_ty), ns < n)
        if PHASES == "both":
            tl.debug_barrier()
            tl.atomic_add(counters + pair // top_k, 1, sem="release", scope="gpu")
    else:
        token = (own - first_down) // per_token
        columns = (own - first_down) % per_token * C.DOWN_N + tl.arange(0, C.DOWN_N)
        total = _output_columns(
            hidden, w2, w2_bias, w2_scale,
            counters + token if PHASES == "both" else None, top_k * per_pair,
            (ids, expert_map, router_weights, top_k, experts, global_experts), token, columns,
            (
                n, k,
                (
                    w2_expert_stride, w2_row_stride, (w2_bias_expert_stride, w2_bias_stride),
                    (w2_scale_expert_stride, w2_scale_row_stride, w2_scale_k_stride),
                ),
            ),
            C,
        )  # fmt: skip
        target = out + token.to(tl.int64) * out_stride + columns
        tl.store(target, narrow(total, out.dtype.element_ty), columns < k)
        if PHASES == "both":
            before = tl.atomic_add(counters + token, 1, sem="relaxed", scope="gpu")
            if before == top_k * per_pair + per_token - 1:
                tl.store(counters + token, 0)
