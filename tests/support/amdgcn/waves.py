"""The registers of all resident waves, and functions that read and write one operand.

A value is an array [wave, lane] over the selected waves. An SGPR's has one lane, and a constant's
one wave too, so they broadcast. A value that was read may be a view of its register.
"""

import numpy as np

from support.amdgcn.decode import EXEC, SGPR_COUNT, Operand
from support.amdgcn.faults import UnknownInstruction
from support.amdgcn.formats import F16, F32, F64, U8, U16, U32, U64, UNSIGNED, bits_of, sign_extend

# NaN as fp32, fp16, bf16 and OCP fp8; as an offset, it lies outside of every allocation.
POISON = 0x7FFF7FFF

# SDWA's selections, as first bit and width.
FIELDS = {
    "BYTE_0": (0, 8), "BYTE_1": (8, 8), "BYTE_2": (16, 8), "BYTE_3": (24, 8),
    "WORD_0": (0, 16), "WORD_1": (16, 16),
}  # fmt: skip


class Waves:
    """Steps act on the waves in `rows`, and in those on the lanes in `lanes`, which is EXEC."""

    def __init__(self, wave_size, vgpr_count, workgroups, memory):
        """`workgroups` says which of the resident workgroups each wave belongs to."""
        count = len(workgroups)
        self.size, self.workgroups, self.memory = wave_size, workgroups, memory
        self.ids = np.arange(count)
        self.v = np.full((vgpr_count, count, wave_size), POISON, U32)
        self.s = np.full((SGPR_COUNT, count, 1), POISON, U32)
        self.scc = np.zeros((count, 1), bool)
        self.saturates = np.zeros((count, 1), bool)  # MODE.FP16_OVFL
        self.s[EXEC], self.s[EXEC + 1] = 0xFFFFFFFF, 0xFFFFFFFF * (wave_size == 64)
        self._read_exec = mask_reader(exec_operand(wave_size), wave_size)
        self.select(self.ids)

    def select(self, ids):
        """A slice spares every operand a copy."""
        first, last = int(ids[0]), int(ids[-1])
        self.rows = slice(first, last + 1) if last - first + 1 == len(ids) else ids
        self.refresh_lanes()

    def refresh_lanes(self):
        self.lanes = self._read_exec(self)
        self.has_all_lanes = bool(self.lanes.all())

    def set_vgpr(self, number, bits, lanes=None):
        """In `lanes`, or else in those of EXEC. `number` may be a slice."""
        if lanes is not None or not self.has_all_lanes:
            bits = np.where(self.lanes if lanes is None else lanes, bits, self.v[number, self.rows])
        self.v[number, self.rows] = bits


def exec_operand(wave_size):
    return Operand("s", EXEC, wave_size // 32)


def reader(operand, dtype, field=None):
    """`field` is a key of FIELDS, if only that part of the register is meant."""
    size = np.dtype(dtype).itemsize
    read = _bits_reader(operand, dtype, "WORD_1" if operand.half else field)
    if operand.is_absolute or operand.is_negated:
        sign = 1 << 8 * size - 1
        kept, flipped = sign - 1 if operand.is_absolute else 2 * sign - 1, sign * operand.is_negated
        return lambda waves: (read(waves) & kept ^ flipped).view(dtype)
    return read if dtype is UNSIGNED[size] else lambda waves: read(waves).view(dtype)


def _bits_reader(operand, dtype, field):
    unsigned = UNSIGNED[np.dtype(dtype).itemsize]
    if operand.kind == "symbol":
        raise UnknownInstruction(f"the operand {operand.value}")
    if operand.kind in ("constant", "off"):
        bits = _constant_bits(operand.value, dtype)
        if field not in FIELDS:
            return _always(bits.astype(unsigned))
        read = _always(bits.astype(U32))
    elif unsigned is U64:
        low, high = (_register_reader(operand.dword(index)) for index in (0, 1))
        return lambda waves: low(waves) | high(waves).astype(U64) << 32
    else:
        read = _register_reader(operand)
    if field not in FIELDS:
        return read if unsigned is U32 else lambda waves: read(waves).astype(U16)
    first, width = FIELDS[field]
    if operand.is_sign_extended:
        return lambda waves: sign_extend(read(waves) >> first, width).astype(unsigned)
    return lambda waves: (read(waves) >> first & (1 << width) - 1).astype(unsigned)


def _always(value):
    return lambda waves: value


def _register_reader(operand):
    number = operand.value
    if operand.kind == "v":
        return lambda waves: waves.v[number, waves.rows]
    return lambda waves: waves.s[number, waves.rows]


def _constant_bits(value, dtype):
    if type(value) is int:
        return np.array([[value % 2**64]], U64)
    kind = F16 if dtype is F16 else F64 if np.dtype(dtype).itemsize == 8 else F32
    return bits_of(np.array([[value]], kind))


def writer(operand):
    """Writes a 32- or 64-bit value: to a VGPR in the active lanes, or in those that it is given."""
    number = operand.value
    if operand.kind == "off":
        return lambda waves, value: None
    if operand.kind not in ("v", "s"):
        raise UnknownInstruction(f"the destination {operand.value}")
    if operand.count == 2:
        low, high = (writer(operand.dword(index)) for index in (0, 1))

        def write_pair(waves, value):
            low(waves, value.astype(U32))
            high(waves, (value >> 32).astype(U32))

        return write_pair
    if operand.kind == "v":
        return lambda waves, value, lanes=None: waves.set_vgpr(number, value.view(U32), lanes)

    def write_sgpr(waves, value):
        waves.s[number, waves.rows] = bits_of(value)
        if number >= EXEC:
            waves.refresh_lanes()

    return write_sgpr


def field_writer(operand, field, keeps_rest):
    """Writes the low bits of a value to one of FIELDS. The rest is kept, or else zeroed."""
    first, width = FIELDS[field]
    mask, read, write = (1 << width) - 1 << first, _register_reader(operand), writer(operand)

    def write_field(waves, value, *lanes):
        bits = bits_of(value).astype(U32) << first & mask
        write(waves, bits | read(waves) & (0xFFFFFFFF ^ mask) if keeps_rest else bits, *lanes)

    return write_field


def mask_reader(operand, wave_size):
    """Reads SGPRs as one bool for each lane."""
    read = reader(operand, UNSIGNED[wave_size // 8])
    return lambda waves: np.unpackbits(read(waves).view(U8), axis=1, bitorder="little").view(bool)


def mask_writer(operand, wave_size):
    """Inactive lanes get 0."""
    write, dtype = writer(operand), UNSIGNED[wave_size // 8]

    def write_mask(waves, mask):
        write(waves, np.packbits(mask & waves.lanes, axis=1, bitorder="little").view(dtype))

    return write_mask


def read_bytes(waves, operand):
    """VGPRs as [wave, lane, byte]."""
    registers = waves.v[operand.value : operand.value + operand.count, waves.rows]
    return registers.transpose(1, 2, 0).copy().view(U8)
