"""What Hopper's kernel is tuned with and on, and how it chooses its tile scheduler.

That choice is plain Triton, so it runs on the interpreter too.
"""

from itertools import accumulate, groupby
from typing import NamedTuple

import pytest
import triton
import triton.language as tl
from support.attention import indices

from tuner.core.space import Config
from tuner.core.target import Target
from tuner.kernels.attention import examples
from tuner.kernels.attention.arguments import NO_LIMIT
from tuner.kernels.attention.kernel.hopper import stream_k
from tuner.kernels.attention.tunable import TUNABLE

HOPPER = Target("sm_90", 132)
PROGRAMS = 33  # for each of 4 KV heads


class Tile(NamedTuple):
    BLOCK_M: int = 128
    BLOCK_N: int = 128
    GROUP: int = 8
    ROW_FILTER: int = 0
    BLOCK_SEQS: int = 256
    MERGE_LAUNCH: bool = False
    WHOLE_TILES: bool = True
    MIXED: bool = True


@triton.jit
def choose(cu_q, used_k, seqs, programs, max_splits, window, chosen, C: tl.constexpr):
    batch, offs_seq = (cu_q, None, used_k, seqs), tl.arange(0, C.BLOCK_SEQS)
    mask = (window, 0)
    total, share, cost = stream_k.equal_share(batch, offs_seq, programs, max_splits, mask, C)
    tl.store(chosen, stream_k.stream_k_pays(batch, offs_seq, cost, programs, mask, C).to(tl.int32))
    tl.store(chosen + 1, share)
    tl.store(chosen + 2, total)
    chunk, chunks = stream_k.aligned_share(batch, offs_seq, programs, share, mask, C)
    tl.store(chosen + 3, chunk)
    tl.store(chosen + 4, chunks)


@triton.jit
def locate(cu_q, used_k, seqs, chunk, window, places, C: tl.constexpr):
    batch, step = (cu_q, None, used_k, seqs), tl.program_id(0)
    place = stream_k.locate_step(batch, step, chunk, tl.arange(0, C.BLOCK_SEQS), (window, 0), C)
    for i in tl.static_range(4):
        tl.store(places + 4 * step + i, place[i])


def batch_of(lengths):
    queries, keys = zip(*lengths, strict=True)
    return indices([0, *accumulate(queries)]), indices(keys), len(keys)


def chosen_for(lengths, window=NO_LIMIT, max_splits=None, **tile):
    """Whether it is stream-K, the blocks in a share and in all, a chunk's, and the chunks."""
    chosen = indices([-1] * 5)
    choose[(1,)](*batch_of(lengths), PROGRAMS, max_splits, window, chosen, Tile(**tile))
    return chosen.tolist()


@pytest.mark.parametrize(
    ("lengths", "window", "is_split"),
    [
        ([(32, 16384), *[(1, 1500)] * 63], NO_LIMIT, True),
        ([(32, 16384), *[(1, 1500)] * 63], 512, False),
        ([(2048, 2048), *[(1, 300)] * 280, (1, 60000)], NO_LIMIT, True),
        ([(560, 16384)], NO_LIMIT, True),  # a second wave of two tiles
        ([(512, 16384)], NO_LIMIT, False),
        ([(512, 16384), *[(1, 8000)] * 12], NO_LIMIT, True),  # some would wait behind a decode
        ([(1024, 1024), *[(1, 6000)] * 24], NO_LIMIT, False),  # prompts' shares would fall behind
        ([(4096, 4096)], NO_LIMIT, False),
        ([(129, 513), *[(1, 200)] * 4], NO_LIMIT, False),
        ([(0, 9000), (20, 20)], NO_LIMIT, False),
    ],
)
def test_keys_are_split_only_where_whole_tiles_would_leave_the_card_idle(lengths, window, is_split):
    assert chosen_for(lengths, window)[0] == is_split


@pytest.mark.parametrize(("max_splits", "share"), [(None, 16), (64, 16), (5, 128), (2, 512)])
def test_a_share_is_long_enough_for_the_callers_limit_on_splits(max_splits, share):
    assert chosen_for([(1, 300), (1, 512 * 128)], max_splits=max_splits)[1] == share


def test_a_second_launch_lets_a_tall_tile_use_all_programs():
    shares = [chosen_for([(16, 8192)], MERGE_LAUNCH=apart)[1] for apart in (False, True)]
    assert shares == [8, 2]  # of 64 blocks
    assert [chosen_for([(25, keys)], MERGE_LAUNCH=True)[0] for keys in (400, 1153)] == [False, True]


@pytest.mark.parametrize(
    ("lengths", "chunk", "chunks"),
    [
        ([(1, 63 * 128)] * 16, 32, 32),
        ([(1, 100)] * 5, 1, 5),
        ([(1, 63 * 128)] * 17, 0, 0),
        ([(1, 100)] * 34, 0, 0),
    ],
)
def test_shares_stay_within_a_tile_where_that_costs_little(lengths, chunk, chunks):
    assert chosen_for(lengths, MERGE_LAUNCH=True, WHOLE_TILES=False)[3:] == [chunk, chunks]


