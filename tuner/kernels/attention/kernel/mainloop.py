"""The portable kernel's loop over blocks of keys.

A head is a tuple of one or two slices. `queries` is (q, its rows' offsets, which rows exist, its
stride by column), `cache` is (k, v, their strides by column, the sequence's block table, its
stride), and `scoring` is (scale, softcap, slopes, the rows' positions, k_len, left, right).
"""

# Tuples grow while the kernel compiles.
# mypy: disable-error-code=assignment

import triton
import triton.language as tl

from tuner.kernels.attention.kernel.memory import (
    in_bounds,
    key_offsets,
    load_columns,
    load_pages,
    load_slice,
)
from tuner.kernels.attention.kernel.softmax import (
    INITIAL_MAX,
    adjust_scores,
    apply_mask,
    apply_mask_in_ptx,
    softmax_step,
)
from tuner.kernels.runtime.device import dot, narrow

_MAX_SUM = tl.constexpr(2.0**80)


@triton.jit
def attend(q, queries, cache, scoring, span, pages, head_dim, dtype: tl.constexpr, C: tl.constexpr):
    """The rows' accumulator, maximum and sum. `pages` are the first block's, or None.

    `span` is (start, low, end, common_low, common_high): blocks begin at `start`, and the others
    are as in `key_range`.
    """
    start, _low, end, common_low, common_high = span
    row_max = tl.full((C.BLOCK_M,), INITIAL_MAX, tl.float32)
    row_sum = tl.zeros((C.BLOCK_M, C.BLOCK_N) if C.DEFER_ROW_SUM else (C.BLOCK_M,), tl.float32)
    acc = (tl.zeros((C.BLOCK_M, C.V_MAIN), tl.float32),)
    if C.V_REST:
        acc += (tl.zeros((C.BLOCK_M, C.V_REST), tl.float32),)
    state = (acc, row_max, row_sum)
    given = (q, queries, cache, scoring, span, head_dim)
    gap = None
    if C.PEEL:
        inner = start
        if scoring[5] is not None:
            edge = tl.maximum(tl.minimum(common_low, end) - start, 0)
            inner += tl.cdiv(edge, C.BLOCK_N) * C.BLOCK_N
            pages = None
        whole = tl.maximum(tl.minimum(common_high, end) - inner, 0) // C.BLOCK_N * C.BLOCK_N
        if C.FIXED_MAX:
            fixed = (acc, tl.zeros_like(row_max), row_sum)
            fixed, _ = _loop(fixed, given, inner, inner + whole, None, pages, False, dtype, C)
            pages = None  # which block comes next depends on the check
            if _in_range(fixed, C):
                state = fixed
            else:
                whole = 0  # the masked loop takes these keys too
        else:
            state, after = _loop(state, given, inner, inner + whole, None, pages, False, dtype, C)
            if pages is not None:
                pages = after
        if scoring[5] is None:
            start += whole
        else:  # both edges of a window share a loop, since each loop must fill its pipeline
            gap, end = (inner, whole), end - whole
    state, _ = _loop(state, given, start, end, gap, pages, True, dtype, C)
    acc, row_max, row_sum = state
    return acc, row_max, tl.sum(row_sum, 1) if C.DEFER_ROW_SUM else row_sum


@triton.jit
def _in_range(state, C: tl.constexpr):
    """Whether sums of 2^score, with no maximum subtracted, are as good as an online softmax's.

    bf16 has fp32's exponents, so only overflow and underflow can differ. A term that overflowed
    leaves inf or NaN. One that underflowed is less than 2^-46 of a sum in this range.
    """
    acc, _row_max, row_sum = state
    if C.DEFER_ROW_SUM:
        row_sum = tl.sum(row_sum, 1)
    norm = tl.sum(tl.abs(acc[0]), 1)
    if C.V_REST:
        norm += tl.sum(tl.abs(acc[1]), 1)
    fits = (row_sum < _MAX_SUM) & (row_sum > 1 / _MAX_SUM)
    fits &= (norm < _MAX_SUM) & (norm > 1 / _MAX_SUM)
    return tl.min(fits.to(tl.int32)) != 0


