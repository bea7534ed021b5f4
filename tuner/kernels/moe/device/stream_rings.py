"""What the roles of stream.py share: a ring of stages, and a ring of notes.

Each role counts what has gone through a ring. That count gives the slot and its barriers' phase.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

# Triton 3.9 renamed these.
load_cells = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)
load_tile = getattr(tma, "async_load", tma.async_copy_global_to_shared)
store_tile = getattr(tma, "async_store", tma.async_copy_shared_to_global)

ROWS = gl.constexpr(64)  # of one worker: what one matrix instruction takes
END, UP, DOWN = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)

_NOTES = gl.constexpr(8)
_FIELDS = gl.constexpr(8)
_ARRIVALS = gl.constexpr(65)  # the loader's threads for the rows, and one more for the weights


@gluon.constexpr_function
def swizzled(bits, rank):
    return gl.NVMMASharedLayout(128, bits, rank=rank)


@gluon.constexpr_function
def row_layout(bits, warps):
    """16 bytes a thread, and 128 bytes of four rows a warp."""
    return gl.BlockedLayout([1, 128 // bits], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def make_stages(dtype: gl.constexpr, C: gl.constexpr):
    """Each worker's rows, the weights, and the barriers `filled` and `emptied`."""
    layout: gl.constexpr = swizzled(dtype.primitive_bitwidth, 2)
    rows = gl.allocate_shared_memory(dtype, [C.STAGES * C.WORKERS, ROWS, C.DEPTH], layout)
    weights = gl.allocate_shared_memory(dtype, [C.STAGES, C.WIDTH, C.DEPTH], layout)
    return rows, weights, _barriers(C.STAGES, _ARRIVALS), _barriers(C.STAGES, C.WORKERS)


@gluon.jit
def advance(stage, phase, C: gl.constexpr):
    wraps = stage == C.STAGES - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def make_notes(C: gl.constexpr):
    """The notes, and the barriers `written`, `wanted`, `stored` and `retired`."""
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    notes = gl.allocate_shared_memory(gl.int32, [_NOTES, _FIELDS], plain)
    written, wanted = _barriers(_NOTES, 1), _barriers(1, 1)
    return notes, written, wanted, _barriers(_NOTES, C.WORKERS), _barriers(_NOTES, 1)


@gluon.jit
def ask_for_note(notes, now):
    mbarrier.arrive(notes[2].index(0), pred=now)


@gluon.jit
def await_request(notes, number):
    mbarrier.wait(notes[2].index(0), number & 1)


@gluon.jit
def _phase(number):
    return number // _NOTES & 1


@gluon.jit
def mark_stored(notes, number):
    """A worker is done with a piece."""
    tl.debug_barrier()
    mbarrier.arrive(notes[3].index(number % _NOTES))


@gluon.jit
def await_stored(notes, number):
    mbarrier.wait(notes[3].index(number % _NOTES), _phase(number))


@gluon.jit
def retire_note(notes, number):
    tl.debug_barrier()
    mbarrier.arrive(notes[4].index(number % _NOTES))


@gluon.jit
def write_note(notes, number, fields):
    lanes = gl.arange(0, _FIELDS, gl.BlockedLayout([_FIELDS], [32], [1], [0]))
    packed = gl.zeros_like(lanes)
    for index in gl.static_range(len(fields)):
        packed = gl.where(lanes == index, fields[index], packed)
    mbarrier.wait(notes[4].index(number % _NOTES), _phase(number) ^ 1)
    notes[0].index(number % _NOTES).store(packed)
    tl.debug_barrier()
    mbarrier.arrive(notes[1].index(number % _NOTES))


@gluon.jit
def read_note(notes, number):
    """kind, expert, first row, rows, first column, columns' end, tile."""
    mbarrier.wait(notes[1].index(number % _NOTES), _phase(number))
    everywhere: gl.constexpr = gl.BlockedLayout([_FIELDS], [32], [gl.num_warps()], [0])
    packed = notes[0].index(number % _NOTES).load(everywhere)
    return (
        _field(packed, 0), _field(packed, 1), _field(packed, 2), _field(packed, 3),
        _field(packed, 4), _field(packed, 5), _field(packed, 6),
    )  # fmt: skip


@gluon.jit
def _field(packed, INDEX: gl.constexpr):
    return gl.sum(gl.where(gl.arange(0, _FIELDS, packed.type.layout) == INDEX, packed, 0), 0)
