"""From producer to consumers: ring buffers of tiles, and the work-descriptor queue.

A ring is (slices, full, empty): for each stage, the slices of a head and two mbarriers.
Both sides count the tiles that have gone through a ring, and that count gives the stage and the
barriers' phase. The queue has one descriptor for each stage of the queries' ring, whose barriers
guard it too.
"""

# Tuples grow while the kernel compiles.
# mypy: disable-error-code=assignment

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from tuner.kernels.attention.config import CONSUMER_ROWS

ROWS = gl.constexpr(CONSUMER_ROWS)
DESCRIPTOR_SIZE = gl.constexpr(16)
_PRODUCER_THREADS = gl.constexpr(128)


class WorkDescriptor(NamedTuple):
    """One consumer's part of a work item."""

    blocks: gl.tensor  # of keys; 0 tells the consumer to exit
    first_key: gl.tensor
    seq: gl.tensor
    kv_head: gl.tensor
    q_start: gl.tensor
    q_len: gl.tensor
    k_len: gl.tensor
    split: gl.tensor
    splits: gl.tensor
    first_program: gl.tensor  # the one that has split 0
    first_row: gl.tensor


@gluon.constexpr_function
def swizzled(width):
    return gl.NVMMASharedLayout(min(2 * width, 128), 16, rank=2)


@gluon.constexpr_function
def replicated(size):
    """Every warp holds all of a vector."""
    return gl.BlockedLayout([size], [32], [4], [0])


@gluon.jit
def make_ring(
    dtype: gl.constexpr, STAGES: gl.constexpr, HEIGHT: gl.constexpr,
    MAIN: gl.constexpr, REST: gl.constexpr, CONSUMERS: gl.constexpr, PARTS: gl.constexpr = 1,
):  # fmt: skip
    """The main slice is cut into PARTS."""
    slices = ()
    for _ in gl.static_range(PARTS):
        slices += (
            gl.allocate_shared_memory(dtype, [STAGES, HEIGHT, MAIN // PARTS], swizzled(MAIN)),
        )
    if REST:
        slices += (gl.allocate_shared_memory(dtype, [STAGES, HEIGHT, REST], swizzled(REST)),)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=_PRODUCER_THREADS)
        mbarrier.init(empty.index(stage), count=CONSUMERS)
    return slices, full, empty


@gluon.jit
def _stage_and_phase(ring, count):
    STAGES: gl.constexpr = ring[1].shape[0]
    count = count.to(gl.uint32)
    return (count % STAGES).to(gl.int32), (count // STAGES % 2).to(gl.int32)


@gluon.jit
def producer_acquire(ring, count):
    stage, phase = _stage_and_phase(ring, count)
    mbarrier.wait(ring[2].index(stage), phase ^ 1)
    return stage


@gluon.jit
def producer_commit(ring, stage):
    """Takes effect when the copies that were started so far have landed."""
    async_copy.mbarrier_arrive(ring[1].index(stage), increment_count=False)


@gluon.jit
def consumer_wait(ring, count):
    stage, phase = _stage_and_phase(ring, count)
    mbarrier.wait(ring[1].index(stage), phase)
    return stage


@gluon.jit
def warpgroup_arrive(barriers, index):
    tl.debug_barrier()  # one thread arrives for all four warps
    mbarrier.arrive(barriers.index(index))


@gluon.jit
def consumer_release(ring, stage):
    warpgroup_arrive(ring[2], stage)


@gluon.jit
def write_descriptor(slot, fields):
    indices = gl.arange(0, DESCRIPTOR_SIZE, replicated(DESCRIPTOR_SIZE))
    packed = gl.zeros_like(indices)
    for index in gl.static_range(len(fields)):
        packed = gl.where(indices == index, fields[index], packed)
    slot.store(packed)
    tl.debug_barrier()


@gluon.jit
def read_descriptor(slot):
    packed = slot.load(replicated(DESCRIPTOR_SIZE))
    return WorkDescriptor(
        _field(packed, 0), _field(packed, 1), _field(packed, 2), _field(packed, 3),
        _field(packed, 4), _field(packed, 5), _field(packed, 6), _field(packed, 7),
        _field(packed, 8), _field(packed, 9), _field(packed, 10),
    )  # fmt: skip


@gluon.jit
def _field(packed, INDEX: gl.constexpr):
    return gl.sum(
        gl.where(gl.arange(0, DESCRIPTOR_SIZE, replicated(DESCRIPTOR_SIZE)) == INDEX, packed, 0), 0
    )
