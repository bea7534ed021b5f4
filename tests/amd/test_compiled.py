"""Plain Triton kernels on the emulator: each matrix layout, and faults planted in compiled code."""

import re
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from support.amdgcn import hip, matrix
from support.amdgcn.decode import decode

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
FNUZ, OCP = torch.float8_e4m3fnuz, torch.float8_e4m3fn
LAYOUTS = [
    ("gfx90a", F32, "v_mfma_f32_16x16x4f32"),
    ("gfx90a", F32, "v_mfma_f32_32x32x2f32"),
    ("gfx90a", F16, "v_mfma_f32_16x16x16f16"),
    ("gfx90a", F16, "v_mfma_f32_32x32x8f16"),
    ("gfx90a", BF16, "v_mfma_f32_16x16x16bf16_1k"),
    ("gfx90a", BF16, "v_mfma_f32_32x32x8bf16_1k"),
    ("gfx942", F32, "v_mfma_f32_16x16x4_f32"),
    ("gfx942", F32, "v_mfma_f32_32x32x2_f32"),
    ("gfx942", F16, "v_mfma_f32_16x16x16_f16"),
    ("gfx942", F16, "v_mfma_f32_32x32x8_f16"),
    ("gfx942", BF16, "v_mfma_f32_16x16x16_bf16"),
    ("gfx942", BF16, "v_mfma_f32_32x32x8_bf16"),
    ("gfx942", FNUZ, "v_mfma_f32_16x16x32_fp8_fp8"),
    ("gfx942", FNUZ, "v_mfma_f32_32x32x16_fp8_fp8"),
    ("gfx950", F16, "v_mfma_f32_16x16x32_f16"),
    ("gfx950", F16, "v_mfma_f32_32x32x16_f16"),
    ("gfx950", BF16, "v_mfma_f32_16x16x32_bf16"),
    ("gfx950", BF16, "v_mfma_f32_32x32x16_bf16"),
    ("gfx950", OCP, "v_mfma_f32_16x16x128_f8f6f4"),
    ("gfx950", OCP, "v_mfma_f32_32x32x64_f8f6f4"),
    ("gfx1100", F16, "v_wmma_f32_16x16x16_f16"),
    ("gfx1100", BF16, "v_wmma_f32_16x16x16_bf16"),
    ("gfx1201", F16, "v_wmma_f32_16x16x16_f16"),
    ("gfx1201", BF16, "v_wmma_f32_16x16x16_bf16"),
    ("gfx1201", OCP, "v_wmma_f32_16x16x16_fp8_fp8"),
]


def dot(a, b, c, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    i, k = tl.arange(0, SIDE), tl.arange(0, DEPTH)
    left, right = tl.load(a + i[:, None] * DEPTH + k), tl.load(b + k[:, None] * SIDE + i)
    c += i[:, None] * SIDE + i
    tl.store(c, tl.dot(left, right, tl.load(c), input_precision="ieee"))


def multiply(runtime, dtype, tile=16, depth=64, missing_rows=0):
    """Whether the product is exact, as it must be for small integers, and the instructions."""
    torch.manual_seed(0)
    a, b, c = (torch.randint(-8, 9, size).float() for size in ((64, depth), (depth, 64), (64, 64)))
    expected, left = a @ b + c, a[missing_rows:].to(dtype, copy=True)
    options = {"matrix_instr_nonkdim": tile} if runtime.target.chip.matrix == "mfma" else {}
    triton.jit(dot)[(1,)](left, b.to(dtype), c, 64, depth, **options)
    return torch.equal(c, expected), runtime.executed


def multiply_without(runtime, pattern):
    with mock.patch.object(hip, "decode", lambda text: decode(re.sub(pattern, "", text))):
        return multiply(runtime, F16)[0]


def test_every_matrix_instruction_has_a_test():
    assert {name for _, _, name in LAYOUTS} == set(matrix.BINDERS)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "dtype", "name"), LAYOUTS)
def test_a_matrix_layout_gives_the_exact_product(card, arch, dtype, name):
    tile, depth = map(int, re.search(r"(\d+)x(\d+)\D", name.partition("x")[2]).groups())
    is_exact, instructions = card.call(arch, multiply, dtype, tile, max(2 * depth, 32), seed=0)
    assert name in instructions
    assert is_exact
    if arch == "gfx950":  # which transposes B as it reads LDS
        assert f"ds_read_b64_tr_b{8 * dtype.itemsize}" in instructions


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gfx942", "gfx1100", "gfx1201"])
def test_faults_planted_in_a_compiled_kernel_are_found(card, arch):
    with pytest.raises(RuntimeError, match=r"OutOfBounds.* of argument 0.* in dot .*compiled\.py"):
        card.call(arch, multiply, F16, 16, 64, 1)
    with pytest.raises(RuntimeError, match=r"MissingWait: [va]\d+ is used before"):
        card.call(arch, multiply_without, r"s_wait(cnt vmcnt|_loadcnt).*")
    assert card.call(arch, multiply_without, "s_barrier.*")  # while its waves keep in step
    assert not card.call(arch, multiply_without, "s_barrier.*", seed=0)
