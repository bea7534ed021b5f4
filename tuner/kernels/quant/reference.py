"""Quantization in plain torch, and weights to tune on."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner.kernels.quant.api import pack_weights, sections
from tuner.kernels.quant.arguments import parse_packing, read_scales
from tuner.kernels.quant.base import QuantScheme
from tuner.kernels.quant.packing import PackedScheme
from tuner.kernels.quant.scheme import BLOCK, FP8_MAX, MIN_AMAX, MXFP4, NVFP4, native_fp8
from tuner.kernels.runtime.tensors import (
    dtype_name,
    operand_of,
    random_tensor,
    target_of,
    torch_dtype,
)

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_UNPACKED_AT_ONCE = 2**24  # weights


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


def unpack(data: Tensor, text: str) -> Tensor:
    """One packed matrix, in float32."""
    packing = parse_packing(text)
    factor, words, scales, zeros = sections(data, packing)
    weights = torch.empty(packing.rows, packing.k, dtype=torch.float32, device=data.device)
    magnitudes = torch.tensor(_E2M1, dtype=torch.float32, device=data.device)
    bits = torch.tensor(packing.bits, dtype=torch.int32, device=data.device).view(8, 4)
    step = max(_UNPACKED_AT_ONCE // max(packing.k, 1), 1)
    for first in range(0, packing.rows if packing.k else 0, step):
        rows = slice(first, first + step)
        runs = _nibbles(words[rows], bits).unflatten(-1, (-1, 2 * packing.run))  # of each word
        codes = runs.transpose(2, 3).flatten(1)
        codes = codes[:, : packing.k].unflatten(1, (packing.groups, -1)).int()
        if packing.scheme.codes == "e2m1":
            values = magnitudes[codes & 7] * (1 - codes // 8 * 2)
        else:
            values = codes - (
                zeros[rows].flatten(1)[:, : packing.groups, None] if packing.has_zeros else 8
            )
        scale = scales[rows].float().flatten(1)[:, : packing.groups, None]
        scale = torch.exp2(scale - 127) if packing.scales == "u8" else scale
        weights[rows] = (values * scale * factor).flatten(1)
    return weights


def _nibbles(words: Tensor, bits: Tensor) -> Tensor:
    """A word's eight, along a new axis. A row of `bits` has the places of one, the lowest first."""
    nibbles = words.new_zeros((*words.shape, 8))
    for place in range(4):
        nibbles |= (words[..., None] >> bits[:, place] & 1) << place
    return nibbles


def round_trip(
    x: Tensor, scheme: QuantScheme, dtype: torch.dtype, fixed_scale: Tensor | None = None
) -> Tensor:
    """Activations [..., k] as the kernels multiply them: quantized, and back in float32."""
    k, largest = x.shape[-1], FP8_MAX[dtype_name(dtype)]
    if not x.numel() or scheme.on(target_of(x.device)).is_widened:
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


def random_inputs(
    scheme: QuantScheme, name: str, dtype: str, *shape: int, device: str
) -> dict[str, Any]:
    """The arguments that hold a weight `name` of [..., n, k], which keeps outputs near 1."""
    if isinstance(scheme, PackedScheme):
        return {name: pack_weights(**random_checkpoint(scheme, dtype, shape, device))}
    if scheme.is_quantized:
        weights, scales = random_weights(scheme, *shape, device=device)
        return {name: weights, f"{name}_scale": scales}
    return {name: random_tensor(dtype, *shape, device=device, scale=max(shape[-1], 1) ** -0.5)}


def random_checkpoint(
    scheme: PackedScheme, dtype: str, shape: tuple[int, ...], device: str
) -> dict[str, Any]:
    """The arguments of `pack_weights`."""
    *rows, k = shape
    codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=device)
    uneven = 0.5 + torch.rand(scheme.scale_shape(*shape), device=device)
    mean = 1 / ((4.6 if scheme.codes == "int4" else 2.9) * max(k, 1) ** 0.5)
    if scheme is MXFP4:
        scales = ((uneven * mean).log2() + 127.5).byte()
        return {"codes": codes, "scales": scales, "scheme": "mxfp4"}
    if scheme is NVFP4:
        scales = uneven.to(torch_dtype("fp8"))
        return {"codes": codes, "scales": scales, "scheme": "nvfp4", "global_scale": mean}
    # Real zero points lie around 8, and these still vary in every bit.
    zeros = torch.randint_like(uneven, 4, 12, dtype=torch.uint8) if scheme.has_zeros else None
    return {"codes": codes, "scales": (uneven * mean).to(torch_dtype(dtype)), "zeros": zeros}


def random_weights(scheme: QuantScheme, *shape: int, device: str) -> tuple[Tensor, Tensor]:
    """Weights [..., n, k] in the device's fp8, and uneven scales that keep outputs near 1."""
    dtype, spread = native_fp8(target_of(device)), 48.0
    weights = torch.empty(shape, dtype=torch_dtype(dtype), device=device)
    for matrix in weights.flatten(0, -3) if len(shape) > 2 else [weights]:
        drawn = torch.empty_like(matrix, dtype=torch.float32).normal_(std=spread)
        matrix.copy_(drawn.clamp_(-FP8_MAX[dtype], FP8_MAX[dtype]))
    scales = 0.5 + torch.rand(scheme.scale_shape(*shape), device=device)
    return weights, scales / (spread * max(shape[-1], 1) ** 0.5)
