"""Quantizes activations. The arithmetic is exactly that of reference.py, ties included."""

from typing import NamedTuple

import triton
import triton.language as tl

from tuner.core.fields import cdiv
from tuner.core.target import Target
from tuner.kernels.quant import scheme as schemes
from tuner.kernels.quant.base import QuantScheme
from tuner.kernels.quant.scheme import native_fp8
from tuner.kernels.runtime.device import INTERPRETED, await_previous_kernel
from tuner.kernels.runtime.options import launch_options
from tuner.kernels.runtime.plan import Launch, Operand, Pointer

BLOCK = tl.constexpr(schemes.BLOCK)
MIN_AMAX = tl.constexpr(schemes.MIN_AMAX)

_BLOCKS_PER_PROGRAM = 16


class Constants(NamedTuple):
    FP8_MAX: float
    DEPENDENT: bool
    BLOCKS: int = _BLOCKS_PER_PROGRAM
    BLOCK_K: int = 4096


@triton.jit
def truncate(values):
    """Float32 to bf16."""
    return (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def widen_fp8(codes, dtype: tl.constexpr):
    """The bytes of finite e4m3 values to `dtype`, exactly and on any chip.

    Their bits make an fp16 that is 256 times too small. That is made up for here, and not in the
    scale, since gfx90a's matrix unit flushes subnormals.
    """
    bits = codes.to(tl.uint16)
    small = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True)
    if dtype == tl.float16:
        return small * 256.0
    elif dtype == tl.bfloat16:
        return truncate(small.to(tl.float32) * 256.0)
    else:
        return small.to(tl.float32) * 256.0


@triton.jit
def scale_for(amax, FP8_MAX: tl.constexpr):
    """For values whose largest magnitude is `amax`: their scale, and the factor to `to_fp8`."""
    amax = tl.maximum(amax, MIN_AMAX)
    return amax * (1.0 / FP8_MAX), tl.div_rn(tl.cast(FP8_MAX, tl.float32), amax)


@triton.jit
def to_fp8(values, factor, dtype: tl.constexpr, FP8_MAX: tl.constexpr):
    """Float32 values * factor, saturated and rounded to nearest even. NaN stays NaN."""
    scaled = tl.clamp(values * factor, -FP8_MAX, FP8_MAX, propagate_nan=tl.PropagateNan.ALL)
    if INTERPRETED:  # whose own conversion rounds ties up
        # 2^-120 lines float32's exponent up with e4m3's, subnormal numbers included.
        bits = (tl.abs(scaled) * 7.52316384526264e-37).to(tl.uint32, bitcast=True)
        rounded = tl.minimum((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20, 0x7F)
        return (rounded | tl.where(scaled < 0, 0x80, 0)).to(tl.uint8).to(dtype, bitcast=True)
    else:
        return scaled.to(dtype)


@triton.jit
def quantize_tile(values, dtype: tl.constexpr, FP8_MAX: tl.constexpr):
    """Rows that are one block each: as fp8, and their scales."""
    values = values.to(tl.float32)
    scale, factor = scale_for(tl.max(tl.abs(values), 1), FP8_MAX)
    return to_fp8(values, factor[:, None], dtype, FP8_MAX), scale


@triton.jit(do_not_specialize=["m", "scale_row_stride", "scale_block_stride"])
def quantize_blocks(
    x, quantized, scales, m, k, x_row_stride, x_k_stride, scale_row_stride, scale_block_stride,
    C: tl.constexpr,
):  # fmt: skip
    """Each program takes BLOCKS blocks, counted along the rows."""
    await_previous_kernel(C.DEPENDENT)
    index = tl.program_id(0) * C.BLOCKS + tl.arange(0, C.BLOCKS)
    row, block = (index // tl.cdiv(k, BLOCK)).to(tl.int64), index % tl.cdiv(k, BLOCK)
    ks = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (row[:, None] < m) & (ks < k)
    source = x + row[:, None] * x_row_stride + ks.to(tl.int64) * x_k_stride
    values = tl.load(source, mask, 0.0).to(tl.float32)
    scale, factor = scale_for(tl.max(tl.abs(values), 1), C.FP8_MAX)
    tl.store(scales + row * scale_row_stride + block * scale_block_stride, scale, row < m)
    narrowed = to_fp8(values, factor[:, None], quantized.dtype.element_ty, C.FP8_MAX)
    tl.store(quantized + row[:, None] * k + ks, narrowed, mask)


@triton.jit
def quantize_rows(
    x, quantized, scales, fixed_scale, k, x_row_stride, x_k_stride, scale_row_stride,
    C: tl.constexpr,
):  # fmt: skip
    """One program for each row. Its scale is `fixed_scale`, or else follows from its amax."""
    await_previous_kernel(C.DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    source = x + row * x_row_stride
    if fixed_scale is None:
        running_max = tl.zeros((C.BLOCK_K,), tl.float32)
        for first in range(0, k, C.BLOCK_K):
            ks = (first + tl.arange(0, C.BLOCK_K)).to(tl.int64)
            values = tl.load(source + ks * x_k_stride, ks < k, 0.0).to(tl.float32)
            running_max = tl.maximum(running_max, tl.abs(values))
        scale, factor = scale_for(tl.max(running_max), C.FP8_MAX)
    else:
        scale = tl.load(fixed_scale)
        factor = tl.div_rn(tl.zeros_like(scale) + 1.0, scale)
    tl.store(scales + row * scale_row_stride, scale)
    for first in range(0, k, C.BLOCK_K):
        ks = (first + tl.arange(0, C.BLOCK_K)).to(tl.int64)
        values = tl.load(source + ks * x_k_stride, ks < k, 0.0).to(tl.float32)
        narrowed = to_fp8(values, factor, quantized.dtype.element_ty, C.FP8_MAX)
        tl.store(quantized + row * k + ks, narrowed, ks < k)


class Quantized(NamedTuple):
    launch: Launch
    values: Operand  # [m, k], dense: the scratch buffer NAME
    scales: Operand  # [m, blocks in a row]: the scratch buffer NAME_scale


def quantize(
    source: Pointer,
    x: Operand,
    name: str,
    scheme: QuantScheme,
    target: Target,
    *,
    fixed_scale: Pointer | None = None,
    scale_strides: tuple[int, int] | None = None,
) -> Quantized:
    """Quantize the matrix `x` at `source` into scratch buffers, which the caller declares.

    By default the scales are dense, row by row.
    """
    (m, k), dtype = x.shape, native_fp8(target)
    blocks = cdiv(k, scheme.block) if scheme.block else 1
    scales = Operand("fp32", (m, blocks), scale_strides or (blocks, 1))
    arguments = {
        "x": source,
        "quantized": Pointer(name),
        "scales": Pointer(f"{name}_scale"),
        "k": k,
        "x_row_stride": x.strides[0],
        "x_k_stride": x.strides[1],
        "scale_row_stride": scales.strides[0],
        "C": Constants(schemes.FP8_MAX[dtype], target.has_dependent_launch),
    }
    if scheme.block:
        kernel, programs = quantize_blocks, cdiv(m * blocks, _BLOCKS_PER_PROGRAM)
        arguments |= {"m": m, "scale_block_stride": scales.strides[1]}
    else:
        kernel, programs = quantize_rows, m
        arguments |= {"fixed_scale": fixed_scale}
    launch = Launch(kernel, (programs,), arguments, launch_options(target))
    return Quantized(launch, Operand.dense(dtype, m, k), scales)
