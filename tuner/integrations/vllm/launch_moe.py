"""Calls vLLM's Triton MoE with a given config. It runs in workers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from inspect import signature, unwrap
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from tuner.core.fields import Shape
from tuner.core.target import Target
from tuner.integrations.vllm.offline import import_quietly, placeholder
from tuner.kernels.moe import reference
from tuner.kernels.moe.activations import ACTIVATIONS
from tuner.kernels.moe.tunable import TUNABLE as MOE
from tuner.kernels.quant.api import pack_weights
from tuner.kernels.quant.base import QuantScheme
from tuner.kernels.quant.packing import PackedScheme
from tuner.kernels.quant.reference import quant_of, random_checkpoint
from tuner.kernels.quant.scheme import scheme_of

_vllm = import_quietly("vllm.model_executor.layers.fused_moe.fused_moe")
_package = import_module("vllm.model_executor.layers.fused_moe")
_experts = import_module("vllm.model_executor.layers.fused_moe.experts.triton_moe")
_dispatch = _vllm.dispatch_fused_moe_kernel

KERNELS = (_vllm.fused_moe_kernel, _vllm.fused_moe_kernel_gptq_awq)
_STACKS = ("w1", "w2")


def own_choice(shape: Shape) -> dict[str, Any]:
    """From a file for this card, or else from vLLM's rule."""
    experts, n, k, scheme = shape["experts"], shape["n"], shape["k"], scheme_of(shape)
    dtype = "fp8_w8a8" if scheme.is_quantized else "float32" if shape["dtype"] == "fp32" else None
    dtype, per_byte = ("int4_w4a16", 2) if scheme.is_packed else (dtype, 1)
    w1 = (experts, ACTIVATIONS[shape["activation"]].parts * n, k // per_byte)
    chosen = _vllm.try_get_optimal_moe_config(
        w1, (experts, k, n // per_byte), shape["top_k"], dtype, shape["m"], _block_shape(scheme)
    )
    if scheme.is_packed:  # 0.24 leaves it out where it expects its CUDA kernel
        return {"GROUP_SIZE_M": 1, **chosen}
    return {name: value for name, value in chosen.items() if name != "SPLIT_K"}  # always 1


def input_sets(shape: Shape, device: str, count: int) -> list[dict[str, Any]]:
    if scheme_of(shape).is_packed:
        return reference.input_sets(shape, device, count, _random_int4)
    return reference.input_sets(shape, device, count)


def as_tuners(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of tuner's `fused_moe` that mean the same."""
    given = dict(inputs)
    for name in _STACKS if _is_int4(inputs) else ():
        if (zeros := given.pop(f"{name}_zp", None)) is not None:
            zeros = torch.stack([zeros & 15, zeros >> 4], 2).flatten(1, 2)
        given[name] = pack_weights(given[name], given.pop(f"{name}_scale"), zeros)
    return given


def placeholders(shape: Shape, target: Target) -> dict[str, Any]:
    if scheme_of(shape).is_packed:
        return input_sets(shape, "meta", 1)[0]
    operands = MOE.example(shape, target).operands
    return {n: placeholder(each) for n, each in operands.items()} | {
        "activation": shape["activation"]
    }


def run(inputs: Mapping[str, Any], config: Mapping[str, Any]) -> Tensor:
    tensors = [inputs[name] for name in ("x", "w1", "w2", "topk_weights", "topk_ids")]
    # On NVIDIA this launcher gives small int4 batches to a CUDA kernel, which gets no winners.
    changes: dict[str, Any] = {"should_moe_wna16_use_cuda": lambda *_, **__: False}
    if not _is_int4(inputs) or _has_modular_int4():
        changes["dispatch_fused_moe_kernel"] = _dispatch_as_modular
    with _overridden(config), patch.multiple(_vllm, **changes):
        result: Tensor = unwrap(_vllm.fused_experts_impl)(
            *tensors, activation=inputs["activation"], **_quantization(inputs)
        )
    return result


def _dispatch_as_modular(*args: Any, **kwargs: Any) -> None:
    """A server's experts pass no router weights where none are used, which is another binary."""
    call = signature(_dispatch).bind(*args, **kwargs)
    if not call.arguments["mul_routed_weight"]:
        call.arguments["topk_weights"] = None
    _dispatch(*call.args, **call.kwargs)


def _has_modular_int4() -> bool:
    """0.24 has the class, but selects it only for LoRA."""
    try:
        _experts.TritonWNA16Experts._supports_no_act_and_mul()
    except NotImplementedError:
        return False
    return True


def _random_int4(
    scheme: PackedScheme, name: str, dtype: str, *shape: int, device: str
) -> dict[str, Tensor]:
    """As vLLM holds them: a byte of zero points has those of two neighbouring rows."""
    stored = random_checkpoint(scheme, dtype, shape, device)
    tensors = {name: stored["codes"], f"{name}_scale": stored["scales"]}
    if (zeros := stored["zeros"]) is not None:
        tensors[f"{name}_zp"] = zeros[:, 0::2] | zeros[:, 1::2] << 4
    return tensors


def _is_int4(inputs: Mapping[str, Any]) -> bool:
    return bool(inputs["w1"].dtype == torch.uint8)


def _quantization(inputs: Mapping[str, Any]) -> dict[str, Any]:
    if "w1_scale" not in inputs:
        return {}
    if _is_int4(inputs):
        group = inputs["x"].shape[1] // inputs["w1_scale"].shape[2]
        tensors = {name: inputs[name] for name in inputs if name.endswith(("_scale", "_zp"))}
        return {"use_int4_w4a16": True, "block_shape": [0, group], **tensors}
    scheme = quant_of(inputs["w1"], inputs["w1_scale"])
    scales = {name: inputs[name] for name in ("w1_scale", "w2_scale")}
    if scheme.per_channel:
        scales = {name: torch.unsqueeze(scale, -1) for name, scale in scales.items()}
    layout = {"block_shape": _block_shape(scheme), "per_channel_quant": scheme.per_channel}
    return {"use_fp8_w8a8": True, **layout, **scales}


def _block_shape(scheme: QuantScheme) -> list[int] | None:
    if isinstance(scheme, PackedScheme) and scheme.group:
        return [0, scheme.group]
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
