"""The attention kernel that runs on every target, and on the interpreter."""

import triton
import triton.language as tl

from tuner.kernels.attention.device.memory import (
    descale,
    find_pages,
    inside,
    key_offsets,
    load_slice,
    row_offsets,
    store_slice,
)
from tuner.kernels.attention.device.results import finish_rows, merge, store_rows
from tuner.kernels.attention.device.schedule import key_range, lengths, locate
from tuner.kernels.attention.device.softmax import LOG2_E, NO_PEAK, advance, conclude, hide, logits
from tuner.kernels.runtime.device import arrives_last, await_previous_kernel, dot, narrow

# What changes from call to call, or between models that can share a binary.
VARYING = [
    "seqs", "kv_heads", "most_splits", "slots", "reach", "left", "right", "lse_stride",
    "table_seq_stride", "slopes_seq_stride", "q_token_units", "q_head_units", "out_token_units",
    "out_head_units", "k_head_units", "v_head_units",
]  # fmt: skip


@triton.jit(do_not_specialize=VARYING)
def attend(
    q, k, v, out, lse, cu_q, cu_k, used_k, table, sinks, slopes, q_descale, k_descale, v_descale,
    partials, partial_logs, counters,
    seqs, kv_heads, programs, most_splits, slots, reach, left, right, scale, softcap,
    q_token_units, q_head_units, q_dim_stride, out_token_units, out_head_units, out_dim_stride,
    k_head_units, k_dim_stride, v_head_units, v_dim_stride,
    lse_stride, table_seq_stride, table_page_stride, slopes_seq_stride, slopes_head_stride,
    q_descale_seq_stride, q_descale_head_stride, k_descale_seq_stride, k_descale_head_stride,
    v_descale_seq_stride, v_descale_head_stride,
    K_PAGE_STRIDE: tl.constexpr, K_SLOT_STRIDE: tl.constexpr,
    V_PAGE_STRIDE: tl.constexpr, V_SLOT_STRIDE: tl.constexpr, UNIT: tl.constexpr,
    GROUP: tl.constexpr, PAGE: tl.constexpr, KEY_ALIGNMENT: tl.constexpr,
    K_DIM: tl.constexpr, K_MAIN: tl.constexpr, K_REST: tl.constexpr,
    V_DIM: tl.constexpr, V_MAIN: tl.constexpr, V_REST: tl.constexpr, V_SPAN: tl.constexpr,
    V_IN_K: tl.constexpr, PLAIN_SCORES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_SEQS: tl.constexpr, TAKES: tl.constexpr,
    MERGE_ROWS: tl.constexpr, MERGE_SPLITS: tl.constexpr, LATE_TOTAL: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    """One program for each item and KV head. Heads run side by side, because they share pages.

    Triton sees alignment only in multiples of 16, which 72 is not, so some strides count UNITs.
    The cache's strides are constants, which makes an address one instruction in place of seven.

    V_IN_K says that the values are the keys' main slice, as in MLA. LATE_TOTAL sums the weights
    across threads only after the loop, which spares a short tile its barriers.
    """
    await_previous_kernel(DEPENDENT)
    dtype: tl.constexpr = out.dtype.element_ty
    SPLIT: tl.constexpr = partials is not None
    item, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    batch = (cu_q, cu_k, used_k, seqs)
    seq, rank, splits, slot = locate(
        batch, item, tl.arange(0, BLOCK_SEQS), programs, most_splits, reach, TAKES,
        GROUP, BLOCK_M, SPLIT, 0,
    )  # fmt: skip
    if splits == 0:
        return
    q_start, q_len, k_start, k_len = lengths(batch, seq)
    # Under a causal mask the last tile reads most keys, so it goes first.
    tile, split = (rank // splits, rank % splits) if SPLIT else (rank, 0)
    first_row = ((q_len * GROUP - 1) // BLOCK_M - tile) * BLOCK_M
    row_count = tl.minimum(q_len * GROUP - first_row, BLOCK_M)
    low, end, common_low, common_high = key_range(
        first_row, row_count, q_len, k_len, left, right, GROUP
    )
    start = low // KEY_ALIGNMENT * KEY_ALIGNMENT
    if SPLIT:
        blocks = tl.cdiv(end - start, BLOCK_N)
        end = tl.minimum(start + blocks * (split + 1) // splits * BLOCK_N, end)
        start += blocks * split // splits * BLOCK_N

    lanes = tl.arange(0, BLOCK_N)
    k += kv_head.to(tl.int64) * k_head_units * UNIT
    v += kv_head.to(tl.int64) * v_head_units * UNIT
    if PAGE:
        table += seq.to(tl.int64) * table_seq_stride
        pages = find_pages(table, table_page_stride, start, lanes, end, PAGE)
    else:
        k += k_start.to(tl.int64) * K_SLOT_STRIDE
        v += k_start.to(tl.int64) * V_SLOT_STRIDE
        pages = 0

    rows, valid = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_M) < row_count
    positions = k_len - q_len + rows // GROUP
    of_q = row_offsets(rows, q_start, kv_head, q_token_units, q_head_units, GROUP) * UNIT
    q_main = load_slice(q, of_q, valid, q_dim_stride, dtype, 0, K_MAIN, K_DIM)
    if K_REST:
        q_rest = load_slice(q, of_q, valid, q_dim_stride, dtype, K_MAIN, K_REST, K_DIM)
    scale *= LOG2_E * descale(q_descale, seq, kv_head, q_descale_seq_stride, q_descale_head_stride)
    scale *= descale(k_descale, seq, kv_head, k_descale_seq_stride, k_descale_head_stride)
    v_scale = descale(v_descale, seq, kv_head, v_descale_seq_stride, v_descale_head_stride)
    if slopes is not None:
        of_slopes = seq * slopes_seq_stride + (kv_head * GROUP + rows % GROUP) * slopes_head_stride
        slopes = tl.load(slopes + of_slopes).to(tl.float32) * LOG2_E

    peak = tl.full((BLOCK_M,), NO_PEAK, tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_N) if LATE_TOTAL else (BLOCK_M,), tl.float32)
    main = tl.zeros((BLOCK_M, V_MAIN), tl.float32)
    if V_REST:
        rest = tl.zeros((BLOCK_M, V_REST), tl.float32)
    for first in range(start, end, BLOCK_N):
        read = inside(lanes, low - first, end - first, left)
        of_k = key_offsets(pages, first, lanes, K_PAGE_STRIDE, K_SLOT_STRIDE, PAGE)
        of_v = key_offsets(pages, first, lanes, V_PAGE_STRIDE, V_SLOT_STRIDE, PAGE)
        if PAGE:
            # Looked up in the step that uses them, pages would take half the pipeline's stages.
            pages = find_pages(table, table_page_stride, first + BLOCK_N, lanes, end, PAGE)
        k_main = load_slice(k, of_k, read, k_dim_stride, dtype, 0, K_MAIN, K_DIM)
        scores = dot(q_main, k_main.T, None)
        if K_REST:
            k_rest = load_slice(k, of_k, read, k_dim_stride, dtype, K_MAIN, K_REST, K_DIM)
            scores = dot(q_rest, k_rest.T, scores)
        if not PLAIN_SCORES:
            scores = logits(scores, scale, softcap, slopes, positions, first + lanes)
        if (first < common_low) | (first + BLOCK_N > common_high):
            scores = hide(scores, positions, first, lanes, k_len, left, right)
        weights, peak, shrink = advance(scores, scale if PLAIN_SCORES else 1.0, peak)
        if LATE_TOTAL:
            total = total * shrink[:, None] + weights
        else:
            total = total * shrink + tl.sum(weights, 1)
        weights = narrow(weights, dtype)
        main *= shrink[:, None]
        if V_REST:
            rest *= shrink[:, None]
        if V_IN_K:
            v_main = k_main
        else:
            v_main = load_slice(v, of_v, read, v_dim_stride, dtype, 0, V_MAIN, V_DIM)
        main = dot(weights, v_main, main)
        if V_REST:
            v_rest = load_slice(v, of_v, read, v_dim_stride, dtype, V_MAIN, V_REST, V_DIM)
            rest = dot(weights, v_rest, rest)
    if LATE_TOTAL:
        total = tl.sum(total, 1)

    out_strides = out_token_units.to(tl.int64) * UNIT, out_head_units.to(tl.int64) * UNIT
    results = (out, out_strides[0], out_strides[1], out_dim_stride, lse, lse_stride)
    if SPLIT:
        if splits > 1:
            slot += kv_head * slots
            places = slot * BLOCK_M + tl.arange(0, BLOCK_M)
            share, log_total = conclude(peak, total, None, None, None)
            tl.store(partial_logs + places, log_total, valid)
            store_slice(partials, places * V_SPAN, valid, 1, main * share[:, None], 0, V_DIM)
            if V_REST:
                tail = rest * share[:, None]
                store_slice(partials, places * V_SPAN, valid, 1, tail, V_MAIN, V_DIM)
            slot -= split
            # A split tile has two slots or more, so half as many counters do.
            if arrives_last(counters + slot // 2, splits):
                merge(
                    results, sinks, partials + slot * (BLOCK_M * V_SPAN),
                    partial_logs + slot * BLOCK_M, splits, first_row, row_count, q_start, kv_head,
                    v_scale, tl.arange(0, MERGE_ROWS), tl.arange(0, V_SPAN), GROUP, BLOCK_M, V_DIM,
                    MERGE_SPLITS,
                )  # fmt: skip
            return
    factor = finish_rows(results, sinks, rows, valid, q_start, kv_head, peak, total, GROUP)
    factor = (factor * v_scale)[:, None]
    store_rows(results, rows, valid, q_start, kv_head, main * factor, 0, GROUP, V_DIM)
    if V_REST:
        store_rows(results, rows, valid, q_start, kv_head, rest * factor, V_MAIN, GROUP, V_DIM)
