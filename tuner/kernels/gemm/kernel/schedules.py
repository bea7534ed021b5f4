"""The kernels, which differ in how programs share out the tiles.

`m` is never specialized on, so that every size in a bucket runs the same binary.
"""

import triton
import triton.language as tl

from tuner.kernels.gemm.kernel.tile import (
    accumulate,
    finished,
    mainloop,
    span,
    spans_of,
    tile_count,
)
from tuner.kernels.quant.kernel.packed import packed_mainloop
from tuner.kernels.runtime.device import arrives_last, await_previous_kernel, narrow, remap_xcd

_VARYING = ["m", "x_scale_k_stride", "w_scale_row_stride"]


@triton.jit
def _sums(matrices, scales, spans, start, end, k, C: tl.constexpr):
    """Of a tile and of its tail, for weights of any kind."""
    if C.PACKED != "":
        x, x_row_stride, x_k_stride = matrices[0]
        _, offs_m, m = spans[0]
        _, offs_n, n = spans[1]
        x_ptrs, w_rows = x + offs_m[:, None] * x_row_stride, tl.minimum(offs_n, n - 1)
        acc = packed_mainloop(
            x_ptrs, offs_m[:, None] < m, x_k_stride, matrices[1][0], w_rows, n, start, end, k, C
        )
        tail = 0.0
    else:
        acc, tail = mainloop(matrices, scales, spans, start, end, k, C)
    if C.SWAP:
        acc = acc.T
    return acc, tail


@triton.jit
def _store(acc, epilogue, rows, columns, C: tl.constexpr):
    scales, bias, bias_stride, out, out_row_stride, out_n_stride = epilogue
    _, offs_m, m = rows
    _, offs_n, n = columns
    acc = finished(acc, scales, bias, bias_stride, rows, columns, C)
    tl.store(
        out + offs_m[:, None] * out_row_stride + offs_n[None, :] * out_n_stride,
        narrow(acc, out.dtype.element_ty),
        (offs_m[:, None] < m) & (offs_n[None, :] < n),
    )


@triton.jit
def _total(slices, rows, count, C: tl.constexpr):
    _, offs_m, m = rows
    total = tl.zeros(slices.shape, tl.float32)
    for each in tl.static_range(C.SPLIT_K + C.STREAM_K):  # shares need not align with tiles
        exists = (offs_m[:, None] < m) & (each < count)
        total += tl.load(slices + each * C.BLOCK_M * C.BLOCK_N, exists, 0.0, cache_modifier=".cg")
    return total


@triton.jit
def _reduce(acc, scratch, tile, slot, own, count, epilogue, spans, C: tl.constexpr):
    """`acc` is number `own` of a tile's `count` partial sums, which lie from `slot` on.

    The last program to arrive adds them up in their order, so the result is deterministic, and
    no program waits for another.
    """
    partials, counters = scratch
    m0, offs_m, m = spans[0]
    SIZE: tl.constexpr = C.BLOCK_M * C.BLOCK_N
    offs_tile = tl.arange(0, C.BLOCK_M)[:, None] * C.BLOCK_N + tl.arange(0, C.BLOCK_N)[None, :]
    slices = partials + slot * SIZE + offs_tile
    tl.store(slices + own * SIZE, acc, offs_m[:, None] < m)
    if arrives_last(counters + tile, count):
        if C.SUM_ROWS == C.BLOCK_M:
            _store(_total(slices, spans[0], count, C), epilogue, spans[0], spans[1], C)
        else:
            offs_run = tl.arange(0, C.SUM_ROWS)[:, None] * C.BLOCK_N + tl.arange(0, C.BLOCK_N)
            for row in tl.range(0, tl.minimum(m - m0, C.BLOCK_M), C.SUM_ROWS, num_stages=1):
                rows = span(m0 + row, C.SUM_ROWS, m, C)
                run = partials + slot * SIZE + row * C.BLOCK_N + offs_run
                _store(_total(run, rows, count, C), epilogue, rows, spans[1], C)


