"""Peers of `linear`, but for Marlin. In fp8 they quantize the activations, as tuner does."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tuner.benchmark.peers import Bind, Call, require
from tuner.benchmark.workloads import FourBitWeights, Inputs
from tuner.kernels.quant.scheme import BLOCK


def blas() -> Bind:
    return lambda inputs: partial(functional.linear, inputs["x"], inputs["w"])


def deep_gemm() -> Bind:
    from vllm.utils.deep_gemm import fp8_gemm_nt, is_deep_gemm_supported

    require(is_deep_gemm_supported(), "vLLM does not use it on this machine")

    def bind(inputs: Inputs) -> Call:
        x, w, scales = _block_operands(inputs)

        def call() -> Tensor:
            out = x.new_empty(len(x), len(w))
            quantized = _in_blocks(x, column_major_scales=True, tma_aligned_scales=True)
            fp8_gemm_nt(quantized, (w, scales), out, is_deep_gemm_e8m0_used=False)
            return out

        return call

    return bind


def cutlass() -> Bind:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import w8a8_utils

    require(w8a8_utils.cutlass_fp8_supported(), "it has no fp8 kernel for this chip")

    def bind(inputs: Inputs) -> Call:
        x, w, scales = inputs["x"], inputs["w"], inputs["w_scale"]
        require(not any(size % 16 for size in w.shape), "n and k must be multiples of 16")
        if scales.ndim == 2:
            require(w8a8_utils.cutlass_block_fp8_supported(), "it has no block scales on this chip")
            quantize, scales = partial(_in_blocks, column_major_scales=True), scales.T
        else:
            quantize = partial(ops.scaled_fp8_quant, use_per_token_if_dynamic=True)
            scales = scales.reshape(1, -1)

        def call() -> Tensor:
            narrow, x_scales = quantize(x)
            out: Tensor = ops.cutlass_scaled_mm(narrow, w.T, x_scales, scales, x.dtype)
            return out

        return call

    return bind


def vllm_fp8() -> Bind:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import w8a8_triton_block_scaled_mm

    def bind(inputs: Inputs) -> Call:
        x, w, scales = _block_operands(inputs)

        def call() -> Tensor:
            (narrow, x_scales), block = _in_blocks(x), [BLOCK, BLOCK]
            out: Tensor = w8a8_triton_block_scaled_mm(narrow, w, x_scales, scales, block, x.dtype)
            return out

        return call

    return bind


def _block_operands(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    require(inputs["w_scale"].ndim == 2, "it takes only fp8_block")
    return inputs["x"], inputs["w"], inputs["w_scale"]


def _in_blocks(x: Tensor, **layout: bool) -> tuple[Tensor, Tensor]:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    narrow, scales = per_token_group_quant_fp8(x, BLOCK, use_ue8m0=False, **layout)
    return narrow, scales


def machete() -> Bind:
    from vllm import _custom_ops as ops
    from vllm.platforms import current_platform
    from vllm.scalar_type import scalar_types

    is_hopper = current_platform.is_cuda() and current_platform.is_device_capability(90)
    require(is_hopper, "it runs only on Hopper")
    kind = scalar_types.uint4b8

    def prepack(w: FourBitWeights) -> tuple[Tensor, Tensor]:
        dtype, column_major = w.scales.dtype, w.codes.view(torch.int32).T
        return ops.machete_prepack_B(column_major, dtype, kind, dtype), w.scales.T.contiguous()

    def bind(inputs: Inputs) -> Call:
        w = inputs["w"]
        require(w.group >= 64, "it takes no groups of 32")
        require(w.shape[0] % 128 == w.shape[1] % 64 == 0, "its tiles of 128 × 64 do not divide w")
        packed, scales = w.repacked(prepack)
        return partial(
            ops.machete_mm, inputs["x"], packed, kind, b_group_scales=scales, b_group_size=w.group
        )

    return bind


def vllm_int4() -> Bind:
    from vllm.model_executor.kernels.linear.mixed_precision.triton_w4a16 import triton_w4a16_gemm

    def bind(inputs: Inputs) -> Call:
        w = inputs["w"]
        require(w.shape[0] % 8 == 0, "n must be a multiple of 8")
        return partial(triton_w4a16_gemm, inputs["x"], *w.repacked(_along_n), None, w.group)

    return bind


def _along_n(w: FourBitWeights) -> tuple[Tensor, Tensor]:
    """Words [k, n / 8] that hold eight neighbouring rows each, and scales [groups, n]."""
    even, odd = w.codes[0::2], w.codes[1::2]
    by_k = torch.stack([even & 0x0F | odd << 4, even >> 4 | odd & 0xF0], -1).flatten(1)
    return by_k.T.contiguous().view(torch.int32), w.scales.T.contiguous()
