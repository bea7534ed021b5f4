"""The multistage pipeline in shared memory, which the producer fills and the consumers drain.

Each side keeps its own stage index, and an mbarrier phase that flips whenever the index wraps.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

MMA_M = gl.constexpr(64)  # rows of one wgmma, and so of one consumer

_ARRIVALS = gl.constexpr(65)  # the producer's 64 threads for the rows, and one for the weights


@gluon.constexpr_function
def swizzled(bits, rank):
    return gl.NVMMASharedLayout(128, bits, rank=rank)


@gluon.constexpr_function
def row_layout(bits, warps):
    """16 bytes a thread, and 128 bytes of four rows a warp."""
    return gl.BlockedLayout([1, 128 // bits], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def allocate_stages(dtype: gl.constexpr, C: gl.constexpr):
    """Each consumer's rows, the weights, and the mbarriers `full` and `empty`."""
    layout: gl.constexpr = swizzled(dtype.primitive_bitwidth, 2)
    rows = gl.allocate_shared_memory(dtype, [C.NUM_STAGES * C.CONSUMERS, MMA_M, C.BLOCK_K], layout)
    weights = gl.allocate_shared_memory(dtype, [C.NUM_STAGES, C.BLOCK_N, C.BLOCK_K], layout)
    return (
        rows,
        weights,
        allocate_barriers(C.NUM_STAGES, _ARRIVALS),
        allocate_barriers(C.NUM_STAGES, C.CONSUMERS),
    )


@gluon.jit
def advance(stage, phase, C: gl.constexpr):
    wraps = stage == C.NUM_STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)
