"""Quantization in plain torch, and weights to tune on."""

import torch
from torch import Tensor
from torch.nn import functional

from tuner.kernels.quant.scheme import (
    BLOCK,
    FP8_MAX,
    MIN_AMAX,
    QuantScheme,
    native_fp8,
    read_scales,
)
from tuner.kernels.runtime.tensors import dtype_name, operand_of, target_of, torch_dtype


def quant_of(values: Tensor, scales: Tensor, rows_per_block: int = BLOCK) -> QuantScheme:
    return read_scales("scales", operand_of(values), operand_of(scales), rows_per_block).scheme


def dequantize(values: Tensor, scales: Tensor, rows_per_block: int = BLOCK) -> Tensor:
    """fp8 [..., rows, columns] with its scales, in float32."""
    *leading, rows, columns = values.shape
    scheme = quant_of(values, scales, rows_per_block)
    if not scheme.block:
        return values.float() * scales.reshape(*leading, rows if scheme.per_channel else 1, 1)
    spread = scales.repeat_interleave(rows_per_block, -2).repeat_interleave(BLOCK, -1)
    return values.float() * spread[..., :rows, :columns]


def round_trip(
    x: Tensor, scheme: QuantScheme, dtype: torch.dtype, fixed_scale: Tensor | None = None
) -> Tensor:
    """Activations [..., k] as the kernels multiply them: quantized, and back in float32."""
    k, largest = x.shape[-1], FP8_MAX[dtype_name(dtype)]
    if not x.numel():
        return x.float()
    width = scheme.block or k
    groups = functional.pad(x.float(), (0, -k % width)).unflatten(-1, (-1, width))
    if fixed_scale is None:
        amax = groups.abs().amax(-1, keepdim=True).clamp(min=MIN_AMAX)
        # Dividing a plain number would be done by a reciprocal, which rounds differently.
        scale, factor = amax * (1 / largest), torch.full_like(amax, largest) / amax
    else:
        scale = fixed_scale.reshape(())
        factor = torch.ones_like(scale) / scale
    narrowed = (groups * factor).clamp(-largest, largest).to(dtype)
    restored: torch.Tensor = narrowed.float() * scale
    return restored.flatten(-2)[..., :k]


def random_weights(scheme: QuantScheme, *shape: int, device: str) -> tuple[Tensor, Tensor]:
    """Weights [..., n, k] in the device's fp8, and uneven scales that keep outputs near 1."""
    dtype, spread = native_fp8(target_of(device)), 48.0
    weights = torch.empty(shape, dtype=torch_dtype(dtype), device=device)
    for matrix in weights.flatten(0, -3) if len(shape) > 2 else [weights]:
        drawn = torch.empty_like(matrix, dtype=torch.float32).normal_(std=spread)
        matrix.copy_(drawn.clamp_(-FP8_MAX[dtype], FP8_MAX[dtype]))
    scales = 0.5 + torch.rand(scheme.scale_shape(*shape), device=device)
    return weights, scales / (spread * max(shape[-1], 1) ** 0.5)
