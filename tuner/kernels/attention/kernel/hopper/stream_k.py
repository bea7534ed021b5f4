"""Stream-K's arithmetic: how long a share is, whether it pays, and which tile a block is in.

Every program works this out before its first copy, so it uses integers, which a warp reduces in
one instruction. It is plain Triton, and runs on the interpreter too.

`offs_seq` is the range 0..BLOCK_SEQS. `mask` is (window, right): how many keys a row sees at most,
and how many of them come after its own.
"""

# Tuples grow while the kernel compiles.
# mypy: disable-error-code=assignment

import triton
import triton.language as tl

from tuner.kernels.attention.kernel.schedule import MIN_KEYS_PER_SPLIT, add, lengths

MIN_KEYS_WITH_MERGE_LAUNCH = tl.constexpr(64)  # half the portable kernel's, whose merge is slower
# A second tile in a share costs about this many blocks: its queries, and one more partial result.
BLOCKS_PER_TILE_SWITCH = tl.constexpr(2)
# Fixed shares run longer for each key than whole tiles, and more so as the decodes' part of all
# blocks grows: those saturate DRAM, and the programs that have prompts fall behind.
SLOWDOWN, DECODE_SLOWDOWN = tl.constexpr(1.1), tl.constexpr(0.25)
# Merging costs this many keys for each split of a tall tile, or this many in a second launch.
KEYS_PER_SPLIT, KEYS_PER_MERGE_LAUNCH = tl.constexpr(256), tl.constexpr(256)
# Tiles with at least this share of the longest one's keys are taken to run in waves.
LONG_TILE = tl.constexpr(0.75)
_DECODE_ROWS = tl.constexpr(64)  # at most


