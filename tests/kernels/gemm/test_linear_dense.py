"""The schedule `specialized` for 16-bit and block-fp8 weights, on Hopper."""

import os
import random

import pytest
import torch
from support.kernels import need_hopper
from support.linear import assert_right, shape_of

from tuner import Config, Target, kernels
from tuner.kernels.gemm.config import Tiles
from tuner.kernels.gemm.dense_tiles import widths_for
from tuner.kernels.gemm.tunable import TUNABLE
from tuner.kernels.runtime.plan import Unfit
from tuner.worker.verify import Poison

HOPPER = Target.parse("sm_90:132")
BLOCK_K = {"none": 64, "fp8_block": 128}


def config_of(quant, block_n, block_m=128, num_stages=8, **others):
    blocks = {"block_m": block_m, "block_n": block_n, "block_k": BLOCK_K[quant]}
    return Config(schedule="specialized", num_stages=num_stages, **blocks, **others)


def plan_of(shape, config):
    return TUNABLE.plan(TUNABLE.with_outputs(TUNABLE.example(shape, HOPPER)), config, HOPPER)


@pytest.mark.parametrize(
    ("shape", "changes", "cause"),
    [
        ({}, {"block_n": 72}, "block_n among 64, 80,"),
        ({"quant": "fp8_block"}, {"block_k": 128, "block_n": 208}, "176, 192, 224, 256"),
        ({}, {"block_k": 128}, "a block_k of 64"),
        ({}, {"swap": True}, "no swap"),
        ({}, {"split_k": 2, "block_n": 144}, "96, 112, 128, and"),
        ({"k": 128}, {"split_k": 3}, "split_k from 1 to 2"),
        ({}, {"block_m": 192}, "a block_m of 64 or 128"),
        ({}, {"overlap": True}, "overlap needs"),
        ({}, {"num_stages": 9}, "2 to 8 stages"),
        ({}, {"schedule": "descriptors", "fit_n": True}, "fit_n is for"),
        ({"quant": "fp8_channel"}, {}, "takes no fp8_channel"),
        ({"dtype": "fp32"}, {}, "16 bits"),
        ({"n": 500}, {}, "multiples of 16 bytes"),
    ],
)
def test_what_it_does_not_take_is_named(shape, changes, cause):
    shape = shape_of(**{"m": 64, "n": 512, "k": 512, **shape})
    assert cause in TUNABLE.problem(config_of("none", 128).but(**changes), shape, HOPPER)


@pytest.mark.parametrize(("m", "width"), [(513, 160), (768, 192), (800, 240), (1024, 256)])
def test_each_size_of_a_bucket_gets_the_width_that_fills_one_wave(m, width):
    starts = TUNABLE.space(shape_of(1024, 4096, 4096), HOPPER).starts
    (fitting,) = (each for each in starts if each.get("fit_n"))
    (launch,) = plan_of(shape_of(m, 4096, 4096), fitting).launches
    assert launch.arguments["width"] == width
    assert 0.95 * HOPPER.units < launch.grid[0] <= HOPPER.units


def test_few_tiles_over_a_long_k_are_split():
    def splits(k):
        starts = map(Config, TUNABLE.space(shape_of(128, 2560, k), HOPPER).starts)
        return {each["split_k"] for each in starts if each.get("schedule") == "specialized"}

    assert (splits(512), splits(9728)) == ({1}, {1, 3, 4})


def test_the_cost_model_knows_that_tma_is_slow_past_the_last_row():
    tile = Config(block_m=128, block_n=64, block_k=128, split_k=3, num_stages=4, swap=True)
    configs = [tile.but(schedule=loads) for loads in ("descriptors", "pointers")]
    for m, fastest in ((128, 0), (65, 1)):
        clocks = TUNABLE.search_cost_model(shape_of(m, 2560, 9728), HOPPER).estimate(configs)
        assert clocks.mean(axis=1).argmin() == fastest


