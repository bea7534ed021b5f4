"""Hopper's own kernels for 4-bit weights, against an independent dequantization.

They are in Gluon, which has no interpreter.
"""

import random

import pytest
import torch
from support import moe
from support.kernels import (
    TOLERANCE,
    local_target,
    need_hopper,
    relative_error,
    sample_configs,
)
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
from tuner.kernels.gemm.tunable import TUNABLE as LINEAR
from tuner.kernels.moe.activations import ACTIVATIONS
from tuner.kernels.moe.tunable import TUNABLE as MOE
from tuner.kernels.quant import api

pytestmark = pytest.mark.gpu

TILE = {"block_n": 128, "block_k": 128, "num_warps": 4, "num_stages": 3}


@pytest.fixture(autouse=True)
def _hopper():
    need_hopper()


def gemv_tile(draw):
    return draw.choice([(16, 256), (16, 128), (32, 128)]), draw.choice([4, 8, 16, 32])


def linear_gemv(draw):
    (n, k), warps = gemv_tile(draw)
    return {"schedule": "gemv", "block_m": 16, "block_n": n, "block_k": k, "num_warps": warps}


def moe_gemv(draw):
    config = {"path": "gemv"}
    for gemm in ("up", "down"):
        (n, k), warps = gemv_tile(draw)
        config |= {f"{gemm}_n": n, f"{gemm}_k": k, f"{gemm}_warps": warps}
    return config


def assert_linear_right(x, w, meant, bias, config):
    """Into the middle of a larger result, of which nothing else may change."""
    room = torch.full((len(x) + 2, len(meant) + 32), torch.nan, dtype=x.dtype, device=x.device)
    out = kernels.linear(x, w, bias, out=room[1:-1, 16:-16], config=config)
    wanted = x.double() @ meant.T + (0 if bias is None else bias)
    errors = (out - wanted).norm(dim=1) / wanted.norm(dim=1).mean()
    assert errors.max() < 2 * TOLERANCE[x.dtype], (x.shape, meant.shape, config)
    assert int(room.isnan().sum()) == room.numel() - out.numel()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("quant", "has_zeros"), FORMATS)
