"""The models that other attention backends failed on. test_chips.py compiles them."""

from dataclasses import replace

import pytest
import torch
from support.attention import Batch
from support.kernels import cross_compile

from tuner import Config, Target
from tuner.kernels.attention.tunable import TUNABLE
from tuner.kernels.runtime.plan import Unfit

DECODE = {"seqs": 8, "q_len": 1, "kv_len": 4096, "dtype": "bf16"}
PREFILL = {**DECODE, "seqs": 2, "q_len": 2048}
LENGTHS = [(1, 70), (5, 37)]


def test_12_query_heads_over_2_kv_heads():
    Batch(LENGTHS, heads=12, kv_heads=2, dim=128).check()


def test_a_sliding_window():
    Batch(LENGTHS, heads=14, kv_heads=2, dim=64, window=(19, 0)).check()


def test_non_causal_drafts_and_encoders():
    Batch([(16, 70)], heads=8, kv_heads=2, dim=128, causal=False).check()
    Batch([(50, 50), (9, 9)], heads=2, kv_heads=2, dim=72, page=0, causal=False).check()


def test_head_size_80():
    Batch(LENGTHS, heads=2, kv_heads=2, dim=80).check()


@pytest.mark.slow
def test_mla_with_any_number_of_heads():
    for heads in (5, 20):
        Batch([(1, 40), (2, 19)], heads, kv_heads=1, dim=576, v_dim=512, latent=True).check()
    Batch([(1, 40)], heads=8, kv_heads=1, dim=576, v_dim=512).check()


@pytest.mark.slow
@pytest.mark.parametrize("page", [16, 64])
def test_mla_with_the_keys_as_the_first_operand(page):
    config = {"block_m": 16, "block_n": 64, "split": 1, "swap": True, "merge_launch": True}
    batch = Batch([(2, 270)], heads=5, kv_heads=1, dim=576, v_dim=512, page=page, latent=True)
    batch.check(config, with_lse=True)


def test_a_short_prompt_over_a_long_context_is_split_among_many_decodes():
    step = {"seqs": 64, "q_len": 32, "q_tokens": 95, "kv_len": 16384, "dtype": "bf16"}
    shape = TUNABLE.bucket(TUNABLE.shape({**step, "heads": 32, "kv_heads": 8, "head_dim": 128}))
    for target in map(Target.parse, ("gfx942:304", "gfx1100:96", "sm_80:108", "sm_90:132")):
        assert TUNABLE.default(shape, target)["split"]


def test_out_is_filled_and_returned():
    batch = Batch([(5, 37)])
    assert torch.equal(batch.check(), batch.run())


@pytest.mark.slow
def test_hopper_compiles_its_own_schedule():
    fields = {**PREFILL, "heads": 32, "kv_heads": 8, "head_dim": 128}
    ((binary,),) = cross_compile([("attention", fields, "sm_90:132", None)])
    assert binary["matrix_unit"]
    assert binary["shared_bytes"] <= Target("sm_90", 132).chip.shared_bytes


@pytest.mark.slow
def test_hoppers_schedule_for_mla_is_searched_and_fits():
    fields, hopper = {**DECODE, "heads": 16, "kv_heads": 1, "head_dim": 576}, Target("sm_90", 132)
    shape = TUNABLE.shape(fields)
    start = next(
        c for c in TUNABLE.space(shape, hopper).starts if c.get("schedule") == "specialized"
    )
    ((binary, _merge),) = cross_compile([("attention", fields, "sm_90:132", dict(start))])
    assert binary["shared_bytes"] <= hopper.chip.shared_bytes
    assert binary["spills"] == 0
    assert "merge_launch with split" in TUNABLE.problem(
        start.but(merge_launch=False), shape, hopper
    )
    assert "shared memory" in TUNABLE.problem(start.but(num_stages=3), shape, hopper)
    call = TUNABLE.with_outputs(TUNABLE.example(shape, hopper))
    apart = replace(call, options={**call.options, "v_in_k": False})
    for config in (start, TUNABLE.default(shape, hopper)):
        with pytest.raises(Unfit, match="a view of k"):
            TUNABLE.plan(apart, config, hopper)
    assert TUNABLE.plan(apart, TUNABLE.fallbacks(shape, hopper)[0], hopper).launches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "splits"),
    [
        ({"seqs": 12, "q_len": 205, "q_tokens": 1470, "kv_len": 12205}, True),
        ({"seqs": 1, "q_len": 40, "kv_len": 12040}, True),
        ({"seqs": 32, "q_len": 200, "kv_len": 200}, False),
    ],
    ids=["turns", "one_turn", "fresh"],
)
def test_short_prompts_on_mlas_cache_default_to_hoppers_schedule(step, splits):
    fields = {**step, "heads": 16, "kv_heads": 1, "head_dim": 576, "dtype": "bf16"}
    config = TUNABLE.default(TUNABLE.bucket(TUNABLE.shape(fields)), Target("sm_90", 132))
    assert (config["schedule"], config["split"]) == ("specialized", splits)
    (binaries,) = cross_compile([("attention", fields, "sm_90:132", None)])
    assert [each["spills"] for each in binaries] == [0] * (1 + splits)


def test_a_config_borrowed_from_small_heads_must_fit_larger_ones():
    wide, hopper = Config(block_m=16, block_n=256, split=1, num_stages=3), Target("sm_90", 132)
    small, large = (
        TUNABLE.shape({**DECODE, "heads": 8, "kv_heads": 2, "head_dim": dim}) for dim in (64, 128)
    )
    assert TUNABLE.problem(wide, small, hopper) is None
    assert "shared memory" in TUNABLE.problem(wide, large, hopper)
