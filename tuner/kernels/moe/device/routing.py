"""Sorts pairs by expert, stably and without atomics, and sums their results again.

`tokens[row]` is the token in a row of the sorted order, and `places[pair]` a pair's row, or -1 if
no expert here takes it. Nothing is padded. `table` has ENTRY numbers for each tile of rows:

    expert, first row of the tile's group, rows in that group, first tile of that group

A group is up to GROUP tiles of one expert, which run side by side to share its weights in L2.
Tiles that are not needed have no rows. The entry before the first begins with the number of tiles.
"""
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tuner.kernels.runtime.device import await_previous_kernel, narrow

ENTRY = tl.constexpr(4)
GROUP = tl.constexpr(16)
TILES = tl.constexpr(32)  # entries of the table that one program writes


@triton.jit
def experts_of(ids, expert_map, pair, inside, experts, global_experts):
    """The local expert of each pair, or -1 for one that contributes nothing."""
    expert = tl.load(ids + pair, inside, -1)
    if expert_map is not None:
        expert = tl.load(expert_map + expert, (expert >= 0) & (expert < global_experts), -1)
    return tl.where((expert >= 0) & (expert < experts), expert, -1).to(tl.int32)


@triton.jit
def _histogram(expert, EXPERTS: tl.constexpr):
    return tl.histogram(tl.maximum(expert, 0), EXPERTS, mask=expert >= 0)


@triton.jit
def _keys(routing, first, SPAN: tl.constexpr, CHUNK: tl.constexpr):
    """SPAN pairs and their experts; and keys for their whole chunk, which sort idle pairs last."""
    ids, expert_map, pairs, experts, global_experts = routing
    pair, other = first + tl.arange(0, SPAN), first // CHUNK * CHUNK + tl.arange(0, CHUNK)
    expert = experts_of(ids, expert_map, pair, pair < pairs, experts, global_experts)
    others = experts_of(ids, expert_map, other, other < pairs, experts, global_experts)
    return pair, expert, (others * CHUNK + tl.arange(0, CHUNK)).to(tl.uint32)


