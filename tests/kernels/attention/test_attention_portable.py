"""The portable kernel's peeled loops, its mixed batches, and its defaults for mma.sync."""

import math
import operator
import random

import pytest
import torch
from support.attention import Batch, assert_close, indices
from support.kernels import DEVICE, cross_compile

from tuner import Target
from tuner.kernels.attention.kernel import portable
from tuner.kernels.attention.tunable import TUNABLE

A100 = Target("sm_80", 108)
PEELED = {"block_m": 16, "block_n": 16, "peel": True}
TWO_LAUNCHES = {"block_m": 64, "block_n": 32, "peel": True, "split": 2, "decode_split": 2}
CHUNK_AND_DECODES = [(1, 3000), (200, 1500), (0, 40), *[(1, 700)] * 20, (3, 2)]
# The interpreter's numpy warns of the sums that the kernel then discards.
overflows = pytest.mark.filterwarnings("ignore:(overflow|invalid value):RuntimeWarning")
PROMPTS = {"seqs": 4, "q_len": 2048, "kv_len": 2048, "heads": 32, "kv_heads": 8, "dtype": "bf16"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def bucket(**fields):
    return TUNABLE.bucket(TUNABLE.shape({**PROMPTS, "head_dim": 128, **fields}))


def key_unit(**layout):
    call = TUNABLE.with_outputs(TUNABLE.example(bucket(), A100))
    for name in "kv":
        call.operands[name] = call.operands[name]._replace(**layout)
    (launch,) = TUNABLE.plan(call, TUNABLE.default(bucket(), A100), A100).launches
    return launch.arguments["C"].KEY_UNIT


def override_constants(monkeypatch, changes):
    """For paths that the interpreter's own target does not take."""
    stock = portable._constants

    def changed(call, *others):
        c = stock(call, *others)
        return c._replace(**changes(call, c))

    monkeypatch.setattr(portable, "_constants", changed)


def shifted(lengths, shifts, v_scale=1.0, **options):
    """A batch in which `shifts(seq)`, one for each key, add to the scores in base 2."""
    batch = Batch(lengths, **{"heads": 2, "kv_heads": 1, **options}, scale=math.log(2) / 4)
    for seq, (q, k, v) in enumerate(zip(batch.queries, batch.keys, batch.values, strict=True)):
        q[..., 0], k[..., 0] = 4, shifts(seq)[:, None]
        v *= v_scale
    batch.call |= {"q": torch.cat(batch.queries), **batch._cache(batch.dtype)}
    return batch


@overflows
@pytest.mark.parametrize("shift", [-300, -135, -75, 70, 120, 300])
@pytest.mark.parametrize("where", [slice(None), slice(3, 4), slice(0, 64), slice(64, None)])
def test_scores_of_any_size_in_either_loop(shift, where):
    shifts = torch.zeros(75)
    shifts[where] = shift
    shifted([(8, 75)], lambda _: shifts, sinks=True).check(PEELED, with_lse=True)


@overflows
@pytest.mark.parametrize(
    ("shift", "exponent"),
    [(60, 100), (-70, -90), (-134, 100), (122, -90), (-126, 100), (-128, 100), (-130, 0)],
)
def test_values_that_leave_the_range_only_with_their_weights(shift, exponent):
    batch = shifted([(32, 99)], lambda _: torch.full((99,), shift), 2.0**exponent)
    out = batch.run({**PEELED, "block_m": 64})
    assert_close(out * 2.0**-exponent, batch.answer()[0] * 2.0**-exponent)


@pytest.mark.skipif(DEVICE != "cpu", reason="only the interpreter's loops can be counted")
@pytest.mark.parametrize(
    ("shift", "first_masked"), [(0, 64), (40, 64), (-40, 64), (90, 0), (-90, 0)]
)
def test_keys_are_read_twice_only_out_of_range(monkeypatch, shift, first_masked):
    from tuner.kernels.attention.kernel import mainloop

    loop, starts = mainloop._loop, []

    def recorded(state, given, start, *others):
        starts.append(operator.index(start))
        return loop(state, given, start, *others)

    monkeypatch.setattr(mainloop, "_loop", recorded)
    shifted([(8, 75)], lambda _: torch.full((75,), shift)).check(PEELED)
    assert starts == [0, first_masked]


@overflows
@pytest.mark.parametrize("seed", range(6))
def test_seeded_batches_whose_scores_drift_out_of_range(seed):
    rng = random.Random(seed)
    lengths = [(rng.randint(1, 40), rng.randint(0, 200)), (9, rng.randint(520, 700))]

    def drift(seq):
        return torch.linspace(rng.uniform(-150, 150), rng.uniform(-150, 150), lengths[seq][1])

    batch = shifted(
        lengths, drift, dim=rng.choice([32, 80]), page=rng.choice([0, 16, 24]),
        causal=rng.random() < 0.7, window=(rng.choice([-1, 150, 600]), -1),
        softcap=rng.choice([0.0, 0.0, 90.0]), sinks=rng.random() < 0.5,
    )  # fmt: skip
    batch.check({**PEELED, "block_m": 64, "block_n": 32, "split": 8 * (seed % 2)}, with_lse=True)


@pytest.mark.parametrize(("dtype", "is_fixed"), [("bf16", True), ("fp16", False)])
def test_only_bf16_goes_without_the_maximum(dtype, is_fixed):
    shape = bucket(dtype=dtype)
    call = TUNABLE.with_outputs(TUNABLE.example(shape, A100))
    (launch,) = TUNABLE.plan(call, TUNABLE.default(shape, A100), A100).launches
    assert is_fixed == launch.arguments["C"].FIXED_MAX


@pytest.mark.gpu
def test_decodes_beside_prompts_give_the_same_bits_in_a_chain_of_many_replays():
    """Each call reads what both launches of the one before it wrote."""
    batch = Batch(CHUNK_AND_DECODES, heads=8, dim=64)
    batch.check(TWO_LAUNCHES)

    def chain(pause):
        q = batch.call["q"]
        for _ in range(4):
            q = batch.run(TWO_LAUNCHES, q=q)
            pause()
        return q

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    wrong = torch.zeros_like(out, dtype=torch.bool)
    for replay in range(10_000):
        out.fill_(math.nan)
        graph.replay()
        wrong |= out != expected
        if replay % 2:
            torch.cuda.synchronize()  # every other replay starts on an idle card
    assert not wrong.any()


@pytest.mark.gpu
def test_both_launches_follow_the_lengths_that_a_graph_is_replayed_on():
    batch, rng = Batch([(40, 3000), *[(1, 3000)] * 5], heads=8, dim=64), random.Random(0)
    q, keys, values = batch.call["q"], batch.keys, batch.values
    batch.run(TWO_LAUNCHES)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = batch.run(TWO_LAUNCHES)
    for queries in ([1, 1, 40, 1, 1, 1], [0, 0, 0, 0, 0, 45], [1] * 6, [20, 2, 0, 20, 1, 2]):
        counts = [rng.choice([0, 17, 300, 3000]) for _ in queries]
        batch.call["cu_seqlens_q"][1:] = indices(queries).cumsum(0)
        batch.call["seqused_k"].copy_(indices(counts))
        batch.lengths = list(zip(queries, counts, strict=True))
        batch.queries = q[: sum(queries)].split(queries)
        batch.keys = [k[:n] for k, n in zip(keys, counts, strict=True)]
        batch.values = [v[:n] for v, n in zip(values, counts, strict=True)]
        out.fill_(math.nan)
        graph.replay()
        assert_close(out[: sum(queries)], batch.answer()[0])


@pytest.mark.gpu
def test_memory_safety_of_two_launches_and_of_scores_out_of_range():
    """Short, for compute-sanitizer."""
    lengths = [(1, 1100), (0, 0), (150, 700), (2, 1)]
    batch = shifted(
        lengths, lambda seq: torch.linspace(150, 0, lengths[seq][1]), dim=72, window=(600, 0)
    )
    batch.check(TWO_LAUNCHES, with_lse=True)


@pytest.mark.parametrize("page", [0, 8, 24])
def test_one_loop_masks_both_edges_of_a_window(page):
    batch = Batch([(20, 170), (3, 9)], heads=1, kv_heads=1, page=page, causal=False, window=(75, 9))
    batch.check(PEELED, with_lse=True)


def test_a_split_may_hold_either_edge_of_a_window_or_neither():
    batch = Batch([(12, 900)], heads=1, kv_heads=1, dim=16, window=(800, 0))
    batch.check({**PEELED, "block_n": 64, "split": 8}, with_lse=True)


@pytest.mark.parametrize("window", [(-1, -1), (50, 0)])
def test_pages_handed_from_loop_to_loop(monkeypatch, window):
    override_constants(monkeypatch, lambda call, c: {"RELOAD_PAGES": False, "FIXED_MAX": False})
    Batch([(21, 90)], heads=1, kv_heads=1, page=8, window=window).check(PEELED)


@pytest.mark.parametrize("page", [4, 24])
def test_keys_addressed_in_32_bits(monkeypatch, page):
    def in_units(call, c):
        assert portable._key_unit(call, c) == 64
        return {"KEY_UNIT": 64}

    override_constants(monkeypatch, in_units)
    Batch([(9, 70)], heads=2, kv_heads=2, dim=96, v_dim=32, page=page).check(PEELED)


def test_keys_are_addressed_in_32_bits_only_where_no_cache_can_overflow_them():
    assert key_unit() == key_unit(shape=(2**22, 16, 8, 128)) == 1024
    assert key_unit(strides=(16 * 1032, 1032, 128, 1)) == 1032
    assert key_unit(strides=(16 * 1024 + 16, 1024, 128, 1)) == 0
    assert key_unit(shape=(2**29, 16, 8, 128)) == 0


@pytest.mark.parametrize(
    ("fields", "arch", "tile"),
    [
        ({}, "sm_80", (64, 64, 4)),
        ({}, "sm_86", (128, 64, 8)),
        ({"head_dim": 64, "window": 128}, "sm_80", (64, 32, 4)),
        ({"head_dim": 80}, "sm_80", (128, 64, 4)),
        ({"head_dim": 80}, "sm_86", (128, 64, 8)),
        ({"head_dim": 96}, "sm_80", (64, 64, 4)),
        ({"seqs": 1, "q_len": 256, "kv_len": 256, "heads": 16}, "sm_80", (64, 64, 4)),
        ({"seqs": 32, "q_len": 256, "kv_len": 256}, "sm_80", (128, 32, 4)),
    ],
)
def test_two_programs_share_an_sm_where_they_fit(fields, arch, tile):
    shape, target = bucket(**fields), Target(arch, 108)
    config = TUNABLE.default(shape, target)
    assert (config["block_m"], config["block_n"], config["num_warps"]) == tile
    assert any(start.get("num_warps") == 8 for start in TUNABLE.space(shape, target).starts)


@pytest.mark.parametrize(("head_dim", "split"), [(64, 2), (128, 2), (256, 1)])
@pytest.mark.parametrize(("q_len", "heads"), [(128, 32), (512, 16)])
def test_keys_are_split_among_as_many_programs_as_are_resident(head_dim, split, q_len, heads):
    shape = bucket(seqs=1, q_len=q_len, kv_len=8192, heads=heads, head_dim=head_dim)
    assert TUNABLE.default(shape, A100)["split"] == split


@pytest.mark.slow
def test_prefill_defaults_do_not_spill_on_an_a100():
    cases = [{"head_dim": 80}, {"head_dim": 96}, {"head_dim": 128, "window": 1024}]
    requests = [("attention", {**PROMPTS, **case}, "sm_80:108", None) for case in cases]
    assert [binary["spills"] for (binary,) in cross_compile(requests)] == [0] * len(cases)