def test_it_is_the_default_of_block_fp8_beyond_32_rows_in_few_binaries():
    draw, tiles = random.Random(0), set()
    for _ in range(100):
        m, n, k = 2 ** draw.randint(0, 14), 128 * draw.randint(1, 400), 128 * draw.randint(1, 99)
        shape = shape_of(m, n, k, "fp8_block")
        default = Config(TUNABLE.default(shape, HOPPER))
        assert TUNABLE.allows(default, shape, HOPPER)
        assert Tiles.read(default).is_specialized == (m > 32)
        tiles |= {default} if m > 32 else set()
    assert len(tiles) <= 8


def test_an_unknown_triton_runs_another_schedule(monkeypatch):
    monkeypatch.setattr("tuner.kernels.runtime.wgmma.IS_KNOWN", False)
    shape = shape_of(256, 512, 512, "fp8_block")
    with pytest.raises(Unfit, match="place its buffers"):
        plan_of(shape, Config(TUNABLE.default(shape, HOPPER)))
    assert plan_of(shape, Config(TUNABLE.fallbacks(shape, HOPPER)[0])).launches


@pytest.mark.parametrize("schedule", ["specialized", "pointers"])
def test_rows_whose_tiles_would_overflow_32_bits_are_refused(schedule):
    config = config_of("none", 128, num_stages=3).but(schedule=schedule)
    assert plan_of(shape_of(2**31 - 256, 8, 16), config).launches
    with pytest.raises(Unfit, match="at most 2,147,483,392 rows"):
        plan_of(shape_of(2**31 - 5, 8, 16), config)


def test_skinny_fp8_has_one_binary_for_any_count_of_blocks():
    def signature(k):
        shape = shape_of(16, 8192, k, "fp8_block")
        call = TUNABLE.with_outputs(TUNABLE.example(shape, HOPPER))
        *_, gemm = TUNABLE.plan(call, Config(TUNABLE.default(shape, HOPPER)), HOPPER).launches
        return gemm.arguments["x_scale_row_stride"] % 16, gemm.arguments["C"]

    assert len({signature(k) for k in (128, 1536, 4096, 7168)}) == 1


COMPILE = """
    import os, re
    from tuner import Config, Target
    from tuner.compat.triton import compile_for
    from tuner.kernels.gemm.tunable import TUNABLE
    from tuner.kernels.runtime import binaries, offline
    from tuner.kernels.runtime.sass import disassemble

    compile_for(target := Target.parse("sm_90:132"))
    for quant, config, products in {cases}:
        found = {{}}
        for m, n in ((1, 17920), (130, 64), (600, 2056), (1024, 2048)):
            shape = TUNABLE.shape(dict(m=m, n=n, k=1536, dtype="bf16", quant=quant))
            call = TUNABLE.with_outputs(TUNABLE.example(shape, target))
            *_, gemm = binaries.specializations(
                TUNABLE.plan(call, Config(config), target), call, target
            )
            found[gemm.signature] = gemm
        assert len(found) == 1, config
        kernel = gemm.compile()
        sass = " ".join(disassemble(kernel))
        assert set(map(int, re.findall(r"GMMA.64x(\\d+)x", sass))) == products, config
        assert sass.count("GMMA") >= 2 * sass.count("WARPGROUP.DEPBAR"), config
        assert offline.binary_of(kernel).spills == 0, config
        assert kernel.metadata.shared <= target.chip.shared_bytes, config
    with open(os.environ["MLIR_DUMP_PATH"]) as dump:
        ring = r"local_alloc .*allocation.offset = (\\d+).*memdesc<(\\d+)x64x(?:64|128)x"
        offsets = {{at for at, boxes in re.findall(ring, dump.read()) if boxes != "2"}}
    assert offsets == {{"0"}}
"""


