"""Instructions that move values between the lanes of a wave. A row is 16 lanes."""

import re
from functools import partial

import numpy as np

from support.amdgcn.arithmetic import population
from support.amdgcn.faults import UnknownInstruction
from support.amdgcn.formats import I64, U32, U64
from support.amdgcn.waves import reader, writer

# The lane that each lane reads, or -1 for none.
_DPP_SOURCES = {
    "quad_perm": lambda lane, order: lane & ~3 | np.array(order)[lane & 3],
    "row_shl": lambda lane, n: np.where(lane % 16 + n < 16, lane + n, -1),
    "row_shr": lambda lane, n: np.where(lane % 16 >= n, lane - n, -1),
    "row_ror": lambda lane, n: lane & ~15 | lane - n & 15,
    "row_mirror": lambda lane, _: lane ^ 15,
    "row_half_mirror": lambda lane, _: lane ^ 7,
    "row_xmask": lambda lane, mask: lane ^ mask,
    "row_share": lambda lane, n: lane & ~15 | n,
    "row_newbcast": lambda lane, n: lane & ~15 | n,
    "row_bcast": lambda lane, n: (lane & ~15) - 1 if n == 15 else np.where(lane > n, n, -1),
}
DPP_MODIFIERS = (*_DPP_SOURCES, "row_mask", "bank_mask", "bound_ctrl")

_SWIZZLES = {
    "SWAP": lambda lane, size: lane ^ size,
    "REVERSE": lambda lane, size: lane ^ size - 1,
    "BROADCAST": lambda lane, size, source: lane & -size | source,
    "QUAD_PERM": lambda lane, *order: _DPP_SOURCES["quad_perm"](lane, order),
}


def with_dpp(modifiers, wave_size, read, write):
    """The reader of the first source and the writer, under data-parallel primitives.

    A lane whose source is missing or inactive reads 0 with bound_ctrl, and else is not written.
    """
    lane = np.arange(wave_size)
    (pattern,) = modifiers.keys() & _DPP_SOURCES.keys()
    source = _DPP_SOURCES[pattern](lane, modifiers[pattern])
    enabled = modifiers["row_mask"] >> lane // 16 & modifiers["bank_mask"] >> lane // 4 % 4 & 1 == 1

    def has_source(waves):
        return waves.lanes[:, source] & (source >= 0)

    def read_moved(waves):
        return np.where(has_source(waves), read(waves)[:, source], 0)

    def write_enabled(waves, value):
        written = waves.lanes & enabled
        write(waves, value, written if "bound_ctrl" in modifiers else written & has_source(waves))

    return read_moved, write_enabled


def _gather(values, sources):
    return np.take_along_axis(values, sources.astype(I64) % values.shape[1], axis=1)


def _from_active(waves, values, sources):
    return _gather(np.where(waves.lanes, values, 0), sources)


def _lanes_below(first):
    def count(waves, mask, addend):
        below = (1 << (np.arange(waves.size) - first).clip(0, 32)) - 1
        return population(mask & below.astype(U32)) + addend

    return count


def _plain(function, instruction, kernel):
    """`function` takes the waves and each source."""
    instruction.allow()
    destination, *sources = instruction.operands
    readers, write = [reader(source, U32) for source in sources], writer(destination)
    return lambda waves: write(waves, function(waves, *[read(waves) for read in readers]))


def _write_lane(instruction, kernel):
    """It ignores EXEC."""
    instruction.allow()
    destination, value, lane = instruction.operands
    read, read_lane, write = reader(value, U32), reader(lane, U32), writer(destination)
    lanes = np.arange(kernel.wave_size)
    return lambda waves: write(waves, read(waves), lanes == read_lane(waves) % waves.size)


def _permute_rows(crossing, instruction, kernel):
    """Two scalars hold a source for each lane of a row, 4 bits each."""
    instruction.allow("op_sel")
    fetches_inactive, zeroes = instruction.modifiers.get("op_sel", [0, 0])[:2]
    destination, *sources = instruction.operands
    read, read_low, read_high = (reader(source, U32) for source in sources)
    lane, write = np.arange(kernel.wave_size, dtype=U64), writer(destination)

    def step(waves):
        selectors = read_low(waves) | read_high(waves).astype(U64) << 32
        source = lane // 16 * 16 ^ crossing | selectors >> 4 * (lane % 16) & 15
        is_valid = _gather(waves.lanes, source) | bool(fetches_inactive)
        moved = np.where(is_valid, _gather(read(waves), source), 0)
        write(waves, moved, waves.lanes & (is_valid | bool(zeroes)))

    return step


def _swap(distance, instruction, kernel):
    """Trades lanes of the first operand for those `distance` lower in the second, or else all."""
    instruction.allow()
    read_a, read_b = (reader(each, U32) for each in instruction.operands)
    write_a, write_b = map(writer, instruction.operands)
    lane = np.arange(kernel.wave_size)
    other, is_upper = lane ^ distance, lane & distance == distance

    def step(waves):
        a, b = read_a(waves), read_b(waves)
        a, b = np.where(is_upper, b[:, other], a), np.where(is_upper[other], a[:, other], b)
        write_a(waves, a)
        write_b(waves, b)

    return step


def _swizzle(instruction, kernel):
    instruction.allow("offset")
    pattern = str(instruction.modifiers.get("offset"))
    match = re.fullmatch(r"swizzle\((\w+),([\d,]+)\)", pattern)
    if not match or match[1] not in _SWIZZLES:
        raise UnknownInstruction(f"{instruction.name} with {pattern}")
    source = _SWIZZLES[match[1]](np.arange(kernel.wave_size), *map(int, match[2].split(",")))
    read, write = reader(instruction.operands[1], U32), writer(instruction.operands[0])
    return lambda waves: write(waves, _from_active(waves, read(waves), source[None]))


def _backward_permute(instruction, kernel):
    instruction.allow("offset")
    destination, address, data = instruction.operands
    read_address, read, write = reader(address, U32), reader(data, U32), writer(destination)
    offset = instruction.modifiers.get("offset", 0)

    def step(waves):
        write(waves, _from_active(waves, read(waves), (read_address(waves) + offset) // 4))

    return step


BINDERS = {
    "v_readfirstlane_b32": partial(
        _plain, lambda waves, a: _gather(a, waves.lanes.argmax(axis=1, keepdims=True))
    ),
    "v_readlane_b32": partial(_plain, lambda waves, a, lane: _gather(a, lane)),
    "v_writelane_b32": _write_lane,
    "v_mbcnt_lo_u32_b32": partial(_plain, _lanes_below(0)),
    "v_mbcnt_hi_u32_b32": partial(_plain, _lanes_below(32)),
    "v_permlane16_b32": partial(_permute_rows, 0),
    "v_permlanex16_b32": partial(_permute_rows, 16),
    "v_swap_b32": partial(_swap, 0),
    "v_permlane16_swap_b32": partial(_swap, 16),
    "v_permlane32_swap_b32": partial(_swap, 32),
    "ds_swizzle_b32": _swizzle,
    "ds_bpermute_b32": _backward_permute,
}