@triton.jit
def _workload(batch, seq, mask, C: tl.constexpr):
    """Each sequence's tiles, a tile's rows, and the keys that its longest and shortest tile read.

    Those that `Constants.ROW_FILTER` leaves out have none of these.
    """
    window, right = mask
    _, q_len, _, k_len = lengths(batch, seq)
    rows = tl.where(q_len * C.GROUP > C.ROW_FILTER, q_len * C.GROUP, 0)
    tiles, keys = _cdiv(rows, C.BLOCK_M), tl.where(rows > 0, tl.minimum(k_len, window), 0)
    fewest = keys
    if C.WHOLE_TILES:  # else a sequence has too few tokens to matter
        seen = k_len - tl.maximum(q_len - C.BLOCK_M // C.GROUP - right, 0)
        fewest = tl.where(k_len > window, keys, tl.minimum(tl.maximum(seen, 0), keys))
    return tiles, tl.minimum(rows, C.BLOCK_M), keys, fewest


@triton.jit
def _cdiv(count, DIVISOR: tl.constexpr):
    return ((count + (DIVISOR - 1)).to(tl.uint32) // DIVISOR).to(tl.int32)


@triton.jit
def _blocks(keys, C: tl.constexpr):
    """A tile takes at least as long as merging a split in place does."""
    return _cdiv(tl.maximum(keys, MIN_KEYS_PER_SPLIT), C.BLOCK_N)


@triton.jit
def _chunks(keys, chunk, C: tl.constexpr):
    """Of `chunk` blocks each, and at least one. A division of integers takes much longer."""
    return ((_cdiv(keys, C.BLOCK_N).to(tl.float32) - 0.5) * (1.0 / chunk)).to(tl.int32) + 1


@triton.jit
def _tile_blocks(tile, most, fewest, C: tl.constexpr):
    """Tiles count from a sequence's last rows, and under a causal mask each reads fewer keys."""
    return tl.maximum(most - tile * C.BLOCK_M // (C.GROUP * C.BLOCK_N), fewest)


@triton.jit
def _sequence_blocks(tiles, most, fewest, C: tl.constexpr):
    """Tiles are paired from both ends, so that all pairs have the same number of blocks."""
    if C.WHOLE_TILES:
        pairs = tiles >> 1
        return pairs * (most + fewest) + (tiles & 1) * _tile_blocks(pairs, most, fewest, C)
    else:
        return tiles * most


@triton.jit
def equal_share(batch, offs_seq, programs, max_splits, mask, C: tl.constexpr):
    """The key blocks of all tiles, how many of them each program takes, and what that costs.

    The cost is (its time in keys, the keys of the longest tile). `max_splits` is None, or over 1.
    """
    blocks, decode_blocks, least, most = _demand(batch, offs_seq, mask, C)
    for first in tl.range(C.BLOCK_SEQS, batch[3], C.BLOCK_SEQS, num_stages=1):
        more = _demand(batch, first + offs_seq, mask, C)
        blocks, decode_blocks = blocks + more[0], decode_blocks + more[1]
        least, most = tl.maximum(least, more[2]), tl.maximum(most, more[3])
    total, min_share, longest = tl.sum(blocks), _cdiv(tl.max(least), C.BLOCK_N), tl.max(most)
    if max_splits is not None:  # a tile may begin with the last block of a share
        min_share = tl.maximum(min_share, tl.cdiv(_blocks(longest, C), max_splits - 1))
    share = tl.maximum(tl.cdiv(total, programs), min_share)
    slowdown = SLOWDOWN
    if C.MIXED:
        slowdown = tl.sum(decode_blocks) / tl.maximum(total, 1) * DECODE_SLOWDOWN + SLOWDOWN
    keys = share.to(tl.float32) * C.BLOCK_N
    merge = KEYS_PER_MERGE_LAUNCH if C.MERGE_LAUNCH else (longest / keys + 1) * KEYS_PER_SPLIT
    return total, share, (keys * slowdown + merge, longest)


@triton.jit
def _demand(batch, seq, mask, C: tl.constexpr):
    """Each sequence's blocks, those again for a long decode, its least share, and its most keys.

    With fewer keys in a share than the least, merging the splits would outlast reading one.
    """
    tiles, rows, keys, fewest = _workload(batch, seq, mask, C)
    blocks = _sequence_blocks(tiles, _blocks(keys, C), _blocks(fewest, C), C)
    if C.MERGE_LAUNCH:
        least = tl.maximum(2 * rows, MIN_KEYS_WITH_MERGE_LAUNCH)
    else:
        least = tl.maximum(tl.sqrt(keys.to(tl.float32) * rows).to(tl.int32), MIN_KEYS_PER_SPLIT)
    is_long_decode = (rows <= _DECODE_ROWS) & (keys > MIN_KEYS_PER_SPLIT)
    return blocks, tl.where(is_long_decode, blocks, 0), least, keys


@triton.jit
def aligned_share(batch, offs_seq, programs, share, mask, C: tl.constexpr):
    """The least chunk, from `share` blocks up, that tiles can be cut into with one for a program.

    Also the number of chunks in all tiles. Both are 0 if equal shares would end sooner.
    """
    counts, first = (), 0
    for _extra in tl.static_range(BLOCKS_PER_TILE_SWITCH + 1):
        counts += (offs_seq * 0,)
    while first < batch[3]:
        tiles, _, keys, _ = _workload(batch, first + offs_seq, mask, C)
        sums = ()
        for extra in tl.static_range(len(counts)):
            sums += (counts[extra] + tiles * _chunks(keys, share + extra, C),)
        counts, first = sums, first + C.BLOCK_SEQS
    chunk, total = 0, 0
    for extra in tl.static_range(BLOCKS_PER_TILE_SWITCH, -1, -1):
        count = tl.sum(counts[extra])
        chunk = tl.where(count <= programs, share + extra, chunk)
        total = tl.where(count <= programs, count, total)
    return chunk, total


@triton.jit
def locate_step(batch, step, chunk, offs_seq, mask, C: tl.constexpr):
    """The step's sequence and tile, its rank in that tile, and the tile's number of steps.

    A step is a chunk of this many blocks or, if `chunk` is 0, one block.
    """
    seq, rank, seq_tiles, seq_most, seq_fewest, first = 0, step, 0, 0, 0, 0
    while (seq == first) & (first < batch[3]):
        tiles, _, keys, fewest = _workload(batch, first + offs_seq, mask, C)
        chunks = _chunks(keys, tl.maximum(chunk, 1), C)
        most = tl.where(chunk > 0, chunks, _blocks(keys, C))
        fewest = tl.where(chunk > 0, chunks, _blocks(fewest, C))
        steps = _sequence_blocks(tiles, most, fewest, C)
        ends = tl.associative_scan(steps, 0, add)
        passed = ends <= rank
        found = ~passed & (ends - steps <= rank)
        seq_tiles, seq_most = tl.sum(tl.where(found, tiles, 0)), tl.sum(tl.where(found, most, 0))
        seq_fewest = tl.sum(tl.where(found, fewest, 0))
        seq += tl.sum(passed.to(tl.int32))
        rank -= tl.sum(tl.where(passed, steps, 0))
        first += C.BLOCK_SEQS
    if C.WHOLE_TILES:
        both = seq_most + seq_fewest
        pair, rank = rank // both, rank % both
        longer = _tile_blocks(pair, seq_most, seq_fewest, C)
        is_longer = rank < longer
        tile = tl.where(is_longer, pair, seq_tiles - 1 - pair)
        rank -= tl.where(is_longer, 0, longer)
        return seq, tile, rank, tl.where(is_longer, longer, both - longer)
    else:
        return seq, rank // seq_most, rank % seq_most, seq_most


@triton.jit
def stream_k_pays(batch, offs_seq, cost, programs, mask, C: tl.constexpr):
    """Whether shares of this `cost` end sooner than whole tiles on `programs` would.

    Whole tiles take as long as the longest of them, or as the waves of the long ones. Up to half of
    the programs begin with a decode, which delays the last wave unless that has as many to spare.
    """
    time, longest = cost
    whole = longest.to(tl.float32)
    if time >= whole:
        long_tiles, decodes, decode_blocks = offs_seq * 0, offs_seq * 0, offs_seq * 0
        for first in tl.range(0, batch[3], C.BLOCK_SEQS, num_stages=1):
            tiles, rows, keys, fewest = _workload(batch, first + offs_seq, mask, C)
            is_long = keys - (keys - fewest) // 2 >= (whole * LONG_TILE).to(tl.int32)
            is_decode = (rows <= _DECODE_ROWS) & ~is_long
            long_tiles += tl.where(is_long, tiles, 0)
            decodes += tl.where(is_decode, tiles, 0)
            decode_blocks += tl.where(is_decode, _cdiv(keys, C.BLOCK_N), 0)
        long_count = tl.sum(long_tiles)
        waves = tl.maximum(tl.ceil(long_count / programs), 1.0)
        whole *= tl.maximum(waves * ((1 + LONG_TILE) / 2), 1.0)
        if C.MIXED:
            count = tl.sum(decodes)
            is_delayed = waves * programs - long_count < tl.minimum(count, programs / 2)
            delay = tl.sum(decode_blocks) / tl.maximum(count, 1) * C.BLOCK_N
            whole += tl.where(is_delayed, delay, 0.0)
    return time < whole