@pytest.mark.slow
@pytest.mark.parametrize("other", ["", "TUNER_TEST_TRITON38", "TUNER_TEST_TRITON39"])
def test_one_binary_has_whole_width_wgmmas_and_its_ring_first_in_shared_memory(
    site, tmp_path, other
):
    if other and not os.environ.get(other):
        pytest.skip(f"{other} names no folder")
    cases = [
        ("none", dict(config_of("none", 80, block_m=64, num_stages=2, fit_n=True)), {64, 80}),
        ("none", dict(config_of("none", 256, block_m=64)), {256}),
        ("fp8_block", dict(config_of("fp8_block", 256)), {128}),
    ]
    site.python(
        COMPILE.format(cases=cases), TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path),
        MLIR_ENABLE_DUMP="1", MLIR_DUMP_PATH=str(tmp_path / "dump"),
        **({"PYTHONPATH": os.environ[other]} if other else {}),
    )  # fmt: skip


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("quant", "block_n"), [(quant, n) for quant, k in BLOCK_K.items() for n in widths_for(k)]
)
def test_every_width_at_ragged_sizes(quant, block_n):
    need_hopper()
    draw = random.Random(f"{quant} {block_n}")
    config = config_of(quant, block_n, draw.choice([64, 128]), draw.choice([2, 3, 8]))
    dtype, has_bias = draw.choice(["bf16", "fp16"]), draw.random() < 0.5
    for m in (1, 64, 65, draw.randint(129, 400), 3000):
        for n in (8 * draw.randint(1, 32), 8 * draw.randint(33, 600)):
            assert_right(shape_of(m, n, 16 * draw.randint(1, 120), quant, dtype), config, has_bias)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("quant", "block_m", "block_n", "split_k"),
    [
        ("none", 64, 128, 6), ("none", 128, 80, 3), ("none", 128, 112, 2),
        ("fp8_block", 64, 64, 4), ("fp8_block", 128, 96, 3),
    ],
)  # fmt: skip
def test_splits_at_ragged_sizes(quant, block_m, block_n, split_k):
    """Down to one step for each split, and up to several waves."""
    need_hopper()
    draw, config = random.Random(block_n), config_of(quant, block_n, block_m, split_k=split_k)
    for m in (1, 65, 130, draw.randint(200, 900)):
        for k in (BLOCK_K[quant] * (split_k - 1) + 16, 16 * draw.randint(50, 200)):
            assert_right(shape_of(m, 8 * draw.randint(1, 500), k, quant), config)


@pytest.mark.gpu
@pytest.mark.parametrize("quant", BLOCK_K)
def test_a_fitted_width_gives_the_bits_of_a_fixed_one(quant):
    need_hopper()
    fitting, fixed, seen = config_of(quant, 256, fit_n=True), config_of(quant, 256), set()
    for width in widths_for(BLOCK_K[quant]):
        shape = shape_of(500, 33 * width - 8, 400, quant)
        seen.add(plan_of(shape, fitting).launches[-1].arguments["width"])
        inputs = TUNABLE.inputs(shape, "cuda")
        with Poison():
            assert torch.equal(*(kernels.linear(**inputs, config=c) for c in (fitting, fixed)))
    assert seen == set(widths_for(BLOCK_K[quant]))


@pytest.mark.gpu
@pytest.mark.parametrize("quant", BLOCK_K)
def test_strided_rows_and_an_output_inside_a_larger_one(quant):
    need_hopper()
    shape = shape_of(150, 200, 272, quant)
    inputs, config = TUNABLE.inputs(shape, "cuda"), config_of(quant, 256)
    expected = kernels.linear(**inputs, config=config)
    inputs["x"] = torch.nn.functional.pad(inputs["x"], (0, 48), value=torch.nan)[:, :272]
    canvas = torch.zeros(300, 400, dtype=torch.bfloat16, device="cuda")
    kernels.linear(**inputs, out=canvas[70:220, 96:296], config=config)
    assert torch.equal(canvas, torch.nn.functional.pad(expected, (96, 104, 70, 80)))


@pytest.mark.gpu
@pytest.mark.parametrize("quant", BLOCK_K)
def test_memory_safety_of_dense_tiles(quant):
    need_hopper()
    for m, n, split_k in ((150, 200, 1), (7, 40, 1), (200, 200, 2)):
        config = config_of(quant, 80, split_k=split_k)
        assert_right(shape_of(m, n, 272, quant), config)
