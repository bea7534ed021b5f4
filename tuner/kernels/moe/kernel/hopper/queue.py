"""The work-descriptor queue, a ring buffer in shared memory, and the warps at its two ends.

The scheduler warp pushes a descriptor when the producer asks for one. All other warps read it,
and the signal warp retires it. Each counts descriptors in `seq`, which gives slot and phase.
"""
# mypy: disable-error-code="assignment"

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tuner.kernels.moe.kernel.routing import locate
from tuner.kernels.runtime.hopper import allocate_barriers

END, UP, DOWN = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)

_SLOTS = gl.constexpr(8)
_FIELDS = gl.constexpr(8)


@gluon.jit
def allocate_queue(CONSUMERS: gl.constexpr):
    """The descriptors' slots, and the mbarriers `written`, `wanted`, `stored` and `retired`."""
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    slots = gl.allocate_shared_memory(gl.int32, [_SLOTS, _FIELDS], plain)
    written, wanted = allocate_barriers(_SLOTS, 1), allocate_barriers(1, 1)
    stored, retired = allocate_barriers(_SLOTS, CONSUMERS), allocate_barriers(_SLOTS, 1)
    return slots, written, wanted, stored, retired


@gluon.jit
def request_work(queue, now):
    mbarrier.arrive(queue[2].index(0), pred=now)


@gluon.jit
def _phase(seq):
    return seq // _SLOTS & 1


@gluon.jit
def mark_stored(queue, seq):
    """A consumer is done with a work item."""
    tl.debug_barrier()
    mbarrier.arrive(queue[3].index(seq % _SLOTS))


@gluon.jit
def _push(queue, seq, fields):
    lanes = gl.arange(0, _FIELDS, gl.BlockedLayout([_FIELDS], [32], [1], [0]))
    packed = gl.zeros_like(lanes)
    for index in gl.static_range(len(fields)):
        packed = gl.where(lanes == index, fields[index], packed)
    mbarrier.wait(queue[4].index(seq % _SLOTS), _phase(seq) ^ 1)
    queue[0].index(seq % _SLOTS).store(packed)
    tl.debug_barrier()
    mbarrier.arrive(queue[1].index(seq % _SLOTS))


@gluon.jit
def read_work(queue, seq):
    """kind, expert, first row, rows, first column, columns' end, tile."""
    mbarrier.wait(queue[1].index(seq % _SLOTS), _phase(seq))
    replicated: gl.constexpr = gl.BlockedLayout([_FIELDS], [32], [gl.num_warps()], [0])
    packed = queue[0].index(seq % _SLOTS).load(replicated)
    return (
        _field(packed, 0), _field(packed, 1), _field(packed, 2), _field(packed, 3),
        _field(packed, 4), _field(packed, 5), _field(packed, 6),
    )  # fmt: skip


@gluon.jit
def _field(packed, INDEX: gl.constexpr):
    return gl.sum(gl.where(gl.arange(0, _FIELDS, packed.type.layout) == INDEX, packed, 0), 0)


@gluon.jit
def _work_of(claim, tiles, lag, ups, downs):
    """Whether a claim is for the up GEMM, and its index among that GEMM's work items.

    A row tile has `ups` and `downs` items. The down items follow `lag` tiles behind, so that
    compute-bound and memory-bound work overlap.
    """
    mixed = claim - lag * ups
    turn, within = mixed // (ups + downs), mixed % (ups + downs)
    is_up = (mixed < 0) | ((turn < tiles - lag) & (within < ups))
    downs_before = gl.where(mixed < 0, 0, turn * downs)
    ups_before = gl.minimum(lag + turn + 1, tiles) * ups
    return is_up, claim - gl.where(is_up, downs_before, ups_before)


@gluon.jit
def scheduler_warp(schedule, C: gl.constexpr, GRAIN: gl.constexpr = 0):
    queue, table, progress, n, k, lag, down_tiles = schedule
    ups, downs = gl.cdiv(n, C.HIDDEN_N), gl.cdiv(k, down_tiles * C.BLOCK_N)
    tiles = gl.load(table)
    claim, seq = gl.atomic_add(progress, 1, sem="relaxed"), 0
    while claim < tiles * (ups + downs):
        is_up, work = _work_of(claim, tiles, gl.minimum(lag, tiles), ups, downs)
        expert, first_row, count, column, tile = locate(
            table, work, gl.where(is_up, ups, downs), C.BLOCK_M, GRAIN
        )
        if not is_up:
            while gl.atomic_add(progress + 1 + tile, 0, sem="acquire") < ups:
                pass
        first = column * gl.where(is_up, C.HIDDEN_N, down_tiles * C.BLOCK_N)
        end = gl.minimum(first + down_tiles * C.BLOCK_N, k)
        kind = gl.where(is_up, UP, DOWN)
        _push(queue, seq, (kind, expert, first_row, count, first, end, tile))
        mbarrier.wait(queue[2].index(0), seq & 1)  # for `request_work`
        claim = gl.atomic_add(progress, 1, sem="relaxed")
        seq += 1
    _push(queue, seq, (END,))


@gluon.jit
def signal_warp(queue, progress):
    """A release waits for earlier stores to land, which would stall the consumers' wgmmas."""
    seq = 0
    kind, _expert, _first_row, _count, _first, _end, tile = read_work(queue, seq)
    while kind != END:
        mbarrier.wait(queue[3].index(seq % _SLOTS), _phase(seq))  # for `mark_stored`
        if kind == UP:
            gl.atomic_add(progress + 1 + tile, 1, sem="release")
        tl.debug_barrier()
        mbarrier.arrive(queue[4].index(seq % _SLOTS))  # retires the slot
        seq += 1
        kind, _expert, _first_row, _count, _first, _end, tile = read_work(queue, seq)
