import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernels import DEVICE, local_target, relative_error, without_fp8
from support.moe import (
    assert_matches,
    assert_right,
    expected,
    layer,
    quantized,
    rand,
    tiles,
    tokenwise,
)

from tuner import BadInput, kernels
from tuner.kernels.moe import kernel
from tuner.kernels.moe.activations import ACTIVATIONS
from tuner.kernels.moe.reference import reference
from tuner.kernels.quant.reference import dequantize

ON_CPU = DEVICE == "cpu"
TMA = local_target().has_tma
PATHS = {
    "sorted": tiles(),
    "unsorted": tiles(path="unsorted", swap=True),
    "persistent": tiles(block_m=32, up_resident=1, down_resident=1, up_tma=TMA, down_tma=TMA),
    "tokenwise": tokenwise(),
}
if local_target().vendor != "amd":
    PATHS["joined"] = tokenwise("joined")
on_every_path = pytest.mark.parametrize("config", PATHS.values(), ids=PATHS)

sizes = st.sampled_from([32, 64, 128] if ON_CPU else [16, 32])
tiled_configs = st.fixed_dictionaries({
    "path": st.sampled_from(["sorted", "unsorted"]), "block_m": st.sampled_from([16, 32]),
    "swap": st.booleans(), "up_n": sizes, "up_k": sizes, "down_n": sizes, "down_k": sizes,
})  # fmt: skip


@st.composite
def calls(draw, most_tokens):
    m, experts, top_k = (draw(st.integers(1, most)) for most in (most_tokens, 5, 3))
    call = layer(
        m, experts, draw(st.integers(1, 70)), draw(st.integers(8, 140)), top_k,
        draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32])),
        draw(st.sampled_from(sorted(ACTIVATIONS))), biased=draw(st.booleans()),
    )  # fmt: skip
    if draw(st.booleans()):
        call["expert_map"] = (torch.randperm(experts + 2, device=DEVICE) - 2).clamp(min=-1).int()
        call["topk_ids"] = torch.randint_like(call["topk_ids"], -1, experts + 2)
    call["topk_ids"] = call["topk_ids"].to(draw(st.sampled_from([torch.int32, torch.int64])))
    return call | {"apply_router_weight_on_input": draw(st.booleans())}


@pytest.mark.slow
@pytest.mark.parametrize("part", range(3))
@settings(max_examples=6 if ON_CPU else 3)
@given(data=st.data())
def test_any_layer_in_tiles(part, data):
    assert_right(data.draw(calls(most_tokens=(4, 12, 24)[part])), data.draw(tiled_configs))


@pytest.mark.parametrize("path", [path for path in ("tokenwise", "joined") if path in PATHS])
@settings(max_examples=6 if ON_CPU else 3)
@given(call=calls(most_tokens=2), block_k=st.sampled_from([128, 512]))
def test_any_layer_token_by_token(path, call, block_k):
    rows = 64 if ON_CPU else 4  # the interpreter wants few programs, and the compiler small ones
    assert_right(call, tokenwise(path, up_n=rows, down_n=rows, up_k=block_k, down_k=block_k))


@settings(max_examples=30)
@given(call=calls(most_tokens=20))
def test_the_reference_that_judges_winners(call):
    assert relative_error(reference(**call), expected(call)) < 1e-4


@pytest.mark.parametrize("scheme", ["tensor", "channel", "block"])
def test_the_reference_with_fp8(scheme):
    call = quantized(layer(20, 3, 144, 272, 2), scheme)
    assert relative_error(reference(**call), expected(call)) < 2e-3


@pytest.mark.skipif(not TMA, reason="needs tensor descriptors")
@pytest.mark.parametrize("activation", ["silu", "swigluoai", "relu2_no_mul"])
def test_descriptors_clip_tiles_to_their_expert(activation):
    call = layer(45, 4, 72, 88, 2, activation=activation, biased=True)
    assert_right(call, tiles(block_m=32, short_tiles=True, up_tma=True, down_tma=True))


