"""Sorts pairs by expert, stably and without atomics, and combines their results by token.

`tokens[row]` is the token in a row of the sorted order. `places` is the inverse permutation: a
pair's row, or -1 if no expert here takes it. Nothing is padded. `table` has an entry for each
tile of rows:

    expert, first row of the tile's group, rows in that group, first tile of that group

Tiles that are not needed have no rows. A header entry begins with the number of tiles.
"""
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl

from tuner.core.fields import cdiv, next_power_of_two
from tuner.kernels.moe.kernel.chunk import Chunk, Rows
from tuner.kernels.runtime.device import await_previous_kernel, narrow
from tuner.kernels.runtime.options import launch_options
from tuner.kernels.runtime.plan import Pointer

# Grouped launch order: this many row tiles of an expert run side by side, and share weights in L2.
GROUP_M = tl.constexpr(16)

_ENTRY = tl.constexpr(4)  # int32 values
_TABLE_BLOCK = tl.constexpr(32)  # entries that one program writes
_MAX_SINGLE_BLOCK = 2048  # pairs that one launch sorts by itself
_COMBINE_TILE = 1024  # elements of the output for each program


class SortConstants(NamedTuple):
    DEPENDENT: bool
    BINS: int  # of the histogram of experts
    BLOCK_PAIRS: int = 512
    RANKED: int = 0  # pairs that one program compares with their whole block


class CombineConstants(NamedTuple):
    DEPENDENT: bool
    BLOCK_M: int
    BLOCK_N: int
    SLOTS: int  # of a token's top_k, in one unrolled step


@triton.jit
def experts_of(ids, expert_map, pair, mask, experts, global_experts):
    """The local expert of each pair, or -1 for one that contributes nothing."""
    expert = tl.load(ids + pair, mask, -1)
    if expert_map is not None:
        expert = tl.load(expert_map + expert, (expert >= 0) & (expert < global_experts), -1)
    return tl.where((expert >= 0) & (expert < experts), expert, -1).to(tl.int32)


@triton.jit
def _histogram(expert, BINS: tl.constexpr):
    return tl.histogram(tl.maximum(expert, 0), BINS, mask=expert >= 0)


@triton.jit
def _keys(routing, first, C: tl.constexpr):
    """RANKED pairs and their experts, and their whole block's sort keys. Expert -1 sorts last."""
    ids, expert_map, pairs, experts, global_experts = routing
    pair = first + tl.arange(0, C.RANKED)
    other = first // C.BLOCK_PAIRS * C.BLOCK_PAIRS + tl.arange(0, C.BLOCK_PAIRS)
    expert = experts_of(ids, expert_map, pair, pair < pairs, experts, global_experts)
    others = experts_of(ids, expert_map, other, other < pairs, experts, global_experts)
    return pair, expert, (others * C.BLOCK_PAIRS + tl.arange(0, C.BLOCK_PAIRS)).to(tl.uint32)


