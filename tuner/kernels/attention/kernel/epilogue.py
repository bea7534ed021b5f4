"""Writes a tile's result: directly, or by reducing the partial results of split-KV.

`outputs` is (out, its strides by token, head and column, lse, its stride by head).
"""

# Tuples grow while the kernel compiles.
# mypy: disable-error-code=assignment

import triton
import triton.language as tl

from tuner.kernels.attention.kernel.memory import row_offsets, slice_pointers, store_slice
from tuner.kernels.attention.kernel.softmax import INITIAL_MAX, LN_2, normalizer
from tuner.kernels.runtime.device import narrow

_MINUS_INF = tl.constexpr(float("-inf"))


@triton.jit
def finish_rows(outputs, sinks, rows, valid, q_start, kv_head, row_max, row_sum, C: tl.constexpr):
    """Store the rows' log-sum-exp, and return the factor that normalizes their accumulator."""
    lse, lse_stride = outputs[4], outputs[5]
    factor, row_lse = normalizer(row_max, row_sum, sinks, kv_head * C.GROUP + rows % C.GROUP, valid)
    if lse is not None:
        offsets = row_offsets(rows, q_start, kv_head, 1, lse_stride, C.GROUP)
        tl.store(lse + offsets, row_lse * LN_2, valid)
    return factor


@triton.jit
def store_rows(
    outputs, rows, valid, q_start, kv_head, values, START: tl.constexpr, C: tl.constexpr
):
    offsets = row_offsets(rows, q_start, kv_head, outputs[1], outputs[2], C.GROUP)
    store_slice(outputs[0], offsets, valid, outputs[3], values, START, C.V_DIM)


@triton.jit
def merge_splits(
    outputs, sinks, partials, partial_lse, splits, first_row, row_count, q_start, kv_head, v_scale,
    merge_rows, columns, ROWS: tl.constexpr, C: tl.constexpr, part=0, parts=1,
):  # fmt: skip
    """`partials` is [splits, ROWS, V_SPAN], normalized, and `partial_lse` [splits, ROWS].

    `merge_rows` and `columns` are the ranges 0..MERGE_ROWS and 0..V_SPAN, in the caller's layout.
    Of `parts` programs that share the rows, this is number `part`.

    Nothing else is left to hide latency, so MERGE_SPLITS are loaded at once and each thread sums
    its own elements. The order is fixed: it does not matter which program arrived last.
    """
    for row in tl.range(part * C.MERGE_ROWS, row_count, parts * C.MERGE_ROWS, num_stages=1):
        offs_m = row + merge_rows
        valid = offs_m < row_count
        elements = offs_m[:, None] * C.V_SPAN + columns[None, :]
        acc_ptrs, lse_ptrs = partials + elements, partial_lse + offs_m[:, None]
        row_sum, acc = (offs_m[:, None] * 0).to(tl.float32), (elements * 0).to(tl.float32)
        row_max = row_sum + INITIAL_MAX
        for split in tl.range(0, splits, C.MERGE_SPLITS, num_stages=1):
            remaining = tl.where(valid, splits - split, 0)[:, None]
            lses, values, new_max = (), (), row_max
            for i in tl.static_range(C.MERGE_SPLITS):
                exists = i < remaining
                written = exists if C.V_DIM == C.V_SPAN else exists & (columns[None, :] < C.V_DIM)
                lses += (tl.load(lse_ptrs + i * ROWS, exists, _MINUS_INF, cache_modifier=".cg"),)
                values += (
                    tl.load(acc_ptrs + i * ROWS * C.V_SPAN, written, 0, cache_modifier=".cg"),
                )
                new_max = tl.maximum(new_max, lses[i])
            alpha = tl.exp2(row_max - new_max)
            row_max, row_sum, acc = new_max, row_sum * alpha, acc * alpha
            for i in tl.static_range(C.MERGE_SPLITS):
                weight = tl.exp2(lses[i] - row_max)
                row_sum += weight
                acc += values[i] * weight
            acc_ptrs += C.MERGE_SPLITS * ROWS * C.V_SPAN
            lse_ptrs += C.MERGE_SPLITS * ROWS
        row_max, row_sum = tl.max(row_max, 1), tl.sum(row_sum, 1)
        rows = first_row + offs_m
        factor = finish_rows(outputs, sinks, rows, valid, q_start, kv_head, row_max, row_sum, C)
        acc *= (factor * v_scale)[:, None]
        offsets = row_offsets(rows, q_start, kv_head, outputs[1], outputs[2], C.GROUP)
        pointers, mask = slice_pointers(
            outputs[0], offsets, valid, columns, outputs[3], C.V_SPAN, C.V_DIM
        )
        tl.store(pointers, narrow(acc, outputs[0].dtype.element_ty), mask)
