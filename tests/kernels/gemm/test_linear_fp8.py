import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernels import (
    DEVICE,
    cross_compile,
    local_target,
    relative_error,
    sample_configs,
    without_fp8,
)

from tuner import BadInput, Config, Target, kernels
from tuner.kernels.gemm.tunable import TUNABLE
from tuner.kernels.runtime.tensors import operand_of

pytestmark = pytest.mark.skipif(local_target().chip.fp8 != "ocp", reason="needs OCP fp8")
FP8 = torch.float8_e4m3fn
QUANTS = ["fp8_tensor", "fp8_channel", "fp8_block"]


def quantized(matrix, rows, columns):
    """fp8 values, one scale for each tile of rows x columns, and what they stand for."""
    values, meant = torch.empty_like(matrix, dtype=FP8), torch.empty_like(matrix).double()
    scales = matrix.new_empty(-(-len(matrix) // rows), -(-matrix.shape[1] // columns)).float()
    for i in range(scales.shape[0]):
        for j in range(scales.shape[1]):
            tile = slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
            peak = matrix[tile].float().abs().max()
            values[tile] = (matrix[tile].float() * (torch.full_like(peak, 448) / peak)).to(FP8)
            scales[i, j] = peak / 448
            meant[tile] = values[tile].double() * scales[i, j]
    return values, scales, meant


def operands(m, n, k, quant):
    uneven = 1 + torch.arange(k, device=DEVICE) / 50
    x = (torch.randn(m, k, device=DEVICE) * uneven).bfloat16()
    w = torch.randn(n, k, device=DEVICE) / uneven * (1 + torch.arange(n, device=DEVICE)[:, None])
    tile = {"fp8_tensor": (n, k), "fp8_channel": (1, k), "fp8_block": (128, 128)}[quant]
    w8, w_scale, w_meant = quantized(w, *tile)
    w_scale = w_scale if quant == "fp8_block" else w_scale.flatten()
    return x, quantized(x, 1, tile[1]), w8, w_scale, w_meant


@settings(max_examples=18)
@given(
    m=st.integers(1, 40),
    n=st.integers(1, 200),
    k=st.integers(1, 300),
    quant=st.sampled_from(QUANTS),
    given_fp8=st.booleans(),
)
def test_any_size_and_scheme(m, n, k, quant, given_fp8):
    x, (x8, x_scale, x_meant), w8, w_scale, w_meant = operands(m, n, k, quant)
    bias = torch.randn(n, device=DEVICE).bfloat16()
    scales = {"w_scale": w_scale, "x_scale": x_scale if given_fp8 else None}
    actual = kernels.linear(x8 if given_fp8 else x, w8, bias, **scales)
    assert actual.dtype == torch.bfloat16
    assert relative_error(actual, x_meant @ w_meant.T + bias) < 4e-3
    reference = TUNABLE.reference({"x": x8 if given_fp8 else x, "w": w8, "bias": bias, **scales})
    assert relative_error(reference, x_meant @ w_meant.T + bias) < 1e-5


@pytest.mark.parametrize("quant", QUANTS[1:])
@pytest.mark.parametrize("m", [5, 70])
def test_across_the_space(m, quant):
    target = Target.parse("sm_90:132") if DEVICE == "cpu" else local_target()
    shape = TUNABLE.shape({"m": m, "n": 200, "k": 528, "dtype": "bf16", "quant": quant})
    x, (_, _, x_meant), w8, w_scale, w_meant = operands(m, 200, 528, quant)
    for config in sample_configs(TUNABLE, shape, target, 4):
        actual = kernels.linear(x, w8, w_scale=w_scale, config=config)
        assert relative_error(actual, x_meant @ w_meant.T) < 4e-3, config


def test_fixed_activation_scale_saturates():
    x, _, w8, w_scale, w_meant = operands(4, 32, 64, "fp8_tensor")
    scale = torch.tensor(2.0**-8, device=DEVICE)
    x_meant = (x.float() / scale).clamp(-448, 448).to(FP8).double() * scale
    actual = kernels.linear(x, w8, w_scale=w_scale, x_scale=scale)
    assert relative_error(actual, x_meant @ w_meant.T) < 4e-3


def test_row_of_zeros_gives_zeros():
    x, _, w8, w_scale, _ = operands(2, 32, 256, "fp8_block")
    assert not kernels.linear(torch.zeros_like(x), w8, w_scale=w_scale).any()


def test_tiles_may_not_straddle_scale_blocks():
    shape = TUNABLE.shape({"m": 4, "n": 512, "k": 512, "dtype": "fp8", "quant": "block"})
    config = Config(block_m=16, block_n=64, block_k=256)
    assert "block_k" in TUNABLE.problem(config, shape, Target.parse("sm_90:132"))


def test_bad_scales_are_named():
    x, _, w8, w_scale, _ = operands(2, 200, 256, "fp8_block")
    for arguments, cause in (
        ({}, "fp8 values need w_scale"),
        ({"w_scale": w_scale[:1]}, r"\[2, 2\] \(per block\), not \[1, 2\]"),
        ({"w_scale": w_scale.half()}, "w_scale must be fp32"),
        ({"w_scale": w_scale, "x_scale": w_scale}, "x_scale must be one fp32 number"),
        ({"w": w8.bfloat16(), "w_scale": w_scale}, "scales go with fp8 weights"),
        ({"w": w8.view(torch.float8_e4m3fnuz), "w_scale": w_scale}, "float8_e4m3fn only"),
    ):
        with pytest.raises(BadInput, match=cause):
            kernels.linear(**{"x": x, "w": w8, **arguments})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scale_shape", [(), (256,), (2, 1)])
def test_a_chip_without_fp8_widens_every_code_exactly(dtype, scale_shape, monkeypatch):
    without_fp8(monkeypatch)
    codes = torch.arange(256, device=DEVICE).byte()[:, None].repeat(1, 32)
    w = codes.masked_fill(codes & 0x7F == 0x7F, 0).view(torch.float8_e4m3fn)
    x, scale = torch.eye(32, dtype=dtype, device=DEVICE), torch.full(scale_shape, 0.5).to(DEVICE)
    assert torch.equal(kernels.linear(3 * x, w, w_scale=scale), (1.5 * w.float().T).to(dtype))
    with pytest.raises(BadInput, match="cannot multiply fp8, so x must be"):
        kernels.linear(x.to(w.dtype), w, w_scale=scale, x_scale=torch.ones((), device=DEVICE))


@pytest.mark.parametrize("quant", ["none", *QUANTS])
def test_example_is_the_call_that_tuning_makes(quant):
    shape = TUNABLE.shape({"m": 4, "n": 200, "k": 300, "dtype": "bf16", "quant": quant})
    made = {name: operand_of(t) for name, t in TUNABLE.inputs(shape, DEVICE).items()}
    assert made == TUNABLE.example(shape, local_target()).operands


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201", "sm_80", "sm_89", "sm_90"])
def test_defaults_compile_and_fit(arch):
    shapes = [{"m": m, "n": 1536, "k": 7168, "dtype": "bf16", "quant": "block"} for m in (2, 4096)]
    for *_, gemm in cross_compile([("linear", shape, arch, None) for shape in shapes]):
        assert gemm["shared_bytes"] <= Target.parse(f"{arch}:1").chip.shared_bytes
        assert gemm["matrix_unit"]
        assert arch.startswith("sm") or gemm["spills"] == 0
