"""Number formats: numpy's under the ISA's names, and the floats that numpy lacks."""

import numpy as np

U8, U16, U32, U64 = np.uint8, np.uint16, np.uint32, np.uint64
I16, I32, I64 = np.int16, np.int32, np.int64
F16, F32, F64 = np.float16, np.float32, np.float64

TYPES = {
    "u16": U16, "u32": U32, "u64": U64, "i16": I16, "i32": I32, "i64": I64, "f16": F16, "f32": F32,
}  # fmt: skip
UNSIGNED = {1: U8, 2: U16, 4: U32, 8: U64}  # by size
E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(F32).ravel()  # by code


def bits_of(values):
    return values.view(UNSIGNED[values.itemsize])


def sign_extend(values, width):
    """The low `width` bits, as int64."""
    sign = np.left_shift(1, width, dtype=I64) >> 1
    return (values.astype(I64) & 2 * sign - 1 ^ sign) - sign


def pack_halves(low, high):
    return bits_of(low).astype(U32) | bits_of(high).astype(U32) << 16


def from_bf16(bits):
    """From the low 16 bits."""
    return (bits.astype(U32) << 16).view(F32)


def to_bf16(values):
    """Rounds to nearest even."""
    bits = values.view(U32)
    return np.where(np.isnan(values), 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(U16)


class Fp8:
    """e4m3. The FNUZ flavour has a bias of 8, and its one NaN in place of negative zero."""

    def __init__(self, *, is_fnuz):
        exponent, mantissa = np.divmod(np.arange(129), 8)
        # The last lies past the format's end. What rounds to it has overflowed.
        steps = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10 - is_fnuz)
        self._is_fnuz, self._midpoints = is_fnuz, (steps[:-1] + steps[1:]) / 2
        self._max_code, self._nan_code = (0x7F, 0x80) if is_fnuz else (0x7E, 0x7F)
        self._values = np.concatenate([steps[:-1], -steps[:-1]]).astype(F32)
        self._values[[self._nan_code, self._nan_code | 0x80]] = np.nan

    def decode(self, codes):
        return self._values.take(codes)

    def encode(self, values, saturates):
        """Rounds to nearest even."""
        down, up = (self._midpoints.searchsorted(abs(values), side) for side in ("left", "right"))
        codes = np.where(down % 2, up, down)
        codes = np.where(saturates & np.isfinite(values), np.minimum(codes, self._max_code), codes)
        is_negative = np.signbit(values) & ((codes > 0) | (not self._is_fnuz))
        signed = codes | is_negative * 0x80
        return np.where(codes > self._max_code, self._nan_code, signed).astype(U8)


_FNUZ, _OCP = Fp8(is_fnuz=True), Fp8(is_fnuz=False)


def fp8_of(arch):
    return _FNUZ if arch == "gfx942" else _OCP
