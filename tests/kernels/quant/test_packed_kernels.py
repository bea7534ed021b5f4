"""`linear` and `fused_moe` on packed weights, against an independent dequantization."""

import random

import pytest
import torch
from support import moe
from support.kernels import DEVICE, TOLERANCE, local_target, relative_error, sample_configs
from support.packed import (
    DTYPES,
    FORMATS,
    GROUPS,
    assert_layer_right,
    checkpoint,
    dequantized,
    layer,
    weights,
)

from tuner import BadInput, Target, kernels
from tuner.kernels.gemm import hopper_space as linear_on_hopper
from tuner.kernels.gemm.tunable import TUNABLE as LINEAR
from tuner.kernels.moe import hopper_space as moe_on_hopper
from tuner.kernels.moe.activations import ACTIVATIONS
from tuner.kernels.moe.tunable import TUNABLE as MOE
from tuner.kernels.quant import api

TARGETS = ["sm_90:132", "sm_80:108", "gfx942:304", "gfx950:256", "gfx1100:96"]
TILE = {"block_m": 64, "block_n": 64, "block_k": 128}
each_format = pytest.mark.parametrize(("quant", "has_zeros"), FORMATS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def some_target(draw, monkeypatch):
    """The interpreter takes any chip's layout, and its portable configs."""
    if DEVICE != "cpu":
        return local_target()
    target = Target.parse(draw.choice(TARGETS))
    monkeypatch.setattr(api, "target_of", lambda _: target)
    for space in (linear_on_hopper, moe_on_hopper):
        monkeypatch.setattr(space, "applies", lambda *_: False)
    return target


@each_dtype
@each_format
def test_each_weight_arrives_in_its_place(quant, has_zeros, dtype):
    """Rows of the identity read the weights back: e2m1 exactly, int4 within its roundings."""
    dtype = DTYPES[dtype]
    given = checkpoint(quant, has_zeros, 40, 256, dtype=dtype)
    given |= {"global_scale": 0.25} if quant == "nvfp4" else {}
    x, meant = torch.eye(256, dtype=dtype, device=DEVICE), dequantized(**given)
    is_int4 = quant.startswith("int4")
    for extra in [{}, {"swap": True}] + [{"swap": True, "late_scales": True}] * is_int4:
        actual = kernels.linear(x, kernels.pack_weights(**given), config=TILE | extra)
        assert torch.allclose(actual.T.double(), meant, is_int4 * torch.finfo(dtype).eps / 2, 0)


@each_dtype
@pytest.mark.parametrize("packed_on", ["sm_90:132", "gfx950:256"])
def test_any_chip_runs_what_another_has_packed(packed_on, dtype, monkeypatch):
    monkeypatch.setattr(api, "target_of", lambda _: Target.parse(packed_on))
    w, meant = weights("mxfp4", False, 40, 96)
    x = torch.eye(96, dtype=DTYPES[dtype], device=DEVICE)
    for swap in (False, True):
        assert torch.equal(kernels.linear(x, w, config=TILE | {"swap": swap}).T.double(), meant)


def test_overlap_is_offered_where_wgmma_reads_the_weights_from_registers():
    sizes = {"m": 4096, "n": 4100, "k": 4096, "dtype": "bf16", "quant": "int4_channel"}
    hopper, ampere = Target.parse("sm_90:132"), Target.parse("sm_80:108")
    for tunable, shape in ((LINEAR, sizes), (MOE, sizes | {"experts": 8, "top_k": 2})):
        shape = tunable.shape(shape)
        assert tunable.space(shape, ampere).axes["overlap"] == (False,)
        assert not tunable.default(shape, hopper)["overlap"]
        config = next(each for each in tunable.space(shape, hopper).starts if each["overlap"])
        for change in ({"swap": False}, {"late_scales": True}):
            assert "overlap needs" in tunable.problem(config.but(**change), shape, hopper)


@pytest.mark.slow
@each_dtype
@each_format
def test_linear_across_sizes_and_the_space(quant, has_zeros, dtype, monkeypatch):
    draw = random.Random(f"{quant} {has_zeros} {dtype}")
    for m in (draw.randint(1, 16), draw.randint(17, 64), draw.randint(65, 200)):
        target, step = some_target(draw, monkeypatch), GROUPS.get(quant, 2)
        n, k = draw.randint(1, 150), step * draw.randint(1, 1100 // step)
        scale_dtype = draw.choice([*DTYPES.values(), torch.float32])
        w, meant = weights(quant, has_zeros, n, k, dtype=scale_dtype)
        x, bias = (moe.rand(*size, dtype=DTYPES[dtype]) for size in ((m, k), (n,)))
        shape = LINEAR.bucket(
            LINEAR.shape({"m": m, "n": n, "k": k, "dtype": dtype, "quant": quant})
        )
        sampled = sample_configs(LINEAR, shape, target, 1, draw.random())
        for config in (LINEAR.default(shape, target), *sampled):
            actual = kernels.linear(x, w, bias, config=config)
            wanted = x.double() @ meant.T + bias
            assert relative_error(actual, wanted) < TOLERANCE[x.dtype], (shape, config)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2 * len(ACTIVATIONS)))
