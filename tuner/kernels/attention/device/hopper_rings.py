"""What the loader and the workers share: rings of tiles, and a note that describes each tile.

A ring is (slices, filled, emptied): the one or two slices of a head, and two barriers, for each
stage. Both sides count the tiles that have gone through a ring, and that count gives the stage and
the barriers' phase.

A note is (blocks, first key, seq, kv_head, q_start, q_len, k_len, split, splits, first program,
first row).
"""

# Tuples grow while the kernel compiles.
# mypy: disable-error-code=assignment

from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

ROWS = gl.constexpr(64)  # of one worker: what one matrix instruction takes
NOTE_SIZE = gl.constexpr(16)
_LOADER_THREADS = gl.constexpr(128)


@dataclass(frozen=True, repr=False)
class Form:
    """The kernel's constants, as one."""

    k_page_stride: gl.constexpr
    k_slot_stride: gl.constexpr
    v_page_stride: gl.constexpr
    v_slot_stride: gl.constexpr
    unit: gl.constexpr
    group: gl.constexpr
    page: gl.constexpr
    key_alignment: gl.constexpr
    k_dim: gl.constexpr
    v_dim: gl.constexpr
    v_span: gl.constexpr
    plain_scores: gl.constexpr
    workers: gl.constexpr
    block_m: gl.constexpr
    block_n: gl.constexpr
    block_seqs: gl.constexpr
    takes: gl.constexpr
    mixed: gl.constexpr
    shares: gl.constexpr
    merge_rows: gl.constexpr
    merge_splits: gl.constexpr
    hold_q: gl.constexpr

    def __repr__(self) -> str:  # becomes part of a function's name
        return "_".join(str(int(field.value)) for field in vars(self).values())


@gluon.constexpr_function
def form_of(*values):
    return Form(*map(gl.constexpr, values))


@gluon.constexpr_function
def _swizzled(width):
    return gl.NVMMASharedLayout(min(2 * width, 128), 16, rank=2)


@gluon.constexpr_function
def replicated(size):
    """Every warp holds all of a vector."""
    return gl.BlockedLayout([size], [32], [4], [0])


@gluon.jit
def make_ring(
    dtype: gl.constexpr, STAGES: gl.constexpr, HEIGHT: gl.constexpr,
    MAIN: gl.constexpr, REST: gl.constexpr, READERS: gl.constexpr,
):  # fmt: skip
    slices = (gl.allocate_shared_memory(dtype, [STAGES, HEIGHT, MAIN], _swizzled(MAIN)),)
    if REST:
        slices += (gl.allocate_shared_memory(dtype, [STAGES, HEIGHT, REST], _swizzled(REST)),)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=_LOADER_THREADS)
        mbarrier.init(emptied.index(stage), count=READERS)
    return slices, filled, emptied


@gluon.jit
def _place(ring, count):
    STAGES: gl.constexpr = ring[1].shape[0]
    count = count.to(gl.uint32)
    return (count % STAGES).to(gl.int32), (count // STAGES % 2).to(gl.int32)


@gluon.jit
def await_emptied(ring, count):
    stage, phase = _place(ring, count)
    mbarrier.wait(ring[2].index(stage), phase ^ 1)
    return stage


@gluon.jit
def mark_filled(ring, stage):
    """Takes effect when the copies that were started so far have landed."""
    async_copy.mbarrier_arrive(ring[1].index(stage), increment_count=False)


@gluon.jit
def await_filled(ring, count):
    stage, phase = _place(ring, count)
    mbarrier.wait(ring[1].index(stage), phase)
    return stage


@gluon.jit
def mark_emptied(ring, stage):
    tl.debug_barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring[2].index(stage))


@gluon.jit
def write_note(note, fields):
    lanes = gl.arange(0, NOTE_SIZE, replicated(NOTE_SIZE))
    packed = gl.zeros_like(lanes)
    for index in gl.static_range(len(fields)):
        packed = gl.where(lanes == index, fields[index], packed)
    note.store(packed)
    tl.debug_barrier()


@gluon.jit
def read_note(note):
    packed = note.load(replicated(NOTE_SIZE))
    return (
        _field(packed, 0), _field(packed, 1), _field(packed, 2), _field(packed, 3),
        _field(packed, 4), _field(packed, 5), _field(packed, 6), _field(packed, 7),
        _field(packed, 8), _field(packed, 9), _field(packed, 10),
    )  # fmt: skip


@gluon.jit
def _field(packed, INDEX: gl.constexpr):
    return gl.sum(gl.where(gl.arange(0, NOTE_SIZE, replicated(NOTE_SIZE)) == INDEX, packed, 0), 0)
