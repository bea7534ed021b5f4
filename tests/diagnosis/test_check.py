import json

import pytest

GEMM = "linear m=4096 n=4096 k=4096 dtype=bf16"


@pytest.mark.slow
def test_a_default_fits_and_uses_the_matrix_unit(site):
    (row,) = site.json(f"check --target gfx1201 {GEMM}")
    assert (row["fits"], row["matrix_unit"], row["spills"]) == (True, True, 0)
    assert 0 < row["shared_bytes"] <= 65536
    assert 0 < row["registers"] * row["waves_per_simd"] <= 1536


@pytest.mark.slow
def test_a_config_that_overflows_shared_memory_fails(site):
    config = {"block_m": 64, "block_n": 64, "block_k": 128, "num_stages": 6}
    done = site.run(
        f"check --json --target sm_89:128 {GEMM} --config", json.dumps(config), status=1
    )
    (row,) = json.loads(done.stdout)
    assert (row["config"], row["fits"], row["spills"]) == (config, False, 0)
    assert row["shared_bytes"] > 101376
    assert "shared memory" in done.stderr


def test_a_config_that_the_chip_rules_out_is_no_bad_input(site):
    config = {"block_m": 64, "block_n": 64, "block_k": 64, "schedule": "persistent"}
    words = f"check --target gfx942 {GEMM} --config"
    assert "no tensor descriptors" in site.refusal(words, json.dumps(config), status=1)


def test_fp8_on_a_chip_without_it_is_named(site):
    words = "check --target gfx1100 linear m=16 n=128 k=128 dtype=bf16 quant=fp8_block"
    assert "fp8" in site.refusal(words, status=1)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (f"--target cpu {GEMM}", "name a GPU"),
        ("--target gfx942", "either KERNEL"),
        (f"--target gfx942 {GEMM} --config [1]", "JSON object"),
        (f'--target gfx942 {GEMM} --config {{"blok_m":16}}', "no field 'blok_m'"),
        ("--target gfx942 toy m=1 n=1", "cannot be compiled"),
    ],
)
def test_bad_input(site, words, cause):
    assert cause in site.refusal(f"check {words}")
