"""Which rows and keys a program takes. Each program works that out from the real lengths.

The query heads of one KV head are packed into rows: row r of a sequence is token r // GROUP and
head r % GROUP. A sequence's rows are cut into tiles, and each tile's keys into splits. A work item
is one split of one tile; every KV head has the same items.

`batch` is (cu_seqlens_q, cu_seqlens_k, seqused_k, the number of sequences).
"""

import triton
import triton.language as tl

# Reading fewer keys than this takes less time than merging a split.
MIN_KEYS_PER_SPLIT = tl.constexpr(256)
MIN_KEYS_WITH_MERGE_LAUNCH = tl.constexpr(128)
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
def _workload(batch, seq, window, row_filter, C: tl.constexpr):
    """Each sequence's tiles, a tile's rows, and about how many keys a tile reads.

    Those that `row_filter` leaves out (see `Constants.ROW_FILTER`) have no tiles.
    """
    _, q_len, _, k_len = lengths(batch, seq)
    rows = q_len * C.GROUP
    taken = (rows > row_filter) & ((rows <= -row_filter) | (row_filter >= 0))
    tiles = tl.where(taken, (rows + C.BLOCK_M - 1) // C.BLOCK_M, 0)
    return tiles, tl.minimum(rows, C.BLOCK_M), tl.minimum(k_len, window).to(tl.float32)


@triton.jit
def locate(
    batch, item, offs_seq, programs, max_splits, window, row_filter,
    SPLIT_KV: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """The item's sequence, its rank among that one's items, the splits of a tile, and a slot.

    With SPLIT_KV, `programs` are divided in proportion to the keys that tiles read. Only the items
    of split tiles have scratch slots, which count up from zero. The grid is only an upper bound:
    past the last item, `splits` is 0. `offs_seq` is the range 0..BLOCK_SEQS.
    """
    seqs, step = batch[3], C.BLOCK_SEQS
    if SPLIT_KV:
        work = (offs_seq * 0).to(tl.float32)
        for first in tl.range(0, seqs, step, num_stages=1):
            tiles, _, keys = _workload(batch, first + offs_seq, window, row_filter, C)
            work += tiles * keys
        programs_per_key = programs / tl.maximum(tl.sum(work), 1.0)

    seq, rank, splits, slot, first = 0, item, 0, 0, 0
    while (seq == first) & (first < seqs):
        tiles, rows, keys = _workload(batch, first + offs_seq, window, row_filter, C)
        if SPLIT_KV:
            if C.MERGE_LAUNCH:  # a split's partial result must stay smaller than its keys
                useful = keys / tl.maximum(2 * rows, MIN_KEYS_WITH_MERGE_LAUNCH)
            else:  # one program merges all splits: past this root, that outlasts reading one
                useful = tl.minimum(tl.sqrt(keys / tl.maximum(rows, 1)), keys / MIN_KEYS_PER_SPLIT)
            per_tile = tl.maximum(tl.minimum(keys * programs_per_key + ROUND_UP, useful), 1.0)
            per_tile = tl.minimum(per_tile.to(tl.int32), max_splits)
        else:
            per_tile = 1
        items = tiles * per_tile
        ends = tl.associative_scan(items, 0, add)
        passed = ends <= rank
        splits = tl.sum(tl.where(~passed & (ends - items <= rank), per_tile, 0))
        if SPLIT_KV:
            slot += tl.sum(tl.where(passed & (per_tile > 1), items, 0))
        seq += tl.sum(passed.to(tl.int32))
        rank -= tl.sum(tl.where(passed, items, 0))
        first += step
    return seq, rank, splits, slot + rank


@triton.jit
def add(a, b):
    return a + b


@triton.jit
def key_range(first_row, rows, q_len, k_len, left, right, GROUP: tl.constexpr):
    """The keys [low, high) that some row of a tile sees, and those that all its rows see.

    The last query is aligned with the last key. `left` is None where there is no limit.
    """
    first = k_len - q_len + first_row // GROUP
    last = k_len - q_len + (first_row + rows - 1) // GROUP
    high, common_high = tl.minimum(last + right + 1, k_len), tl.minimum(first + right + 1, k_len)
    low = 0 if left is None else tl.maximum(first - left, 0)
    common_low = 0 if left is None else last - left
    return low, tl.maximum(high, low), common_low, common_high
