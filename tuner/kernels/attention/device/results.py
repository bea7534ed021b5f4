"""Writes a tile's result: directly, or by merging the partial results of its splits."""

# Tuples grow while the kernel compiles.
# mypy: disable-error-code=assignment

import triton
import triton.language as tl

from tuner.kernels.attention.device.memory import row_offsets, store_slice
from tuner.kernels.attention.device.softmax import LN_2, NO_PEAK, conclude

_NOTHING = tl.constexpr(float("-inf"))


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

    Everything else has finished, so many splits are loaded at once to save round trips, and each
    thread sums its own cells. The order is fixed: it does not matter which program came last.
    """
    columns = tl.arange(0, V_SPAN)[None, :]
    for row in tl.range(0, rows, MERGE_ROWS, num_stages=1):
        lanes = row + tl.arange(0, MERGE_ROWS)
        valid = lanes < rows
        cells, of_logs = partials + lanes[:, None] * V_SPAN + columns, partial_logs + lanes[:, None]
        peak = tl.full((MERGE_ROWS, 1), NO_PEAK, tl.float32)
        total = tl.zeros((MERGE_ROWS, 1), tl.float32)
        sums = tl.zeros((MERGE_ROWS, V_SPAN), tl.float32)
        for split in tl.range(0, splits, MERGE_SPLITS, num_stages=1):
            remaining = tl.where(valid, splits - split, 0)[:, None]
            logs, values, new_peak = (), (), peak
            for i in tl.static_range(MERGE_SPLITS):
                exists = i < remaining
                written = exists if V_DIM == V_SPAN else exists & (columns < V_DIM)
                logs += (tl.load(of_logs + i * BLOCK_M, exists, _NOTHING, cache_modifier=".cg"),)
                values += (tl.load(cells + i * BLOCK_M * V_SPAN, written, 0, cache_modifier=".cg"),)
                new_peak = tl.maximum(new_peak, logs[i])
            shrink = tl.exp2(peak - new_peak)
            peak, total, sums = new_peak, total * shrink, sums * shrink
            for i in tl.static_range(MERGE_SPLITS):
                weight = tl.exp2(logs[i] - peak)
                total += weight
                sums += values[i] * weight
            cells += MERGE_SPLITS * BLOCK_M * V_SPAN
            of_logs += MERGE_SPLITS * BLOCK_M
        peak, total = tl.reshape(peak, (MERGE_ROWS,)), tl.reshape(total, (MERGE_ROWS,))
        packed = first_row + lanes
        factor = finish_rows(results, sinks, packed, valid, q_start, kv_head, peak, total, GROUP)
        sums *= (factor * v_scale)[:, None]
        store_rows(results, packed, valid, q_start, kv_head, sums, 0, GROUP, V_DIM)
