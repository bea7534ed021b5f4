"""Quantizes activations. The arithmetic is exactly that of reference.py, ties included."""

import triton
import triton.language as tl

from tuner.kernels.fp8 import scheme
from tuner.kernels.runtime.device import INTERPRETED, await_previous_kernel

BLOCK = tl.constexpr(scheme.BLOCK)
LEAST_PEAK = tl.constexpr(scheme.LEAST_PEAK)


@triton.jit
def scale_for(peak, LARGEST: tl.constexpr):
    """For values whose largest magnitude is `peak`: their scale, and the factor to `to_fp8`."""
    peak = tl.maximum(peak, LEAST_PEAK)
    return peak * (1.0 / LARGEST), tl.div_rn(tl.cast(LARGEST, tl.float32), peak)


@triton.jit
def to_fp8(values, factor, dtype: tl.constexpr, LARGEST: tl.constexpr):
    """Float32 values * factor, saturated and rounded to nearest even. NaN stays NaN."""
    scaled = tl.clamp(values * factor, -LARGEST, LARGEST, propagate_nan=tl.PropagateNan.ALL)
    if INTERPRETED:  # whose own conversion rounds ties up
        # 2^-120 lines float32's exponent up with e4m3's, subnormal numbers included.
        bits = (tl.abs(scaled) * 7.52316384526264e-37).to(tl.uint32, bitcast=True)
        rounded = tl.minimum((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20, 0x7F)
        return (rounded | tl.where(scaled < 0, 0x80, 0)).to(tl.uint8).to(dtype, bitcast=True)
    else:
        return scaled.to(dtype)


@triton.jit(do_not_specialize=["m", "scale_row_stride", "scale_block_stride"])
def quantize_blocks(
    x, quantized, scales, m, k, x_row_stride, x_k_stride, scale_row_stride, scale_block_stride,
    BLOCKS: tl.constexpr, LARGEST: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Each program takes BLOCKS blocks, counted along the rows."""
    await_previous_kernel(DEPENDENT)
    index = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    row, block = (index // tl.cdiv(k, BLOCK)).to(tl.int64), index % tl.cdiv(k, BLOCK)
    ks = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row[:, None] < m) & (ks < k)
    source = x + row[:, None] * x_row_stride + ks.to(tl.int64) * x_k_stride
    values = tl.load(source, inside, 0.0).to(tl.float32)
    scale, factor = scale_for(tl.max(tl.abs(values), 1), LARGEST)
    tl.store(scales + row * scale_row_stride + block * scale_block_stride, scale, row < m)
    narrowed = to_fp8(values, factor[:, None], quantized.dtype.element_ty, LARGEST)
    tl.store(quantized + row[:, None] * k + ks, narrowed, inside)


@triton.jit
def quantize_rows(
    x, quantized, scales, fixed_scale, k, x_row_stride, x_k_stride, scale_row_stride,
    WIDTH: tl.constexpr, LARGEST: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """One program for each row. Its scale is `fixed_scale`, or else follows from its peak."""
    await_previous_kernel(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    source = x + row * x_row_stride
    if fixed_scale is None:
        peaks = tl.zeros((WIDTH,), tl.float32)
        for first in range(0, k, WIDTH):
            ks = (first + tl.arange(0, WIDTH)).to(tl.int64)
            values = tl.load(source + ks * x_k_stride, ks < k, 0.0).to(tl.float32)
            peaks = tl.maximum(peaks, tl.abs(values))
        scale, factor = scale_for(tl.max(peaks), LARGEST)
    else:
        scale = tl.load(fixed_scale)
        factor = tl.div_rn(tl.zeros_like(scale) + 1.0, scale)
    tl.store(scales + row * scale_row_stride, scale)
    for first in range(0, k, WIDTH):
        ks = (first + tl.arange(0, WIDTH)).to(tl.int64)
        values = tl.load(source + ks * x_k_stride, ks < k, 0.0).to(tl.float32)
        narrowed = to_fp8(values, factor, quantized.dtype.element_ty, LARGEST)
        tl.store(quantized + row * k + ks, narrowed, ks < k)