def test_moe_across_sizes_and_the_space(seed, monkeypatch):
    draw, activation = random.Random(seed), list(ACTIVATIONS)[seed // 2]
    (quant, has_zeros), dtype = FORMATS[seed % len(FORMATS)], list(DTYPES)[seed % 2]
    target, step = some_target(draw, monkeypatch), GROUPS.get(quant, 2)
    n, k = (step * draw.randint(1, 300 // step) for _ in "nk")
    sizes = {"m": draw.choice([1, 7, 90]), "experts": 3, "n": n, "k": k, "top_k": 2}
    call, twin = layer(quant, has_zeros, *sizes.values(), DTYPES[dtype], activation, seed % 3 > 0)
    if seed % 4 == 1:
        mapped = {"expert_map": torch.tensor([2, -1, 0], device=DEVICE)}
        for each in (call, twin):
            each.update(mapped, apply_router_weight_on_input=True)
        call["topk_ids"][0] = 0
    shape = MOE.shape({**sizes, "dtype": dtype, "quant": quant, "activation": activation})
    for config in (MOE.default(shape, target), *sample_configs(MOE, shape, target, 1, seed)):
        assert_layer_right(call, twin, config)


@pytest.mark.parametrize("units", [16, 132])
def test_every_start_on_hopper_takes_its_shape(units):
    draw, target = random.Random(units), Target("sm_90", units)
    for quant in 8 * [*GROUPS, "int4_channel"]:
        step = GROUPS.get(quant, 32)
        n, k = (step * draw.choice([1, 2, 4, 23, 90]) for _ in "nk")
        sizes = {"m": 2 ** draw.randint(0, 12), "n": n, "k": k, "dtype": "bf16", "quant": quant}
        for tunable, fields in ((LINEAR, sizes), (MOE, sizes | {"experts": 64, "top_k": 4})):
            shape = tunable.shape(fields)
            call = tunable.with_outputs(tunable.example(shape, target))
            default, starts = tunable.default(shape, target), tunable.space(shape, target).starts
            assert tunable.problem(default, shape, target) is None, shape
            for config in (default, *starts):
                assert tunable.plan(call, config, target).launches


def test_a_whole_row_may_be_as_long_as_a_group():
    call, twin = layer("int4_channel", False, 3, 2, 64, 90, 2)
    assert (call["w1"].quant, call["w2"].quant) == ("int4_channel", "int4_g64")
    assert_layer_right(call, twin)


@each_dtype
@pytest.mark.parametrize("quant", ["int4_g32", "mxfp4", "nvfp4"])
def test_scales_far_from_one(quant, dtype):
    """The weights lie outside fp16's range, but the result does not."""
    for power in (-14, 14):
        given = checkpoint(quant, False, 16, 64)
        if quant == "mxfp4":
            given["scales"] = (given["scales"].int() + int(1.5 * power)).byte()
        else:
            given["global_scale" if quant == "nvfp4" else "scales"] *= 2.0 ** (1.5 * power)
        x = (moe.rand(4, 64).clamp(-3, 3) * 2.0**-power).to(DTYPES[dtype])
        actual = kernels.linear(x, kernels.pack_weights(**given))
        assert relative_error(actual, x.double() @ dequantized(**given).T) < TOLERANCE[x.dtype]


def test_layouts_and_empty_sizes():
    for m, n, k in ((0, 8, 32), (3, 0, 32), (3, 70, 0), (3, 1, 32)):
        w, meant = weights("int4_g32", True, n, k)
        x, out = moe.rand(k, m, dtype=torch.half).T, moe.rand(n, m, dtype=torch.half).T
        assert kernels.linear(x, w, out=out) is out
        assert relative_error(out, x.double() @ meant.T) < 1e-3
    assert kernels.linear(moe.rand(2, 3, 32, dtype=torch.half), w).shape == (2, 3, 1)


def test_no_gradient_is_lost_in_silence():
    x = moe.rand(2, 32, dtype=torch.bfloat16).requires_grad_()
    call, _ = layer("mxfp4", False, 2, 2, 32, 32, 1)
    for y in (
        kernels.linear(x, weights("mxfp4", False, 8, 32)[0]),
        kernels.fused_moe(**call | {"x": x}),
    ):
        with pytest.raises(BadInput, match="no gradient for x"):
            y.sum().backward()


@pytest.mark.slow
def test_under_torch_compile():
    call, _ = layer("int4_g32", True, 5, 2, 32, 64, 2)
    w, _ = weights("nvfp4", False, 24, 64)

    def block(x, w):
        return kernels.linear(kernels.fused_moe(**call | {"x": x}), w)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(call["x"], w), block(call["x"], w))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 700])
