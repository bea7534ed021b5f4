"""Which rows and keys a program takes. Each program works that out from the real lengths.

The query heads of one KV head are packed into rows: row r of a sequence is token r // GROUP and
head r % GROUP. A sequence's rows are cut into tiles, and each tile's keys into splits. An item is
one split of one tile; every KV head has the same items.
"""

import triton
import triton.language as tl

# Fewer keys than this are read sooner than a merge is done.
LEAST_KEYS_PER_SPLIT = tl.constexpr(256)
# A share of 1.6 programs or more becomes 2. So no tile gets over 5/4 of its share.
ROUND_UP = tl.constexpr(0.4)


@triton.jit
def lengths(batch, seq):
    """Where the queries start and how many there are, and the same for the keys."""
    cu_q, cu_k, used_k, seqs = batch
    exists = seq < seqs
    q_start = tl.load(cu_q + seq, exists, 0).to(tl.int32)
    q_len = tl.load(cu_q + seq + 1, exists, 0).to(tl.int32) - q_start
    k_start = 0 if cu_k is None else tl.load(cu_k + seq, exists, 0).to(tl.int32)
    if used_k is None:
        k_len = tl.load(cu_k + seq + 1, exists, 0).to(tl.int32) - k_start
    else:
        k_len = tl.load(used_k + seq, exists, 0).to(tl.int32)
    return q_start, q_len, k_start, k_len


@triton.jit
def _demand(batch, seq, reach, takes, GROUP: tl.constexpr, BLOCK_M: tl.constexpr):
    """Each sequence's tiles, a tile's rows, and about how many keys a tile reads.

    Only sequences of more than `takes` rows count or, if that is negative, of up to -`takes`.
    """
    _, q_len, _, k_len = lengths(batch, seq)
    rows = q_len * GROUP
    taken = (rows > takes) & ((rows <= -takes) | (takes >= 0))
    tiles = tl.where(taken, (rows + BLOCK_M - 1) // BLOCK_M, 0)
    return tiles, tl.minimum(rows, BLOCK_M), tl.minimum(k_len, reach).to(tl.float32)


@triton.jit
def locate(
    batch, item, lanes, programs, most_splits, reach, takes,
    GROUP: tl.constexpr, BLOCK_M: tl.constexpr, SPLIT: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The item's sequence, its rank among that one's items, the splits of a tile, and a slot.

    With SPLIT, `programs` are shared out in proportion to the keys that tiles read. Only the items
    of split tiles have slots, which count up from zero. `lanes` counts the sequences that are
    examined at once. The grid is only a bound: beyond the last item, there are no splits.

    With a STEP instead, an item is one block of that many keys.
    """
    seqs, step = batch[3], lanes.shape[0]
    if SPLIT:
        work = (lanes * 0).to(tl.float32)
        for first in tl.range(0, seqs, step, num_stages=1):
            tiles, _, keys = _demand(batch, first + lanes, reach, takes, GROUP, BLOCK_M)
            work += tiles * keys
        programs_per_key = programs / tl.maximum(tl.sum(work), 1.0)

    seq, rank, splits, slot, first = 0, item, 0, 0, 0
    while (seq == first) & (first < seqs):
        tiles, rows, keys = _demand(batch, first + lanes, reach, takes, GROUP, BLOCK_M)
        if SPLIT:
            # One program merges all splits. Past this root, that outlasts reading a split.
            useful = tl.minimum(tl.sqrt(keys / tl.maximum(rows, 1)), keys / LEAST_KEYS_PER_SPLIT)
            each = tl.maximum(tl.minimum(keys * programs_per_key + ROUND_UP, useful), 1.0)
            each = tl.minimum(each.to(tl.int32), most_splits)
        else:
            each = _steps(keys, STEP) if STEP else 1
        items = tiles * each
        ends = tl.associative_scan(items, 0, _add)
        passed = ends <= rank
        splits = tl.sum(tl.where(~passed & (ends - items <= rank), each, 0))
        if SPLIT:
            slot += tl.sum(tl.where(passed & (each > 1), items, 0))
        seq += tl.sum(passed.to(tl.int32))
        rank -= tl.sum(tl.where(passed, items, 0))
        first += step
    return seq, rank, splits, slot + rank


@triton.jit
def share_out(
    batch, lanes, programs, reach, takes,
    GROUP: tl.constexpr, BLOCK_M: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The blocks of STEP keys in all tiles, and how many of them each program takes."""
    tiles, rows, keys = _demand(batch, lanes, reach, takes, GROUP, BLOCK_M)
    blocks, merged = tiles * _steps(keys, STEP), tl.where(tiles > 0, keys * rows, 0.0)
    for first in tl.range(lanes.shape[0], batch[3], lanes.shape[0], num_stages=1):
        tiles, rows, keys = _demand(batch, first + lanes, reach, takes, GROUP, BLOCK_M)
        blocks += tiles * _steps(keys, STEP)
        merged = tl.maximum(merged, tl.where(tiles > 0, keys * rows, 0.0))
    total = tl.sum(blocks)
    least = tl.max(_steps(tl.sqrt(merged), STEP))  # the same limit as in `locate`
    return total, tl.maximum(tl.cdiv(total, programs), least)


@triton.jit
def _steps(keys, STEP: tl.constexpr):
    return tl.cdiv(tl.maximum(keys.to(tl.int32), LEAST_KEYS_PER_SPLIT), STEP)


@triton.jit
def _add(a, b):
    return a + b


@triton.jit
def key_range(first_row, rows, q_len, k_len, left, right, GROUP: tl.constexpr):
    """The keys [low, high) that some row of a tile sees, and those that all its rows see.

    The last query stands at the last key. `left` is None where there is no limit.
    """
    first = k_len - q_len + first_row // GROUP
    last = k_len - q_len + (first_row + rows - 1) // GROUP
    high, common_high = tl.minimum(last + right + 1, k_len), tl.minimum(first + right + 1, k_len)
    low = 0 if left is None else tl.maximum(first - left, 0)
    common_low = 0 if left is None else last - left
    return low, tl.maximum(high, low), common_low, common_high
