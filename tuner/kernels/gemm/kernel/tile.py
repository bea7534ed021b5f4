"""One tile of the result, under any schedule: where it lies, its main loop and its epilogue.

A span is a run of rows of x or of w: the first one's index, all their indices, and how many the
matrix has.
"""
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl

from tuner.kernels.quant.kernel.fp8 import BLOCK, quantize_tile, widen_fp8
from tuner.kernels.quant.kernel.packed import PackedConstants
from tuner.kernels.runtime.device import dot

# Grouped launch order: this many row tiles run side by side, and share their tiles of w in L2.
GROUP_M = tl.constexpr(8)


class Constants(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int  # without the tail
    BLOCK_K: int
    DEPENDENT: bool
    TAIL_N: int = 0  # further columns, in an accumulator of their own
    SPLIT_K: int = 1
    STREAM_K: bool = False
    SUM_ROWS: int = 0  # of a split tile, that are added up at a time
    SWAP: bool = False
    TMA: bool = True
    EVEN_K: bool = False
    INT64_OFFSETS: bool = False
    BLOCK_SCALED: bool = False
    FP8_MAX: float = 0.0  # if the main loop is to quantize x
    XCDS: int = 1
    PACKED: PackedConstants | str = ""


@triton.jit
def tile_count(m, n, C: tl.constexpr):
    return tl.cdiv(m, C.BLOCK_M) * tl.cdiv(n, C.BLOCK_N + C.TAIL_N)


@triton.jit
def span(first, SIZE: tl.constexpr, count, C: tl.constexpr):
    return first, (first + tl.arange(0, SIZE)).to(tl.int64 if C.INT64_OFFSETS else tl.int32), count


@triton.jit
def origin_of(tile, m, n, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    group_size = GROUP_M * tl.cdiv(n, WIDTH)
    first = tile // group_size * GROUP_M
    group_m = tl.minimum(tl.cdiv(m, HEIGHT) - first, GROUP_M)
    within = tile % group_size
    return (first + within % group_m) * HEIGHT, within // group_m * WIDTH


@triton.jit
def spans_of(tile, m, n, C: tl.constexpr):
    """A tile's rows, its columns, and those of its tail, which mean nothing without one."""
    m0, n0 = origin_of(tile, m, n, C.BLOCK_M, C.BLOCK_N + C.TAIL_N)
    if C.TMA and not C.STREAM_K:
        # TMA is slow to fill in rows past the end. Those that two tiles then share get the same
        # bits from both, unless stream-K splits them differently.
        m0 = tl.minimum(m0, tl.maximum(m - C.BLOCK_M, 0))
    tail_n0 = n0 + C.BLOCK_N
    if C.BLOCK_SCALED and C.TAIL_N > 0:
        # In every other tile the tail goes first, so that neither part straddles two blocks.
        lead = n0 % C.BLOCK_N
        n0, tail_n0 = n0 + lead, tl.where(lead > 0, n0, tail_n0)
    rows, columns = span(m0, C.BLOCK_M, m, C), span(n0, C.BLOCK_N, n, C)
    return rows, columns, span(tail_n0, max(C.TAIL_N, 1), n, C)


@triton.jit
def _load(matrices, spans, k0, k, C: tl.constexpr):
    """One step's tiles of x and of w, and that of the tail if there is one."""
    if C.TMA:
        w_tile = matrices[1][0].load([spans[1][0], k0])
        tiles = matrices[0][0].load([spans[0][0], k0]), w_tile
        if C.TAIL_N > 0:
            tiles += (matrices[2][0].load([spans[2][0], k0]),)
    else:
        offs_m, offs_n, offs_tail = spans[0][1], spans[1][1], spans[2][1]
        offs_k = tl.multiple_of(k0, C.BLOCK_K) + tl.arange(0, C.BLOCK_K)
        offs_k = offs_k.to(offs_m.dtype)[None, :]
        x_mask, w_mask = offs_m[:, None] < spans[0][2], offs_n[:, None] < spans[1][2]
        tail_mask = offs_tail[:, None] < spans[2][2]
        if not C.EVEN_K:
            x_mask, w_mask = x_mask & (offs_k < k), w_mask & (offs_k < k)
            tail_mask &= offs_k < k
        w_tile = _gather(matrices[1], offs_n, offs_k, w_mask)
        tiles = _gather(matrices[0], offs_m, offs_k, x_mask), w_tile
        if C.TAIL_N > 0:
            tiles += (_gather(matrices[2], offs_tail, offs_k, tail_mask),)
    return tiles


@triton.jit
def _gather(matrix, offs, offs_k, mask):
    source, row_stride, k_stride = matrix
    return tl.load(source + offs[:, None] * row_stride + offs_k * k_stride, mask, 0.0)


@triton.jit
def _product(x_tile, w_tile, acc, C: tl.constexpr):
    if w_tile.dtype == tl.uint8:
        w_tile = widen_fp8(w_tile, x_tile.dtype)
    return dot(w_tile, x_tile.T, acc) if C.SWAP else dot(x_tile, w_tile.T, acc)


@triton.jit
def _block_scales(scales, rows, columns, k0, own_scales, C: tl.constexpr):
    """What the product of the step at `k0` is multiplied by. `columns` lie within one block.

    `own_scales` are those of x, if that step has quantized it.
    """
    x_scale, x_scale_row_stride, x_scale_k_stride = scales[0]
    w_scale, w_scale_row_stride, w_scale_k_stride = scales[1]
    _, offs_m, m = rows
    n0, _, n = columns
    block = k0 // BLOCK
    if x_scale is not None:
        x_scales = x_scale + offs_m * x_scale_row_stride + block * x_scale_k_stride
    if C.TAIL_N > 0:  # one part of the last tile may lie past the end
        n0 = tl.minimum(n0, n - 1)
    w_scales = w_scale + n0 // BLOCK * w_scale_row_stride + block * w_scale_k_stride
    if x_scale is not None:
        own_scales = tl.load(x_scales, offs_m < m, 0.0)
    if own_scales is None:
        return tl.load(w_scales)
    else:
        scale = own_scales * tl.load(w_scales)
        return scale[None, :] if C.SWAP else scale[:, None]


@triton.jit
def accumulate(acc, x_tile, w_tile, scales, rows, columns, k0, C: tl.constexpr):
    """fp8 products are promoted to the accumulator at each step, outside the matrix unit, which
    keeps too few bits for a long sum.
    """
    if scales[0][0] is not None or C.BLOCK_SCALED:
        product = _product(x_tile, w_tile, tl.zeros_like(acc), C)
        if C.BLOCK_SCALED:
            product *= _block_scales(scales, rows, columns, k0, None, C)
        return acc + product
    else:
        return _product(x_tile, w_tile, acc, C)


@triton.jit
def mainloop(matrices, scales, spans, start, end, k, C: tl.constexpr):
    """The sums from `start` to `end` of a tile and of its tail, transposed under SWAP.

    `matrices` are x, w, and w as the tail reads it. Each is a source with its two strides, as are
    the `scales` of x and of w.

    Triton waits at once for a product that its own step promotes. So the promotion of an fp8 tail
    is deferred to the next step, and its product runs beside the head's promotion and the loads.
    """
    rows, columns, tail_columns = spans
    DEFERS: tl.constexpr = scales[0][0] is not None and C.TAIL_N > 0
    acc = tl.zeros((C.BLOCK_N, C.BLOCK_M) if C.SWAP else (C.BLOCK_M, C.BLOCK_N), tl.float32)
    tail = tl.zeros((C.BLOCK_M, max(C.TAIL_N, 1)), tl.float32)
    pending, pending_scales = tl.zeros_like(tail), tl.full((C.BLOCK_M, 1), 1, tl.float32)
    for k0 in range(start, end, C.BLOCK_K):
        tiles = _load(matrices, spans, k0, k, C)
        x_tile, w_tile = tiles[0], tiles[1]
        if C.FP8_MAX > 0:
            x8_tile, own_scales = quantize_tile(x_tile, w_tile.dtype, C.FP8_MAX)
            product = _product(x8_tile, w_tile, tl.zeros_like(acc), C)
            acc += product * _block_scales(scales, rows, columns, k0, own_scales, C)
        elif DEFERS:
            head_scales, tail_scales = 1.0, pending_scales
            if C.BLOCK_SCALED:  # first, so that the head's product covers their latency
                head_scales = _block_scales(scales, rows, columns, k0, None, C)
                tail_scales = _block_scales(scales, rows, tail_columns, k0, None, C)
            product = _product(x_tile, w_tile, tl.zeros_like(acc), C)
            tail += pending * pending_scales
            pending = _product(x_tile, tiles[2], tl.zeros_like(tail), C)
            acc += product * head_scales
            pending_scales = tail_scales
        else:
            acc = accumulate(acc, x_tile, w_tile, scales, rows, columns, k0, C)
            if C.TAIL_N > 0:
                tail = accumulate(tail, x_tile, tiles[2], scales, rows, tail_columns, k0, C)
    if DEFERS:
        tail += pending * pending_scales
    return acc, tail


@triton.jit
def finished(acc, scales, bias, bias_stride, rows, columns, C: tl.constexpr):
    """A whole sum, with the scales of its rows and columns and with the bias."""
    x_scale, x_scale_row_stride, _ = scales[0]
    w_scale, w_scale_row_stride, _ = scales[1]
    _, offs_m, m = rows
    _, offs_n, n = columns
    if x_scale is not None and not C.BLOCK_SCALED:
        acc *= tl.load(x_scale + offs_m * x_scale_row_stride, offs_m < m, 0.0)[:, None]
    if w_scale is not None and not C.BLOCK_SCALED:
        acc *= tl.load(w_scale + offs_n * w_scale_row_stride, offs_n < n, 0.0)[None, :]
    if bias is not None:
        acc += tl.load(bias + offs_n * bias_stride, offs_n < n, 0.0).to(tl.float32)[None, :]
    return acc