def test_linear_at_every_height_and_split(quant, has_zeros, dtype):
    draw = random.Random(f"{quant} {has_zeros} {dtype}")
    step, most = max(GROUPS.get(quant, 0), 32), draw.choice([16, 32, 64, 128, 700])
    n, k = 8 * draw.randint(1, 400), step * draw.randint(1, 5000 // step)
    w, meant = weights(quant, has_zeros, n, k, dtype=DTYPES[dtype])
    x = moe.rand(most, k + 16, dtype=DTYPES[dtype])[:, :k]
    bias = draw.choice([None, moe.rand(n, dtype=x.dtype)])
    shape = LINEAR.shape({"m": most, "n": n, "k": k, "dtype": dtype, "quant": quant})
    (config,) = sample_configs(LINEAR, shape, local_target(), 1, draw.random())
    for m in (1, 8, 9, 17, 33, 65, 96, 97, 129, 700):
        for split_k in (1, 3, 8) if m <= most else ():
            assert_linear_right(x[:m], w, meant, bias, config.but(split_k=split_k))
    w, meant = weights(quant, has_zeros, n + 3, k, dtype=draw.choice([torch.half, torch.float32]))
    config, bias = linear_gemv(draw), None if bias is not None else moe.rand(n + 3, dtype=x.dtype)
    for m in (1, 3, 8):
        assert_linear_right(x[:m], w, meant, bias, config)


@pytest.mark.parametrize("seed", range(max(len(ACTIVATIONS), 2 * len(FORMATS))))
def test_moe_at_every_height(seed):
    draw, activation = random.Random(seed), list(ACTIVATIONS)[seed % len(ACTIVATIONS)]
    (quant, has_zeros), dtype = FORMATS[seed // 2 % len(FORMATS)], list(DTYPES)[seed % 2]
    step = max(GROUPS.get(quant, 0), 32)
    n, k = (step * draw.randint(160 // step + 1, 1100 // step) for _ in "nk")
    sizes = {"m": draw.choice([40, 200, 900]), "experts": 24, "n": n, "k": k, "top_k": 3}
    call, twin = layer(quant, has_zeros, *sizes.values(), DTYPES[dtype], activation, seed % 3 > 0)
    if seed % 4 == 1:
        mapped = {"expert_map": torch.tensor([23, -1, *range(1, 23)], device="cuda")}
        for each in (call, twin):
            each.update(mapped, apply_router_weight_on_input=seed % 8 == 1)
        call["topk_ids"][1] = 1
    shape = MOE.shape({**sizes, "dtype": dtype, "quant": quant, "activation": activation})
    (config,) = sample_configs(MOE, shape, local_target(), 1, seed)
    assert config["path"] == "specialized"
    assert_layer_right(call, twin, config)
    few = {name: call[name][:5] for name in ("x", "topk_ids", "topk_weights")}
    assert_layer_right(call | few, twin | few, moe_gemv(draw))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_e4m3_scale_is_widened_exactly(dtype):
    given = checkpoint("nvfp4", False, 64, 64) | {"global_scale": 1.0}
    finite = [0 if bits % 128 == 127 else bits for bits in range(256)]
    given["scales"] = (
        torch.tensor(finite, device="cuda").byte().view(64, 4).view(torch.float8_e4m3fn)
    )
    x, config = torch.eye(64, dtype=DTYPES[dtype], device="cuda"), {"block_m": 16, **TILE}
    w = kernels.pack_weights(**given)
    actual = kernels.linear(x, w, config=config | {"schedule": "specialized"})
    assert torch.equal(actual.T.double(), dequantized(**given))


def test_rows_that_end_inside_a_slab_and_scales_of_another_dtype():
    config = {"schedule": "specialized", "block_m": 16, **TILE}
    for quant, scales in (("nvfp4", None), ("int4_channel", torch.float32)):
        w, meant = weights(quant, False, 72, 272, dtype=scales)
        assert_linear_right(moe.rand(11, 272, dtype=torch.bfloat16), w, meant, None, config)


def test_what_they_cannot_read_runs_on_the_portable_kernel(monkeypatch):
    x = moe.rand(3, 257, dtype=torch.bfloat16)[:, 1:]
    own = weights("int4_g128", False, 64, 256)
    monkeypatch.setattr(api, "target_of", lambda _: Target.parse("sm_80:108"))
    for rows, (w, meant) in ((x, own), (x.contiguous(), weights("int4_g128", False, 64, 256))):
        assert relative_error(kernels.linear(rows, w), rows.double() @ meant.T) < 5e-3
        for config in (linear_gemv(random.Random(0)), {"schedule": "specialized", **TILE}):
            with pytest.raises(BadInput, match="this config needs"):
                kernels.linear(rows, w, config=config | {"block_m": 16})


@pytest.mark.parametrize("m", [1, 24])
def test_ten_thousand_replays_agree_while_the_routing_changes(m):
    call, twin = layer("int4_g128", False, m, 64, 256, 1024, 4)
    w, meant = weights("int4_g128", False, 512, 1024)
    routings, firsts = [call["topk_ids"].clone(), torch.full_like(call["topk_ids"], 7)], []
    for ids in routings:
        call["topk_ids"].copy_(ids)
        hidden = assert_layer_right(call, twin)
        firsts.append(kernels.linear(hidden, w))
        assert relative_error(firsts[-1], hidden.double() @ meant.T) < 5e-3
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for ids, first in zip(routings, firsts, strict=True):
            call["topk_ids"].copy_(ids)
            differences += (kernels.linear(kernels.fused_moe(**call), w) != first).sum()
    for _ in range(5000):
        graph.replay()
    assert not differences


def test_memory_safety_of_ragged_tiles():
    draw = random.Random(0)
    call, twin = layer("int4_g32", True, 45, 5, 96, 160, 2, biased=True)
    assert_layer_right(call, twin, {"path": "specialized", "block_m": 32, **TILE})
    few = {name: call[name][:2].clone() for name in ("x", "topk_ids", "topk_weights")}
    assert_layer_right(call | few, twin | few, moe_gemv(draw))
    w, meant = weights("mxfp4", False, 136, 544)
    split = {"schedule": "specialized", "block_m": 32, "split_k": 2, **TILE}
    for m, config in ((45, split), (3, linear_gemv(draw))):
        x = moe.rand(m, 544, dtype=torch.bfloat16)
        assert relative_error(kernels.linear(x, w, config=config), x.double() @ meant.T) < 5e-3