@pytest.mark.parametrize(("quant", "has_zeros"), [("int4_g128", True), ("mxfp4", False)])
def test_graphs_repeat_bit_for_bit(quant, has_zeros, m):
    call, twin = layer(quant, has_zeros, m, 16, 768, 2048, 4)
    w, meant = weights(quant, has_zeros, 1024, 2048)
    hidden = assert_layer_right(call, twin)
    first = kernels.linear(hidden, w)
    assert relative_error(first, hidden.double() @ meant.T) < 5e-3
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = kernels.linear(kernels.fused_moe(**call), w)
    for _ in range(20):
        out.fill_(torch.nan)
        graph.replay()
        assert torch.equal(out, first)


@pytest.mark.gpu
@each_format
def test_overlap_changes_no_bit(quant, has_zeros):
    w, meant = weights(quant, has_zeros, 4096, 4096)
    x = moe.rand(2000, 4096, dtype=torch.bfloat16)
    for block_n in (128, 256):
        tile = {"block_m": 128, "block_n": block_n, "block_k": 64, "swap": True, "num_warps": 8}
        tile["num_stages"] = 2 if torch.version.hip else 4
        plain = kernels.linear(x, w, config=tile)
        assert relative_error(plain, x.double() @ meant.T) < TOLERANCE[x.dtype]
        for _ in range(20):
            assert torch.equal(kernels.linear(x, w, config=tile | {"overlap": True}), plain)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["linear", "moe"])
def test_offsets_past_2_to_the_31(kernel):
    """Of words, so the weights take over 8 GiB. All rows or experts are one and the same."""
    if torch.cuda.mem_get_info()[0] < 14 * 2**30:
        pytest.skip("needs 14 GiB")
    if kernel == "moe":
        call, twin = layer("mxfp4", False, 4, 1, 2048, 4096, 1)
        for name in ("w1", "w2"):
            data = call[name].data.new_zeros(980, call[name].data.shape[1])
            data[-1] = call[name].data[0]
            call[name] = kernels.PackedWeights(data, call[name].packing)
        assert call["w1"].data[:-1].numel() > 2**31
        assert_layer_right(call | {"topk_ids": call["topk_ids"] + 979}, twin)
        return
    given, n = checkpoint("int4_g128", False, 1, 16384), 2**20 + 2**14
    w = kernels.pack_weights(given["codes"].expand(n, -1), given["scales"].expand(n, -1))
    x = moe.rand(16, 16384, dtype=torch.bfloat16)
    wanted = (x.double() @ dequantized(**given).T).expand(-1, n)
    assert relative_error(kernels.linear(x, w), wanted) < 5e-3
