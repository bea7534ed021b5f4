"""The consumer warps. Each group of four runs the main loop and epilogue for MMA_M rows.

A main loop returns the accumulator in subtiles, and the pipeline's new stage and phase.
"""
# mypy: disable-error-code="assignment"

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tuner.kernels.moe.kernel.epilogue import activate_gated
from tuner.kernels.moe.kernel.hopper.pipeline import MMA_M
from tuner.kernels.moe.kernel.hopper.queue import END, UP, mark_stored, read_work
from tuner.kernels.quant.kernel.fp8 import BLOCK, scale_for, to_fp8
from tuner.kernels.runtime.hopper import advance, previous_stage, row_layout, swizzled, tma_store

SUBTILE_N = gl.constexpr(64)  # columns that the epilogue stores at a time


@gluon.constexpr_function
def _mma_layout(block_n, bits):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, block_n, 256 // bits])


@gluon.jit
def _subtiles(tile):
    """A tile as a tuple of subtiles. No value changes its thread."""
    if tile.shape[1] == SUBTILE_N:
        return (gl.convert_layout(tile, _mma_layout(SUBTILE_N, 16), assert_trivial=True),)
    else:
        left, right = tile.reshape(MMA_M, 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        return _subtiles(left) + _subtiles(right)


@gluon.jit
def _release(empty, stage, now):
    tl.debug_barrier()  # one thread arrives for all four warps
    mbarrier.arrive(empty.index(stage), pred=now)


@gluon.jit
def _skip_tile(stages, stage, phase, steps, C: gl.constexpr):
    """Release the stages of a tile that has no rows for this consumer."""
    for _ in range(steps):
        mbarrier.wait(stages[2].index(stage), phase)
        _release(stages[3], stage, True)
        stage, phase = advance(stage, phase, C)
    return stage, phase


@gluon.jit
def _mainloop(pipeline, k, CONSUMER: gl.constexpr, C: gl.constexpr):
    """One wgmma stays in flight: each step's is issued before the previous one is awaited."""
    stages, stage, phase = pipeline
    rows, weights, full, empty = stages
    acc = gl.zeros((MMA_M, C.BLOCK_N), gl.float32, _mma_layout(C.BLOCK_N, 16))
    for step in range(gl.cdiv(k, C.BLOCK_K)):
        mbarrier.wait(full.index(stage), phase)
        x_tile, w_tile = rows.index(stage * C.CONSUMERS + CONSUMER), weights.index(stage)
        started = warpgroup_mma(x_tile, w_tile.permute((1, 0)), acc, is_async=True)
        acc = warpgroup_mma_wait(1, deps=[started])
        _release(empty, previous_stage(stage, C), step > 0)
        stage, phase = advance(stage, phase, C)
    product = warpgroup_mma_wait(0, deps=[acc])
    _release(empty, previous_stage(stage, C), True)
    return _subtiles(product), stage, phase


@gluon.jit
def _fp8_mainloop(pipeline, k, x_scales, w_scale, halves, CONSUMER: gl.constexpr, C: gl.constexpr):
    """A step is one scale block of k, and each half of the tile has one scale for it.

    `x_scales` point to the rows' scales. `halves` are the expert, and the rows where they begin.
    """
    stages, stage, phase = pipeline
    rows, weights, full, empty = stages
    scales, expert_stride, row_stride, stride = w_scale
    left_ptr = scales + halves[0] * expert_stride + halves[1] // C.BLOCK_K * row_stride
    right_ptr = scales + halves[0] * expert_stride + halves[2] // C.BLOCK_K * row_stride
    HALF: gl.constexpr = C.BLOCK_N // 2
    layout: gl.constexpr = _mma_layout(HALF, 8)
    x_scales = gl.convert_layout(x_scales, gl.SliceLayout(1, layout), assert_trivial=True)
    left = gl.zeros((MMA_M, HALF), gl.float32, layout)
    right, product = left, left
    steps = gl.cdiv(k, C.BLOCK_K)
    prefetched = gl.load(x_scales), gl.load(left_ptr), gl.load(right_ptr)
    for step in range(steps):
        by_row, by_left, by_right = prefetched
        block = gl.minimum(step + 1, steps - 1)
        prefetched = (
            gl.load(x_scales + block),
            gl.load(left_ptr + block * stride), gl.load(right_ptr + block * stride),
        )  # fmt: skip
        mbarrier.wait(full.index(stage), phase)
        x_tile, w_tile = rows.index(stage * C.CONSUMERS + CONSUMER), weights.index(stage)
        product = _half_product(x_tile, w_tile.slice(0, HALF), product)
        left += product * (by_row * by_left)[:, None]
        product = _half_product(x_tile, w_tile.slice(HALF, HALF), product)
        _release(empty, stage, True)
        right += product * (by_row * by_right)[:, None]
        stage, phase = advance(stage, phase, C)
    return _subtiles(left) + _subtiles(right), stage, phase


@gluon.jit
def _half_product(rows, weights, registers):
    started = warpgroup_mma(rows, weights.permute((1, 0)), registers, use_acc=False, is_async=True)
    return warpgroup_mma_wait(0, deps=[started])


@gluon.jit
def consumer_warps(stages, queue, up, down, n, k, CONSUMER: gl.constexpr, C: gl.constexpr):
    buffers = gl.allocate_shared_memory(down[0].dtype, [2, MMA_M, SUBTILE_N], swizzled(16, 2))
    stage, phase, seq = 0, 0, 0
    kind, expert, first_row, count, first, end, _tile = read_work(queue, seq)
    while kind != END:
        share = expert, first_row + CONSUMER * MMA_M, gl.minimum(count - CONSUMER * MMA_M, MMA_M)
        if CONSUMER > 0 and count <= CONSUMER * MMA_M:
            downs = gl.cdiv(end - first, C.BLOCK_N) * gl.cdiv(n, C.BLOCK_K)
            steps = gl.where(kind == UP, gl.cdiv(k, C.BLOCK_K), downs)
            stage, phase = _skip_tile(stages, stage, phase, steps, C)
        elif kind == UP:
            stage, phase = _up((stages, stage, phase), buffers, up, share, first, n, k, CONSUMER, C)
        else:
            for column in range(first, end, C.BLOCK_N):
                pipeline = stages, stage, phase
                stage, phase = _down(pipeline, buffers, down, share, column, n, k, CONSUMER, C)
        mark_stored(queue, seq)
        seq += 1
        kind, expert, first_row, count, first, end, _tile = read_work(queue, seq)
    tma.store_wait(0)


@gluon.jit
def _rows(first_row, count):
    """The consumer's rows of the sorted order. Those that it lacks repeat its last."""
    row = gl.arange(0, MMA_M, gl.SliceLayout(1, _mma_layout(SUBTILE_N, 16)))
    return first_row + gl.minimum(row, count - 1), row < count


@gluon.jit
def _up(pipeline, buffers, up, share, first, n, k, CONSUMER: gl.constexpr, C: gl.constexpr):
    hidden, hidden_scale, x_scale, tokens, weights, up_offset, bias, w_scale = up
    expert, first_row, count = share
    rows, valid = _rows(first_row, count)
    place = hidden + first_row.to(gl.int64) * n, count, first, n
    if x_scale is None:
        subtiles, stage, phase = _mainloop(pipeline, k, CONSUMER, C)
    else:
        x_scales = x_scale + gl.load(tokens + rows) * gl.cdiv(k, BLOCK)
        halves = expert, first, n + first
        subtiles, stage, phase = _fp8_mainloop(pipeline, k, x_scales, w_scale, halves, CONSUMER, C)
    factor = None if weights is None else gl.load(weights + rows)[:, None]
    values = _activated(subtiles, factor, bias, expert, first, n, up_offset, C)
    if x_scale is None:
        tma.store_wait(0)
        tl.debug_barrier()
        for index in gl.static_range(len(values)):
            _store_hidden(buffers.index(index % 2), values[index], place, index * SUBTILE_N)
    else:
        scale = _store_quantized(values, place, buffers.dtype, C)
        gl.store(hidden_scale + rows * (n // BLOCK) + first // BLOCK, scale, valid)
    return stage, phase


@gluon.jit
def _down(pipeline, buffers, down, share, first, n, k, CONSUMER: gl.constexpr, C: gl.constexpr):
    results, hidden_scale, bias, w_scale = down
    expert, first_row, count = share
    if hidden_scale is None:
        subtiles, stage, phase = _mainloop(pipeline, n, CONSUMER, C)
    else:
        x_scales = hidden_scale + _rows(first_row, count)[0] * (n // BLOCK)
        halves = expert, first, gl.minimum(first + BLOCK, k - 1)
        subtiles, stage, phase = _fp8_mainloop(pipeline, n, x_scales, w_scale, halves, CONSUMER, C)
    for index in gl.static_range(len(subtiles)):
        subtile, column = subtiles[index], first + index * SUBTILE_N
        if bias[0] is not None:
            subtile += _bias(bias, expert, column, k, 0, 1)
        _store_results(buffers.index(index % 2), subtile, results, first_row, count, column)
    return stage, phase


@gluon.jit
def _bias(bias, expert, first, end, skipped, ROW_STEP: gl.constexpr):
    """For a subtile whose weights begin `skipped` rows into the expert's."""
    start, expert_stride, stride = bias
    column = first + gl.arange(0, SUBTILE_N, gl.SliceLayout(0, _mma_layout(SUBTILE_N, 16)))
    ptrs = start + expert.to(gl.int64) * expert_stride + (skipped + column * ROW_STEP) * stride
    return gl.load(ptrs, column < end, 0.0).to(gl.float32)[None, :]


@gluon.jit
def _activated(subtiles, factor, bias, expert, first, n, up_offset, C: gl.constexpr):
    """The subtiles of hidden values. In `subtiles` the gates come first."""
    COUNT: gl.constexpr = C.HIDDEN_N // SUBTILE_N
    values = ()
    for index in gl.static_range(COUNT):
        gate, up = subtiles[index], subtiles[COUNT + index]
        if factor is not None:
            gate, up = gate * factor, up * factor
        if bias[0] is not None:
            gate += _bias(bias, expert, first + index * SUBTILE_N, n, 0, C.ROW_STEP)
            up += _bias(bias, expert, first + index * SUBTILE_N, n, up_offset, C.ROW_STEP)
        values += (activate_gated(gate, up, C),)
    return values


@gluon.jit
def _store_quantized(subtiles, place, wide: gl.constexpr, C: gl.constexpr):
    """Two subtiles, one scale block, rounded to `wide` and then to fp8. Returns their scales."""
    start, count, first, n = place
    left, right = subtiles[0].to(wide).to(gl.float32), subtiles[1].to(wide).to(gl.float32)
    scale, factor = scale_for(gl.max(gl.maximum(gl.abs(left), gl.abs(right)), 1), C.FP8_MAX)
    row = gl.arange(0, MMA_M, gl.SliceLayout(1, left.type.layout))[:, None]
    column = first // SUBTILE_N * SUBTILE_N
    column += gl.arange(0, SUBTILE_N, gl.SliceLayout(0, left.type.layout))
    ptrs = start + (row * n + column[None, :])
    dtype: gl.constexpr = start.dtype.element_ty
    gl.store(ptrs, to_fp8(left, factor[:, None], dtype, C.FP8_MAX), row < count)
    gl.store(ptrs + SUBTILE_N, to_fp8(right, factor[:, None], dtype, C.FP8_MAX), row < count)
    return scale


@gluon.jit
def _store_hidden(buffer, subtile, place, OFFSET: gl.constexpr):
    """By plain stores, since the signal warp's release would not cover a TMA store."""
    start, count, first, n = place
    row = gl.arange(0, MMA_M, gl.SliceLayout(1, row_layout(16, 4)))[:, None]
    column = first // SUBTILE_N * SUBTILE_N + OFFSET  # which shows Triton that it is aligned
    column += gl.arange(0, SUBTILE_N, gl.SliceLayout(0, row_layout(16, 4)))[None, :]
    buffer.store(subtile.to(buffer.dtype))
    gl.store(
        start + (row * n + column), buffer.load(row_layout(16, 4)), (row < count) & (column < n)
    )


@gluon.jit
def _store_results(buffer, subtile, results, first_row, count, column):
    narrowed = subtile.to(results.dtype)
    tma.store_wait(1)
    tl.debug_barrier()
    buffer.store(narrowed)
    fence_async_shared()
    tl.debug_barrier()
    tile = buffer.reshape(results.block_shape)
    tma_store(results, [first_row + count, MMA_M - count, column], tile)
