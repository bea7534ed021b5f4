"""The dense kernel's stages in shared memory, and the producer warp that fills them.

The ring is one buffer of 128-byte rows: first every stage's rows of x, then those of w. TMA copies
boxes of 64 rows, which Gluon wants aligned, and boxes of 16 for the rest of a width. So stages of w
lie in pairs, which share the box between them. At a width of 144, in rows:

    | 64 | 64 | 16 (32 unused) 16 | 64 | 64 |
"""
# mypy: disable-error-code="assignment,var-annotated"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from tuner.kernels.gemm import dense_tiles
from tuner.kernels.gemm.kernel.tile import origin_of
from tuner.kernels.quant.kernel.fp8 import BLOCK
from tuner.kernels.runtime.device import await_previous_kernel
from tuner.kernels.runtime.hopper import (
    advance,
    allocate_barriers,
    cp_async,
    meet_at,
    reinterpret,
    tma_load,
)
from tuner.kernels.runtime.wgmma import MMA_M, SUBTILE_N

BOX = gl.constexpr(64)
ROW_BYTES = gl.constexpr(dense_tiles.ROW_BYTES)
_LANES = gl.constexpr(32)


@gluon.constexpr_function
def _boxes(stages, width):
    """How many boxes so many stages of w take, with each pair and any last stage rounded up."""
    return stages // 2 * -(-2 * width // BOX.value) + stages % 2 * -(-width // BOX.value)


@gluon.constexpr_function
def ring_bytes(stages, block_m, width, has_scales):
    rows = stages * block_m + _boxes(stages, width) * BOX.value
    return rows * ROW_BYTES.value + has_scales * stages * 4 * (block_m + _LANES.value)


@gluon.jit
def allocate_stages(x, SCALED: gl.constexpr, C: gl.constexpr):
    """The ring, its mbarriers, and any scales of x and of w."""
    BOXES: gl.constexpr = C.NUM_STAGES * C.BLOCK_M // BOX + _boxes(C.NUM_STAGES, C.BLOCK_N)
    ring, scales = gl.allocate_shared_memory(x.dtype, [BOXES, BOX, C.BLOCK_K], x.layout), ()
    if SCALED:
        plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        scales += (gl.allocate_shared_memory(gl.float32, [C.NUM_STAGES, C.BLOCK_M], plain),)
        scales += (gl.allocate_shared_memory(gl.float32, [C.NUM_STAGES, _LANES], plain),)
    return ring, allocate_barriers(C.NUM_STAGES, 1 + _LANES * SCALED), scales


@gluon.jit
def rows_in_ring(stage, CONSUMER: gl.constexpr, C: gl.constexpr):
    """Where the consumer's rows of x begin, and those of w."""
    PAIR: gl.constexpr = _boxes(2, C.BLOCK_N) * BOX
    w = C.NUM_STAGES * C.BLOCK_M + (stage >> 1) * PAIR + (stage & 1) * (PAIR - C.BLOCK_N)
    return stage * C.BLOCK_M + CONSUMER * MMA_M, w


@gluon.jit
def item_count(sizes, C: gl.constexpr):
    """A work item is one split of one tile."""
    return gl.cdiv(sizes[0], C.BLOCK_M) * gl.cdiv(sizes[1], C.BLOCK_N) * C.SPLIT_K


@gluon.jit
def steps_of(item, sizes, C: gl.constexpr):
    """The first, and the end of them."""
    split, steps = item % C.SPLIT_K, gl.cdiv(sizes[2], C.BLOCK_K)
    return split * steps // C.SPLIT_K, (split + 1) * steps // C.SPLIT_K


