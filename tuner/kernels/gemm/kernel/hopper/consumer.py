"""The dense kernel's consumers. Each is a warpgroup that sums and stores 64 rows of a tile.

A main loop returns the sums in subtiles, and the pipeline's new stage and phase.
"""
# mypy: disable-error-code="assignment,var-annotated"

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from tuner.kernels.gemm.kernel.hopper import wgmma
from tuner.kernels.gemm.kernel.hopper.ring import (
    BOX,
    ROW_BYTES,
    first_row,
    rows_in_ring,
    tile_count,
    tile_origin,
)
from tuner.kernels.gemm.kernel.hopper.wgmma import MMA_M, SUBTILE_N, mma_layout
from tuner.kernels.runtime.device import await_previous_kernel
from tuner.kernels.runtime.hopper import (
    advance,
    free_all_stages,
    meet_at,
    previous_stage,
    side_by_side,
    tma_store,
)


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
def consumer_warps(stages, bias, out, sizes, CONSUMER: gl.constexpr, C: gl.constexpr):
    m, n, k = sizes
    _, full, scales = stages
    buffers = gl.allocate_shared_memory(out.dtype, [2, MMA_M, BOX], out.layout)
    stage, phase = free_all_stages(C)
    steps = gl.cdiv(k, C.BLOCK_K)
    await_previous_kernel(C.DEPENDENT)
    for tile in range(gl.program_id(0), tile_count(sizes, C), gl.num_programs(0)):
        m0, n0 = tile_origin(tile, sizes, C)
        if CONSUMER == 0 or m0 + MMA_M < m:
            if len(scales) > 0:
                sums, stage, phase = _fp8_mainloop(stages, stage, phase, steps, CONSUMER, C)
            else:
                sums, stage, phase = _mainloop(stages, stage, phase, steps, CONSUMER, C)
            result = out, bias, first_row(m0, CONSUMER, m), n0, n
            # The last box ends with the tile, so it may store some columns a second time.
            # The first waits for all stores: the previous tile may have ended on its buffer.
            for first in gl.static_range(0, C.BLOCK_N, BOX):
                buffer = buffers.index(first // BOX % 2)
                _store_box(sums, min(first, C.BLOCK_N - BOX), buffer, result, min(first, 1))
        else:  # it has no rows, but the producer waits for both consumers
            for _step in range(steps):
                mbarrier.wait(full.index(stage), phase)
                meet_at("bar.arrive", stage, C)
                stage, phase = advance(stage, phase, C)
    tma.store_wait(0)
