"""The search with a cost model: made-up ones, and the kernels' own on chips of both vendors."""

import math
import random

import numpy as np
import pytest

from tuner import Config, Space, Target
from tuner.core import registry
from tuner.core.tunable import Binary
from tuner.search import Explorer, nearest_first
from tuner.search.prior import ShapeTrials

AXES = dict.fromkeys("abcdef", (16, 32, 64, 128, 256))
BEST = Config(a=256, b=16, c=64, d=32, e=256, f=16)
HOPPER, MI300 = Target.parse("sm_90:132"), Target.parse("gfx942:304")


class Bowl:
    def __init__(self, bottom):
        self.bottom = bottom

    def time(self, config):
        return math.exp(0.04 * sum(math.log2(config[n] / at) ** 2 for n, at in self.bottom.items()))

    def estimate(self, configs):
        return np.outer(list(map(self.time, configs)), np.ones(4))


def explore(explorer, time_of):
    while batch := list(filter(None, (explorer.ask() for _ in range(4)))):
        for config in batch:
            explorer.tell(config, time_of(config))
    return explorer.ranking()


def test_the_first_candidates_are_the_models_best_and_differ():
    explorer = Explorer(Space(AXES), [], lambda _: True, 40, Bowl(BEST))
    asked = [explorer.ask() for _ in range(6)]
    assert asked[0] == BEST
    assert len(set(asked)) == 6
    assert max(map(Bowl(BEST).time, asked)) < 1.2


def test_trials_overrule_a_model_that_is_wrong():
    wrong = Bowl(BEST.but(a=32, b=64, c=256))
    ranking = explore(Explorer(Space(AXES), [], lambda _: True, 40, wrong), Bowl(BEST).time)
    assert Bowl(BEST).time(ranking[0]) < 1.05


@pytest.mark.parametrize(("model", "tried"), [(Bowl(BEST), 25), (None, 40)])
def test_only_a_search_with_a_model_ends_after_24_trials_in_vain(model, tried):
    explorer, count = Explorer(Space(AXES), [BEST], lambda _: True, 40, model), 0
    while not explorer.is_late(0) and (config := explorer.ask()):
        explorer.tell(config, Bowl(BEST).time(config))
        count += 1
    assert count == tried


def test_that_end_waits_for_a_seed_that_is_slow_to_compile():
    slow = BEST.but(a=16)
    explorer = Explorer(Space(AXES), [slow, BEST], lambda _: True, 40, Bowl(BEST))
    assert explorer.ask() == slow
    for _ in range(26):
        explorer.tell(config := explorer.ask(), Bowl(BEST).time(config))
    assert not explorer.is_late(0)
    explorer.tell(slow, Bowl(BEST).time(slow))
    assert explorer.is_late(0)


def test_other_shapes_teach_what_the_model_lacks():
    blind, draw = Bowl({name: BEST[name] for name in "abcde"}), random.Random(0)
    configs = [BEST.but(a=draw.choice(AXES["a"]), f=draw.choice(AXES["f"])) for _ in range(60)]
    times = {
        config: 7 * blind.time(config) * (1 if config["f"] == 64 else 1.2) for config in configs
    }
    earlier = [ShapeTrials(blind, {**times, Config(backend="blas"): 1.0})]
    assert Explorer(Space(AXES), [], lambda _: True, 40, blind, earlier).ask() == BEST.but(f=64)


def shape_of(kernel, **fields):
    tunable = registry.find(kernel)
    return tunable, tunable.bucket(tunable.shape({"dtype": "bf16", **fields}))


def test_other_shapes_come_nearest_first():
    linear, shape = shape_of("linear", m=64, n=4096, k=4096)
    changes = [{"m": 4096}, {"dtype": "fp16"}, {"m": 128}]
    others = [({**shape, **change}, {Config(change): 1.0}) for change in changes]
    ordered = [next(iter(each.times)) for each in nearest_first(linear, shape, HOPPER, others)]
    assert ordered == changes[::-1]


