"""The inner loops of stream.py's workers. Each returns the ring's new stage and phase."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tuner.kernels.moe.device.stream_rings import ROWS, advance

STRIP = gl.constexpr(64)


@gluon.constexpr_function
def product_layout(width, bits):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 256 // bits])


@gluon.jit
def _strips(tile):
    """A tile as a tuple of strips. No value changes its thread."""
    if tile.shape[1] == STRIP:
        return (gl.convert_layout(tile, product_layout(STRIP, 16), assert_trivial=True),)
    else:
        left, right = tile.reshape(ROWS, 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        return _strips(left) + _strips(right)


@gluon.jit
def _release(emptied, stage, now):
    tl.debug_barrier()  # one thread arrives for all four warps
    mbarrier.arrive(emptied.index(stage), pred=now)


@gluon.jit
def _before(stage, C: gl.constexpr):
    """Not kept in a variable: Triton 3.6 does not carry a mere copy of another around a loop."""
    return gl.where(stage == 0, C.STAGES, stage) - 1


@gluon.jit
def sit_out(stages, stage, phase, steps, C: gl.constexpr):
    """Keep step with the ring through a tile that has no rows for this worker."""
    for _ in range(steps):
        mbarrier.wait(stages[2].index(stage), phase)
        _release(stages[3], stage, True)
        stage, phase = advance(stage, phase, C)
    return stage, phase


@gluon.jit
def multiply(ring, depth, WORKER: gl.constexpr, C: gl.constexpr):
    """A step's products are started before those of the step before are waited for."""
    stages, stage, phase = ring
    rows, weights, filled, emptied = stages
    total = gl.zeros((ROWS, C.WIDTH), gl.float32, product_layout(C.WIDTH, 16))
    for step in range(gl.cdiv(depth, C.DEPTH)):
        mbarrier.wait(filled.index(stage), phase)
        own, tile = rows.index(stage * C.WORKERS + WORKER), weights.index(stage).permute((1, 0))
        started = warpgroup_mma(own, tile, total, is_async=True)
        total = warpgroup_mma_wait(1, deps=[started])
        _release(emptied, _before(stage, C), step > 0)
        stage, phase = advance(stage, phase, C)
    product = warpgroup_mma_wait(0, deps=[total])
    _release(emptied, _before(stage, C), True)
    return _strips(product), stage, phase


@gluon.jit
def multiply_scaled(ring, depth, of_rows, w_scale, halves, WORKER: gl.constexpr, C: gl.constexpr):
    """fp8 in blocks. A step is one block deep, and each half of the tile has one scale for it.

    `of_rows` point to the rows' scales. `halves` are the expert, and the rows where they begin.
    """
    stages, stage, phase = ring
    rows, weights, filled, emptied = stages
    scales, expert_stride, row_stride, stride = w_scale
    of_left = scales + halves[0] * expert_stride + halves[1] // C.DEPTH * row_stride
    of_right = scales + halves[0] * expert_stride + halves[2] // C.DEPTH * row_stride
    HALF: gl.constexpr = C.WIDTH // 2
    layout: gl.constexpr = product_layout(HALF, 8)
    of_rows = gl.convert_layout(of_rows, gl.SliceLayout(1, layout), assert_trivial=True)
    left = gl.zeros((ROWS, HALF), gl.float32, layout)
    right, product = left, left
    steps = gl.cdiv(depth, C.DEPTH)
    coming = gl.load(of_rows), gl.load(of_left), gl.load(of_right)
    for step in range(steps):
        by_row, by_left, by_right = coming
        block = gl.minimum(step + 1, steps - 1)
        coming = (
            gl.load(of_rows + block),
            gl.load(of_left + block * stride), gl.load(of_right + block * stride),
        )  # fmt: skip
        mbarrier.wait(filled.index(stage), phase)
        own, tile = rows.index(stage * C.WORKERS + WORKER), weights.index(stage)
        product = _half_product(own, tile.slice(0, HALF), product)
        left += product * (by_row * by_left)[:, None]
        product = _half_product(own, tile.slice(HALF, HALF), product)
        _release(emptied, stage, True)
        right += product * (by_row * by_right)[:, None]
        stage, phase = advance(stage, phase, C)
    return _strips(left) + _strips(right), stage, phase


@gluon.jit
def _half_product(rows, weights, registers):
    started = warpgroup_mma(rows, weights.permute((1, 0)), registers, use_acc=False, is_async=True)
    return warpgroup_mma_wait(0, deps=[started])
