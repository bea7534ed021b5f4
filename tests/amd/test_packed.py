"""Arithmetic on 4-bit weights that the interpreter cannot run."""

from unittest import mock

import pytest
import torch
from support.packed import checkpoint, dequantized

from tuner import kernels
from tuner.kernels.quant.packing import PackedScheme

pytestmark = pytest.mark.slow

TILE = {"block_m": 32, "block_n": 64, "block_k": 128, "matrix_instr_nonkdim": 16}


def misplaced_weights(runtime, quant, has_zeros, dtype, k, config):
    """Rows of the identity must read the weights back, each rounded once."""
    torch.manual_seed(0)
    given = checkpoint(quant, has_zeros, 40, k, dtype=dtype, device="cpu")
    given |= {"global_scale": 0.25} if quant == "nvfp4" else {}
    w = kernels.pack_weights(**given)
    actual = kernels.linear(torch.eye(k, dtype=dtype), w, config=TILE | config)
    return int((dequantized(**given).to(dtype) != actual.T).sum()), set(runtime.executed)


def misplaced_as_on_hopper(runtime, *case):
    from tuner.kernels.gemm import kernel
    from tuner.kernels.quant.kernel.packed import packed_constants

    def constants(*arguments):
        return packed_constants(*arguments)._replace(BF16_MATH=True)

    with (
        mock.patch.object(kernel, "packed_constants", constants),
        mock.patch.object(PackedScheme, "order", return_value="strided"),
    ):
        return misplaced_weights(runtime, *case)[0]


@pytest.mark.parametrize(
    ("quant", "has_zeros"),
    [("int4_g64", False), ("int4_g32", True), ("mxfp4", False), ("nvfp4", False)],
)
def test_nvidia_s_arithmetic_in_bf16_rounds_once(card, quant, has_zeros):
    """Triton's front end is the same for both vendors, and LLVM expands what AMD chips lack."""
    case = quant, has_zeros, torch.bfloat16, 192, {"swap": True}
    assert card.call("gfx950", misplaced_as_on_hopper, *case) == 0


@pytest.mark.parametrize(
    ("dtype", "name", "swap"), [(torch.bfloat16, "bf16", True), (torch.float16, "f16", False)]
)
def test_gfx950_converts_mxfp4_itself(card, dtype, name, swap):
    case = "mxfp4", False, dtype, 160, {"swap": swap}
    wrong, executed = card.call("gfx950", misplaced_weights, *case)
    assert wrong == 0 and f"v_cvt_scalef32_pk_{name}_fp4" in executed
