"""What each VALU operation computes, as tables. The scalar unit shares its float arithmetic.

A function gets numpy arrays of the sources' types, and its result is cast to the result's type.
"""

import operator as op
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np

from support.amdgcn.formats import (
    F16,
    F32,
    F64,
    I32,
    I64,
    TYPES,
    U16,
    U32,
    U64,
    from_bf16,
    pack_halves,
    sign_extend,
    to_bf16,
)


class Semantics(NamedTuple):
    result: type
    sources: list[type]
    function: Callable


def table(prefix, groups):
    """From {"result <- source ...": {"names": function}}, where names are split at spaces."""
    entries = {}
    for signature, functions in groups.items():
        result, *sources = (TYPES[word] for word in signature.split() if word != "<-")
        for names, function in functions.items():
            entries |= {prefix + n: Semantics(result, sources, function) for n in names.split()}
    return entries


def fma(a, b, c):
    return a.astype(F64) * b + c


def _of_all(function):
    return lambda *values: reduce(function, values)


def _median(a, b, c):
    """With a NaN among them, the least of the others."""
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(middle == middle, middle, np.fmin(np.fmin(a, b), c))


def _to_integer(dtype):
    limits = np.iinfo(dtype)
    return lambda a: np.nan_to_num(a.astype(F64)).clip(limits.min, limits.max)


def _u24(a):
    return a.astype(I64) & 0xFFFFFF


def _i24(a):
    return sign_extend(a, 24)


def population(a):
    return sum(a >> bit & 1 for bit in range(8 * a.itemsize))


def reverse_bits(a):
    return sum((a >> bit & 1) << 31 - bit for bit in range(32))


def leading_zeros(a):
    return np.where(a == 0, -1, 32 - np.frexp(a.astype(F64))[1])


def trailing_zeros(a):
    return np.frexp((a & ~a + 1).astype(F64))[1] - 1


def _permute_bytes(high, low, selectors):
    """Selectors 0 to 7 pick a byte, 8 to 11 the sign of a 16-bit half, 12 is 0x00 and more 0xFF."""
    both, result = high.astype(U64) << 32 | low, 0
    for shift in (0, 8, 16, 24):
        selector = selectors >> shift & 0xFF
        byte = both >> 8 * (selector & 7) & 0xFF
        if (selector > 7).any():
            sign = both >> 16 * (selector & 3) + 15 & 1
            byte = np.where(selector < 8, byte, 0xFF * np.where(selector < 12, sign, selector > 12))
        result = result | byte << shift
    return result


def truth_table(table, *sources):
    """Bit 4a + 2b + c of `table` is the result for the bits a, b and c."""
    result = sources[0] & 0
    for row in (row for row in range(8) if table >> row & 1):
        terms = (x if row & bit else ~x for x, bit in zip(sources, (4, 2, 1), strict=True))
        result = result | reduce(op.and_, terms)
    return result


def _dot2(widen):
    return lambda a, b, c: widen(a).astype(F64) * widen(b) + widen(a >> 16) * widen(b >> 16) + c


def _from_f16(bits):
    return bits.astype(U16).view(F16).astype(F32)


def _to_f16_toward_zero(a):
    nearest = a.astype(F16)
    return np.where(abs(nearest) > abs(a), np.nextafter(nearest, F16(0)), nearest)