@triton.jit(do_not_specialize=[*_VARYING, "whole_tiles", "share", "pitch"])
def tiled_gemm(
    x, w, w_tail, bias, out, x_scale, w_scale, partials, counters,
    m, n, k, x_scale_row_stride, x_scale_k_stride, w_scale_row_stride, w_scale_k_stride,
    x_row_stride, x_k_stride, w_row_stride, w_k_stride, bias_stride, out_row_stride, out_n_stride,
    whole_tiles, share, pitch, C: tl.constexpr,
):  # fmt: skip
    """One program for each tile and split of k, or with STREAM_K as `config.StreamK` says.

    SWAP computes the transposed tile: the matrix unit wants a tall first operand, which a few
    rows of x cannot be.
    """
    await_previous_kernel(C.DEPENDENT)
    matrices = (
        (x, x_row_stride, x_k_stride),
        (w, w_row_stride, w_k_stride),
        (w_tail, w_row_stride, w_k_stride),
    )
    scales = (
        (x_scale, x_scale_row_stride, x_scale_k_stride),
        (w_scale, w_scale_row_stride, w_scale_k_stride),
    )
    epilogue = scales, bias, bias_stride, out, out_row_stride, out_n_stride
    scratch = partials, counters
    if C.STREAM_K:
        pid, k_tiles = remap_xcd(tl.program_id(0), whole_tiles, C.XCDS), tl.cdiv(k, C.BLOCK_K)
        rank = pid - whole_tiles  # among the programs that share, or negative
        first = tl.where(rank < 0, 0, rank * share)
        last = tl.where(rank < 0, pitch, first + share)
        base = tl.minimum(pid, whole_tiles)
        stop = tl.minimum(tl.cdiv(last, pitch), tile_count(m, n, C) - base)
        # Hoisted out of this loop, the epilogue's addresses would take the main loop's registers.
        for index in tl.range(first // pitch, stop, disable_licm=True):
            spans, origin = spans_of(base + index, m, n, C), index * pitch
            start = tl.maximum(first - origin, 0) * C.BLOCK_K
            end = tl.minimum(last - origin, k_tiles) * C.BLOCK_K
            acc, _ = _sums(matrices, scales, spans, start, end, k, C)
            if rank < 0:
                _store(acc, epilogue, spans[0], spans[1], C)
            else:
                leader = origin // share
                count = (origin + pitch - 1) // share - leader + 1
                slot, own = leader + index, rank - leader
                _reduce(acc, scratch, index, slot, own, count, epilogue, spans, C)
    else:
        pid = remap_xcd(tl.program_id(0), tl.num_programs(0), C.XCDS)
        tile, split = pid // C.SPLIT_K, pid % C.SPLIT_K
        spans, k_tiles = spans_of(tile, m, n, C), tl.cdiv(k, C.BLOCK_K)
        start = split * k_tiles // C.SPLIT_K * C.BLOCK_K
        end = (split + 1) * k_tiles // C.SPLIT_K * C.BLOCK_K
        acc, tail = _sums(matrices, scales, spans, start, end, k, C)
        if C.SPLIT_K > 1:
            _reduce(acc, scratch, tile, tile * C.SPLIT_K, split, C.SPLIT_K, epilogue, spans, C)
        else:
            _store(acc, epilogue, spans[0], spans[1], C)
            if C.TAIL_N > 0:
                _store(tail, epilogue, spans[0], spans[2], C)


@triton.jit(do_not_specialize=_VARYING)
def persistent_gemm(
    x, w, w_tail, bias, out, out_tail, x_scale, w_scale, m, n, k, bias_stride,
    x_scale_row_stride, x_scale_k_stride, w_scale_row_stride, w_scale_k_stride, C: tl.constexpr,
):  # fmt: skip
    """One program for each SM takes tile after tile, all through tensor descriptors.

    The next tile's loads overlap this tile's epilogue, which is subtiled into two halves: that
    leaves shared memory for one more stage.
    """
    await_previous_kernel(C.DEPENDENT)
    scales = (
        (x_scale, x_scale_row_stride, x_scale_k_stride),
        (w_scale, w_scale_row_stride, w_scale_k_stride),
    )
    tiles, programs = tile_count(m, n, C), tl.num_programs(0)
    # A second counter for the stores keeps the pipelined loads from depending on them.
    stored = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), tiles, programs, flatten=True):
        rows, columns, tail_columns = spans_of(tile, m, n, C)
        acc = tl.zeros((C.BLOCK_M, C.BLOCK_N), tl.float32)
        tail = tl.zeros((C.BLOCK_M, max(C.TAIL_N, 1)), tl.float32)
        for step in range(tl.cdiv(k, C.BLOCK_K)):
            k0 = step * C.BLOCK_K
            x_tile, w_tile = x.load([rows[0], k0]), w.load([columns[0], k0])
            acc = accumulate(acc, x_tile, w_tile, scales, rows, columns, k0, C)
            if C.TAIL_N > 0:  # not deferred: flattened, that would serialize every wgmma
                tail_tile = w_tail.load([tail_columns[0], k0])
                tail = accumulate(tail, x_tile, tail_tile, scales, rows, tail_columns, k0, C)

        stored += programs
        rows, columns, tail_columns = spans_of(stored, m, n, C)
        acc = finished(acc, scales, bias, bias_stride, rows, columns, C)
        left, right = acc.reshape(C.BLOCK_M, 2, C.BLOCK_N // 2).permute(0, 2, 1).split()
        out.store([rows[0], columns[0]], narrow(left, out.dtype))
        out.store([rows[0], columns[0] + C.BLOCK_N // 2], narrow(right, out.dtype))
        if C.TAIL_N > 0:
            tail = finished(tail, scales, bias, bias_stride, rows, tail_columns, C)
            out_tail.store([rows[0], tail_columns[0]], narrow(tail, out.dtype))