@on_every_path
def test_ids_that_name_no_expert_contribute_nothing(config):
    call = layer(4, 3, 16, 32, 2)
    call["topk_ids"] = torch.tensor([[-1, -1], [2, -1], [3, 0], [2**32, -7]], device=DEVICE)
    call["topk_weights"][call["topk_ids"] < 0] = torch.nan
    out = assert_right(call, config)
    assert not out[0].any()
    assert not out[3].any()


@on_every_path
def test_an_unused_expert_or_another_token_cannot_spoil_a_result(config):
    call = layer(3, 3, 16, 32, 1)
    call["topk_ids"] = torch.tensor([[0], [2], [2]], dtype=torch.int32, device=DEVICE)
    wanted = expected(call)
    call["w1"][1] = call["w2"][1] = call["x"][2] = torch.nan
    out = kernels.fused_moe(**call, config=config)
    assert_matches(out[:2], call, wanted[:2])
    assert out[2].isnan().all()


@pytest.mark.parametrize("name", ["sorted", "unsorted", "persistent"])
@pytest.mark.slow
def test_all_tokens_on_one_expert(name):
    call = layer(40 if name == "unsorted" else 530, 3, 16, 32, 1)
    call["topk_ids"].fill_(1)
    assert_right(call, PATHS[name])


@pytest.mark.slow
def test_pairs_sorted_in_several_blocks():
    assert_right(layer(600, 7, 16, 16, 4), tiles(block_m=128, up_n=32, up_k=16, down_n=16))


@pytest.mark.slow
def test_1024_experts():
    call = layer(3, 1024, 16, 16, 4)
    call["topk_ids"][0, 0] = 1023
    assert_right(call)


def test_more_slots_than_one_step_of_the_combine():
    assert_right(layer(2, 2, 16, 32, 19), tiles())


@pytest.mark.parametrize(("n", "k"), [(352, 32), (1408, 16), (16, 2880)])
@pytest.mark.slow
def test_sizes_that_no_tile_divides(n, k):
    assert_right(layer(3, 2, n, k, 1), tiles(up_n=256, up_k=128, down_n=256, down_k=128))


def test_no_tokens():
    assert kernels.fused_moe(**layer(0, 4, 16, 32, 2)).shape == (0, 32)


def test_scratch_memory_is_bounded_by_chunks(monkeypatch):
    monkeypatch.setattr(kernel, "_MAX_CHUNK_PAIRS", 40)
    assert_right(layer(53, 3, 16, 48, 2) | {"apply_router_weight_on_input": True}, tiles())


def test_gpt_oss_with_its_own_constants():
    call = layer(5, 3, 24, 40, 2, activation="swigluoai", biased=True)
    assert_right(call | {"gemm1_alpha": 1.3, "gemm1_clamp_limit": 0.5})


def test_strided_arguments():
    call = layer(6, 3, 24, 40, 2, biased=True)
    wanted = expected(call)
    for name in ("x", "w1", "w2", "topk_weights", "topk_ids", "w1_bias", "w2_bias"):
        call[name] = call[name].mT.contiguous().mT
    assert_right(call, wanted=wanted)


@on_every_path
def test_out_may_be_x(config):
    call = layer(2, 2, 16, 48, 2)
    wanted = expected(call)
    assert_matches(kernels.fused_moe(**call, out=call["x"], config=config), call, wanted)


@pytest.mark.parametrize(
    ("scheme", "activation", "n", "config"),
    [
        ("tensor", "silu", 48, tiles()),
        ("channel", "swigluoai", 48, tiles(path="unsorted", swap=True)),
        ("block", "silu", 256, tiles(up_n=256, up_k=128, down_n=256, down_k=128)),
        ("block", "silu", 144, tiles(up_n=128, down_n=128, swap=True)),
        ("block", "swigluoai", 144, tiles(up_n=256, down_n=128)),
        ("block", "relu2_no_mul", 144, tiles(up_n=128, down_n=128, down_resident=1)),
        ("block", "silu", 144, tokenwise(up_n=128, down_n=128, warps=8)),
    ],
)
def test_fp8(scheme, activation, n, config):
    if local_target().chip.fp8 == "none":
        pytest.skip("needs fp8")
    assert_right(quantized(layer(3, 2, n, 272, 2, activation=activation), scheme), config)