@triton.jit
def _loop(
    state, given, start, stop, gap, pages,
    MASKED: tl.constexpr, dtype: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """Without MASKED, every row must see every key from `start` to `stop`.

    A `gap` is (a key, how many to skip from there on). `stop` does not count the skipped ones.
    """
    acc, row_max, row_sum = state
    q, queries, cache, scoring, span, head_dim = given
    k, v, k_dim_stride, v_dim_stride, table, table_stride = cache
    scale, softcap, slopes, positions, k_len, left, right = scoring
    _start, low, end, common_low, common_high = span
    offs_n = tl.arange(0, C.BLOCK_N)
    if pages is None:
        pages = load_pages(table, table_stride, _skip(start, gap), offs_n, end, C) if C.PAGE else 0
    for step in range(start, stop, C.BLOCK_N):
        first = _skip(step, gap)
        if MASKED:
            mask_n = in_bounds(offs_n, low - first, end - first, left)
        else:
            mask_n = tl.full((C.BLOCK_N,), True, tl.int1)
        block = (pages, first, offs_n)
        k_offsets = key_offsets(*block, C.K_PAGE_STRIDE, C.K_SLOT_STRIDE, C.PAGE, C.KEY_UNIT)
        v_offsets = key_offsets(*block, C.V_PAGE_STRIDE, C.V_SLOT_STRIDE, C.PAGE, C.KEY_UNIT)
        if C.PAGE:
            # Prefetched: a load that others depend on would take half the pipeline's stages.
            pages = load_pages(table, table_stride, _skip(step + C.BLOCK_N, gap), offs_n, end, C)
        keys = (k, k_offsets, mask_n, k_dim_stride)
        if C.BLOCK_D:
            scores = _blocked_scores(queries, keys, head_dim, dtype, C)
        else:
            scores, k_main = _scores(q, keys, dtype, C)
        if not C.PLAIN_SCORES:
            scores = adjust_scores(scores, scale, softcap, slopes, positions, first + offs_n)
        if MASKED and C.PTX_MASK:
            scores = apply_mask_in_ptx(scores, positions, first, offs_n, k_len, left, right)
        elif MASKED:
            if C.ALWAYS_MASK or (first < common_low) | (first + C.BLOCK_N > common_high):
                scores = apply_mask(scores, positions, first, offs_n, k_len, left, right)
        factor = scale if C.PLAIN_SCORES else 1.0
        if C.FIXED_MAX and not MASKED:
            probs, alpha = tl.exp2(scores * factor), tl.full((C.BLOCK_M,), 1.0, tl.float32)
        else:
            probs, row_max, alpha = softmax_step(scores, factor, row_max)
        if C.DEFER_ROW_SUM:
            row_sum = row_sum * alpha[:, None] + probs
        else:
            row_sum = row_sum * alpha + tl.sum(probs, 1)
        probs = narrow(probs, dtype)
        if MASKED or not C.FIXED_MAX:
            acc = [part * alpha[:, None] for part in acc]
        values = (v, v_offsets, mask_n, v_dim_stride)
        v_main = k_main if C.V_IN_K else load_slice(*values, dtype, 0, C.V_MAIN, C.V_DIM)
        main = _dot(probs, v_main, acc[0], C)
        if C.V_REST:
            v_rest = load_slice(*values, dtype, C.V_MAIN, C.V_REST, C.V_DIM)
            acc = (main, _dot(probs, v_rest, acc[1], C))
        else:
            acc = (main,)
    return (acc, row_max, row_sum), pages


@triton.jit
def _skip(key, gap):
    return key if gap is None else tl.where(key < gap[0], key, key + gap[1])


@triton.jit
def _dot(a, b, acc, C: tl.constexpr):
    """With SWAP, the keys and values are the first operand, which the matrix unit wants tall."""
    if not C.SWAP:
        return dot(a, b, acc)
    elif acc is None:
        return dot(b.T, a.T, None).T
    else:
        return dot(b.T, a.T, acc.T).T


@triton.jit
def _scores(q, keys, dtype: tl.constexpr, C: tl.constexpr):
    """Q·K, and the keys' main slice."""
    k_main = load_slice(*keys, dtype, 0, C.K_MAIN, C.K_DIM)
    scores = _dot(q[0], k_main.T, None, C)
    if C.K_REST:
        k_rest = load_slice(*keys, dtype, C.K_MAIN, C.K_REST, C.K_DIM)
        if C.V_IN_K:
            # Warps divide a dot that feeds another by rows alone, and repeat it if those are few.
            # Triton would fold a plain sum into the dot.
            scores = tl.fma(_dot(q[1], k_rest.T, None, C), 1.0, scores)
        else:
            scores = _dot(q[1], k_rest.T, scores, C)
    return scores, k_main


@triton.jit
def _part_at(parts, column, C: tl.constexpr):
    """The part of the queries that has this column, addressed as if it had all."""
    main, rest, in_main = parts[0], parts[1], column < C.K_MAIN
    offsets = tl.where(in_main, main[1], rest[1] - C.K_MAIN * rest[3])
    base, stride = tl.where(in_main, main[0], rest[0]), tl.where(in_main, main[3], rest[3])
    return base, offsets, main[2], stride


@triton.jit
def _blocked_scores(queries, keys, head_dim, dtype: tl.constexpr, C: tl.constexpr):
    """Q·K as a GEMM's main loop over the head, which loads the queries again from the cache.

    `head_dim` is no constant, or LLVM would unroll the loop and hold all its addresses at once.
    """
    END: tl.constexpr = (C.K_DIM + C.BLOCK_D - 1) // C.BLOCK_D * C.BLOCK_D
    scores = tl.zeros((C.BLOCK_M, C.BLOCK_N), tl.float32)
    for first in range(0, head_dim, C.BLOCK_D):
        columns = tl.multiple_of(first, C.BLOCK_D) + tl.arange(0, C.BLOCK_D)
        if len(queries) == 2:  # those of q_v and of q
            q_block = load_columns(*_part_at(queries, first, C), dtype, columns, END, C.K_DIM)
        else:
            q_block = load_columns(*queries, dtype, columns, END, C.K_DIM)
        k_block = load_columns(*keys, dtype, columns, END, C.K_DIM)
        scores = _dot(q_block, k_block.T, scores, C)
    return scores