@triton.jit
def _scatter(outputs, pair, expert, row, pairs):
    weights, tokens, places, sorted_weights, top_k = outputs
    tl.store(places + pair, tl.where(expert >= 0, row, -1), pair < pairs)
    tl.store(tokens + row, pair // top_k, expert >= 0)
    if weights is not None:
        weight = tl.load(weights + pair, expert >= 0).to(tl.float32)
        tl.store(sorted_weights + row, weight, expert >= 0)


@triton.jit
def _write_table(table, progress, totals, first, max_tiles, block_m):
    """The table's entries from `first` on. `totals` are the experts' numbers of pairs."""
    tile, tiles = first + tl.arange(0, _TABLE_BLOCK), tl.cdiv(totals, block_m)
    ends = tl.cumsum(tiles, 0)
    finished = tl.sum((ends[:, None] <= tile[None, :]).to(tl.int32), 0)
    expert = tl.minimum(finished, totals.shape[0] - 1)
    first_tile = tl.gather(ends - tiles, expert, 0)
    first_row = tl.gather(tl.cumsum(totals, 0) - totals, expert, 0)
    rows = tl.where(finished == expert, tl.gather(totals, expert, 0), 0)
    group = (tile - first_tile) // GROUP_M * GROUP_M
    entry, mask = table + (1 + tile) * _ENTRY, tile < max_tiles
    tl.store(entry, expert, mask)
    tl.store(entry + 1, first_row + group * block_m, mask)
    tl.store(entry + 2, tl.minimum(rows - group * block_m, block_m * GROUP_M), mask)
    tl.store(entry + 3, first_tile + group, mask)
    if progress is not None:
        tl.store(progress + 1 + tile, 0, mask)
    if first == 0:
        tl.store(table, tl.sum(tiles))
        if progress is not None:
            tl.store(progress, 0)


_UNSPECIALIZED = ["pairs", "top_k", "experts", "global_experts", "max_tiles", "block_m"]


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def sort_block(
    ids, expert_map, weights, tokens, places, sorted_weights, table, progress,
    pairs, top_k, experts, global_experts, max_tiles, block_m, C: tl.constexpr,
):  # fmt: skip
    """Rank sort of a single block: a pair's row is the number of keys below its own.

    The first programs write the table, and each other one scatters RANKED pairs.
    """
    await_previous_kernel(C.DEPENDENT)
    pid, writers = tl.program_id(0), tl.cdiv(max_tiles, _TABLE_BLOCK)
    if pid < writers:
        every = tl.arange(0, C.BLOCK_PAIRS)
        chosen = experts_of(ids, expert_map, every, every < pairs, experts, global_experts)
        totals = _histogram(chosen, C.BINS)
        _write_table(table, progress, totals, pid * _TABLE_BLOCK, max_tiles, block_m)
    else:
        routing = ids, expert_map, pairs, experts, global_experts
        pair, expert, keys = _keys(routing, (pid - writers) * C.RANKED, C)
        key = (expert * C.BLOCK_PAIRS + pair).to(tl.uint32)
        row = tl.sum((keys[:, None] < key[None, :]).to(tl.int32), 0)
        _scatter((weights, tokens, places, sorted_weights, top_k), pair, expert, row, pairs)


@triton.jit(do_not_specialize=["pairs", "experts", "global_experts"])
def count_pairs(ids, expert_map, counts, places, pairs, experts, global_experts, C: tl.constexpr):
    """Counting sort of several blocks, first half. The first programs write counts[block, :].

    Each other one ranks RANKED pairs among their expert's pairs in their block.
    """
    await_previous_kernel(C.DEPENDENT)
    pid, blocks = tl.program_id(0), tl.cdiv(pairs, C.BLOCK_PAIRS)
    if pid < blocks:
        every = pid * C.BLOCK_PAIRS + tl.arange(0, C.BLOCK_PAIRS)
        chosen = experts_of(ids, expert_map, every, every < pairs, experts, global_experts)
        tl.store(counts + pid * C.BINS + tl.arange(0, C.BINS), _histogram(chosen, C.BINS))
    else:
        routing = ids, expert_map, pairs, experts, global_experts
        pair, expert, keys = _keys(routing, (pid - blocks) * C.RANKED, C)
        lowest, index = (expert * C.BLOCK_PAIRS).to(tl.uint32), (pair % C.BLOCK_PAIRS).to(tl.uint32)
        rank = tl.sum((keys[:, None] - lowest[None, :] < index[None, :]).to(tl.int32), 0)
        tl.store(places + pair, rank, pair < pairs)


@triton.jit
def _reduce_counts(counts, blocks, own_block, BINS: tl.constexpr):
    """Each expert's pairs in all blocks, and in those before `own_block`."""
    STEP: tl.constexpr = max(8192 // BINS, 1)
    totals = tl.zeros((STEP, BINS), tl.int32)
    before = tl.zeros((STEP, BINS), tl.int32)
    for first in range(0, blocks, STEP):
        block = first + tl.arange(0, STEP)[:, None]
        loaded = tl.load(counts + block * BINS + tl.arange(0, BINS)[None, :], block < blocks, 0)
        totals += loaded
        before += tl.where(block < own_block, loaded, 0)
    return tl.sum(totals, 0), tl.sum(before, 0)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def sort_counted(
    ids, expert_map, weights, counts, tokens, places, sorted_weights, table, progress,
    pairs, top_k, experts, global_experts, max_tiles, block_m, C: tl.constexpr,
):  # fmt: skip
    """Second half. The first programs each scatter a block, and the others write the table."""
    await_previous_kernel(C.DEPENDENT)
    pid, blocks = tl.program_id(0), tl.cdiv(pairs, C.BLOCK_PAIRS)
    pair = pid * C.BLOCK_PAIRS + tl.arange(0, C.BLOCK_PAIRS)
    expert = experts_of(ids, expert_map, pair, pair < pairs, experts, global_experts)
    rank = tl.load(places + pair, pair < pairs, 0)
    totals, before = _reduce_counts(counts, blocks, pid, C.BINS)
    if pid < blocks:
        row = rank + tl.gather(tl.cumsum(totals, 0) - totals + before, tl.maximum(expert, 0), 0)
        tl.debug_barrier()  # threads that share a pair have all read its rank
        _scatter((weights, tokens, places, sorted_weights, top_k), pair, expert, row, pairs)
    else:
        _write_table(table, progress, totals, (pid - blocks) * _TABLE_BLOCK, max_tiles, block_m)


@triton.jit
def locate(table, work, columns, BLOCK_M: tl.constexpr, GRAIN: tl.constexpr = 0):
    """The expert, first row, row count, column tile and row tile of a work item.

    With a GRAIN, a group's rows are shared out evenly among its tiles, in multiples of it.
    """
    entry = table + (1 + work // columns) * _ENTRY
    rows, first_tile = tl.load(entry + 2), tl.load(entry + 3)
    within, group_m = work - first_tile * columns, tl.maximum((rows + BLOCK_M - 1) // BLOCK_M, 1)
    height = tl.cdiv(rows, group_m * GRAIN) * GRAIN if GRAIN else BLOCK_M
    skipped = within % group_m * height
    count = tl.minimum(rows - skipped, height)
    tile = first_tile + within % group_m
    return tl.load(entry), tl.load(entry + 1) + skipped, count, within // group_m, tile


@triton.jit
def locate_unsorted(
    ids, expert_map, places, table, work, columns, pairs, experts, global_experts,
    BLOCK_M: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
):  # fmt: skip
    """`locate` for few pairs, straight from the ids. Also returns the pair in each row.

    Tile i begins with pair i, or has no rows if that pair belongs to an earlier tile. The program
    of its first column writes what sorting would have, for the launches that follow.
    """
    tile, column, pair = work // columns, work % columns, tl.arange(0, BLOCK_PAIRS)
    expert = experts_of(ids, expert_map, tile, True, experts, global_experts)
    others = experts_of(ids, expert_map, pair, pair < pairs, experts, global_experts)
    same = (others == expert) & (expert >= 0)
    earlier, lower = same & (pair < tile), (others >= 0) & (others < expert)
    # Three counts in one reduction, at ten bits each.
    counts = tl.sum(earlier.to(tl.int32) + (same.to(tl.int32) << 10) + (lower.to(tl.int32) << 20))
    rank, total = counts & 1023, (counts >> 10) & 1023
    first_row = (counts >> 20) + rank
    count = tl.where(rank % BLOCK_M == 0, tl.minimum(total - rank, BLOCK_M), 0)
    if column == 0:
        field = tl.arange(0, _ENTRY)
        head, tail = tl.where(field == 0, expert, first_row), tl.where(field == 2, count, tile)
        tl.store(table + (1 + tile) * _ENTRY + field, tl.where(field < 2, head, tail))
        tl.store(places + tile, tl.where(expert >= 0, first_row, -1))
    members = tl.zeros((BLOCK_M,), tl.int32)
    if count > 0:
        row = tl.where(same, tl.cumsum(same.to(tl.int32), 0) - 1 - rank, -1)
        members = tl.sum(tl.where(row[None, :] == tl.arange(0, BLOCK_M)[:, None], pair, 0), 1)
    return expert, first_row, count, column, members


@triton.jit(do_not_specialize=["m", "top_k"])
def combine(results, places, weights, out, m, k, top_k, out_stride, C: tl.constexpr):
    """out[token] = the sum of its pairs' weighted results, in slot order, so it is repeatable."""
    await_previous_kernel(C.DEPENDENT)
    blocks = tl.cdiv(k, C.BLOCK_N)
    token = tl.program_id(0) // blocks * C.BLOCK_M + tl.arange(0, C.BLOCK_M)[:, None]
    columns = tl.program_id(0) % blocks * C.BLOCK_N + tl.arange(0, C.BLOCK_N)[None, :]
    acc = tl.zeros((C.BLOCK_M, C.BLOCK_N), tl.float32)
    for first in range(0, top_k, C.SLOTS):
        # Separate unrolled loops keep all loads of one kind in flight together.
        rows, factors, parts = (), (), ()
        for slot in tl.static_range(C.SLOTS):
            pair, exists = token * top_k + first + slot, (token < m) & (first + slot < top_k)
            rows += (tl.load(places + pair, exists, -1),)
            if weights is not None:
                factors += (tl.load(weights + pair, exists, 0.0).to(tl.float32),)
        for slot in tl.static_range(C.SLOTS):
            source = results + rows[slot].to(tl.int64) * k + columns
            mask = (rows[slot] >= 0) & (columns < k)
            parts += (tl.load(source, mask, 0.0, eviction_policy="evict_first"),)
        for slot in tl.static_range(C.SLOTS):
            factor = 1.0 if weights is None else tl.where(rows[slot] >= 0, factors[slot], 0.0)
            acc += parts[slot].to(tl.float32) * factor
    target = out + token.to(tl.int64) * out_stride + columns
    tl.store(target, narrow(acc, out.dtype.element_ty), (token < m) & (columns < k))


def plan_sort(chunk: Chunk, clears_progress: bool) -> None:
    """An unsorted chunk gets only `places` and `table`, which its first GEMM then writes."""
    layer, pairs, max_tiles = chunk.layer, chunk.pairs, chunk.max_tiles
    progress = chunk.allocate("progress", "i32", 1 + max_tiles) if clears_progress else None
    places = chunk.allocate("places", "i32", pairs)
    table = chunk.allocate("table", "i32", 1 + max_tiles, _ENTRY.value)
    if not chunk.is_sorted:
        return
    common = {**chunk.routing_arguments(), "places": places}
    arguments = common | {
        "weights": chunk.pointer("topk_weights") if layer.weights_on_input else None,
        "tokens": chunk.allocate("tokens", "i32", pairs),
        "sorted_weights": chunk.allocate("sorted_weights", "fp32", pairs),
        "table": table,
        "progress": progress,
        "top_k": layer.top_k,
        "max_tiles": max_tiles,
        "block_m": chunk.block_m,
    }
    bins = max(next_power_of_two(layer.experts), 64)
    constants = SortConstants(chunk.target.has_dependent_launch, bins)
    writers = cdiv(max_tiles, _TABLE_BLOCK.value)
    options = launch_options(chunk.target, warps=8)
    if chunk.bucket_pairs <= _MAX_SINGLE_BLOCK:
        ranking = constants._replace(BLOCK_PAIRS=max(chunk.bucket_pairs, 256), RANKED=16)
        programs = writers + cdiv(pairs, ranking.RANKED)
        chunk.launch(sort_block, programs, options, **arguments, C=ranking)
        return
    ranking, blocks = constants._replace(RANKED=32), cdiv(pairs, constants.BLOCK_PAIRS)
    counts = chunk.allocate("counts", "i32", blocks, bins)
    programs = blocks + cdiv(pairs, ranking.RANKED)
    chunk.launch(count_pairs, programs, options, **common, counts=counts, C=ranking)
    chunk.launch(sort_counted, blocks + writers, options, **arguments, counts=counts, C=constants)


def plan_combine(chunk: Chunk, results: Rows) -> None:
    layer, target = chunk.layer, chunk.target
    block_n = min(next_power_of_two(layer.k), _COMBINE_TILE)
    block_m = _COMBINE_TILE // block_n
    options = launch_options(target)
    if target.vendor == "nvidia":  # or ptxas saves registers by serializing the slots' loads
        options["maxnreg"] = 80
    chunk.launch(
        combine, cdiv(chunk.tokens, block_m) * cdiv(layer.k, block_n), options,
        results=results.start, places=Pointer("places"), out=chunk.pointer("out"),
        weights=None if layer.weights_on_input else chunk.pointer("topk_weights"),
        m=chunk.tokens, k=layer.k, top_k=layer.top_k,
        out_stride=chunk.call.operands["out"].strides[0],
        C=CombineConstants(target.has_dependent_launch, block_m, block_n, min(layer.top_k, 16)),
    )  # fmt: skip
