"""The portable kernel's peeled loops, and its defaults for chips with mma.sync."""

import pytest
import torch
from support.attention import Batch
from support.kernels import cross_compile

from tuner import Target
from tuner.kernels.attention.kernel import portable
from tuner.kernels.attention.tunable import TUNABLE

A100 = Target("sm_80", 108)
PEELED = {"block_m": 16, "block_n": 16, "peel": True}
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


@pytest.mark.parametrize("page", [0, 8, 24])
def test_one_loop_masks_both_edges_of_a_window(page):
    batch = Batch([(20, 170), (3, 9)], heads=1, kv_heads=1, page=page, causal=False, window=(75, 9))
    batch.check(PEELED, with_lse=True)


def test_a_split_may_hold_either_edge_of_a_window_or_neither():
    batch = Batch([(12, 900)], heads=1, kv_heads=1, dim=16, window=(800, 0))
    batch.check({**PEELED, "block_n": 64, "split": 8}, with_lse=True)


@pytest.mark.parametrize("window", [(-1, -1), (50, 0)])
def test_pages_handed_from_loop_to_loop(monkeypatch, window):
    override_constants(monkeypatch, lambda call, c: {"RELOAD_PAGES": False})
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
        ({}, "sm_80", (128, 64, 8)),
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


@pytest.mark.parametrize(("head_dim", "split"), [(64, 2), (128, 1)])
def test_keys_are_split_among_as_many_programs_as_are_resident(head_dim, split):
    shape = bucket(seqs=1, q_len=128, kv_len=8192, head_dim=head_dim)
    assert TUNABLE.default(shape, A100)["split"] == split


@pytest.mark.slow
def test_prefill_defaults_do_not_spill_on_an_a100():
    cases = [{"head_dim": 80}, {"head_dim": 96}, {"head_dim": 128, "window": 1024}]
    requests = [("attention", {**PROMPTS, **case}, "sm_80:108", None) for case in cases]
    assert [binary["spills"] for (binary,) in cross_compile(requests)] == [0] * len(cases)
