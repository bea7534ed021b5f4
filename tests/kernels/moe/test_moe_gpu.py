"""What the interpreter cannot show: Hopper's own path, races, graphs and large offsets."""

import random

import pytest
import torch
from support.kernels import is_hopper, need_hopper
from support.moe import (
    assert_matches,
    assert_right,
    expected,
    layer,
    quantized,
    streamed,
    swapped,
    tiles,
    tokenwise,
)

from tuner import kernels

pytestmark = pytest.mark.gpu


def large_tiles():
    """The default, and Hopper's own paths."""
    return [None, streamed(), swapped()] if is_hopper() else [None]


@pytest.mark.parametrize(
    ("activation", "dtype", "biased", "config"),
    [
        ("silu", torch.bfloat16, False, streamed()),
        ("swigluoai", torch.bfloat16, True, streamed(mixed=True, span=3)),
        ("gelu", torch.float16, False, streamed(block_m=64, width=128, depth=128, span=2)),
    ],
)
def test_streamed_on_seeded_layers(activation, dtype, biased, config):
    need_hopper()
    for m, experts, n, k in ((1, 4, 16, 1024), (70, 9, 352, 2880), (9000, 60, 80, 528)):
        call = layer(m, experts, n, k, 2, dtype, activation, biased)
        call["topk_ids"][1::5, 0] = -1
        assert_right(call | {"apply_router_weight_on_input": biased}, config)
    call["topk_ids"].fill_(-1)
    assert not kernels.fused_moe(**call, config=config).any()


@pytest.mark.parametrize(
    ("activation", "dtype", "biased", "block_m"),
    [
        ("silu", torch.bfloat16, False, 192),
        ("swigluoai", torch.bfloat16, True, 160),
        ("gelu", torch.float16, True, 96),
        ("relu2_no_mul", torch.bfloat16, True, 128),
        ("gelu_tanh_no_mul", torch.float16, False, 32),
        ("silu", torch.float16, False, 64),
    ],
)
def test_swapped_on_seeded_layers(activation, dtype, biased, block_m):
    need_hopper()
    draw, unit = random.Random(block_m), 32 if activation.endswith("_no_mul") else 16
    for m in (1, draw.randint(2, 128), draw.randint(1025, 3000), 9000):
        for _ in range(3):
            n, k = unit * draw.randint(1, 30), 32 * draw.randint(1, 40)
            call = layer(m, draw.randint(1, 20), n, k, 2, dtype, activation, biased)
            call["topk_ids"][1::5, 0] = -1
            config = swapped(block_m=block_m, span=draw.randint(1, 5))
            assert_right(call | {"apply_router_weight_on_input": biased}, config)
    call["topk_ids"].fill_(-1)
    assert not kernels.fused_moe(**call, config=config).any()


def test_swapped_at_every_height_on_padded_rows():
    """Expert e has e + 1 pairs. What lies between the rows is never multiplied."""
    need_hopper()
    experts = torch.arange(400, device="cuda")
    ids = experts.repeat_interleave(experts + 1)[:, None].int()
    call = layer(len(ids), len(experts), 48, 96, 1) | {"topk_ids": ids}
    wanted = expected(call)
    for name in ("x", "w1", "w2"):
        call[name] = torch.nn.functional.pad(call[name], (0, 16), value=torch.nan)[..., :-16]
    assert_right(call, swapped(), wanted)


@pytest.mark.parametrize("activation", ["silu", "swigluoai"])
def test_memory_safety_of_swapped_tiles(activation):
    need_hopper()
    call = layer(230, 3, 176, 288, 2, activation=activation, biased=True)
    assert_right(call | {"apply_router_weight_on_input": True}, swapped(span=2))


@pytest.mark.parametrize("block_m", [64, 128])
def test_streamed_fp8(block_m):
    need_hopper()
    for m, experts, n, k in ((5, 4, 256, 384), (900, 7, 384, 1040)):
        call = quantized(layer(m, experts, n, k, 2), "block")
        assert_right(call, streamed(block_m=block_m, depth=128))


@pytest.mark.parametrize("m", [1, 16, 128, 4096])
def test_qwen3_235b_at_tp4(m):
    """The shape for which vLLM had no config. It runs at once, with nothing tuned."""
    call = layer(m, 128, 384, 4096, 8)
    call["topk_ids"] = torch.rand(m, 128, device="cuda").topk(8).indices
    assert_right(call)


@pytest.mark.parametrize("path", ["sorted", "joined", "streamed", "swapped"])
def test_graphs_side_by_side_repeat_bit_for_bit(path):
    """Each call takes the result of the one before it, alongside which it is started."""
    if path != "sorted":
        need_hopper()
    m, config = {
        "sorted": (300, tiles()),
        "joined": (3, tokenwise("joined", up_n=8, down_n=8)),
        "streamed": (2000, streamed(mixed=True)),
        "swapped": (2000, swapped()),
    }[path]
    call = layer(m, 64, 256, 1024, 4)

    def chain():
        x = call["x"]
        for _ in range(3):
            x = kernels.fused_moe(**{**call, "x": x}, config=config)
        return x

    wanted, replays = chain(), []
    assert wanted.isfinite().all()
    for _ in range(3):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replays.append((graph, torch.cuda.Stream(), chain()))
    for _ in range(10_000 // len(replays) + 1):
        torch.cuda.synchronize()
        for graph, stream, _ in replays:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(result, wanted) for _, _, result in replays)


@pytest.mark.parametrize("m", [40, 900])
def test_a_graph_follows_new_routing(m):
    """Down to a few pairs, as when a server pads a short batch to the size that it captured."""
    call, later = (layer(m, 8, 64, 256, 2) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernels.fused_moe(**call)
    for used in (m, m // 3, 1):
        call["topk_ids"].copy_(later["topk_ids"])[used:] = -1
        graph.replay()
        assert_matches(out, call)


@pytest.mark.parametrize(("m", "k"), [(56_000, 7168), (100_000, 256)])
def test_token_offsets_past_int32(m, k):
    call = layer(m, 16, 64, k, 8)
    some = torch.arange(m - 1, 0, -97, device="cuda")
    wanted = expected(call | {n: call[n][some] for n in ("x", "topk_weights", "topk_ids")})
    for config in large_tiles():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = kernels.fused_moe(**call, config=config)
        assert torch.cuda.max_memory_allocated() - before < out.nbytes + 2.1 * 2**30
        assert_matches(out[some], call, wanted)


def test_weight_offsets_past_int32():
    call = layer(4, 512, 1024, 4096, 2)
    call["topk_ids"] = 511 - call["topk_ids"] % 200
    wanted = expected(call)
    for config in [*large_tiles(), tiles(), tokenwise()]:
        assert_right(call, config, wanted)
