"""The tile scheduler: how a persistent program gets its next work item.

With WHOLE_TILES, programs claim tiles through the atomic counters[0] and counters[1]. With
STREAM_K, the key blocks of all tiles are numbered consecutively, and each program of a KV head
takes an equal share of that range. With both, the real lengths decide, for all programs alike.
Decodes with a merge launch have large partial results. If slightly longer shares need not cross
from one tile to the next, their tiles are cut into such chunks instead, one for each program.

`work` is (batch, counters, kv_heads, (window, right), max_splits).
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tuner.kernels.attention.kernel.hopper.queue import ROWS, replicated
from tuner.kernels.attention.kernel.hopper.stream_k import (
    aligned_share,
    equal_share,
    locate_step,
    stream_k_pays,
)
from tuner.kernels.attention.kernel.schedule import locate

_ALL_BLOCKS = gl.constexpr(2**30)


class WorkItem(NamedTuple):
    """Some or all of the key blocks of one tile."""

    found: gl.tensor
    seq: gl.tensor
    tile: gl.tensor
    kv_head: gl.tensor
    first_block: gl.tensor
    end_block: gl.tensor
    split: gl.tensor
    splits: gl.tensor
    first_program: gl.tensor  # the one that has split 0, if programs are numbered head by head


class Cursor(NamedTuple):
    """What is left of a program's share of stream-K. A share of 0 stands for whole tiles.

    `position` is then the counter that a mixed batch uses next: the producer is short of registers.
    """

    position: gl.tensor
    stop: gl.tensor
    share: gl.tensor


@gluon.jit
def stream_k_program(work):
    """This program's KV head, its number among that head's programs, and how many those are.

    Heads are adjacent, because they share pages. Programs past the last full set get no share.
    """
    program, kv_heads = gl.program_id(0), work[2]
    return program % kv_heads, program // kv_heads, gl.num_programs(0) // kv_heads


@gluon.jit
def first_item(work, C: gl.constexpr):
    """The cursor for `next_item`, and a work item."""
    batch, _counters, kv_heads, mask, max_splits = work
    position, stop, share = gl.program_id(0) % 2, gl.to_tensor(0), gl.to_tensor(0)
    chunk = gl.to_tensor(0)
    if C.STREAM_K:
        _kv_head, number, programs = stream_k_program(work)
        total, share, cost = equal_share(batch, _offs_seq(C), programs, max_splits, mask, C)
        if C.WHOLE_TILES:
            claimants = gl.num_programs(0).to(gl.float32) / kv_heads
            share *= stream_k_pays(batch, _offs_seq(C), cost, claimants, mask, C).to(gl.int32)
        elif C.MERGE_LAUNCH:
            chunk, chunks = aligned_share(batch, _offs_seq(C), programs, share, mask, C)
            total, share = gl.where(chunk > 0, chunks, total), gl.where(chunk > 0, 1, share)
        position = gl.where(share > 0, number * share, position)
        stop = gl.minimum(position + share, total)
    return next_item(work, Cursor(position, stop, share), C, True, chunk)


@gluon.jit
def next_item(work, cursor, C: gl.constexpr, IS_FIRST: gl.constexpr = False, chunk=0):
    if not C.STREAM_K:
        cursor, item = _next_whole_tile(work, cursor, IS_FIRST, C)
    elif not C.WHOLE_TILES or cursor.share > 0:
        cursor, item = _next_stream_k(work, cursor, gl.to_tensor(chunk), C)
    else:
        cursor, item = _next_whole_tile(work, cursor, IS_FIRST, C)
    return cursor, item


@gluon.jit
def reset_counters(work, cursor, C: gl.constexpr):
    """counters[2] counts the programs that are done. The last of them zeroes all three."""
    counters = work[1]
    if C.WHOLE_TILES:
        if cursor.share == 0:
            if gl.atomic_add(counters + 2, 1, sem="acq_rel") == gl.num_programs(0) - 1:
                for i in gl.static_range(3):
                    gl.store(counters + i, 0)


@gluon.jit
def _offs_seq(C: gl.constexpr):
    return gl.arange(0, C.BLOCK_SEQS, replicated(C.BLOCK_SEQS // 32))


@gluon.jit
def _next_whole_tile(work, cursor, IS_FIRST: gl.constexpr, C: gl.constexpr):
    """A mixed batch has a counter for prompts and one for decodes, which a program uses in turn.

    Decodes are memory-bound and prompts compute-bound, so the two overlap across the card.
    """
    counters = work[1]
    if C.MIXED:
        found, seq, tile, kv_head, tries, counter = False, 0, 0, 0, 0, cursor.position
        while (tries < 2) & ~found:
            claimed = gl.atomic_add(counters + counter, 1, sem="relaxed")
            item = _whole_tile(work, claimed, gl.where(counter == 0, ROWS, -ROWS), C)
            found, seq, tile, kv_head = item.found, item.seq, item.tile, item.kv_head
            counter, tries = counter ^ 1, tries + 1
        return Cursor(counter, cursor.stop, cursor.share), _unsplit(found, seq, tile, kv_head)
    elif IS_FIRST:
        return cursor, _whole_tile(work, gl.program_id(0), C.ROW_FILTER, C)
    else:
        claimed = gl.num_programs(0) + gl.atomic_add(counters, 1, sem="relaxed")
        return cursor, _whole_tile(work, claimed, C.ROW_FILTER, C)


@gluon.jit
def _whole_tile(work, claimed, row_filter, C: gl.constexpr):
    batch, kv_heads = work[0], work[2]
    seq, tile, found, _ = locate(
        batch, claimed // kv_heads, _offs_seq(C), 0, 0, 0, row_filter, False, C
    )
    return _unsplit(found != 0, seq, tile, claimed % kv_heads)


@gluon.jit
def _unsplit(found, seq, tile, kv_head):
    zero = gl.to_tensor(0)
    return WorkItem(found, seq, tile, kv_head, zero, zero + _ALL_BLOCKS, zero, zero + 1, zero)


@gluon.jit
def _next_stream_k(work, cursor, chunk, C: gl.constexpr):
    """A share's tiles are taken from last to first, so that it begins at some tile's first key and
    ends at another's last. Tiles that share keys, as through a cached prefix, then read them at
    about the same time, and all but the first find them in L2.

    A tile's count of blocks is an estimate here, so its last item takes all that are left.
    The cursor counts chunks of `chunk` blocks or, if that is 0, blocks.
    """
    batch, mask = work[0], work[3]
    position, stop, share = cursor
    item = _unsplit(position < stop, gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0))
    if position < stop:
        seq, tile, rank, steps = locate_step(batch, stop - 1, chunk, _offs_seq(C), mask, C)
        end, step_blocks = rank + 1, gl.maximum(chunk, 1)
        stop -= end  # where the tile begins
        first_block = gl.maximum(position - stop, 0) * step_blocks
        end_block = gl.where(end < steps, end * step_blocks, _ALL_BLOCKS)
        kv_head, number, programs = stream_k_program(work)
        lowest, highest = stop // share, (stop + steps - 1) // share
        item = WorkItem(
            item.found, seq, tile, kv_head, first_block, end_block,
            number - lowest, highest - lowest + 1, kv_head * programs + lowest,
        )  # fmt: skip
    return Cursor(position, stop, share), item
