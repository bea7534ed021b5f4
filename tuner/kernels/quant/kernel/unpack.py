"""From packed words to 16-bit floats, in registers. `packing.Packing` describes the words.

Pairs of weights are [slabs, rows, 4, 4], in the order of k. Triton carries a dot operand's layout
back through all of this, so that each thread unpacks just the weights that it multiplies. But it
gives up at a range or a splat between the dot and the join in `_by_rows`, so that join comes last.
"""
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tuner.kernels.quant import packing as layout
from tuner.kernels.quant.kernel.fp8 import truncate, widen_fp8

SLAB = tl.constexpr(layout.SLAB)
# Codes are placed in a bf16 without its exponent bias, and the scale makes up for most of that.
_BOOST = tl.constexpr(126 - layout.TOP_EXPONENT)
_E2M1_REST = tl.constexpr(2.0**layout.TOP_EXPONENT)
_INT4_REST = tl.constexpr(2.0 ** (layout.TOP_EXPONENT + 7))


@triton.jit
def _opaque(bits):
    """No instruction, but LLVM cannot see through it. For AMD."""
    return tl.inline_asm_elementwise("", "=v,0", [bits], tl.uint32, True, 1)


@triton.jit
def _masked(bits, MASK: tl.constexpr, ONES: tl.constexpr, C: tl.constexpr):
    """bits & MASK | ONES in one instruction, which compilers split if both are literals."""
    if C.PACKED.VENDOR == "nvidia":
        mask, ones = tl.cast(MASK, tl.uint32), tl.cast(ONES, tl.uint32)
        ASSEMBLY: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
        return tl.inline_asm_elementwise(
            ASSEMBLY, "=r,r,r,r", [bits, mask, ones], tl.uint32, True, 1
        )
    elif C.PACKED.VENDOR == "amd" and ONES != 0:
        return bits & MASK | _opaque(tl.full(bits.shape, ONES, tl.uint32))
    elif C.PACKED.VENDOR == "amd":  # or later shifts become a multiplication, at quarter rate
        return _opaque(bits) & MASK
    else:
        return bits & MASK | ONES


@triton.jit
def _pair_index(C: tl.constexpr):
    """Of each pair, within its word."""
    index = tl.arange(0, 4).to(tl.uint32)
    major, minor = index[None, None, :, None], index[None, None, None, :]
    return major // C.PACKED.RUN * C.PACKED.RUN + minor % C.PACKED.RUN