def _float_arithmetic(t):
    return {
        f"{t} <- {t} {t} {t}": {
            f"add_{t}": op.add,
            f"sub_{t}": op.sub,
            f"subrev_{t}": lambda a, b: b - a,
            f"mul_{t}": op.mul,
            f"fma_{t} fmac_{t} fmaak_{t} fmamk_{t}": fma,
            f"max_{t} max3_{t}": _of_all(np.fmax),
            f"min_{t} min3_{t}": _of_all(np.fmin),
            f"maximum_{t} maximum3_{t}": _of_all(np.maximum),
            f"minimum_{t} minimum3_{t}": _of_all(np.minimum),
            f"maxmin_{t}": lambda a, b, c: np.fmin(np.fmax(a, b), c),
            f"minmax_{t}": lambda a, b, c: np.fmax(np.fmin(a, b), c),
            f"med3_{t}": _median,
        },
        f"{t} <- {t}": {
            f"exp_{t}": np.exp2,
            f"log_{t}": np.log2,
            f"sqrt_{t}": np.sqrt,
            f"rsq_{t}": lambda a: 1 / np.sqrt(a),
            f"rcp_{t} rcp_iflag_{t}": np.reciprocal,
            f"trunc_{t}": np.trunc,
            f"floor_{t}": np.floor,
            f"ceil_{t}": np.ceil,
            f"rndne_{t}": np.rint,
        },
    }


def _integer_arithmetic(t):
    return {
        f"{t} <- {t} {t} {t}": {
            f"add_{t} add3_{t}": _of_all(op.add),
            f"sub_{t}": op.sub,
            f"subrev_{t}": lambda a, b: b - a,
            f"mul_lo_{t}": op.mul,
            f"mad_{t} mad_legacy_{t}": lambda a, b, c: a * b + c,
            f"max_{t} max3_{t}": _of_all(np.maximum),
            f"min_{t} min3_{t}": _of_all(np.minimum),
            f"maxmin_{t}": lambda a, b, c: np.minimum(np.maximum(a, b), c),
            f"minmax_{t}": lambda a, b, c: np.maximum(np.minimum(a, b), c),
            f"med3_{t}": _median,
        }
    }


def _bitwise(n):
    return {
        f"u{n} <- u{n} u{n} u{n}": {
            f"mov_b{n}": op.pos,
            f"not_b{n}": op.invert,
            f"and_b{n}": op.and_,
            f"or_b{n} or3_b{n}": _of_all(op.or_),
            f"xor_b{n} xor3_b{n}": _of_all(op.xor),
            f"xnor_b{n}": lambda a, b: ~(a ^ b),
            f"bitop3_b{n}": truth_table,
        },
        f"u{n} <- u16 u{n}": {
            f"lshlrev_b{n}": lambda shift, a: a << (shift & n - 1),
            f"lshrrev_b{n}": lambda shift, a: a >> (shift & n - 1),
        },
        f"i{n} <- i16 i{n}": {f"ashrrev_i{n}": lambda shift, a: a >> (shift & n - 1)},
    }


