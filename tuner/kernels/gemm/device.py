"""out = x @ w.T + bias, for x [m, k] and w [n, k].

`m` is never specialized on, so that every size in a bucket runs the same binary.
"""

import triton
import triton.language as tl

from tuner.kernels.fp8.device import BLOCK
from tuner.kernels.runtime.device import arrives_last, await_previous_kernel, dot, narrow

# Row tiles that run side by side, so that they find each other's columns of w in L2.
GROUP_M = tl.constexpr(8)


@triton.jit
def _locate(tile, m, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """The first row and column of a tile."""
    group_size = GROUP_M * tl.cdiv(n, BLOCK_N)
    first = tile // group_size * GROUP_M
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - first, GROUP_M)
    within = tile % group_size
    return (first + within % height) * BLOCK_M, within // height * BLOCK_N


@triton.jit(do_not_specialize=["m", "x_scale_k_stride", "w_scale_row_stride"])
def tiled_gemm(
    x, w, bias, out, x_scale, w_scale, partials, counters,
    m, n, k, x_scale_row_stride, x_scale_k_stride, w_scale_row_stride, w_scale_k_stride,
    x_row_stride, x_k_stride, w_row_stride, w_k_stride, bias_stride, out_row_stride, out_n_stride,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPLIT_K: tl.constexpr,
    SWAP: tl.constexpr, TMA: tl.constexpr, EVEN_K: tl.constexpr, OFFSET: tl.constexpr,
    BLOCK_SCALED: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """One program for each tile and slice of k.

    SWAP computes the transposed tile. The matrix unit wants a tall first operand, which a few
    rows of x cannot be. With SPLIT_K, the last slice to finish adds up all of them in a fixed
    order, so the result does not depend on which that was. OFFSET is the width of offsets in bits.

    fp8 products are added to the total step by step, outside the matrix unit, which keeps too few
    bits for a long sum. BLOCK_SCALED tiles must lie within one block of scales.
    """
    await_previous_kernel(DEPENDENT)
    offset: tl.constexpr = tl.int64 if OFFSET == 64 else tl.int32
    tile, split = tl.program_id(0) // SPLIT_K, tl.program_id(0) % SPLIT_K
    first_row, first_column = _locate(tile, m, n, BLOCK_M, BLOCK_N)
    rows = (first_row + tl.arange(0, BLOCK_M)).to(offset)
    columns = (first_column + tl.arange(0, BLOCK_N)).to(offset)
    steps = tl.cdiv(k, BLOCK_K)
    start, end = split * steps // SPLIT_K * BLOCK_K, (split + 1) * steps // SPLIT_K * BLOCK_K

    total = tl.zeros((BLOCK_N, BLOCK_M) if SWAP else (BLOCK_M, BLOCK_N), tl.float32)
    for first_k in range(start, end, BLOCK_K):
        if TMA:
            w_tile = w.load([first_column, first_k])
            x_tile = x.load([first_row, first_k])
        else:
            ks = (tl.multiple_of(first_k, BLOCK_K) + tl.arange(0, BLOCK_K)).to(offset)[None, :]
            x_inside, w_inside = rows[:, None] < m, columns[:, None] < n
            if not EVEN_K:
                x_inside, w_inside = x_inside & (ks < k), w_inside & (ks < k)
            w_tile = tl.load(w + columns[:, None] * w_row_stride + ks * w_k_stride, w_inside, 0.0)
            x_tile = tl.load(x + rows[:, None] * x_row_stride + ks * x_k_stride, x_inside, 0.0)
        before = total if w_scale is None else tl.zeros_like(total)
        product = dot(w_tile, x_tile.T, before) if SWAP else dot(x_tile, w_tile.T, before)
        if w_scale is None:
            total = product
        elif BLOCK_SCALED:
            block = first_k // BLOCK
            of_x = x_scale + rows * x_scale_row_stride + block * x_scale_k_stride
            of_w = w_scale + first_column // BLOCK * w_scale_row_stride + block * w_scale_k_stride
            scale = tl.load(of_x, rows < m, 0.0) * tl.load(of_w)
            total += product * (scale[None, :] if SWAP else scale[:, None])
        else:
            total += product
    if SWAP:
        total = total.T

    finishes = True
    if SPLIT_K > 1:
        area: tl.constexpr = BLOCK_M * BLOCK_N
        cells = tl.arange(0, BLOCK_M)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        slices = partials + tile * (SPLIT_K * area) + cells
        tl.store(slices + split * area, total, rows[:, None] < m)
        finishes = arrives_last(counters + tile, SPLIT_K)
    if finishes:
        if SPLIT_K > 1:
            total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for each in tl.static_range(SPLIT_K):
                total += tl.load(slices + each * area, rows[:, None] < m, 0.0, cache_modifier=".cg")
        if w_scale is not None and not BLOCK_SCALED:
            total *= tl.load(x_scale + rows * x_scale_row_stride, rows < m, 0.0)[:, None]
            total *= tl.load(w_scale + columns * w_scale_row_stride, columns < n, 0.0)[None, :]
        if bias is not None:
            total += tl.load(bias + columns * bias_stride, columns < n, 0.0).to(tl.float32)[None, :]
        tl.store(
            out + rows[:, None] * out_row_stride + columns[None, :] * out_n_stride,
            narrow(total, out.dtype.element_ty),
            (rows[:, None] < m) & (columns[None, :] < n),
        )


@triton.jit(do_not_specialize=["m"])
def persistent_gemm(
    x, w, bias, out,
    m, n, k, bias_stride,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Programs that stay resident and take tile after tile, all through tensor descriptors.

    The next tile's loads overlap this tile's store. That goes out in two halves, which leaves
    shared memory for one more stage.
    """
    await_previous_kernel(DEPENDENT)
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    programs = tl.num_programs(0)
    # A second counter for the stores keeps the pipelined loads from depending on them.
    stored = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), tiles, programs, flatten=True):
        row, column = _locate(tile, m, n, BLOCK_M, BLOCK_N)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(k, BLOCK_K)):
            x_tile, w_tile = x.load([row, step * BLOCK_K]), w.load([column, step * BLOCK_K])
            total = dot(x_tile, w_tile.T, total)

        stored += programs
        row, column = _locate(stored, m, n, BLOCK_M, BLOCK_N)
        if bias is not None:
            columns = column + tl.arange(0, BLOCK_N)
            total += tl.load(bias + columns * bias_stride, columns < n, 0.0).to(tl.float32)[None, :]
        left, right = total.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
        out.store([row, column], narrow(left, out.dtype))
        out.store([row, column + BLOCK_N // 2], narrow(right, out.dtype))
