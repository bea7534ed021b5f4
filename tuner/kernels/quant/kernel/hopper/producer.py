"""The stages in shared memory, and the producer's loop that fills them."""
# mypy: disable-error-code="assignment,var-annotated"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from tuner.kernels.quant import specialized
from tuner.kernels.quant.kernel.hopper.layouts import lower_height
from tuner.kernels.quant.kernel.packed import scale_bits
from tuner.kernels.quant.kernel.unpack import SLAB
from tuner.kernels.runtime.hopper import (
    advance,
    allocate_barriers,
    cp_async,
    meet_at,
    reinterpret,
    row_layout,
    swizzled,
    tma_load,
)

LINE_ROWS = gl.constexpr(specialized.LINE_ROWS)


@gluon.jit
def _allocate_groups(source, C: gl.constexpr):
    if source is None:
        return ()
    else:
        shape: gl.constexpr = [C.NUM_STAGES, source.block_shape[1], C.BLOCK_N]
        return (gl.allocate_shared_memory(gl.int32, shape, gl.NVMMASharedLayout(0, 32, rank=2)),)


@gluon.jit
def allocate_stages(dtype: gl.constexpr, w, C: gl.constexpr):
    """Rows of x, words, the scales and any zero points, and the mbarriers `full`."""
    LINES: gl.constexpr = C.BLOCK_K // SLAB * C.BLOCK_N // LINE_ROWS
    return (
        gl.allocate_shared_memory(dtype, [C.NUM_STAGES, C.BLOCK_M, C.BLOCK_K], swizzled(16, 2)),
        gl.allocate_shared_memory(gl.int32, [C.NUM_STAGES, LINES, 4 * LINE_ROWS], swizzled(32, 2)),
        _allocate_groups(w[1], C) + _allocate_groups(w[2], C),
        allocate_barriers(C.NUM_STAGES, 32 * C.PRODUCER_WARPS + 1),  # and one for the weights
    )


@gluon.constexpr_function
def _bands(block_m):
    """The first row and the number of rows that each height adds to the one below it."""
    height, bands = block_m, []
    while height:
        lower = lower_height(height, block_m)
        bands, height = [(lower, height - lower), *bands], lower
    return bands


@gluon.jit
def band_rows(C: gl.constexpr):
    """The indices of a tile's rows, band by band."""
    BANDS: gl.constexpr = _bands(C.BLOCK_M)
    rows = ()
    layout: gl.constexpr = gl.SliceLayout(1, row_layout(16, C.PRODUCER_WARPS))
    for band in gl.static_range(len(BANDS)):
        rows += (BANDS[band][0] + gl.arange(0, BANDS[band][1], layout),)
    return rows


@gluon.jit
def _load_weights(stages, stage, w, matrix, first_row, step, C: gl.constexpr):
    _, words, groups, full = stages
    barrier = full.index(stage)
    ZEROS: gl.constexpr = groups[1].shape[1] if C.PACKED.ZEROS else 0
    mbarrier.expect(barrier, 4 * C.BLOCK_N * (C.BLOCK_K // 8 + groups[0].shape[1] + ZEROS))
    origin = matrix, step * (C.BLOCK_K // SLAB), 0, first_row // LINE_ROWS, 0
    tma_load(w[0], origin, barrier, words.index(stage).reshape(w[0].block_shape))
    group = step.to(gl.uint32) * C.BLOCK_K // C.PACKED.GROUP
    for kind in gl.static_range(len(groups)):
        word = (group // (4 if kind else 32 // scale_bits(C.PACKED.SCALES))).to(gl.int32)
        source = w[1 + kind]
        tile = reinterpret(groups[kind].index(stage), gl.int32, source.block_shape, source.layout)
        tma_load(source, (matrix, word, 0, first_row), barrier, tile)


@gluon.jit
def load_tile(pipeline, rows, weights, first_step, end_step, k, signal, C: gl.constexpr):
    """Returns the next stage.

    `rows` are x, the offsets of `band_rows` in it, and how many exist. Bands that no consumer will
    read are skipped. `weights` are the descriptors, the matrix and the tile's first row in it.
    `signal` is empty, or an mbarrier and the step at which to arrive at it.
    """
    stages, stage = pipeline
    x, offsets, count = rows
    BANDS: gl.constexpr = _bands(C.BLOCK_M)
    lane = gl.arange(0, C.BLOCK_K, gl.SliceLayout(0, row_layout(16, C.PRODUCER_WARPS)))[None, :]
    indices = band_rows(C)
    for step in range(first_step, end_step):
        if len(signal) > 0:
            mbarrier.arrive(signal[0], pred=step == signal[1])
        meet_at("bar.sync", stage, C)
        _load_weights(stages, stage, weights[0], weights[1], weights[2], step, C)
        ks = step * C.BLOCK_K + lane
        height = count if C.EVEN_K else gl.where(ks < k, count, 0)
        for band in gl.static_range(len(BANDS)):
            if band == 0 or count > BANDS[band][0]:
                cp_async(
                    stages[0].index(stage).slice(BANDS[band][0], BANDS[band][1]),
                    x + (offsets[band][:, None] + ks), indices[band][:, None] < height,
                    cache_modifier=".cg",
                )  # fmt: skip
        async_copy.mbarrier_arrive(stages[3].index(stage), increment_count=False)
        stage, _ = advance(stage, 0, C)
    return stage
