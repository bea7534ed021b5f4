"""Calls vLLM's block-fp8 Triton GEMM with a given config. It runs in workers."""

from collections.abc import Mapping
from inspect import unwrap
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from tuner.core.fields import Shape, cdiv
from tuner.core.target import CPU, Target
from tuner.integrations.vllm.offline import import_quietly, placeholder
from tuner.kernels.quant.reference import random_weights
from tuner.kernels.quant.scheme import BLOCK, FP8_BLOCK, native_fp8
from tuner.kernels.runtime.plan import Operand
from tuner.kernels.runtime.row_padding import FP8_PROJECTIONS
from tuner.kernels.runtime.tensors import torch_dtype

_vllm = import_quietly("vllm.model_executor.layers.quantization.utils.fp8_utils")
_TILES = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")

KERNELS = (_vllm._w8a8_triton_block_scaled_mm,)


def own_choice(shape: Shape) -> dict[str, Any]:
    """vLLM's rule stands inside its launcher, so the launch is watched instead of made."""
    with patch.object(KERNELS[0], "run") as launch:
        _multiply(placeholders(shape, CPU))
    given = launch.call_args.kwargs
    options = {name for name in given if name.islower()} - {"grid", "warmup"}
    return {name: given[name] for name in (*_TILES, *sorted(options))}


def inputs(shape: Shape, device: str) -> dict[str, Any]:
    m, n, k = shape["m"], shape["n"], shape["k"]
    w, w_scale = random_weights(FP8_BLOCK, n, k, device=device)
    w = FP8_PROJECTIONS.tensor(w)
    x = (48 * torch.randn(m, k, device=device)).clamp(-240, 240).to(w.dtype)
    x_scale = (0.5 + torch.rand(m, cdiv(k, BLOCK), device=device)) / 48
    return {"x": x, "w": w, "x_scale": x_scale, "w_scale": w_scale, "dtype": shape["dtype"]}


def placeholders(shape: Shape, target: Target) -> dict[str, Any]:
    m, n, k, fp8 = shape["m"], shape["n"], shape["k"], native_fp8(target)
    operands = {
        "x": Operand.dense(fp8, m, k),
        "w": FP8_PROJECTIONS.operand(Operand.dense(fp8, n, k), target),
        "x_scale": Operand.dense("fp32", m, cdiv(k, BLOCK)),
        "w_scale": Operand.dense("fp32", *FP8_BLOCK.scale_shape(n, k)),
    }
    return {n: placeholder(each) for n, each in operands.items()} | {"dtype": shape["dtype"]}


def run(inputs: Mapping[str, Any], config: Mapping[str, Any]) -> Tensor:
    with patch.object(_vllm, "get_w8a8_block_fp8_configs", lambda *_: {1: dict(config)}):
        return _multiply(inputs)


def _multiply(inputs: Mapping[str, Any]) -> Tensor:
    tensors = (inputs[name] for name in ("x", "w", "x_scale", "w_scale"))
    multiply = unwrap(_vllm.w8a8_triton_block_scaled_mm)  # this process may be under injection
    result: Tensor = multiply(*tensors, [BLOCK, BLOCK], torch_dtype(inputs["dtype"]))
    return result
