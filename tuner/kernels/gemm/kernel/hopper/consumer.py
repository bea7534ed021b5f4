"""The dense kernel's consumers. Each is a warpgroup that sums and stores 64 rows of a tile.

A main loop returns the sums in subtiles, and the pipeline's new stage and phase.
"""
# mypy: disable-error-code="assignment,var-annotated"

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from tuner.kernels.gemm.kernel.hopper.ring import (
    BOX,
    ROW_BYTES,
    first_row,
    item_count,
    rows_in_ring,
    steps_of,
    tile_origin,
)
from tuner.kernels.runtime import wgmma
from tuner.kernels.runtime.device import arrives_last, await_previous_kernel
from tuner.kernels.runtime.hopper import (
    advance,
    free_all_stages,
    meet_at,
    previous_stage,
    side_by_side,
    tma_store,
)
from tuner.kernels.runtime.wgmma import MMA_M, SUBTILE_N, mma_layout


@gluon.jit
def _mainloop(stages, stage, phase, steps, CONSUMER: gl.constexpr, C: gl.constexpr):
    """A step's wgmmas are issued before those of the previous step are awaited."""
    ring, full, _ = stages
    sums = wgmma.zeros(C.BLOCK_N)
    for step in range(steps):
        mbarrier.wait(full.index(stage), phase)
        x, w = rows_in_ring(stage, CONSUMER, C)
        sums = wgmma.accumulate(x * ROW_BYTES, w * ROW_BYTES, sums, ring.dtype)
        if step > 0:
            meet_at("bar.arrive", previous_stage(stage, C), C)
        stage, phase = advance(stage, phase, C)
    sums = wgmma.settled(sums)
    meet_at("bar.arrive", previous_stage(stage, C), C)
    return sums, stage, phase