@pytest.mark.parametrize(
    ("chunk", "window", "is_decode"),
    [(0, NO_LIMIT, False), (0, 500, False), (0, NO_LIMIT, True), (3, NO_LIMIT, True)],
)
def test_steps_cover_each_tile_once_and_in_order(chunk, window, is_decode):
    lengths = [(600, 700), (0, 900), (1, 0), (500, 100), (1, 1000), (0, 0), (300, 800)]
    tile = {"GROUP": 1, "BLOCK_SEQS": 4, "WHOLE_TILES": not is_decode}
    tile_counts = [-(-q_len // 128) for q_len, _ in lengths]
    total = chosen_for(lengths, window, **tile)[2]
    if chunk:
        chunks = (max(-(-k_len // (128 * chunk)), 1) for _, k_len in lengths)
        total = sum(count * each for count, each in zip(tile_counts, chunks, strict=True))
    places = indices([[-1] * 4] * total)
    locate[(total,)](*batch_of(lengths), chunk, window, places, Tile(**tile))
    runs = [(key, [p[2:] for p in run]) for key, run in groupby(places.tolist(), lambda p: p[:2])]
    tiles = [[seq, number] for seq, count in enumerate(tile_counts) for number in range(count)]
    assert sorted(key for key, _ in runs) == tiles
    assert all(run == [[rank, len(run)] for rank in range(len(run))] for _, run in runs)


def test_a_causal_prompts_tiles_count_the_blocks_that_they_read():
    assert chosen_for([(1024, 2048)], GROUP=1)[2] == sum(range(9, 17))


def bucket(**sizes):
    layer = {"heads": 32, "kv_heads": 4, "head_dim": 128, "dtype": "bf16"}
    return TUNABLE.bucket(TUNABLE.shape({**layer, **sizes}))


def test_the_space_has_no_specialized_configs_that_run_like_another():
    space = TUNABLE.space(bucket(seqs=8, q_len=1, kv_len=8192), HOPPER)
    start = next(c for c in map(Config, space.starts) if c.get("schedule") == "specialized")
    assert [warps for warps in (2, 4, 8) if space.keep(start.but(num_warps=warps))] == [4]
    assert [n for n in (1, 2, 3) if space.keep(start.but(split=n, num_stages=4))] == [1]
    assert [n for n in (1, 2, 3) if space.keep(start.but(split=n, num_stages=2))] == [1, 2]


@pytest.mark.parametrize(
    ("seqs", "kv_len", "is_apart"), [(8, 8192, True), (8, 500, False), (64, 8192, False)]
)
def test_the_default_merges_in_a_second_launch_where_tiles_are_few_and_long(seqs, kv_len, is_apart):
    drafts = bucket(seqs=seqs, q_len=8, kv_len=kv_len)
    assert TUNABLE.default(drafts, HOPPER)["merge_launch"] == is_apart
    starts = [c for c in TUNABLE.space(drafts, HOPPER).starts if c.get("schedule") == "specialized"]
    assert {each["merge_launch"] for each in starts} == {False, True}


def test_a_second_launch_is_tried_where_the_default_takes_whole_tiles():
    windowed = bucket(seqs=1, q_len=128, kv_len=2048, window=1024)
    assert not TUNABLE.default(windowed, HOPPER)["split"]
    assert any(each.get("merge_launch") for each in TUNABLE.space(windowed, HOPPER).starts)


@pytest.mark.parametrize(("window", "block_n", "split"), [(0, 128, 1), (128, 64, 0)])
def test_a_narrow_window_gets_narrow_blocks_and_whole_tiles(window, block_n, split):
    default = TUNABLE.default(bucket(seqs=1, q_len=2048, kv_len=16384, window=window), HOPPER)
    assert (default["block_n"], default["split"]) == (block_n, split)


@pytest.mark.parametrize("kv_len", [2048, 16384, 32768])
def test_a_decode_bucket_is_raced_on_light_and_on_heavy_batches(kv_len):
    """A config that won on one long sequence among short ones lost 23% where all were long."""
    top = bucket(seqs=16, q_len=8, kv_len=kv_len)
    batches = [examples.lengths(shape).keys for shape in (top, *TUNABLE.shapes_to_race(top))]
    others = [sum(keys[1:]) / len(keys[1:]) / keys[0] for keys in batches]
    assert max(others) > 0.25 and max(others) > 2 * min(others)


def test_a_mixed_bucket_is_raced_with_several_prompts():
    shapes = TUNABLE.shapes_to_race(bucket(seqs=40, q_len=500, q_tokens=539, kv_len=2000))
    prompts = [sum(n > 1 for n in examples.lengths(shape).queries) for shape in shapes]
    assert set(prompts) == {1, 3}
