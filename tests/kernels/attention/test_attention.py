"""Attention's results: across its options, its configs and its edges."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import seed as hypothesis_seed
from hypothesis import strategies as st
from support.attention import FP8, LAYOUTS, Batch, assert_close, indices
from support.kernels import DEVICE, local_target, sample_configs

from tuner import Target
from tuner.kernels.attention.config import Tiles
from tuner.kernels.attention.tunable import TUNABLE

ON_CPU = DEVICE == "cpu"
SPLIT = {"block_m": 16, "block_n": 128, "split": 3}
TALL = {"block_m": 64, "block_n": 64}
MIXED = [(1, 520), (40, 70), (0, 12), (1, 1), (3, 40)]

sequences = st.tuples(st.integers(0, 20), st.integers(0, 130))
sides = st.sampled_from([-1, -1, 0, 5, 40])
options = st.fixed_dictionaries({
    "page": st.sampled_from([0, 1, 16, 48, 544]),
    "dtype": st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    "causal": st.booleans(), "window": st.tuples(sides, sides),
    "scale": st.sampled_from([None, None, 0.3, -0.1, 0.0]),
    "softcap": st.sampled_from([0.0, 0.0, 1.5, 50.0]),
    "sinks": st.booleans(), "alibi": st.booleans(), "fp8": st.booleans(),
    "layout": st.sampled_from(sorted(LAYOUTS)),
})  # fmt: skip
heads = st.sampled_from([(1, 1), (2, 2), (7, 1), (6, 2)])
dims = st.sampled_from([(16, 16), (5, 5), (64, 64), (72, 72), (80, 80), (96, 96), (48, 24)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_any_batch_option_and_tile(seed):
    @hypothesis_seed(seed)
    @settings(max_examples=13 if ON_CPU else 2)
    @given(
        lengths=st.lists(sequences, min_size=1, max_size=3),
        heads=heads, dims=dims, options=options, with_lse=st.booleans(),
        config=st.none() | st.fixed_dictionaries({
            "block_m": st.sampled_from([16, 32, 64]), "block_n": st.sampled_from([16, 32, 64]),
            "split": st.sampled_from([0, 2]), "decode_split": st.sampled_from([0, 2]),
            "swap": st.booleans(), "peel": st.booleans(),
        }),
    )  # fmt: skip
    def check(lengths, heads, dims, options, with_lse, config):
        Batch(lengths, *heads, *dims, **options).check(config, with_lse)

    check()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_split_keys_with_any_option(seed):
    @hypothesis_seed(seed)
    @settings(max_examples=3 if ON_CPU else 2)
    @given(
        lengths=st.lists(
            st.tuples(st.integers(1, 3), st.integers(520, 1400) | st.integers(0, 50)),
            min_size=1, max_size=3,
        ),
        heads=heads, dims=dims, options=options, left=st.sampled_from([-1, -1, 600]),
        split=st.sampled_from([1, 3]), swap=st.booleans(), peel=st.booleans(),
    )  # fmt: skip
    def check(lengths, heads, dims, options, left, split, swap, peel):
        options = {**options, "window": (left, options["window"][1])}
        config = {"block_m": 16, "block_n": 128, "split": split, "num_stages": 1}
        config |= {"swap": swap, "peel": peel, "merge_launch": bool(seed)}
        Batch([(1, 900), *lengths], *heads, *dims, **options).check(config, with_lse=True)

    check()


@pytest.mark.slow
@pytest.mark.parametrize("block_d", [0, 16], ids=["resident", "as_on_rdna"])
def test_a_query_in_two_parts_with_any_option(block_d, monkeypatch):
    monkeypatch.setattr(Tiles, "block_d", lambda *_: block_d)

    @hypothesis_seed(block_d)
    @settings(max_examples=8 if ON_CPU else 2)
    @given(
        lengths=st.lists(sequences, max_size=2), heads=heads, options=options,
        dims=st.sampled_from([(48, 32), (37, 32), (96, 64), (152, 128)]),
        q_v=st.sampled_from(sorted(LAYOUTS)), split=st.sampled_from([0, 2]), swap=st.booleans(),
    )  # fmt: skip
    def check(lengths, heads, dims, options, q_v, split, swap):
        config = {"block_m": 32, "block_n": 32, "split": split, "decode_split": split, "swap": swap}
        batch = Batch([(3, 40), *lengths], *heads, *dims, **options, latent=True, q_v=q_v)
        batch.check(config, with_lse=True)

    check()


@pytest.mark.slow
@pytest.mark.parametrize(
    "lengths",
    [[(1, 520), (1, 70)], [(70, 70), (60, 100)], MIXED],
    ids=["decode", "prefill", "mixed"],
)
def test_across_the_space(lengths):
    target = Target.parse("gfx942:304") if ON_CPU else local_target()
    batch = Batch(lengths, heads=4, kv_heads=1, dim=64)
    shape = TUNABLE.shape({
        "seqs": len(lengths), "q_len": batch.call["max_seqlen_q"], "kv_len": 1024, "heads": 4,
        "kv_heads": 1, "head_dim": 64, "dtype": "bf16", "q_tokens": len(batch.call["q"]),
    })  # fmt: skip
    starts = [c for c in TUNABLE.space(shape, target).starts if c.backend == "triton"]
    for config in [starts[0], *sample_configs(TUNABLE, shape, target, 2)]:
        batch.check(config)


@pytest.mark.parametrize(("dim", "v_dim"), [(1, 1), (128, 128), (160, 160), (256, 256), (192, 128)])
def test_head_sizes(dim, v_dim):
    Batch([(1, 70), (20, 33)], dim=dim, v_dim=v_dim).check()


@pytest.mark.parametrize("window", [(-1, -1), (70, 0), (3, 0)])
def test_the_unmasked_loop_keeps_to_keys_that_every_row_sees(window):
    batch = Batch([(20, 150), (16, 32), (9, 5)], heads=1, kv_heads=1, window=window)
    if window[0] >= 0:
        batch.call["v"][batch.call["block_table"][0, 3], :12] = math.nan  # before any window
    batch.check({"block_m": 16, "block_n": 16, "peel": True}, with_lse=True)


def test_values_in_two_halves(monkeypatch):
    """As a peeled tile has them on chips with mma.sync."""
    ampere, v_slices = Target("sm_80", 108), Tiles.v_slices
    monkeypatch.setattr(Tiles, "v_slices", lambda tiles, shape, _: v_slices(tiles, shape, ampere))
    config = {"block_m": 16, "block_n": 64, "peel": True, "split": 1}
    assert Tiles(**config).v_slices({"v_dim": 30}, None) == (16, 16)
    Batch([(3, 600)], heads=3, kv_heads=1, dim=30).check(config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([(1, 900), (0, 0), (2, 260), (1, 9)], {"heads": 5, "fp8": True, "sinks": True}),
        ([(20, 520), (1, 600)], {"heads": 2}),
    ],
    ids=["decode", "mixed"],
)
def test_a_second_launch_merges_more_rows_than_splits_or_fewer(lengths, options):
    config = {"block_m": 32, "block_n": 64, "split": 8, "decode_split": 2, "merge_launch": True}
    Batch(lengths, kv_heads=1, dim=16, v_dim=272, **options).check(config, with_lse=True)


@pytest.mark.parametrize("config", [SPLIT, TALL, {**TALL, "decode_split": 4}])
def test_rows_that_see_no_key_are_zero(config):
    out = Batch([(40, 3), (0, 0), (1, 0), (0, 9), (1, 600)]).check(config, with_lse=True)
    assert not out[:37].any()
    assert not out[40].any()


@pytest.mark.parametrize("lengths", [[(0, 0)], [(0, 5), (0, 0)], [(3, 0)]])
@pytest.mark.parametrize("page", [0, 16])
def test_empty_batches(lengths, page):
    Batch(lengths, page=page).check(with_lse=True)


@pytest.mark.slow
def test_more_sequences_than_are_examined_at_once():
    lengths = [(0, 3)] * 31 + [(1, 520), (2, 5), (1, 530)]
    Batch(lengths, heads=2, kv_heads=1).check(SPLIT)


def test_pages_that_left_the_window_are_not_read():
    batch = Batch([(2, 200)], window=(40, 0))
    table = batch.call["block_table"]
    batch.call["v"][table[0, 9], :14] = math.nan
    table[0, :9] = 2**30
    batch.check()


@pytest.mark.parametrize("config", [None, {**TALL, "decode_split": 2}])
def test_the_maxima_are_only_hints(config):
    batch = Batch(MIXED)
    batch.check(config, max_seqlen_q=20, max_seqlen_k=131072 if config else 1)


def test_padding_after_the_last_sequence_is_left_alone():
    batch = Batch([(1, 30), (1, 600)])
    q = torch.cat([batch.call["q"], torch.full_like(batch.call["q"], math.nan)])
    out = batch.run(q=q, out=torch.full_like(q, 7))
    assert_close(out[:2], batch.answer()[0])
    assert (out[2:] == 7).all()


def test_the_same_call_gives_the_same_bits():
    batch = Batch([(1, 800), (2, 60)])
    assert all(torch.equal(batch.run(SPLIT), batch.run(SPLIT)) for _ in range(1 if ON_CPU else 50))


def test_one_split_makes_a_sequence_independent_of_its_batch():
    batch = Batch([(1, 900), (1, 100)], heads=2, kv_heads=1)
    call = batch.call
    first = {"q": call["q"][:1], "cu_seqlens_q": indices([0, 1]), "seqused_k": indices([900])}
    assert torch.equal(batch.run(SPLIT, num_splits=1)[:1], batch.run(SPLIT, num_splits=1, **first))


def test_scores_far_from_zero():
    Batch([(3, 600)], dtype=torch.float16, scale=30.0).check(SPLIT)


def test_other_forms_of_the_lengths():
    batch = Batch([(2, 40), (3, 21)])
    batch.check(seqused_k=None, cu_seqlens_k=indices([0, 40, 61]))
    batch.check(**{n: batch.call[n].long() for n in ("cu_seqlens_q", "seqused_k", "block_table")})
    batch.check(block_table=batch.call["block_table"].T.contiguous().T)
    packed = Batch([(2, 40), (3, 21)], page=0)
    gapped = {n: torch.cat([packed.call[n][:40], *[packed.call[n][40:]] * 2]) for n in "kv"}
    packed.check(**gapped, cu_seqlens_k=indices([0, 62, 84]), seqused_k=indices([40, 21]))


def test_fp8_queries():
    batch = Batch([(2, 40), (3, 21)], fp8=True)
    q = batch.call["q"].to(FP8)
    batch.queries = list((q.float() / 2).split([2, 3]))
    batch.check(q=q, q_descale=torch.full((1,), 0.5, device=DEVICE))


def test_out_may_be_q():
    batch = Batch([(40, 40)])
    assert_close(batch.run(out=batch.call["q"]), batch.answer()[0])
