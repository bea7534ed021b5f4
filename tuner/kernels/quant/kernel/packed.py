"""The main loop on packed 4-bit weights, which `linear` and `fused_moe` share.

Under SWAP the weights are the dot's first operand, which every matrix unit takes from registers.
Only packed words pass through shared memory: Triton carries the operand's layout back through the
broadcasts and reshapes here, so each thread unpacks just the weights that it multiplies. It does
so only while their path holds no splat of a variable. Without SWAP a program widens each weight
once, into shared memory, which is less work where several waves multiply the same weights.

`scheme.Packing` describes the words.
"""
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl

from tuner.core.dtypes import DTYPES
from tuner.core.target import Target
from tuner.kernels.quant import scheme as schemes
from tuner.kernels.quant.kernel.fp8 import truncate, widen_fp8
from tuner.kernels.quant.scheme import Packing
from tuner.kernels.runtime.device import dot

SLAB = tl.constexpr(schemes.SLAB)
HEADER = tl.constexpr(schemes.HEADER)
# e2m1's bits are placed in a bf16 without its exponent bias, and the scale makes up for most of it.
_BF16_BOOST = tl.constexpr(2.0 ** (126 - schemes.TOP_EXPONENT))
_BF16_REST = tl.constexpr(2.0**schemes.TOP_EXPONENT)
_WHOLE_ROW = 2**30


class PackedConstants(NamedTuple):
    """A kernel's `C.PACKED`. `packed_mainloop` also reads its BLOCK_K, EVEN_K and SWAP."""

    CODES: str
    GROUP: int
    SCALE_K: int  # weights of a row for each scale that is loaded
    VENDOR: str
    SCALES: str
    ZEROS: bool
    STRIDED: bool
    LATE_SCALES: bool
    ROUNDS_TO_BF16: bool


