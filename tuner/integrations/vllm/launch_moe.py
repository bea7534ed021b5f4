"""Calls vLLM's Triton MoE with a given config. It runs in workers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor

from tuner.core.fields import Shape
from tuner.core.target import Target
from tuner.integrations.vllm.offline import import_quietly, placeholder
from tuner.kernels.moe.activations import ACTIVATIONS
from tuner.kernels.moe.tunable import TUNABLE as MOE
from tuner.kernels.quant.reference import quant_of
from tuner.kernels.quant.scheme import QuantScheme, scheme_of

_vllm = import_quietly("vllm.model_executor.layers.fused_moe.fused_moe")
_package = import_module("vllm.model_executor.layers.fused_moe")

KERNEL = _vllm.fused_moe_kernel


def own_choice(shape: Shape) -> dict[str, Any]:
    """From a file for this card, or else from vLLM's rule."""
    experts, n, k, scheme = shape["experts"], shape["n"], shape["k"], scheme_of(shape)
    w1 = (experts, ACTIVATIONS[shape["activation"]].parts * n, k)
    dtype = "fp8_w8a8" if scheme.is_quantized else "float32" if shape["dtype"] == "fp32" else None
    chosen = _vllm.try_get_optimal_moe_config(
        w1, (experts, k, n), shape["top_k"], dtype, shape["m"], block_shape=_block_shape(scheme)
    )
    return {name: value for name, value in chosen.items() if name != "SPLIT_K"}  # always 1


def placeholders(shape: Shape, target: Target) -> dict[str, Any]:
    operands = MOE.example(shape, target).operands
    return {n: placeholder(each) for n, each in operands.items()} | {
        "activation": shape["activation"]
    }


def run(inputs: Mapping[str, Any], config: Mapping[str, Any]) -> Tensor:
    tensors = [inputs[name] for name in ("x", "w1", "w2", "topk_weights", "topk_ids")]
    with _overridden(config):
        result: Tensor = unwrap(_vllm.fused_experts_impl)(
            *tensors, activation=inputs["activation"], **_quantization(inputs)
        )
    return result


def _quantization(inputs: Mapping[str, Any]) -> dict[str, Any]:
    if "w1_scale" not in inputs:
        return {}
    scheme = quant_of(inputs["w1"], inputs["w1_scale"])
    scales = {name: inputs[name] for name in ("w1_scale", "w2_scale")}
    if scheme.per_channel:
        scales = {name: torch.unsqueeze(scale, -1) for name, scale in scales.items()}
    layout = {"block_shape": _block_shape(scheme), "per_channel_quant": scheme.per_channel}
    return {"use_fp8_w8a8": True, **layout, **scales}


def _block_shape(scheme: QuantScheme) -> list[int] | None:
    return [scheme.block, scheme.block] if scheme.block else None


@contextmanager
def _overridden(config: Mapping[str, Any]) -> Iterator[None]:
    """vLLM's own context manager keeps the config in force after an exception."""
    override = _package.override_config(dict(config))
    override.__enter__()
    try:
        yield
    finally:
        override.__exit__(None, None, None)
