"""The multistage pipeline in shared memory, which the producer fills and the consumers drain."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tuner.kernels.runtime.hopper import allocate_barriers, swizzled

MMA_M = gl.constexpr(64)  # rows of one wgmma, and so of one consumer

_ARRIVALS = gl.constexpr(65)  # the producer's 64 threads for the rows, and one for the weights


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
