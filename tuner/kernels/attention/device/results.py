"""Writes a tile's result: directly, or by merging the partial results of its splits."""

import triton
import triton.language as tl

from tuner.kernels.attention.device.memory import row_offsets, store_slice
from tuner.kernels.attention.device.softmax import LN_2, NO_PEAK, conclude


@triton.jit
def finish_rows(results, sinks, rows, valid, q_start, kv_head, peak, total, GROUP: tl.constexpr):
    """Store the rows' log-sum-exp, and return the factor for their sums of values."""
    lse, lse_stride = results[4], results[5]
    factor, log_total = conclude(peak, total, sinks, kv_head * GROUP + rows % GROUP, valid)
    if lse is not None:
        offsets = row_offsets(rows, q_start, kv_head, 1, lse_stride, GROUP)
        tl.store(lse + offsets, log_total * LN_2, valid)
    return factor


@triton.jit
def store_rows(
    results, rows, valid, q_start, kv_head, values,
    START: tl.constexpr, GROUP: tl.constexpr, V_DIM: tl.constexpr,
):  # fmt: skip
    offsets = row_offsets(rows, q_start, kv_head, results[1], results[2], GROUP)
    store_slice(results[0], offsets, valid, results[3], values, START, V_DIM)


@triton.jit
def merge(
    results, sinks, partials, partial_logs, splits, first_row, rows, q_start, kv_head, v_scale,
    GROUP: tl.constexpr, BLOCK_M: tl.constexpr, V_DIM: tl.constexpr, V_SPAN: tl.constexpr,
    MERGE_ROWS: tl.constexpr, MERGE_SPLITS: tl.constexpr,
):  # fmt: skip
    """`partials` is [splits, BLOCK_M, V_SPAN], normalized, and `partial_logs` [splits, BLOCK_M].

    Everything else has finished, so many splits are loaded at once to save round trips. The order
    of the sum is fixed: the result does not depend on which program came last.
    """
    columns = tl.arange(0, V_SPAN)[None, None, :]
    for row in tl.range(0, rows, MERGE_ROWS, num_stages=1):
        lanes = row + tl.arange(0, MERGE_ROWS)
        valid = lanes < rows
        peak = tl.full((MERGE_ROWS,), NO_PEAK, tl.float32)
        total = tl.zeros((MERGE_ROWS,), tl.float32)
        sums = tl.zeros((MERGE_ROWS, V_SPAN), tl.float32)
        for split in tl.range(0, splits, MERGE_SPLITS, num_stages=1):
            each = split + tl.arange(0, MERGE_SPLITS)[:, None]
            places, present = each * BLOCK_M + lanes[None, :], (each < splits) & valid[None, :]
            written = present[:, :, None] & (columns < V_DIM)
            parts = partials + places[:, :, None] * V_SPAN + columns
            values = tl.load(parts, written, 0.0, cache_modifier=".cg")
            logs = tl.load(partial_logs + places, present, float("-inf"), cache_modifier=".cg")
            new_peak = tl.maximum(peak, tl.max(logs, 0))
            weights, shrink = tl.exp2(logs - new_peak[None, :]), tl.exp2(peak - new_peak)
            sums = sums * shrink[:, None] + tl.sum(values * weights[:, :, None], 0)
            peak, total = new_peak, total * shrink + tl.sum(weights, 0)
        packed = first_row + lanes
        factor = finish_rows(results, sinks, packed, valid, q_start, kv_head, peak, total, GROUP)
        sums *= (factor * v_scale)[:, None]
        store_rows(results, packed, valid, q_start, kv_head, sums, 0, GROUP, V_DIM)