@triton.jit
def _place(sorted_to, pair, expert, row, pairs):
    weights, tokens, places, sorted_weights, top_k = sorted_to
    tl.store(places + pair, tl.where(expert >= 0, row, -1), pair < pairs)
    tl.store(tokens + row, pair // top_k, expert >= 0)
    if weights is not None:
        weight = tl.load(weights + pair, expert >= 0).to(tl.float32)
        tl.store(sorted_weights + row, weight, expert >= 0)


@triton.jit
def _write_tiles(table, progress, totals, first, most_tiles, block_m):
    """TILES entries of the table, from `first` on. `totals` are the experts' numbers of pairs."""
    tile, tiles = first + tl.arange(0, TILES), tl.cdiv(totals, block_m)
    ends = tl.cumsum(tiles, 0)
    finished = tl.sum((ends[:, None] <= tile[None, :]).to(tl.int32), 0)
    expert = tl.minimum(finished, totals.shape[0] - 1)
    first_tile = tl.gather(ends - tiles, expert, 0)
    first_row = tl.gather(tl.cumsum(totals, 0) - totals, expert, 0)
    rows = tl.where(finished == expert, tl.gather(totals, expert, 0), 0)
    group = (tile - first_tile) // GROUP * GROUP
    entry, inside = table + (1 + tile) * ENTRY, tile < most_tiles
    tl.store(entry, expert, inside)
    tl.store(entry + 1, first_row + group * block_m, inside)
    tl.store(entry + 2, tl.minimum(rows - group * block_m, GROUP * block_m), inside)
    tl.store(entry + 3, first_tile + group, inside)
    if progress is not None:
        tl.store(progress + 1 + tile, 0, inside)
    if first == 0:
        tl.store(table, tl.sum(tiles))
        if progress is not None:
            tl.store(progress, 0)


_VARYING = ["pairs", "top_k", "experts", "global_experts", "most_tiles", "block_m"]


@triton.jit(do_not_specialize=_VARYING)
def sort_few(
    ids, expert_map, weights, tokens, places, sorted_weights, table, progress,
    pairs, top_k, experts, global_experts, most_tiles, block_m,
    CHUNK: tl.constexpr, SPAN: tl.constexpr, EXPERTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    """For one chunk. The first programs write the table, and each other one places SPAN pairs.

    A pair's row is the number of pairs that sort before it.
    """
    await_previous_kernel(DEPENDENT)
    own, writers = tl.program_id(0), tl.cdiv(most_tiles, TILES)
    if own < writers:
        every = tl.arange(0, CHUNK)
        chosen = experts_of(ids, expert_map, every, every < pairs, experts, global_experts)
        totals = _histogram(chosen, EXPERTS)
        _write_tiles(table, progress, totals, own * TILES, most_tiles, block_m)
    else:
        routing = ids, expert_map, pairs, experts, global_experts
        pair, expert, keys = _keys(routing, (own - writers) * SPAN, SPAN, CHUNK)
        key = (expert * CHUNK + pair).to(tl.uint32)
        row = tl.sum((keys[:, None] < key[None, :]).to(tl.int32), 0)
        _place((weights, tokens, places, sorted_weights, top_k), pair, expert, row, pairs)


@triton.jit(do_not_specialize=["pairs", "experts", "global_experts"])
def count_pairs(
    ids, expert_map, counts, places, pairs, experts, global_experts,
    CHUNK: tl.constexpr, SPAN: tl.constexpr, EXPERTS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """For several chunks. The first programs each write counts[chunk, :].

    Each other one gives SPAN pairs their places among their expert's pairs in their chunk.
    """
    await_previous_kernel(DEPENDENT)
    own, chunks = tl.program_id(0), tl.cdiv(pairs, CHUNK)
    if own < chunks:
        every = own * CHUNK + tl.arange(0, CHUNK)
        chosen = experts_of(ids, expert_map, every, every < pairs, experts, global_experts)
        tl.store(counts + own * EXPERTS + tl.arange(0, EXPERTS), _histogram(chosen, EXPERTS))
    else:
        routing = ids, expert_map, pairs, experts, global_experts
        pair, expert, keys = _keys(routing, (own - chunks) * SPAN, SPAN, CHUNK)
        lowest, index = (expert * CHUNK).to(tl.uint32), (pair % CHUNK).to(tl.uint32)
        rank = tl.sum((keys[:, None] - lowest[None, :] < index[None, :]).to(tl.int32), 0)
        tl.store(places + pair, rank, pair < pairs)


@triton.jit
def _add_up(counts, chunks, own_chunk, EXPERTS: tl.constexpr):
    """Each expert's pairs in all chunks, and in those before `own_chunk`."""
    STEP: tl.constexpr = max(8192 // EXPERTS, 1)
    everywhere = tl.zeros((STEP, EXPERTS), tl.int32)
    before = tl.zeros((STEP, EXPERTS), tl.int32)
    for first in range(0, chunks, STEP):
        chunk = first + tl.arange(0, STEP)[:, None]
        some = tl.load(counts + chunk * EXPERTS + tl.arange(0, EXPERTS)[None, :], chunk < chunks, 0)
        everywhere += some
        before += tl.where(chunk < own_chunk, some, 0)
    return tl.sum(everywhere, 0), tl.sum(before, 0)


@triton.jit(do_not_specialize=_VARYING)
def sort_counted(
    ids, expert_map, weights, counts, tokens, places, sorted_weights, table, progress,
    pairs, top_k, experts, global_experts, most_tiles, block_m,
    CHUNK: tl.constexpr, EXPERTS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """After `count_pairs`. The first programs each place a chunk. The others write the table."""
    await_previous_kernel(DEPENDENT)
    own, chunks = tl.program_id(0), tl.cdiv(pairs, CHUNK)
    pair = own * CHUNK + tl.arange(0, CHUNK)
    expert = experts_of(ids, expert_map, pair, pair < pairs, experts, global_experts)
    rank = tl.load(places + pair, pair < pairs, 0)
    totals, before = _add_up(counts, chunks, own, EXPERTS)
    if own < chunks:
        row = rank + tl.gather(tl.cumsum(totals, 0) - totals + before, tl.maximum(expert, 0), 0)
        tl.debug_barrier()  # threads that share a pair have all read its rank
        _place((weights, tokens, places, sorted_weights, top_k), pair, expert, row, pairs)
    else:
        _write_tiles(table, progress, totals, (own - chunks) * TILES, most_tiles, block_m)


@triton.jit
def locate(table, work, columns, BLOCK_M: tl.constexpr):
    """The expert, first row, row count, column tile and row tile of a piece of work."""
    entry = table + (1 + work // columns) * ENTRY
    rows, first_tile = tl.load(entry + 2), tl.load(entry + 3)
    within, height = work - first_tile * columns, tl.maximum((rows + BLOCK_M - 1) // BLOCK_M, 1)
    skipped = within % height * BLOCK_M
    count = tl.minimum(rows - skipped, BLOCK_M)
    tile = first_tile + within % height
    return tl.load(entry), tl.load(entry + 1) + skipped, count, within // height, tile


@triton.jit
def locate_unsorted(
    ids, expert_map, places, table, work, columns, pairs, experts, global_experts,
    BLOCK_M: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """`locate` for few pairs, straight from the ids. Also returns the pair in each row.

    Tile i begins with pair i, or has no rows if that pair belongs to an earlier tile. The program
    of its first column writes what sorting would have, for the launches that follow.
    """
    own, column, pair = work // columns, work % columns, tl.arange(0, PAIRS)
    expert = experts_of(ids, expert_map, own, True, experts, global_experts)
    others = experts_of(ids, expert_map, pair, pair < pairs, experts, global_experts)
    same = (others == expert) & (expert >= 0)
    earlier, lower = same & (pair < own), (others >= 0) & (others < expert)
    # Three counts in one reduction, at ten bits each.
    counts = tl.sum(earlier.to(tl.int32) + (same.to(tl.int32) << 10) + (lower.to(tl.int32) << 20))
    rank, total = counts & 1023, (counts >> 10) & 1023
    first_row = (counts >> 20) + rank
    count = tl.where(rank % BLOCK_M == 0, tl.minimum(total - rank, BLOCK_M), 0)
    if column == 0:
        field = tl.arange(0, ENTRY)
        head, tail = tl.where(field == 0, expert, first_row), tl.where(field == 2, count, own)
        tl.store(table + (1 + own) * ENTRY + field, tl.where(field < 2, head, tail))
        tl.store(places + own, tl.where(expert >= 0, first_row, -1))
    members = tl.zeros((BLOCK_M,), tl.int32)
    if count > 0:
        row = tl.where(same, tl.cumsum(same.to(tl.int32), 0) - 1 - rank, -1)
        members = tl.sum(tl.where(row[None, :] == tl.arange(0, BLOCK_M)[:, None], pair, 0), 1)
    return expert, first_row, count, column, members


@triton.jit(do_not_specialize=["m", "top_k"])
def sum_pairs(
    results, places, weights, out, m, k, top_k, out_stride,
    SLOTS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """out[token] = the sum of its pairs' weighted results, always in the same order."""
    await_previous_kernel(DEPENDENT)
    blocks = tl.cdiv(k, BLOCK)
    token = tl.program_id(0) // blocks * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((TOKENS, BLOCK), tl.float32)
    for first in range(0, top_k, SLOTS):
        # Loop by loop, so that each loop's loads are under way together.
        rows, factors, parts = (), (), ()
        for each in tl.static_range(SLOTS):
            pair, exists = token * top_k + first + each, (token < m) & (first + each < top_k)
            rows += (tl.load(places + pair, exists, -1),)
            if weights is not None:
                factors += (tl.load(weights + pair, exists, 0.0).to(tl.float32),)
        for each in tl.static_range(SLOTS):
            source = results + rows[each].to(tl.int64) * k + columns
            inside = (rows[each] >= 0) & (columns < k)
            parts += (tl.load(source, inside, 0.0, eviction_policy="evict_first"),)
        for each in tl.static_range(SLOTS):
            factor = 1.0 if weights is None else tl.where(rows[each] >= 0, factors[each], 0.0)
            total += parts[each].to(tl.float32) * factor
    target = out + token.to(tl.int64) * out_stride + columns
    tl.store(target, narrow(total, out.dtype.element_ty), (token < m) & (columns < k))
