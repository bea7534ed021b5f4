"""The Triton peers of `fused_moe`."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from tuner.benchmark.peers import Bind, Call, require
from tuner.benchmark.workloads import FourBitWeights, Inputs
from tuner.kernels.quant.scheme import BLOCK

_PACKAGE = "vllm.model_executor.layers.fused_moe"


def vllm_moe() -> Bind:
    module: Any = import_module(f"{_PACKAGE}.fused_moe")
    # On NVIDIA a CUDA kernel would take small int4 batches. The Triton one is what AMD gets.
    module.should_moe_wna16_use_cuda = lambda *_, **__: False

    def bind(inputs: Inputs) -> Call:
        require(inputs["activation"] == "silu", "it is run with silu only")
        w1, w2, options = inputs["w1"], inputs["w2"], {}
        if isinstance(w1, FourBitWeights):
            options["quant_config"] = _int4_config(w1, w2)
            w1, w2 = w1.codes, w2.codes
        elif "w1_scale" in inputs:
            options["quant_config"] = _fp8_config(inputs["w1_scale"], inputs["w2_scale"])
        routing = inputs["topk_weights"], inputs["topk_ids"]
        return partial(module.fused_experts, inputs["x"], w1, w2, *routing, **options)

    return bind


def _int4_config(w1: FourBitWeights, w2: FourBitWeights) -> Any:
    from vllm.model_executor.layers.fused_moe.config import int4_w4a16_moe_quant_config

    require(w1.group == w2.group, "it takes one group size for both matrices")
    return int4_w4a16_moe_quant_config(w1.scales, w2.scales, block_shape=[0, w1.group])


def _fp8_config(first: Tensor, second: Tensor) -> Any:
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

    if first.ndim == 2:
        by_channel = first[..., None], second[..., None]
        return fp8_w8a8_moe_quant_config(
            *by_channel, per_act_token_quant=True, per_out_ch_quant=True
        )
    block = [BLOCK, BLOCK] if first.ndim == 3 else None
    return fp8_w8a8_moe_quant_config(first, second, block_shape=block)


def matmul_ogs() -> Bind:
    """From the `triton_kernels` that vLLM bundles, or that is installed beside it."""
    from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
    from vllm.model_executor.layers.quantization.utils import mxfp4_utils
    from vllm.utils.import_utils import has_triton_kernels

    require(has_triton_kernels(), "triton_kernels is not installed")
    experts = import_module(f"{_PACKAGE}.experts.gpt_oss_triton_kernels_moe")
    is_renamed = getattr(experts, "triton_kernels_version", None) == "3.8"
    matmul = import_module("triton_kernels.matmul" if is_renamed else "triton_kernels.matmul_ogs")

    def swizzle(w: FourBitWeights) -> tuple[Any, Any]:
        values, flex, scales = mxfp4_utils._swizzle_mxfp4(w.codes, w.scales)
        named = mxfp4_utils.mx_scale_kwargs(scales) if is_renamed else {"weight_scale": scales}
        return values, matmul.PrecisionConfig(**named, flex_ctx=matmul.FlexCtx(rhs_data=flex))

    def bind(inputs: Inputs) -> Call:
        x, ids, weights = inputs["x"], inputs["topk_ids"], inputs["topk_weights"]
        is_gpt_oss = inputs["activation"] == "swigluoai" and x.dtype == torch.bfloat16
        require(is_gpt_oss, "it is run with swigluoai in bf16 only")
        (w1, first), (w2, second) = (inputs[name].repacked(swizzle) for name in ("w1", "w2"))
        config = mxfp4_w4a16_moe_quant_config(first, second, inputs["w1_bias"], inputs["w2_bias"])

        def call() -> Tensor:
            routing = experts.make_routing_data(ids, weights, inputs["w1"].shape[0])
            out: Tensor = experts.triton_kernel_fused_experts(
                torch.empty_like(x), x, w1, w2, *routing, ids.shape[1], quant_config=config
            )
            return out

        return call

    return bind