TARGETS = ["sm_89:128", "sm_90:132", "sm_100:148", "gfx942:304", "gfx1100:96", "gfx1152:8", "cpu"]
HEADS = {"heads": 32, "kv_heads": 4, "head_dim": 128}
EXPERTS = {"experts": 128, "n": 768, "k": 2048, "top_k": 8}
SHAPES = [
    ("linear", {"m": 1, "n": 7, "k": 0}),
    ("linear", {"m": 300, "n": 4096, "k": 4096, "quant": "fp8_block"}),
    ("linear", {"m": 4096, "n": 896, "k": 4864, "dtype": "fp32"}),
    ("linear", {"m": 4, "n": 4096, "k": 4096, "quant": "int4_g32"}),
    ("linear", {"m": 700, "n": 4096, "k": 4096, "quant": "nvfp4"}),
    ("moe", {"m": 1, **EXPERTS, "quant": "int4_g128"}),
    ("moe", {"m": 700, **EXPERTS, "quant": "mxfp4"}),
    ("moe", {"m": 1, **EXPERTS}),
    ("moe", {"m": 64, **EXPERTS, "quant": "fp8_block"}),
    ("moe", {"m": 4096, **EXPERTS}),
    ("moe", {"m": 2, "experts": 1, "n": 1, "k": 1, "top_k": 4}),
    ("attention", {"seqs": 8, "q_len": 4, "kv_len": 4096, **HEADS, "kv_dtype": "fp8"}),
    ("attention", {"seqs": 2, "q_len": 2048, "kv_len": 2048, **HEADS, "window": 128}),
    ("attention", {"seqs": 64, "q_len": 512, "q_tokens": 575, "kv_len": 2048, **HEADS}),
    ("attention", {"seqs": 1, "q_len": 512, "kv_len": 1, **HEADS, "page": 0, "causal": False}),
    ("attention", {"seqs": 4, "q_len": 1, "kv_len": 9, **HEADS, "head_dim": 576, "v_dim": 512}),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("target", TARGETS)
def test_the_kernels_models_rate_any_point_and_any_start(target):
    target, draw = Target.parse(target), random.Random(0)
    for kernel, fields in SHAPES:
        tunable, shape = shape_of(kernel, **fields)
        space = tunable.space(shape, target)
        drawn = [{n: draw.choice(values) for n, values in space.axes.items()} for _ in range(30)]
        configs = drawn + [config for config in space.starts if config.backend == "triton"]
        times = tunable.search_cost_model(shape, target).estimate(configs)
        assert len(times) == len(configs)
        assert np.isfinite(times).all(), (kernel, fields)
        assert (times > 0).all(), (kernel, fields)


def linear_model(target, **fields):
    linear, shape = shape_of("linear", **fields)
    return linear.search_cost_model(shape, target), linear.default(shape, target)


def clocks(model, config):
    return np.median(model.estimate([config]))


@pytest.mark.parametrize("target", [HOPPER, MI300])
def test_one_tile_beyond_a_wave_costs_a_wave(target):
    def time_of(tiles):
        model, default = linear_model(target, m=256, n=128 * tiles, k=4096)
        tile = {"block_m": 256, "block_n": 128, "block_k": 64, "num_warps": 8}
        return clocks(model, default.but(**tile, split_k=1, schedule="pointers"))

    assert time_of(target.units + 1) > 1.3 * time_of(target.units)
    assert time_of(target.units) < 1.1 * time_of(target.units - 8)


@pytest.mark.parametrize("target", [HOPPER, MI300, Target.parse("gfx1100:96")])
def test_split_k_pays_only_where_tiles_are_few(target):
    for n, pays in ((256, True), (2**17, False)):
        model, default = linear_model(target, m=16, n=n, k=4096)
        gain = clocks(model, default.but(split_k=1)) / clocks(model, default.but(split_k=8))
        assert (gain > 1.2) == pays


def test_a_binarys_spills_slow_it_and_its_like_down():
    model, config = linear_model(MI300, m=4096, n=4096, k=4096)
    alike, lighter = config.but(num_stages=3), config.but(block_m=64, block_n=64, num_warps=4)
    before = [clocks(model, each) for each in (config, alike, lighter)]
    shared_bytes = int(model.loops(config)[0].shared_bytes)
    assert not model.learn(config, [Binary("tiled_gemm", shared_bytes, True, 0)])
    assert model.learn(config, [Binary("tiled_gemm", shared_bytes, True, 200)])
    assert clocks(model, config) > 2 * before[0]
    assert clocks(model, alike) > 1.5 * before[1]
    assert clocks(model, lighter) < 1.05 * before[2]


@pytest.mark.slow
@pytest.mark.parametrize("target", [HOPPER, MI300], ids=str)
@pytest.mark.parametrize(("kernel", "fields"), SHAPES[1:])
def test_each_kernels_search_gets_beyond_its_starts(kernel, fields, target):
    """A job whose search raises still ends with a winner, from its starts."""
    tunable, shape = shape_of(kernel, **fields)
    space, draw = tunable.space(shape, target), random.Random(0)
    seeds = [tunable.default(shape, target)]
    explorer = Explorer(
        space, seeds, lambda config: tunable.allows(config, shape, target), len(space.starts) + 4,
        tunable.search_cost_model(shape, target),
    )  # fmt: skip
    tried = set()
    while config := explorer.ask():
        explorer.tell(config, 1 + draw.random())
        tried.add(config)
    is_all_starts = kernel == "attention" and target == HOPPER  # as a prompt's space may be
    assert tried if is_all_starts else tried - {*seeds, *space.starts}


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "fields"), SHAPES[2:])
def test_the_models_know_their_binaries_names(kernel, fields):
    tunable, shape = shape_of(kernel, **fields)
    call = tunable.with_outputs(tunable.example(shape, HOPPER))
    configs = [tunable.default(shape, HOPPER), *tunable.space(shape, HOPPER).starts]
    for config in (
        c for c in configs if c.backend == "triton" and tunable.allows(c, shape, HOPPER)
    ):
        names = {
            launch.kernel.fn.__name__ for launch in tunable.plan(call, config, HOPPER).launches
        }
        assert {
            loop.kernel for loop in tunable.search_cost_model(shape, HOPPER).loops(config)
        } <= names
