"""The tile scheduler: how a persistent program gets its next work item.

Programs claim whole tiles through the atomic counters[0] and counters[1]. With STREAM_K, the key
blocks of all tiles are numbered consecutively instead, and each program of a KV head takes an equal
share of that range. The grid is then (KV heads, programs for each).

`work` is (batch, counters, kv_heads, window).
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tuner.kernels.attention.kernel.hopper.queue import ROWS, replicated
from tuner.kernels.attention.kernel.schedule import locate, stream_k_share

_ALL_BLOCKS = gl.constexpr(2**30)


class WorkItem(NamedTuple):
    """Some or all of the key blocks of one tile."""

    found: gl.tensor
    seq: gl.tensor
    tile: gl.tensor
    kv_head: gl.tensor
    first_block: gl.tensor
    end_block: gl.tensor
    # In stream-K's numbering of blocks:
    tile_start: gl.tensor
    tile_end: gl.tensor
    share: gl.tensor


@gluon.jit
def first_item(work, C: gl.constexpr):
    """The cursor for `next_item`, and a work item."""
    batch, _counters, _kv_heads, window = work
    if C.STREAM_K:
        total, share = stream_k_share(batch, _offs_seq(C), gl.num_programs(1), window, C)
        position = gl.program_id(1) * share
        return next_item(work, (position, gl.minimum(position + share, total), share), C)
    elif C.MIXED:
        return next_item(work, gl.program_id(0) % 2, C)
    else:
        return gl.to_tensor(0), _whole_tile(work, gl.program_id(0), C.ROW_FILTER, C)


@gluon.jit
def next_item(work, cursor, C: gl.constexpr):
    """A mixed batch has a counter for prompts and one for decodes, which a program uses in turn.

    Decodes are memory-bound and prompts compute-bound, so the two overlap across the card.
    """
    counters = work[1]
    if C.STREAM_K:
        return _next_stream_k(work, cursor, C)
    elif C.MIXED:
        found, seq, tile, kv_head, tries = False, 0, 0, 0, 0
        while (tries < 2) & ~found:
            claimed = gl.atomic_add(counters + cursor, 1, sem="relaxed")
            item = _whole_tile(work, claimed, gl.where(cursor == 0, ROWS, -ROWS), C)
            found, seq, tile, kv_head = item.found, item.seq, item.tile, item.kv_head
            cursor, tries = cursor ^ 1, tries + 1
        return cursor, _unsplit(found, seq, tile, kv_head)
    else:
        claimed = gl.num_programs(0) + gl.atomic_add(counters, 1, sem="relaxed")
        return cursor, _whole_tile(work, claimed, C.ROW_FILTER, C)


@gluon.jit
def split_of(tile_start, tile_end, share, C: gl.constexpr):
    """Which of the tile's splits this program has, how many there are, and who has the first."""
    if C.STREAM_K:
        first_program = tile_start // share
        splits = (tile_end - 1) // share - first_program + 1
        return gl.program_id(1) - first_program, splits, first_program
    else:
        return tile_start, tile_start + 1, tile_start


@gluon.jit
def reset_counters(work, C: gl.constexpr):
    """counters[2] counts the programs that are done. The last of them zeroes all three."""
    counters = work[1]
    if not C.STREAM_K:
        if gl.atomic_add(counters + 2, 1, sem="acq_rel") == gl.num_programs(0) - 1:
            for i in gl.static_range(3):
                gl.store(counters + i, 0)


@gluon.jit
def _offs_seq(C: gl.constexpr):
    return gl.arange(0, C.BLOCK_SEQS, replicated(C.BLOCK_SEQS // 32))


@gluon.jit
def _whole_tile(work, claimed, row_filter, C: gl.constexpr):
    batch, _counters, kv_heads, _window = work
    seq, tile, found, _ = locate(
        batch, claimed // kv_heads, _offs_seq(C), 0, 0, 0, row_filter, False, False, C
    )
    return _unsplit(found != 0, seq, tile, claimed % kv_heads)


@gluon.jit
def _unsplit(found, seq, tile, kv_head):
    zero = gl.to_tensor(0)
    return WorkItem(found, seq, tile, kv_head, zero, zero + _ALL_BLOCKS, zero, zero, zero)


@gluon.jit
def _next_stream_k(work, cursor, C: gl.constexpr):
    """A tile's count of blocks is an estimate here, so its last item takes all that are left."""
    batch, _counters, _kv_heads, window = work
    position, stop, share = cursor
    item = _unsplit(position < stop, gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0))
    if position < stop:
        seq, rank, blocks, _ = locate(
            batch, position, _offs_seq(C), 0, 0, window, C.ROW_FILTER, False, True, C
        )
        tile, first = rank // blocks, rank % blocks
        start = position - first
        position = start + blocks
        end_block = gl.where(position <= stop, _ALL_BLOCKS, stop - start)
        item = WorkItem(
            item.found, seq, tile, gl.program_id(0), first, end_block, start, position, share
        )
    return (position, stop, share), item