@gluon.jit
def tile_origin(item, sizes, C: gl.constexpr):
    """The last tile of a row moves back to end with the matrix, as a consumer does in `first_row`.

    TMA takes several times as long to fill in a row that is out of bounds as to copy one. What
    two tiles then share, both store with the same bits. With scales it stops at a multiple of
    SCALE_N, so that no run of columns straddles two blocks.
    """
    m, n, _ = sizes
    m0, n0 = origin_of(item // C.SPLIT_K, m, n, C.BLOCK_M, C.BLOCK_N)
    return m0, gl.minimum(n0, gl.maximum(n - C.BLOCK_N + C.SCALE_N - 1, 0) & -C.SCALE_N)


@gluon.jit
def first_row(m0, consumer, m):
    return gl.minimum(m0 + consumer * MMA_M, gl.maximum(m - MMA_M, 0))


@gluon.jit
def _load_weights(ring, stage, barrier, w, n0, k0, C: gl.constexpr):
    WHOLE: gl.constexpr = C.BLOCK_N // BOX * BOX
    REST: gl.constexpr = C.BLOCK_N - WHOLE
    start = rows_in_ring(stage, 0, C)[1].to(gl.uint32)
    whole_at, rest_at = (stage & 1) * REST, (~stage & 1) * WHOLE  # within the tile
    for row in gl.static_range(0, WHOLE, BOX):
        box = ring.index(((start + whole_at) // BOX).to(gl.int32) + row // BOX)
        tma_load(w[0], (n0 + whole_at + row, k0), barrier, box)
    if REST > 0:
        shared = ring.index(((start + rest_at) // BOX).to(gl.int32))
        thin = reinterpret(
            shared, ring.dtype, [BOX // SUBTILE_N, SUBTILE_N, C.BLOCK_K], w[1].layout
        )
        for row in gl.static_range(0, REST, SUBTILE_N):
            box = thin.index(((stage & 1) * (BOX - REST) + row) >> 4)  # in boxes of 16
            tma_load(w[1], (n0 + rest_at + row, k0), barrier, box)


@gluon.jit
def _scale_offsets(scales, m0, n0, sizes, C: gl.constexpr):
    """In the first block, of each row's and each run of columns'. Those past the end repeat."""
    m, n, _ = sizes
    layout: gl.constexpr = gl.BlockedLayout([1], [_LANES], [1], [0])
    row = gl.arange(0, C.BLOCK_M, layout)
    rows = gl.minimum(first_row(m0, row // MMA_M, m) + row % MMA_M, m - 1)
    columns = n0 + gl.minimum(gl.arange(0, _LANES, layout) * C.SCALE_N, C.BLOCK_N - 1)
    return rows * scales[0][1], gl.minimum(columns, n - 1) // BLOCK * scales[1][1]


@gluon.jit
def producer_warp(stages, x, w, scales, sizes, C: gl.constexpr):
    """`w` has a descriptor for each kind of box. `scales` are pointers, each with its strides."""
    ring, full, staged_scales = stages
    m, stage = sizes[0], 0
    for item in range(gl.program_id(0), item_count(sizes, C), gl.num_programs(0)):
        m0, n0 = tile_origin(item, sizes, C)
        first, end = steps_of(item, sizes, C)
        if len(scales) > 0:
            offsets = _scale_offsets(scales, m0, n0, sizes, C)
        await_previous_kernel(C.DEPENDENT)  # after the divisions, which overlap that kernel's end
        for step in range(first, end):
            barrier, k0 = full.index(stage), step * C.BLOCK_K
            meet_at("bar.sync", stage, C)
            mbarrier.expect(barrier, (C.BLOCK_M + C.BLOCK_N) * ROW_BYTES)
            _load_weights(ring, stage, barrier, w, n0, k0, C)
            for consumer in gl.static_range(C.BLOCK_M // MMA_M):
                box = ring.index(stage * (C.BLOCK_M // MMA_M) + consumer)
                tma_load(x, (first_row(m0, consumer, m), k0), barrier, box)
            if len(scales) > 0:
                for each in gl.static_range(2):
                    source = scales[each][0] + (offsets[each] + step * scales[each][2])
                    cp_async(staged_scales[each].index(stage), source)
                async_copy.mbarrier_arrive(barrier, increment_count=False)
            stage = advance(stage, 0, C)[0]
    if len(scales) > 0:
        async_copy.commit_group()
        async_copy.wait_group(0)