@pytest.mark.parametrize("scheme", ["tensor", "channel", "block"])
def test_a_chip_without_fp8_widens_the_weights_and_leaves_the_activations(scheme, monkeypatch):
    without_fp8(monkeypatch)
    call = quantized(layer(5, 2, 128, 272, 2), scheme)
    twin = {name: value for name, value in call.items() if not name.endswith("_scale")}
    twin |= {name: dequantize(call[name], call[f"{name}_scale"]) for name in ("w1", "w2")}
    for config in (None, tiles(up_n=256)):
        assert relative_error(kernels.fused_moe(**call, config=config), expected(twin)) < 6e-3


def test_fp8_with_fixed_activation_scales():
    if local_target().chip.fp8 == "none":
        pytest.skip("needs fp8")
    fixed = {name: torch.tensor(0.03, device=DEVICE) for name in ("a1_scale", "a2_scale")}
    assert_right(quantized(layer(5, 2, 32, 64, 2), "tensor") | fixed)


@pytest.mark.slow
def test_torch_compile_without_graph_breaks():
    compiled = torch.compile(
        lambda call: kernels.fused_moe(**call) * 2,
        fullgraph=True, backend="aot_eager" if ON_CPU else "inductor",
    )  # fmt: skip
    for m in (3, 5):
        call = layer(m, 2, 16, 32, 2)
        assert_matches(compiled(call) / 2, call)


def fp8(*shape):
    return rand(*shape).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda: {"x": rand(2, 2, 32)}, r"x must be \[tokens, k\]"),
        (lambda: {"x": rand(4, 32)}, "x has dtype fp32, but w1 and w2 have bf16"),
        (lambda: {"w2": rand(3, 16, 32).bfloat16()}, r"w2 must be \[experts, 32, n\]"),
        (lambda: {"activation": "relu2"}, r"w1 must be \[3, 16, 32\] .* an ungated"),
        (lambda: {"activation": "tanh"}, "activation"),
        (lambda: {"topk_ids": rand(4, 2)}, "topk_ids must be int32 or int64"),
        (lambda: {"topk_ids": None}, "topk_ids must be a tensor"),
        (lambda: {"topk_weights": rand(4, 3)}, r"topk_weights must be floats \[4, 2\]"),
        (lambda: {"w1_bias": rand(3, 16)}, r"w1_bias must be floats \[3, 32\]"),
        (lambda: {"global_num_experts": 8}, "there is no expert_map"),
        (lambda: {"global_num_experts": 0}, "global_num_experts is 0"),
        (lambda: {"expert_map": rand(8)}, "expert_map must be int32 or int64"),
        (lambda: {"gemm1_clamp_limit": -1.0}, "must be a positive number"),
        (lambda: {"activation": "gelu", "gemm1_alpha": 2.0}, "is for silu and swigluoai"),
        (lambda: {"w1_scale": rand(3)}, "w1_scale goes with fp8 weights"),
        (lambda: {"w1": fp8(3, 32, 32), "w2": fp8(3, 32, 16)}, "fp8 values need w1_scale"),
        (lambda: {"out": rand(4, 32)}, r"out must be bf16 \[4, 32\]"),
        (lambda: {"config": tiles(path="short")}, "path must be one of"),
        (lambda: {"config": tiles(block_m=24)}, "block_m must be a power of two"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(BadInput, match=cause):
        kernels.fused_moe(**{**layer(4, 3, 16, 32, 2), **arguments()})


@pytest.mark.parametrize("expert_map", [None, [-1, 0, -1, 1, 2]])
def test_a_fused_shared_expert_is_applied_though_global_num_experts_leaves_it_out(expert_map):
    call = layer(4, 3 if expert_map else 5, 16, 32, 2)
    call["topk_ids"][:] = torch.tensor([1, 4])
    call["expert_map"] = expert_map and torch.tensor(expert_map, device=DEVICE)
    output = kernels.fused_moe(**call, global_num_experts=4)
    assert relative_error(output, reference(**call)) < 1e-2
