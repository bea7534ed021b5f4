import pytest
from support.kernels import DEVICE, local_target, sample_configs
from support.moe import assert_right, expected, layer, qwen, streamed, swapped, tiles, tokenwise

from tuner import Config, Target
from tuner.kernels.moe.tunable import TUNABLE

ARCHS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "sm_80", "sm_86", "sm_90", "sm_100"]


@pytest.mark.parametrize("seed", range(1 if DEVICE == "cpu" else 3))
@pytest.mark.parametrize("m", [1, 12, 90])
@pytest.mark.slow
def test_across_the_space(m, seed):
    target = Target.parse("sm_100:148") if DEVICE == "cpu" else local_target()
    shape = TUNABLE.shape({"m": m, "experts": 3, "n": 48, "k": 80, "top_k": 2, "dtype": "bf16"})
    call = layer(m, 3, 48, 80, 2)
    wanted, starts = expected(call), TUNABLE.space(shape, target).starts
    for config in [starts[seed], *sample_configs(TUNABLE, shape, target, 1 if m == 1 else 2, seed)]:
        assert_right(call, config, wanted)


@pytest.mark.parametrize("arch", ARCHS)
def test_every_shape_has_a_default_fallbacks_and_a_space(arch):
    target = Target.parse(f"{arch}:64")
    quants = ["none", "fp8_tensor", "fp8_block"]
    sizes = [{}, {"n": 1, "k": 7, "dtype": "fp32"}, {"experts": 1024, "n": 352, "k": 2880}]
    for shape in (qwen(m, quant=q, **s) for m in (1, 4, 64, 2**17) for q in quants for s in sizes):
        for config in (TUNABLE.default(shape, target), *TUNABLE.fallbacks(shape, target)):
            assert TUNABLE.problem(config, shape, target) is None
        assert TUNABLE.space(shape, target).starts
        assert sample_configs(TUNABLE, shape, target, 1)


@pytest.mark.parametrize(
    ("config", "changes", "arch", "cause"),
    [
        (tiles(up_k=256), {"quant": "fp8_block"}, "sm_90", "up_k must be a power of two from 32"),
        (streamed(), {"quant": "fp8_block"}, "sm_90", "depth must be a power of two from 128"),
        (streamed(depth=128), {"quant": "fp8_block", "n": 192}, "sm_90", "whole blocks"),
        (streamed(), {"activation": "relu2"}, "sm_90", "needs a gated activation"),
        (streamed(stages=5), {}, "sm_90", "overflow shared memory"),
        (streamed(), {}, "gfx942", "is for Hopper"),
        (swapped(), {}, "sm_100", "is for Hopper"),
        (swapped(), {"quant": "fp8_block"}, "sm_90", "in bf16 or fp16"),
        (swapped(), {"k": 4112}, "sm_90", "multiple of 32 rows"),
        (swapped(), {"n": 48, "activation": "relu2_no_mul"}, "sm_90", "multiple of 32 rows"),
        (swapped(block_m=224), {}, "sm_90", "from 32 to 192"),
        (swapped(block_m=48), {}, "sm_90", "multiple of 32, not 48"),
        (tiles(up_tma=True), {}, "sm_80", "no tensor descriptors"),
        (tokenwise(), {"quant": "fp8_block", "m": 1}, "gfx1100", "takes no fp8 on gfx1100"),
        (tiles(path="unsorted"), {"m": 128}, "sm_90", "up to 512"),
        (tokenwise("joined"), {}, "gfx942", "out of order"),
    ],
)
def test_borrowed_configs_are_bound(config, changes, arch, cause):
    shape, target = qwen(**{"m": 4, **changes}), Target.parse(f"{arch}:64")
    assert cause in TUNABLE.problem(Config(config), shape, target)