@triton.jit
def _copies(words, C: tl.constexpr):
    """Words [slabs, rows, 4], once for each of their pairs."""
    RUN: tl.constexpr = C.PACKED.RUN
    if C.SWAP:  # a broadcast takes any layout
        copies = words[:, :, None, :, None].broadcast_to(
            words.shape[0], words.shape[1], 4 // RUN, 4, RUN
        )
    else:  # a join keeps that of the load
        twice = tl.join(words, words)
        copies = tl.join(twice, twice).reshape(words.shape[0], words.shape[1], 4, 4 // RUN, RUN)
        copies = copies.permute(0, 1, 3, 2, 4)
    return copies.reshape(words.shape[0], words.shape[1], 4, 4)


@triton.jit
def _spread(words, pair, bit):
    """Each pair of int4 codes, shifted to `bit` of either half."""
    start = 4 * pair
    middle = tl.maximum(start, bit)
    return words << (middle - start) >> (middle - bit)


@triton.jit
def _e2m1_pairs(words, pair, dtype: tl.constexpr, C: tl.constexpr):
    """A code goes into the sign, the lowest exponent bits and the first mantissa bit."""
    if C.PACKED.BYTES:  # off the chip that they were packed for
        codes = words >> 8 * pair & 0x0F | (words >> 8 * pair & 0xF0) << 12
        pairs = (codes << 12 | codes << 6) & 0x81C081C0
    else:  # see E2M1_BITS
        left = tl.where(pair < 2, 6 * pair, 80 - 26 * pair)  # 0, 6, 28 and 2
        turned = words << left | tl.where(pair == 2, words >> 4, 0)
        pairs = tl.where(
            pair < 3, turned & 0x81C081C0, turned & 0x80C080C0 | words >> 6 & 0x01000100
        )
    if dtype == tl.bfloat16:
        return _opaque(pairs) if C.PACKED.VENDOR == "amd" else pairs
    else:
        return _masked(pairs | pairs << 3, 0x8E008E00, 0, C)


@triton.jit
def _offset_pairs(words, pair, dtype: tl.constexpr, C: tl.constexpr):
    """An int4 code goes into the mantissa of 128 (in fp16, 64), and so is added to it."""
    if dtype == tl.bfloat16:
        return _masked(_spread(words, pair, 0), 0x000F000F, 0x43004300, C)
    else:
        return _masked(_spread(words, pair, 4), 0x00F000F0, 0x54005400, C)


@triton.jit
def _from_bits(bits, dtype: tl.constexpr):
    return bits.to(tl.uint16).to(dtype, bitcast=True)


@triton.jit
def halves(pairs, dtype: tl.constexpr, C: tl.constexpr):
    """The even and the odd weights. In float32, `pairs` are taken for bf16."""
    if dtype == tl.float32:
        return (pairs << 16).to(dtype, bitcast=True), (pairs & 0xFFFF0000).to(dtype, bitcast=True)
    elif C.PACKED.VENDOR == "nvidia":  # which ptxas drops, unlike a shift
        SPLIT: tl.constexpr = "mov.b32 {$0, $1}, $2;"
        evens, odds = tl.inline_asm_elementwise(
            SPLIT, "=h,=h,r", [pairs], (tl.uint16, tl.uint16), True, 1
        )
        return _from_bits(evens, dtype), _from_bits(odds, dtype)
    else:
        return _from_bits(pairs, dtype), _from_bits(pairs >> 16, dtype)


@triton.jit
def _by_rows(evens, odds):
    """To a tile [rows, k]."""
    slabs = tl.join(evens, odds).reshape(evens.shape[0], evens.shape[1], SLAB)
    return slabs.permute(1, 0, 2).reshape(slabs.shape[1], slabs.shape[0] * SLAB)


@triton.jit
def _for_pairs(values, SLABS: tl.constexpr):
    """Values [groups, rows] in a shape that broadcasts to the pairs'."""
    GROUPS: tl.constexpr = values.shape[0]
    ROWS: tl.constexpr = values.shape[1]
    if GROUPS > SLABS:
        values = values.reshape(SLABS, 2, ROWS).permute(0, 2, 1)[:, :, :, None]
        return values.broadcast_to(SLABS, ROWS, 2, 2).reshape(SLABS, ROWS, 4, 1)
    else:
        values = values[:, None, :].broadcast_to(GROUPS, SLABS // GROUPS, ROWS)
        return values.reshape(SLABS, ROWS, 1, 1)


@triton.jit
def scale_values(bits, dtype: tl.constexpr, POWER: tl.constexpr, C: tl.constexpr):
    """Stored scales in `dtype`, times 2^POWER."""
    if C.PACKED.SCALES == "u8" and dtype == tl.bfloat16:
        return _from_bits((bits + POWER) << 7, dtype)
    elif C.PACKED.SCALES == "u8":
        return ((bits + POWER) << 23).to(tl.float32, bitcast=True).to(dtype)
    elif C.PACKED.SCALES == "fp8":
        return widen_fp8(bits.to(tl.uint8), dtype) * 2.0**POWER
    elif C.PACKED.SCALES == "fp32":
        return bits.to(tl.float32, bitcast=True).to(dtype) * 2.0**POWER
    else:
        STORED: tl.constexpr = tl.bfloat16 if C.PACKED.SCALES == "bf16" else tl.float16
        return _from_bits(bits, STORED).to(dtype) * 2.0**POWER


@triton.jit
def _boosted_bytes(words, C: tl.constexpr):
    """The second and the fourth byte of each word, as a pair of bf16. For NVIDIA."""
    if C.PACKED.SCALES == "u8":
        return (words >> 1 & 0x7F807F80) + _BOOST * 0x00800080
    else:  # in a bf16's places, e4m3's bits are 2^120 too small
        small = words >> 4 & 0x07F007F0 | words & 0x80008000
        ASSEMBLY: tl.constexpr = "mul.bf16x2 $0, $1, $2; mul.bf16x2 $0, $0, $3;"
        bias = tl.cast((127 + 120) * 0x00800080, tl.uint32)
        boost = tl.cast((127 + _BOOST) * 0x00800080, tl.uint32)
        return tl.inline_asm_elementwise(
            ASSEMBLY, "=&r,r,r,r", [small, bias, boost], tl.uint32, True, 1
        )


@triton.jit
def boosted_scales(words, C: tl.constexpr):
    """A word's four scales as `widen` would convert them to bf16, but two at a time."""
    first, third = halves(_boosted_bytes(words << 8, C), tl.bfloat16, C)
    second, fourth = halves(_boosted_bytes(words, C), tl.bfloat16, C)
    return first, second, third, fourth


@triton.jit
def offsets(zeros, dtype: tl.constexpr):
    """What `offset_codes` would make of zero points."""
    if zeros is None:
        return 136.0 if dtype == tl.bfloat16 else 72.0
    elif dtype == tl.bfloat16:
        return _from_bits(zeros + 0x4300, dtype)
    else:
        return _from_bits((zeros << 4) + 0x5400, dtype)


@triton.jit
def offset_codes(words, dtype: tl.constexpr, C: tl.constexpr):
    """int4 codes [rows, k], each plus 128 (in fp16, 64)."""
    evens, odds = halves(_offset_pairs(_copies(words, C), _pair_index(C), dtype, C), dtype, C)
    return _by_rows(evens, odds)


@triton.jit
def _fp16_weights(words, pair, scales, zeros, C: tl.constexpr):
    scales = scale_values(scales, tl.float16, 0, C)
    if C.PACKED.CODES == "e2m1":
        evens, odds = halves(_e2m1_pairs(words, pair, tl.float16, C), tl.float16, C)
        return evens * 16384.0 * scales, odds * 16384.0 * scales
    else:
        evens, odds = halves(_offset_pairs(words, pair, tl.float16, C), tl.float16, C)
        offset = tl.cast(offsets(zeros, tl.float16), tl.float16)
        return (evens - offset) * scales, (odds - offset) * scales


@triton.jit
def _to_bf16(values, C: tl.constexpr):
    if values.dtype == tl.bfloat16:
        return values
    elif C.PACKED.CODES == "e2m1":  # whose products are exact in bf16
        return truncate(values)
    elif C.PACKED.ROUNDS_TO_BF16:
        return values.to(tl.bfloat16)
    else:  # half up: to even would take five instructions
        return truncate(values.to(tl.uint32, bitcast=True) + 0x8000)


@triton.jit
def _bf16_weights(words, pair, scales, zeros, C: tl.constexpr):
    """A bare int4 code is a subnormal bf16, so one multiply-add makes a weight, rounded once."""
    MATH: tl.constexpr = tl.bfloat16 if C.PACKED.BF16_MATH else tl.float32
    steps = scales if scales.dtype == MATH else scale_values(scales, MATH, _BOOST, C)
    if C.PACKED.CODES == "e2m1":
        evens, odds = halves(_e2m1_pairs(words, pair, tl.bfloat16, C), MATH, C)
        evens, odds = evens * steps, odds * steps
    else:
        bit = pair % 2 * 4  # odd pairs count sixteenfold, which saves their shifts
        codes = _spread(words, pair, bit) & (0x000F000F << bit)
        evens, odds = halves(codes, MATH, C)
        steps = tl.where(bit == 0, steps, scale_values(scales, MATH, _BOOST - 4, C))
        if zeros is not None and C.PACKED.BF16_MATH:  # zero * scale is not exact in bf16
            points = _from_bits(zeros << bit, MATH)
            evens, odds = (evens - points) * steps, (odds - points) * steps
        else:
            # Triton would cut a bf16 literal to six decimal places.
            unit = tl.cast(-8 / _INT4_REST, tl.float32).to(MATH)
            lowest = scale_values(scales, MATH, 0, C) * unit
            if zeros is not None:
                lowest *= zeros.to(MATH) * 0.125
            steps, lowest = steps.broadcast_to(codes.shape), lowest.broadcast_to(codes.shape)
            evens, odds = tl.fma(evens, steps, lowest), tl.fma(odds, steps, lowest)
    return _to_bf16(evens, C), _to_bf16(odds, C)


@triton.jit
def widen(words, pair, scales, zeros, dtype: tl.constexpr, C: tl.constexpr):
    """The even and the odd weight of each word's `pair`, over `shortfall`. It is elementwise."""
    if dtype == tl.bfloat16:
        return _bf16_weights(words, pair, scales, zeros, C)
    else:
        return _fp16_weights(words, pair, scales, zeros, C)


@triton.jit
def scaled_weights(words, scales, zeros, dtype: tl.constexpr, C: tl.constexpr):
    """The weights [rows, k] over `shortfall`, for the bits of scales and zeros [groups, rows]."""
    scales = _for_pairs(scales, words.shape[0])
    if zeros is not None:
        zeros = _for_pairs(zeros, words.shape[0])
    evens, odds = widen(_copies(words, C), _pair_index(C), scales, zeros, dtype, C)
    return _by_rows(evens, odds)


@triton.constexpr_function
def shortfall(dtype, codes):
    """The power of two that `widen` leaves to the sum."""
    return 1.0 if dtype == tl.float16 else (_E2M1_REST if codes == "e2m1" else _INT4_REST).value


@triton.jit
def factor_of(header, dtype: tl.constexpr, C: tl.constexpr):
    """What sums of widened weights lack, from the first word of their matrix."""
    return header.to(tl.float32, bitcast=True) * shortfall(dtype, C.PACKED.CODES)
