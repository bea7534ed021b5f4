"""Writes a tile's result: directly, or by merging the partial results of its splits."""

# Tuples grow while the kernel compiles.
# mypy: disable-error-code=assignment

import triton
import triton.language as tl

from tuner.kernels.attention.device.memory import cells, row_offsets, store_slice
from tuner.kernels.attention.device.softmax import LN_2, NO_PEAK, conclude
from tuner.kernels.runtime.device import narrow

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
    first_lanes, columns,
    GROUP: tl.constexpr, BLOCK_M: tl.constexpr, V_DIM: tl.constexpr, MERGE_SPLITS: tl.constexpr,
):  # fmt: skip
    """`partials` is [splits, BLOCK_M, V_SPAN], normalized, and `partial_logs` [splits, BLOCK_M].

    `first_lanes` and `columns` count the rows and columns that are merged at once.

    Everything else has finished, so many splits are loaded at once to save round trips, and each
    thread sums its own cells. The order is fixed: it does not matter which program came last.
    """
    V_SPAN: tl.constexpr = columns.shape[0]
    for row in tl.range(0, rows, first_lanes.shape[0], num_stages=1):
        lanes = row + first_lanes
        valid = lanes < rows
        places = lanes[:, None] * V_SPAN + columns[None, :]
        parts, of_logs = partials + places, partial_logs + lanes[:, None]
        total, sums = (lanes[:, None] * 0).to(tl.float32), (places * 0).to(tl.float32)
        peak = total + NO_PEAK
        for split in tl.range(0, splits, MERGE_SPLITS, num_stages=1):
            remaining = tl.where(valid, splits - split, 0)[:, None]
            logs, values, new_peak = (), (), peak
            for i in tl.static_range(MERGE_SPLITS):
                exists = i < remaining
                written = exists if V_DIM == V_SPAN else exists & (columns[None, :] < V_DIM)
                logs += (tl.load(of_logs + i * BLOCK_M, exists, _NOTHING, cache_modifier=".cg"),)
                values += (tl.load(parts + i * BLOCK_M * V_SPAN, written, 0, cache_modifier=".cg"),)
                new_peak = tl.maximum(new_peak, logs[i])
            shrink = tl.exp2(peak - new_peak)
            peak, total, sums = new_peak, total * shrink, sums * shrink
            for i in tl.static_range(MERGE_SPLITS):
                weight = tl.exp2(logs[i] - peak)
                total += weight
                sums += values[i] * weight
            parts += MERGE_SPLITS * BLOCK_M * V_SPAN
            of_logs += MERGE_SPLITS * BLOCK_M
        peak, total = tl.max(peak, 1), tl.sum(total, 1)
        packed = first_row + lanes
        factor = finish_rows(results, sinks, packed, valid, q_start, kv_head, peak, total, GROUP)
        sums *= (factor * v_scale)[:, None]
        offsets = row_offsets(packed, q_start, kv_head, results[1], results[2], GROUP)
        pointers, mask = cells(results[0], offsets, valid, columns, results[3], V_SPAN, V_DIM)
        tl.store(pointers, narrow(sums, results[0].dtype.element_ty), mask)