@gluon.jit
def _factors(scales, stage, CONSUMER: gl.constexpr, C: gl.constexpr):
    """For each run of SCALE_N columns, what the rows of this step's product are multiplied by."""
    layout: gl.constexpr = gl.SliceLayout(1, mma_layout(SUBTILE_N))
    of_x, factors = scales[0].index(stage).slice(CONSUMER * MMA_M, MMA_M).load(layout), ()
    for run in gl.static_range(C.BLOCK_N // C.SCALE_N):
        factors += ((of_x * scales[1].index(stage).slice(run, 1).load(layout))[:, None],)
    return factors


@gluon.jit
def _pinned(values):
    """Or LLVM would compute them after the next product, which needs this one's registers."""
    return gl.inline_asm_elementwise("", "=f,0", [values], gl.float32, False, 1)


@gluon.jit
def _fp8_mainloop(stages, stage, phase, steps, CONSUMER: gl.constexpr, C: gl.constexpr):
    """A step is one block of scales, whose product is promoted to the sums in float32. Meanwhile
    the other consumer keeps the tensor cores busy.
    """
    ring, full, scales = stages
    # Beside the sums, the registers hold a product of 192 columns.
    PRODUCT_N: gl.constexpr = C.BLOCK_N if C.BLOCK_N <= 192 else C.BLOCK_N // 2
    sums = wgmma.zeros(C.BLOCK_N)
    for _ in range(steps):
        mbarrier.wait(full.index(stage), phase)
        x, w = rows_in_ring(stage, CONSUMER, C)
        factors, promoted, parts = _factors(scales, stage, CONSUMER, C), (), ()
        for first in gl.static_range(0, C.BLOCK_N, PRODUCT_N):
            parts = wgmma.product(
                x * ROW_BYTES, (w + first) * ROW_BYTES, parts, PRODUCT_N, ring.dtype
            )
            if first + PRODUCT_N == C.BLOCK_N:
                meet_at("bar.arrive", stage, C)
            for part in gl.static_range(len(parts)):
                factor = factors[len(promoted) * SUBTILE_N // C.SCALE_N]
                promoted += (_pinned(sums[len(promoted)] + parts[part] * factor),)
        sums = promoted
        stage, phase = advance(stage, phase, C)
    return sums, stage, phase


@gluon.jit
def _store_box(sums, FIRST: gl.constexpr, buffer, result, PENDING: gl.constexpr):
    """The columns from FIRST on. PENDING earlier stores may still be reading another buffer."""
    out, bias, m0, n0, n = result
    values = side_by_side(sums[FIRST // SUBTILE_N : (FIRST + BOX) // SUBTILE_N])
    values = gl.convert_layout(values, mma_layout(BOX), assert_trivial=True)
    if bias[0] is not None:
        columns = n0 + FIRST + gl.arange(0, BOX, gl.SliceLayout(0, mma_layout(BOX)))
        ptrs = bias[0] + columns.to(gl.int64) * bias[1]
        values += gl.load(ptrs, columns < n, 0.0).to(gl.float32)[None, :]
    narrowed = values.to(out.dtype)
    tma.store_wait(PENDING)
    tl.debug_barrier()
    buffer.store(narrowed)
    fence_async_shared()
    tl.debug_barrier()
    tma_store(out, (m0, n0 + FIRST), buffer)


@gluon.jit
def _epilogue(sums, buffers, result, C: gl.constexpr):
    """The last box ends with the tile, so it may store some columns a second time. The first waits
    for all earlier stores, since the previous tile may have ended on its buffer.
    """
    for first in gl.static_range(0, C.BLOCK_N, BOX):
        buffer = buffers.index(first // BOX % 2)
        _store_box(sums, min(first, C.BLOCK_N - BOX), buffer, result, min(first, 1))


@gluon.jit
def _reduce(sums, buffers, result, scratch, item, CONSUMER: gl.constexpr, C: gl.constexpr):
    """The last split to arrive adds up all of them in their order, so that the result is
    deterministic, and no program waits for another.
    """
    partials, counters = scratch
    SIZE: gl.constexpr = MMA_M * C.BLOCK_N
    slot, own = item // C.SPLIT_K * (C.BLOCK_M // MMA_M) + CONSUMER, item % C.SPLIT_K
    layout: gl.constexpr = mma_layout(SUBTILE_N)
    rows = gl.arange(0, MMA_M, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, SUBTILE_N, gl.SliceLayout(0, layout))[None, :]
    # In runs of 8 columns, so that what a warp moves at once is contiguous.
    ptrs = (
        partials + slot * (C.SPLIT_K * SIZE) + (columns // 8 * (8 * MMA_M) + rows * 8 + columns % 8)
    )
    for part in gl.static_range(len(sums)):
        gl.store(ptrs + own * SIZE + part * MMA_M * SUBTILE_N, sums[part])
    if arrives_last(counters + slot, C.SPLIT_K):
        totals = ()
        for part in gl.static_range(len(sums)):
            total = 0.0
            for split in gl.static_range(C.SPLIT_K):
                source = ptrs + (split * SIZE + part * MMA_M * SUBTILE_N)
                total += gl.load(source, own != split, sums[part], cache_modifier=".cg")
            totals += (total,)
        _epilogue(totals, buffers, result, C)


@gluon.jit
def consumer_warps(stages, outputs, sizes, CONSUMER: gl.constexpr, C: gl.constexpr):
    _, full, scales = stages
    out, bias, scratch = outputs
    m, n, _k = sizes
    buffers = gl.allocate_shared_memory(out.dtype, [2, MMA_M, BOX], out.layout)
    stage, phase = free_all_stages(C)
    await_previous_kernel(C.DEPENDENT)
    for item in range(gl.program_id(0), item_count(sizes, C), gl.num_programs(0)):
        m0, n0 = tile_origin(item, sizes, C)
        first, end = steps_of(item, sizes, C)
        if CONSUMER == 0 or m0 + MMA_M < m:
            if len(scales) > 0:
                sums, stage, phase = _fp8_mainloop(stages, stage, phase, end - first, CONSUMER, C)
            else:
                sums, stage, phase = _mainloop(stages, stage, phase, end - first, CONSUMER, C)
            result = out, bias, first_row(m0, CONSUMER, m), n0, n
            if C.SPLIT_K > 1:
                _reduce(sums, buffers, result, scratch, item, CONSUMER, C)
            else:
                _epilogue(sums, buffers, result, C)
        else:  # it has no rows, but the producer waits for both consumers
            for _step in range(first, end):
                mbarrier.wait(full.index(stage), phase)
                meet_at("bar.arrive", stage, C)
                stage, phase = advance(stage, phase, C)
    tma.store_wait(0)