def packed_constants(
    packing: Packing, block_n: int, block_k: int, num_warps: int, late_scales: bool, target: Target
) -> PackedConstants:
    group = packing.scheme.group or _WHOLE_ROW
    scale_k = min(group, block_k)
    if target.vendor != "amd" and not late_scales:
        # With fewer prefetched scales than threads, Triton widens the weights in shared memory.
        scale_k = min(scale_k, max(block_n * block_k // (num_warps * target.chip.wave), 2))
    return PackedConstants(
        packing.scheme.codes, group, scale_k, target.vendor, packing.scales, packing.has_zeros,
        packing.is_strided, late_scales, target.arch.startswith("gfx95"),
    )  # fmt: skip


@triton.constexpr_function
def _stored_dtype(name):
    return tl.uint8 if name == "fp8" else getattr(tl, DTYPES[name].triton)


@triton.jit
def _opaque(bits):
    """No instruction, but LLVM cannot see through it. For AMD."""
    return tl.inline_asm_elementwise("", "=v,0", [bits], tl.uint32, True, 1)


@triton.jit
def _masked(bits, MASK: tl.constexpr, ONES: tl.constexpr, C: tl.constexpr):
    """bits & MASK | ONES in one instruction, which compilers split if both are literals."""
    if C.PACKED.VENDOR == "nvidia":
        mask, ones = tl.full(bits.shape, MASK, tl.uint32), tl.full(bits.shape, ONES, tl.uint32)
        ASSEMBLY: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
        return tl.inline_asm_elementwise(
            ASSEMBLY, "=r,r,r,r", [bits, mask, ones], tl.uint32, True, 1
        )
    elif C.PACKED.VENDOR == "amd" and ONES != 0:
        return bits & MASK | _opaque(tl.full(bits.shape, ONES, tl.uint32))
    elif (
        C.PACKED.VENDOR == "amd"
    ):  # or later shifts are folded into a multiplication, at quarter rate
        return _opaque(bits) & MASK
    else:
        return bits & MASK | ONES


@triton.jit
def _spread(words, BIT: tl.constexpr, C: tl.constexpr):
    """A copy of each word for each of its pairs, shifted so that the pair lies at BIT, 0 or 4."""
    if C.SWAP:  # a broadcast takes any layout
        words = tl.expand_dims(words, 2 if C.PACKED.STRIDED else 3)
        shift = 4 * tl.arange(0, 4).to(tl.uint32)
        shift = shift[None, None, :, None] if C.PACKED.STRIDED else shift[None, None, None, :]
        return tl.where(shift < BIT, words << BIT, words >> (tl.maximum(shift, BIT) - BIT))
    else:  # a join keeps that of the load
        evens = tl.join(words << BIT, words >> (8 - BIT))
        odds = tl.join(words >> (4 - BIT), words >> (12 - BIT))
        pairs = tl.join(evens, odds).reshape(words.shape[0], words.shape[1], 4, 4)
        return pairs.permute(0, 1, 3, 2) if C.PACKED.STRIDED else pairs


@triton.jit
def _bit_pairs(words, dtype: tl.constexpr, C: tl.constexpr):
    """Words [slabs, rows, 4] to uint32 [slabs, rows, 4, 4], each the bits of two 16-bit floats.

    An int4 code goes into the mantissa of 128 (in fp16, 64), and so is added to it. An e2m1 code
    goes into the sign, the lowest exponent bits and the first mantissa bit.
    """
    if C.PACKED.CODES == "e2m1":
        codes = _spread(words, 0, C) & 0x000F000F
        if dtype == tl.bfloat16:
            return _masked(codes << 12 | codes << 6, 0x81C081C0, 0, C)
        else:
            return _masked(codes << 12 | codes << 9, 0x8E008E00, 0, C)
    elif dtype == tl.bfloat16:
        return _masked(_spread(words, 0, C), 0x000F000F, 0x43004300, C)
    else:
        return _masked(_spread(words, 4, C), 0x00F000F0, 0x54005400, C)


@triton.jit
def _by_rows(evens, odds, dtype: tl.constexpr):
    """The bits of each pair's weights to a tile [rows, k]."""
    slabs = (
        tl.join(evens, odds).to(dtype, bitcast=True).reshape(evens.shape[0], evens.shape[1], SLAB)
    )
    return slabs.permute(1, 0, 2).reshape(slabs.shape[1], slabs.shape[0] * SLAB)


@triton.jit
def _floats(bits, dtype: tl.constexpr, C: tl.constexpr):
    if C.PACKED.VENDOR == "nvidia":  # which ptxas drops, unlike a shift
        SPLIT: tl.constexpr = "mov.b32 {$0, $1}, $2;"
        evens, odds = tl.inline_asm_elementwise(
            SPLIT, "=h,=h,r", [bits], (tl.uint16, tl.uint16), True, 1
        )
    else:
        evens, odds = bits.to(tl.uint16), (bits >> 16).to(tl.uint16)
    return _by_rows(evens, odds, dtype)


@triton.jit
def _scale_values(stored, C: tl.constexpr):
    """In float32."""
    if C.PACKED.SCALES == "fp8":
        return widen_fp8(stored, tl.float32)
    elif C.PACKED.SCALES == "u8":
        return (stored.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    else:
        return stored.to(tl.float32)


@triton.jit
def _offset_values(zeros, dtype: tl.constexpr):
    """What `_bit_pairs` would make of zero points."""
    if dtype == tl.bfloat16:
        return (zeros.to(tl.uint16) + 0x4300).to(dtype, bitcast=True)
    else:
        return ((zeros.to(tl.uint16) << 4) + 0x5400).to(dtype, bitcast=True)


@triton.jit
def _minus_offsets(values, factors, zeros, dtype: tl.constexpr):
    """values - factors * (what a zero point stands for), in float32."""
    if zeros is None:
        return values - factors * (136.0 if dtype == tl.bfloat16 else 72.0)
    else:
        return values - factors * _offset_values(zeros, dtype).to(tl.float32)


@triton.jit
def _scaled(bits, scales, zeros, dtype: tl.constexpr, C: tl.constexpr):
    """The weights [rows, k], for scales and zero points [rows, groups]."""
    ROWS: tl.constexpr = scales.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    scales = scales[:, :, None]
    if zeros is not None:
        zeros = zeros[:, :, None]
    if C.PACKED.CODES == "e2m1" and dtype == tl.bfloat16:
        scales *= _BF16_BOOST
    if dtype == tl.bfloat16 and C.PACKED.VENDOR != "nvidia":  # no bf16 arithmetic
        values = _by_rows(bits << 16, bits & 0xFFFF0000, tl.float32).reshape(
            ROWS, GROUPS, C.PACKED.SCALE_K
        )
        if C.PACKED.CODES == "e2m1":  # whose products are exact in bf16
            weights = truncate(values * scales)
        else:
            exact = _minus_offsets(values * scales, scales, zeros, dtype)
            if C.PACKED.ROUNDS_TO_BF16:
                weights = exact.to(dtype)
            else:  # half up: to even would take five instructions
                weights = truncate(exact.to(tl.uint32, bitcast=True) + 0x8000)
    else:
        values = _floats(bits, dtype, C).reshape(ROWS, GROUPS, C.PACKED.SCALE_K)
        if zeros is not None:
            values -= _offset_values(zeros, dtype)
        elif C.PACKED.CODES == "int4":
            values -= 136.0 if dtype == tl.bfloat16 else 72.0
        elif dtype == tl.float16:
            values *= 16384.0
        weights = values * scales.to(dtype)
    return weights.reshape(ROWS, C.BLOCK_K)


@triton.jit
def _load_groups(sources, first_k, mask, SPAN: tl.constexpr, C: tl.constexpr):
    """For each span of one step, the stored scales and zero points [rows, SPAN / SCALE_K]."""
    scale_ptr, zero_ptr, w_rows, rows, groups = sources
    scales, zeros = (), ()
    for span in tl.static_range(C.BLOCK_K // SPAN):
        ks = first_k + span * SPAN + tl.arange(0, SPAN // C.PACKED.SCALE_K) * C.PACKED.SCALE_K
        group = tl.minimum(ks // C.PACKED.GROUP, groups - 1).to(w_rows.dtype)
        index = w_rows[:, None] + group[None, :] * rows
        scales += (tl.load(scale_ptr + index, mask),)
        if C.PACKED.ZEROS:
            zeros += (tl.load(zero_ptr + index, mask),)
    return scales, zeros


@triton.jit
def packed_mainloop(x_ptrs, x_valid, x_k_stride, w, w_rows, rows, start, end, k, C: tl.constexpr):
    """The tile in float32, transposed under SWAP, summed from `start` to `end`.

    `w` is one packed matrix of `rows` rows, of which all `w_rows` exist. `x_ptrs` is a column.

    LATE_SCALES multiplies the codes as `_bit_pairs` leaves them, takes the zero point out by a
    second dot, and scales each group's sum: for few rows of x, that is far less arithmetic.
    """
    dtype: tl.constexpr = x_ptrs.dtype.element_ty
    SPAN: tl.constexpr = min(C.PACKED.GROUP, C.BLOCK_K) if C.PACKED.LATE_SCALES else C.BLOCK_K
    rows = tl.cast(rows, w_rows.dtype)
    slabs, groups = tl.cdiv(k, SLAB), tl.cdiv(k, C.PACKED.GROUP)
    scale_ptr = (w + HEADER + slabs * rows * 4).to(tl.pointer_type(_stored_dtype(C.PACKED.SCALES)))
    zero_ptr = (scale_ptr + groups * rows).to(tl.pointer_type(tl.uint8))
    sources = scale_ptr, zero_ptr, w_rows, rows, groups
    word_ptrs = w + HEADER + (w_rows[None, :, None] * 4 + tl.arange(0, 4)[None, None, :])

    M: tl.constexpr = x_ptrs.shape[0]
    N: tl.constexpr = w_rows.shape[0]
    acc = tl.zeros((N, M) if C.SWAP else (M, N), tl.float32)
    PREFETCH: tl.constexpr = C.PACKED.VENDOR != "amd"  # NVIDIA's pipeliner skips loads this small
    if PREFETCH:
        stored, zeros = _load_groups(sources, start, k > 0, SPAN, C)
    for first_k in range(start, end, C.BLOCK_K):
        if PREFETCH:
            prefetched = _load_groups(sources, first_k + C.BLOCK_K, None, SPAN, C)
        else:
            stored, zeros = _load_groups(sources, first_k, None, SPAN, C)
        for span in tl.static_range(C.BLOCK_K // SPAN):
            k0 = tl.multiple_of(first_k + span * SPAN, SPAN)
            slab = (k0 // SLAB + tl.arange(0, SPAN // SLAB)).to(w_rows.dtype)[:, None, None]
            ks = (k0 + tl.arange(0, SPAN)).to(w_rows.dtype)[None, :]
            if C.EVEN_K:
                words = tl.load(word_ptrs + slab * (rows * 4))
                x_tile = tl.load(x_ptrs + ks * x_k_stride, x_valid, 0.0)
            else:
                words = tl.load(word_ptrs + slab * (rows * 4), slab < slabs, 0)
                x_tile = tl.load(x_ptrs + ks * x_k_stride, x_valid & (ks < k), 0.0)
            bits = _bit_pairs(words.to(tl.uint32, bitcast=True), dtype, C)
            scales = _scale_values(stored[span], C)
            points = zeros[span] if C.PACKED.ZEROS else None
            if C.PACKED.LATE_SCALES:
                codes, ones = _floats(bits, dtype, C), tl.full((N, SPAN), 1, tl.float32)
                sums = dot(ones.to(dtype), x_tile.T, tl.zeros_like(acc))
                products = dot(codes, x_tile.T, tl.zeros_like(acc))
                acc += _minus_offsets(products, sums, points, dtype) * scales
            else:
                w_tile = _scaled(bits, scales, points, dtype, C)
                acc = dot(w_tile, x_tile.T, acc) if C.SWAP else dot(x_tile, w_tile.T, acc)
        if PREFETCH:
            stored, zeros = prefetched
    factor = tl.load(w).to(tl.float32, bitcast=True)
    if C.PACKED.CODES == "e2m1" and dtype == tl.bfloat16:
        factor *= _BF16_REST
    return acc * factor
