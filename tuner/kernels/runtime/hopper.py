"""What the warp-specialized GEMMs share: a multistage pipeline's mbarriers, layouts and copies.

Each side of a pipeline keeps its own stage index, and a phase that flips whenever the index wraps.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

# Triton 3.9 renamed these.
cp_async = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)
tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
tma_store = getattr(tma, "async_store", tma.async_copy_shared_to_global)
_SHARED = vars(gl.shared_memory_descriptor)
reinterpret = _SHARED.get("reinterpret") or _SHARED["_reinterpret"]

_BARRIERS, _FIRST_BARRIER = gl.constexpr(16), gl.constexpr(8)  # Triton takes its own from 0 on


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
def advance(stage, phase, C: gl.constexpr):
    wraps = stage == C.NUM_STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def advance_by(stage, phase, steps, C: gl.constexpr):
    """For after branches: what comes out of them, ptxas would not keep in uniform registers."""
    passed = (stage + steps).to(gl.uint32)
    wraps = (passed // C.NUM_STAGES).to(gl.int32)
    return (passed % C.NUM_STAGES).to(gl.int32), phase ^ wraps & 1


@gluon.jit
def meet_at(INSTRUCTION: gl.constexpr, stage, C: gl.constexpr):
    """Consumers free a stage by "bar.arrive" at a named barrier, and the producer takes it by
    "bar.sync". Around an mbarrier, Triton would twice make all consumers wait for each other.
    """
    gl.static_assert(_FIRST_BARRIER + C.NUM_STAGES <= _BARRIERS, "each stage needs a named barrier")
    THREADS: gl.constexpr = 32 * (C.CONSUMER_WARPS + C.PRODUCER_WARPS)
    gl.inline_asm_elementwise(
        f"{INSTRUCTION} $1, {THREADS};", "=r,r", [_FIRST_BARRIER + stage], gl.int32, False, 1
    )


@gluon.jit
def previous_stage(stage, C: gl.constexpr):
    """Not kept in a variable: Triton 3.6 does not carry a mere copy of another around a loop."""
    return gl.where(stage == 0, C.NUM_STAGES, stage) - 1


@gluon.jit
def free_all_stages(C: gl.constexpr):
    """The consumers begin with this. Returns their stage and phase."""
    for stage in gl.static_range(C.NUM_STAGES):
        meet_at("bar.arrive", gl.to_tensor(stage), C)
    return 0, 0


@gluon.jit
def side_by_side(tiles):
    """Tiles of equal shape as one. No value changes its thread."""
    if len(tiles) == 1:
        return tiles[0]
    else:
        half: gl.constexpr = len(tiles) // 2
        left, right = side_by_side(tiles[:half]), side_by_side(tiles[half:])
        return gl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])
