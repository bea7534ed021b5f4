"""Stream-K, tiles with a tail, and fp8's persistent and quantizing schedules."""

import random
from itertools import product

import pytest
import torch
from support.kernels import DEVICE, local_target, relative_error
from support.linear import assert_right, shape_of

from tuner import Config, Target, kernels
from tuner.kernels.gemm.config import Tiles
from tuner.kernels.gemm.tunable import TUNABLE
from tuner.kernels.quant.scheme import SCHEMES

HOPPER, MI300 = Target.parse("sm_90:132"), Target.parse("gfx942:304")
TILE = Config(block_m=16, block_n=32, block_k=64)


def runs_here(config, shape):
    """The interpreter takes Hopper's configs."""
    return TUNABLE.allows(config, shape, HOPPER if DEVICE == "cpu" else local_target())


def test_stream_k_gives_each_step_to_one_program_and_each_partial_sum_a_slot():
    draw, shared = random.Random(0), 0
    for _ in range(400):
        units, split, steps = draw.choice([4, 132, 304]), draw.randint(2, 9), draw.randint(0, 70)
        tiles = draw.randint(1, 3 * units)
        stream = Tiles.read(TILE.but(split_k=split)).stream_k(tiles, 64 * steps, units)
        assert stream.whole_tiles + stream.shared_tiles == tiles
        if not stream.shared_tiles:
            continue
        shared += 1
        owners = [
            {(tile * stream.pitch + step) // stream.share for step in range(steps)}
            for tile in range(stream.shared_tiles)
        ]
        slots = [tile + owner for tile, its in enumerate(owners) for owner in its]
        assert stream.whole_tiles % units == 0
        assert set().union(*owners) == set(range(stream.sharers))
        assert 2 <= min(map(len, owners)) <= max(map(len, owners)) <= split + 1
        assert len(set(slots)) == len(slots)
        assert max(slots) < stream.sharers + stream.shared_tiles <= 2 * units
    assert shared > 200


@pytest.mark.parametrize("quant", SCHEMES)
def test_stream_k_at_any_size(quant):
    """One tile is left over, then all but a quarter of a wave, and then any number."""
    draw, units = random.Random(quant), local_target().units
    anywhere = draw.randint(1, 2 * units)
    for tiles, block_m in ((units + 1, 16), (units - units // 4, 128), (anywhere, 64)):
        step = getattr(SCHEMES[quant], "group", None) or 16
        k = step * draw.randint(512 // step, 700 // step)
        m = draw.randint(1, 128 if block_m > 16 else 16)
        shape = shape_of(m, 32 * tiles - draw.randint(0, 31), k, quant)
        split_k, swap = draw.choice([2, 3, 4, 8]), draw.random() < 0.5
        config = TILE.but(block_m=block_m, split_k=split_k, swap=swap)
        offered = [config.but(schedule=f"stream_{loads}") for loads in ("pointers", "descriptors")]
        assert_right(shape, draw.choice([each for each in offered if runs_here(each, shape)]))


@pytest.mark.parametrize("quant", ["none", "fp8_channel", "fp8_block"])
@pytest.mark.parametrize("schedule", ["pointers", "descriptors", "persistent"])
def test_a_tail_at_any_size(quant, schedule):
    draw = random.Random(f"{quant} {schedule}")
    for block_n in (192, draw.choice([48, 96] if quant == "fp8_block" else [80, 144, 160]), 64):
        m, n, k = draw.randint(1, 100), 8 * draw.randint(25, 60), 16 * draw.randint(1, 20)
        config = Config(block_m=64, block_n=block_n, block_k=128, schedule=schedule)
        if not runs_here(config, shape := shape_of(m, n, k, quant)):
            pytest.skip("needs tensor descriptors")
        assert_right(shape, config)


@pytest.mark.parametrize(
    ("quant", "changes"),
    [
        ("none", {"schedule": "stream_pointers", "split_k": 2}),
        ("none", {"schedule": "stream_descriptors", "split_k": 4}),
        ("none", {"schedule": "descriptors", "split_k": 2}),
        ("none", {"block_n": 80}),
        ("fp8_block", {"schedule": "persistent", "block_n": 192}),
        ("fp8_block", {"schedule": "quantizing", "block_m": 16, "swap": True}),
        ("fp8_block", {"schedule": "descriptors", "block_m": 16, "swap": True}),
    ],
)
def test_memory_safety_of_schedules(quant, changes):
    """Short, for compute-sanitizer. Tiles end past both edges, or are moved back."""
    config = Config(block_m=64, block_n=64, block_k=128).but(**changes)
    if not runs_here(config, shape := shape_of(config["block_m"] + 6, 200, 528, quant)):
        pytest.skip("not for this chip")
    assert_right(shape, config)


@pytest.mark.skipif(local_target().chip.fp8 == "none", reason="needs fp8")
@pytest.mark.parametrize("seed", range(6))
def test_quantizing_in_the_gemm_changes_no_bit_and_saves_a_launch(seed):
    draw = random.Random(seed)
    shape = shape_of(draw.randint(1, 32), draw.randint(1, 200), draw.randint(1, 600), "fp8_block")
    apart = TILE.but(block_n=64, block_k=128, swap=seed % 2 == 0, split_k=1 + seed % 3)
    fused, inputs = apart.but(schedule="quantizing"), TUNABLE.inputs(shape, DEVICE)
    inputs["x"][0, :128] = 0
    assert torch.equal(*(kernels.linear(**inputs, config=each) for each in (fused, apart)))
    call = TUNABLE.with_outputs(TUNABLE.example(shape, HOPPER))
    assert len(TUNABLE.plan(call, fused, HOPPER).launches) == 1


@pytest.mark.parametrize(
    ("quant", "changes", "cause"),
    [
        ("none", {"block_n": 112}, "block_n must be one of 16, 32, 48, 64, 80,"),
        ("fp8_block", {"block_n": 160}, "block_n must be one of 16, 32, 48, 64, 96,"),
        ("none", {"block_n": 96, "split_k": 2}, "must be a power of two with"),
        ("mxfp4", {"block_n": 96}, "must be a power of two with"),
        ("none", {"schedule": "stream_pointers"}, "needs a split_k of 2"),
        ("mxfp4", {"schedule": "stream_descriptors", "split_k": 2}, "takes no mxfp4"),
        ("fp8_block", {"schedule": "quantizing"}, "block_k 128"),
        ("fp8_channel", {"schedule": "quantizing", "block_k": 128}, "needs fp8_block"),
    ],
)
def test_what_does_not_combine_is_named(quant, changes, cause):
    assert cause in TUNABLE.problem(TILE.but(**changes), shape_of(64, 512, 512, quant), HOPPER)


def starts_of(shape, target):
    configs = (each for each in TUNABLE.space(shape, target).starts if each.backend == "triton")
    return {each: Tiles.read(each) for each in configs if TUNABLE.allows(each, shape, target)}


@pytest.mark.parametrize("target", [HOPPER, MI300])
def test_a_few_tiles_beyond_a_wave_are_met_by_a_tail_and_by_stream_k(target):
    shape = shape_of(256, 128 * (target.units + 8), 8192)
    starts = starts_of(shape, target)
    clocks = TUNABLE.search_cost_model(shape, target).estimate(list(starts)).mean(axis=1)
    best = {}
    for tiles, time in zip(starts.values(), clocks, strict=True):
        if tiles.is_specialized:
            continue
        kind = "tail" if tiles.tail_n else "stream" if tiles.streams else "plain"
        best[kind] = min(time, best.get(kind, time))
    assert max(best["tail"], best["stream"]) < best["plain"]


def test_fp8_s_own_schedules_are_among_the_starts():
    for m, wanted in ((4, ("quantizing", 64)), (4096, ("persistent", 192))):
        starts = starts_of(shape_of(m, 7168, 2048, "fp8_block"), HOPPER).values()
        assert wanted in {(tiles.schedule, tiles.block_n) for tiles in starts}


@pytest.mark.parametrize(
    ("arch", "quant", "is_kept"),
    [
        ("sm_80:108", "fp8_channel", True),
        ("sm_80:108", "fp8_block", False),
        ("sm_89:128", "fp8_channel", False),
    ],
)
def test_widened_fp8_has_a_second_accumulator_only_for_block_scales(arch, quant, is_kept):
    space = TUNABLE.space(shape_of(4096, 4096, 4096, quant), Target.parse(arch))
    assert space.keep(Config(block_m=128, block_n=128, block_k=64, num_warps=4)) == is_kept


LARGE = Config(block_m=128, block_n=128, block_k=128, num_warps=8, num_stages=3)
ON_A_LAYER = {
    "stream": ("none", LARGE.but(schedule="stream_descriptors", split_k=4)),
    "stream_pointers": ("none", LARGE.but(schedule="stream_pointers", split_k=2, block_k=32)),
    "stream_fp8": ("fp8_block", LARGE.but(schedule="stream_descriptors", split_k=8)),
    "stream_int4": (
        "int4_g128",
        LARGE.but(schedule="stream_pointers", split_k=4, block_k=64, swap=True),
    ),
    "tail": ("none", LARGE.but(schedule="descriptors", block_m=256, block_n=144, block_k=64)),
    "deferred_tail": ("fp8_block", LARGE.but(schedule="descriptors", block_n=192)),
    "persistent_fp8": ("fp8_block", LARGE.but(schedule="persistent", block_n=192)),
    "quantizing": (
        "fp8_block",
        TILE.but(schedule="quantizing", block_n=64, block_k=128, swap=True, split_k=2),
    ),
    "dense": ("none", LARGE.but(schedule="specialized", block_n=144, block_k=64, num_stages=8)),
    "dense_split": (
        "none",
        LARGE.but(schedule="specialized", block_n=80, block_k=64, split_k=2),
    ),
    "dense_fp8": ("fp8_block", LARGE.but(schedule="specialized", block_n=256, num_stages=8)),
}

COMPILE = """
    import re
    from tuner import Config, Target
    from tuner.compat.triton import compile_for
    from tuner.kernels.gemm.tunable import TUNABLE
    from tuner.kernels.runtime import binaries, offline
    from tuner.kernels.runtime.sass import disassemble

    compile_for(target := Target.parse("sm_90:132"))
    for name, (quant, config) in {cases}.items():
        found = {{}}
        for m in (128, 130, 256, 1):
            shape = TUNABLE.shape(dict(m=m, n=17920, k=1536, dtype="bf16", quant=quant))
            call = TUNABLE.with_outputs(TUNABLE.example(shape, target))
            *_, gemm = binaries.specializations(
                TUNABLE.plan(call, Config(config), target), call, target
            )
            found[gemm.signature] = gemm
        assert len(found) == 1, name
        kernel = gemm.compile()
        sass = " ".join(disassemble(kernel))
        assert offline.binary_of(kernel).spills == 0, name
        assert re.search(r"memdesc<3x\\d+x\\d+x", kernel.asm["ttgir"]) or name == "quantizing", name
        assert sass.count("GMMA") >= 2 * sass.count("WARPGROUP.DEPBAR") > 0, name
        if name in ("stream", "tail"):
            assert re.search("pendings = [12]", kernel.asm["ttgir"]), name
        if name == "deferred_tail":  # nothing waits between the last product and the next loads
            assert "WARPGROUP.DEPBAR" not in sass.rpartition("GMMA")[2].partition("UTMALDG")[0]
"""


@pytest.mark.slow
def test_on_hopper_one_pipelined_binary_serves_every_m(site):
    names = ("stream", "tail", "deferred_tail", "persistent_fp8", "quantizing")
    cases = {name: (ON_A_LAYER[name][0], dict(ON_A_LAYER[name][1])) for name in names}
    site.python(COMPILE.format(cases=cases), TRITON_INTERPRET="0")


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "m"), list(product(ON_A_LAYER, (7, 130, 600))))
def test_10000_replays_give_the_same_bits(name, m):
    """Two inputs take turns in one graph, so a sum left in scratch memory would show."""
    quant, config = ON_A_LAYER[name]
    if not runs_here(config, shape := shape_of(m, 17920, 1536, quant)):
        pytest.skip("not for this chip")
    inputs = TUNABLE.inputs(shape, DEVICE)
    calls = [inputs, inputs | {"x": -inputs["x"].flip(1)}]
    firsts = [kernels.linear(**call, config=config) for call in calls]
    assert relative_error(firsts[1], TUNABLE.reference(calls[1])) < TUNABLE.tolerance(shape)
    differs = torch.zeros((), dtype=torch.bool, device=DEVICE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call, first in zip(calls, firsts, strict=True):
            differs |= (kernels.linear(**call, config=config) != first).any()
    for _ in range(10_000):
        graph.replay()
    assert not differs
