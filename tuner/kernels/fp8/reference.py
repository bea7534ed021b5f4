"""Quantization in plain torch, and fp8 weights to tune on."""

import torch
from torch import Tensor
from torch.nn import functional

from tuner.core.target import CPU
from tuner.kernels.fp8.scheme import (
    BLOCK,
    LARGEST,
    LEAST_PEAK,
    native_dtype,
    read_scales,
    scale_shape,
)
from tuner.kernels.runtime.tensors import TORCH_DTYPES, operand_of

_LARGEST = {TORCH_DTYPES[name]: value for name, value in LARGEST.items()}


def quant_of(values: Tensor, scales: Tensor, rows_per_block: int = BLOCK) -> str:
    return read_scales("scales", operand_of(values), operand_of(scales), rows_per_block).quant


def dequantize(values: Tensor, scales: Tensor, rows_per_block: int = BLOCK) -> Tensor:
    """fp8 [..., rows, columns] with its scales, in float32."""
    *leading, rows, columns = values.shape
    quant = quant_of(values, scales, rows_per_block)
    if quant != "fp8_block":
        return values.float() * scales.reshape(*leading, rows if quant == "fp8_channel" else 1, 1)
    spread = scales.repeat_interleave(rows_per_block, -2).repeat_interleave(BLOCK, -1)
    return values.float() * spread[..., :rows, :columns]


def round_trip(
    x: Tensor, quant: str, dtype: torch.dtype, fixed_scale: Tensor | None = None
) -> Tensor:
    """Activations [..., k] as the kernels multiply them: quantized, and back in float32."""
    k, largest = x.shape[-1], _LARGEST[dtype]
    if not x.numel():
        return x.float()
    width = BLOCK if quant == "fp8_block" else k
    groups = functional.pad(x.float(), (0, -k % width)).unflatten(-1, (-1, width))
    if fixed_scale is None:
        peak = groups.abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK)
        # Dividing a plain number would be done by a reciprocal, which rounds differently.
        scale, factor = peak * (1 / largest), torch.full_like(peak, largest) / peak
    else:
        scale = fixed_scale.reshape(())
        factor = torch.ones_like(scale) / scale
    narrowed = (groups * factor).clamp(-largest, largest).to(dtype)
    restored: torch.Tensor = narrowed.float() * scale
    return restored.flatten(-2)[..., :k]


def random_weights(quant: str, *shape: int, device: str) -> tuple[Tensor, Tensor]:
    """Weights [..., n, k] in the device's fp8, and uneven scales that keep outputs near 1."""
    target = CPU
    if device != "cpu":
        from tuner.devices.torch_probe import target_of

        target = target_of(torch.device(device).index or 0)
    dtype, spread = native_dtype(target), 48.0
    weights = torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=device)
    for matrix in weights.flatten(0, -3) if len(shape) > 2 else [weights]:
        drawn = torch.empty_like(matrix, dtype=torch.float32).normal_(std=spread)
        matrix.copy_(drawn.clamp_(-LARGEST[dtype], LARGEST[dtype]))
    scales = 0.5 + torch.rand(scale_shape(quant, *shape), device=device)
    return weights, scales / (spread * max(shape[-1], 1) ** 0.5)