_OTHERS = {
    "u32 <- u32 u32 u32": {
        "accvgpr_read_b32 accvgpr_write_b32 accvgpr_mov_b32": op.pos,
        "and_or_b32": lambda a, b, c: a & b | c,
        "xad_u32": lambda a, b, c: (a ^ b) + c,
        "lshl_or_b32": lambda a, shift, c: a << (shift & 31) | c,
        "lshl_add_u32": lambda a, shift, c: (a << (shift & 31)) + c,
        "add_lshl_u32": lambda a, b, shift: a + b << (shift & 31),
        "bfi_b32": lambda mask, a, b: mask & a | ~mask & b,
        "bfm_b32": lambda width, first: (1 << (width & 31)) - 1 << (first & 31),
        "bfe_u32": lambda a, first, width: a >> (first & 31) & (1 << (width & 31)) - 1,
        "alignbit_b32": lambda a, b, shift: (a.astype(U64) << 32 | b) >> (shift & 31),
        "perm_b32": _permute_bytes,
        "bfrev_b32": reverse_bits,
        "bcnt_u32_b32": lambda a, b: population(a) + b,
        "ffbh_u32 clz_i32_u32": leading_zeros,
        "ffbl_b32 ctz_i32_b32": trailing_zeros,
        "mul_hi_u32": lambda a, b: a.astype(U64) * b >> 32,
        "mul_u32_u24": lambda a, b: _u24(a) * _u24(b),
        "mul_i32_i24": lambda a, b: _i24(a) * _i24(b),
        "mul_hi_u32_u24": lambda a, b: _u24(a) * _u24(b) >> 32,
        "mul_hi_i32_i24": lambda a, b: _i24(a) * _i24(b) >> 32,
        "mad_u32_u24": lambda a, b, c: _u24(a) * _u24(b) + c,
        "mad_i32_i24": lambda a, b, c: _i24(a) * _i24(b) + c,
    },
    "i32 <- i32 i32 i32": {
        "bfe_i32": lambda a, first, width: sign_extend(a >> (first & 31), width & 31),
        "mul_hi_i32": lambda a, b: a.astype(I64) * b >> 32,
    },
    "u32 <- u16 u16 u32": {"mad_u32_u16": lambda a, b, c: a.astype(U32) * b + c},
    "i32 <- i16 i16 i32": {"mad_i32_i16": lambda a, b, c: a.astype(I32) * b + c},
    "u64 <- u64 u32 u64": {"lshl_add_u64": lambda a, shift, c: (a << (shift & 7)) + c},
    "f32 <- f32 i32": {"ldexp_f32": np.ldexp},
    # Division: div_scale, Newton steps, div_fmas, div_fixup. Together they give IEEE's quotient.
    "f32 <- f32 f32 f32": {"div_fmas_f32": fma, "div_fixup_f32": lambda _, b, a: a / b},
    "f32 <- u32 u32 f32": {
        "dot2_f32_f16 dot2c_f32_f16 dot2acc_f32_f16": _dot2(_from_f16),
        "dot2_f32_bf16 dot2c_f32_bf16": _dot2(from_bf16),
    },
    "f32 <- u32": {
        "cvt_f32_u32": op.pos,
        "cvt_f32_bf16": from_bf16,
        **{f"cvt_f32_ubyte{i}": lambda a, i=i: a >> 8 * i & 0xFF for i in range(4)},
    },
    "f32 <- i32": {"cvt_f32_i32": op.pos},
    "f32 <- f16": {"cvt_f32_f16": op.pos},
    "f16 <- f32": {"cvt_f16_f32": op.pos},
    "f16 <- u16": {"cvt_f16_u16": op.pos},
    "f16 <- i16": {"cvt_f16_i16": op.pos},
    "i32 <- f32": {"cvt_i32_f32": _to_integer(I32)},
    "u32 <- f32 f32": {
        "cvt_u32_f32": _to_integer(U32),
        "cvt_pk_bf16_f32": lambda a, b: pack_halves(to_bf16(a), to_bf16(b)),
        "cvt_pk_f16_f32": lambda a, b: pack_halves(a.astype(F16), b.astype(F16)),
        "cvt_pkrtz_f16_f32 cvt_pk_rtz_f16_f32": lambda *ab: pack_halves(
            *map(_to_f16_toward_zero, ab)
        ),
    },
    "u32 <- f16 f16": {"pack_b32_f16": pack_halves},
}

SEMANTICS = {
    name: semantics
    for groups in (
        *map(_float_arithmetic, ("f16", "f32")),
        *map(_integer_arithmetic, ("u16", "i16", "u32", "i32")),
        *map(_bitwise, (16, 32, 64)),
        _OTHERS,
    )
    for name, semantics in table("v_", groups).items()
}
ACCUMULATING = ("fmac", "dot2c", "dot2acc")  # their destination is also their last source


def is_class(a, classes):
    """The bits of `classes`: two NaNs, then from -inf through normal, denormal and 0 to +inf."""
    rank = (a != 0).astype(U32) + (abs(a) >= np.finfo(a.dtype).tiny) + np.isinf(a)
    bit = np.where(np.isnan(a), 1, np.where(np.signbit(a), 5 - rank, 6 + rank))
    return classes >> bit & 1 == 1


RELATIONS = {
    "eq": op.eq, "ne": op.ne, "lt": op.lt, "le": op.le, "gt": op.gt, "ge": op.ge,
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
}  # fmt: skip
RELATIONS |= {
    f"n{name}": lambda a, b, holds=RELATIONS[name]: ~holds(a, b)
    for name in ("eq", "lt", "le", "gt", "ge", "lg")
}
