"""Random weights at a trained model's scale, the same in every process.

vLLM's own dummy weights are so small that no layer shows in the logits, and routers tie.
"""

import zlib
from collections.abc import Mapping

import torch

_BYTE_STD, _FP8_MAX = 48, 240  # of 8-bit codes. The limit is that of e4m3fnuz
_FOUR_BIT_EXPONENT, _E8M0_BIAS = -8, 127
_MAX_DRAWN = 2**29  # elements at a time, since they are drawn in float32


def randomize(weights: Mapping[str, torch.Tensor]) -> None:
    """By their names in the model."""
    for name, weight in weights.items():
        codes = weights.get(name.partition("_scale")[0])
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        rows = torch.atleast_1d(weight.data)
        for part in rows.split(max(_MAX_DRAWN * len(rows) // max(rows.numel(), 1), 1)):
            normal = torch.randn(
                part.shape, generator=generator, device=part.device, dtype=torch.float32
            )
            if (values := _values(name, weight, codes, normal, generator)) is not None:
                # Through bf16, so that a model has the same weights in fp32.
                part.copy_(values.bfloat16() if part.is_floating_point() else values)


def _values(
    name: str,
    weight: torch.Tensor,
    codes: torch.Tensor | None,
    normal: torch.Tensor,
    generator: torch.Generator,
) -> torch.Tensor | None:
    """None leaves it as it is. `codes` are what it scales, if it is a scale."""
    leaf = name.rpartition(".")[2]
    if "scale" in leaf:
        return _scales(leaf, weight, codes, normal)
    if _has_byte_codes(weight):
        limit = _FP8_MAX if weight.is_floating_point() else 127
        return normal.mul_(_BYTE_STD).clamp_(-limit, limit)
    if not weight.is_floating_point():
        if not leaf.endswith(("weight", "packed", "qzeros", "zero_point")):
            return None  # such as a permutation
        span = torch.iinfo(weight.dtype)
        return torch.empty_like(normal, dtype=weight.dtype).random_(
            span.min, span.max, generator=generator
        )
    if leaf.endswith("bias"):
        return normal / 8
    if weight.ndim > 1:
        return normal.mul_(1 if "embed" in name else weight.shape[-1] ** -0.5)
    return normal / 8 + 1 if leaf.endswith("weight") else None


def _scales(
    leaf: str, scales: torch.Tensor, codes: torch.Tensor | None, normal: torch.Tensor
) -> torch.Tensor:
    if "global" in leaf or leaf.endswith("_2") or not ("weight" in leaf or "scales" in leaf):
        return torch.ones_like(normal)  # of activations, of the cache, or over other scales
    if scales.dtype == torch.uint8:
        return torch.full_like(normal, _E8M0_BIAS + _FOUR_BIT_EXPONENT)
    jitter = (1 + normal / 8).abs()
    if codes is not None and _has_byte_codes(codes):
        return jitter / (_BYTE_STD * float(codes.shape[-1] ** 0.5))
    return jitter * 2.0**_FOUR_BIT_EXPONENT


def _has_byte_codes(weight: torch.Tensor) -> bool:
    return weight.element_size() == 1 and weight.dtype not in (torch.uint8, torch.bool)
