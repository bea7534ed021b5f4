"""How a persistent program comes by its next piece: some or all of the blocks of one tile.

Whole tiles are claimed from a queue, through counters[0] and counters[1]. With `shares`, the blocks
of all tiles are laid end to end instead, and each program of a KV head takes an equal stretch.

A claim is (found, seq, tile, kv_head, first block, end block, tile start, tile end, share), the
last three in blocks laid end to end. The grid of `shares` is (KV heads, programs of each).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tuner.kernels.attention.device.hopper_rings import ROWS, replicated
from tuner.kernels.attention.device.schedule import locate, share_out

_ALL_BLOCKS = gl.constexpr(2**30)


@gluon.jit
def first_claim(work, F: gl.constexpr):
    """The cursor for `next_claim`, and a claim."""
    batch, _counters, _kv_heads, reach = work
    if F.shares:
        total, share = share_out(
            batch, _lanes(F), gl.num_programs(1), reach, F.takes, F.group, F.block_m, F.block_n
        )
        position = gl.program_id(1) * share
        return next_claim(work, (position, gl.minimum(position + share, total), share), F)
    elif F.mixed:
        return next_claim(work, gl.program_id(0) % 2, F)
    else:
        return gl.to_tensor(0), _whole_tile(work, gl.program_id(0), F.takes, F)


@gluon.jit
def next_claim(work, cursor, F: gl.constexpr):
    """A mixed batch has two queues, and a program draws from them in turn.

    Decodes wait for memory and prompts for the matrix unit, so the two overlap across the card.
    """
    counters = work[1]
    if F.shares:
        return _next_of_share(work, cursor, F)
    elif F.mixed:
        found, seq, tile, kv_head, tries = False, 0, 0, 0, 0
        while (tries < 2) & ~found:
            claimed = gl.atomic_add(counters + cursor, 1, sem="relaxed")
            claim = _whole_tile(work, claimed, gl.where(cursor == 0, ROWS, -ROWS), F)
            found, seq, tile, kv_head = claim[0], claim[1], claim[2], claim[3]
            cursor, tries = cursor ^ 1, tries + 1
        return cursor, _unsplit(found, seq, tile, kv_head)
    else:
        claimed = gl.num_programs(0) + gl.atomic_add(counters, 1, sem="relaxed")
        return cursor, _whole_tile(work, claimed, F.takes, F)


@gluon.jit
def split_of(tile_start, tile_end, share, F: gl.constexpr):
    """Which of the tile's splits this program has, how many there are, and who has the first."""
    if F.shares:
        first_program = tile_start // share
        splits = (tile_end - 1) // share - first_program + 1
        return gl.program_id(1) - first_program, splits, first_program
    else:
        return tile_start, tile_start + 1, tile_start


@gluon.jit
def close_queues(work, F: gl.constexpr):
    """The last program to find them empty, as counters[2] tells, leaves the counters at zero."""
    counters = work[1]
    if not F.shares:
        if gl.atomic_add(counters + 2, 1, sem="acq_rel") == gl.num_programs(0) - 1:
            for i in gl.static_range(3):
                gl.store(counters + i, 0)


@gluon.jit
def _lanes(F: gl.constexpr):
    return gl.arange(0, F.block_seqs, replicated(F.block_seqs // 32))


@gluon.jit
def _whole_tile(work, claimed, takes, F: gl.constexpr):
    batch, _counters, kv_heads, _reach = work
    seq, tile, found, _ = locate(
        batch, claimed // kv_heads, _lanes(F), 0, 0, 0, takes, F.group, F.block_m, False, 0
    )
    return _unsplit(found != 0, seq, tile, claimed % kv_heads)


@gluon.jit
def _unsplit(found, seq, tile, kv_head):
    zero = gl.to_tensor(0)
    return found, seq, tile, kv_head, zero, zero + _ALL_BLOCKS, zero, zero, zero


@gluon.jit
def _next_of_share(work, cursor, F: gl.constexpr):
    """A tile's count of blocks is an estimate here, so its last piece takes all that are left."""
    batch, _counters, _kv_heads, reach = work
    position, stop, share = cursor
    claim = _unsplit(position < stop, gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0))
    if position < stop:
        seq, rank, blocks, _ = locate(
            batch, position, _lanes(F), 0, 0, reach, F.takes, F.group, F.block_m, False, F.block_n
        )
        tile, first = rank // blocks, rank % blocks
        start = position - first
        position = start + blocks
        end_block = gl.where(position <= stop, _ALL_BLOCKS, stop - start)
        claim = (claim[0], seq, tile, gl.program_id(0), first, end_block, start, position, share)
    return (position, stop, share), claim
