"""SALU instructions, other than branches and waits."""

import operator as op
from functools import partial

import numpy as np

from support.amdgcn import arithmetic
from support.amdgcn.arithmetic import RELATIONS, table
from support.amdgcn.decode import Operand
from support.amdgcn.faults import UnknownInstruction
from support.amdgcn.formats import I32, I64, TYPES, U32, U64, sign_extend
from support.amdgcn.waves import exec_operand, reader, writer

_LOGIC = {
    "and": op.and_,
    "or": op.or_,
    "xor": op.xor,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
    "andn2": lambda a, b: a & ~b,
    "and_not1": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "or_not1": lambda a, b: a | ~b,
}


def _logic(n):
    functions = {f"{name}_b{n}": function for name, function in _LOGIC.items()}
    return {f"u{n} <- u{n} u{n}": {f"not_b{n}": op.invert, **functions}}


def _shifts(n):
    """A bit field is given as its first bit, with its width from bit 16 on."""
    return {
        f"u{n} <- u{n} u32": {
            f"lshl_b{n}": lambda a, shift: a << (shift & n - 1),
            f"lshr_b{n}": lambda a, shift: a >> (shift & n - 1),
            f"bfe_u{n}": lambda a, f: a >> (f & n - 1) & (U64(1) << (f >> 16 & 127)) - 1,
        },
        f"i{n} <- i{n} i32": {
            f"ashr_i{n}": lambda a, shift: a >> (shift & n - 1),
            f"bfe_i{n}": lambda a, f: sign_extend(a >> (f & n - 1), f >> 16 & 127),
        },
        f"u32 <- u{n}": {f"bcnt1_i32_b{n}": arithmetic.population},
    }


_SETS_SCC_IF_NONZERO = {
    **table("s_", _logic(32)),
    **table("s_", _logic(64)),
    **table("s_", _shifts(32)),
    **table("s_", _shifts(64)),
    **table("s_", {"i32 <- i32": {"abs_i32": abs}}),
}

_KEEPS_SCC = table("s_", {
    "u32 <- u32 u32": {
        "mov_b32": op.pos,
        "mul_i32": op.mul,
        "mul_hi_u32": lambda a, b: a.astype(U64) * b >> 32,
        "brev_b32": arithmetic.reverse_bits,
        "ff1_i32_b32 ctz_i32_b32": arithmetic.trailing_zeros,
        "flbit_i32_b32 clz_i32_u32": arithmetic.leading_zeros,
        "bfm_b32": lambda width, first: (1 << (width & 31)) - 1 << (first & 31),
        "bitset0_b32": lambda a, bit: a & ~(1 << (bit & 31)),
        "bitset1_b32": lambda a, bit: a | 1 << (bit & 31),
        "sext_i32_i8": lambda a: sign_extend(a, 8),
        "pack_ll_b32_b16": lambda a, b: a & 0xFFFF | b << 16,
        "pack_lh_b32_b16": lambda a, b: a & 0xFFFF | b & 0xFFFF0000,
        "pack_hl_b32_b16": lambda a, b: a >> 16 | b << 16,
        "pack_hh_b32_b16": lambda a, b: a >> 16 | b & 0xFFFF0000,
    },
    "i32 <- i32 i32": {"mul_hi_i32": lambda a, b: a.astype(I64) * b >> 32},
    "i32 <- i16": {"movk_i32 sext_i32_i16": op.pos},
    "i32 <- i32 i16": {"mulk_i32": op.mul},
    "u32 <- u64": {"ff1_i32_b64 ctz_i32_b64": arithmetic.trailing_zeros},
    "u64 <- u64 u64": {"mov_b64": op.pos, "add_u64": op.add, "sub_u64": op.sub, "mul_u64": op.mul},
})  # fmt: skip
# RDNA 3.5 and 4 have float arithmetic on the SALU, and RDNA 4 transcendentals from SGPR to SGPR.
_KEEPS_SCC |= {
    prefix + name.removeprefix("v_"): semantics
    for name, semantics in arithmetic.SEMANTICS.items()
    for prefix in ("s_", "v_s_")
    if "f32" in name or "f16" in name
}

# These compute on int64 and are also given SCC. It is set if the result does not fit.
_SETS_SCC_ON_OVERFLOW = table("s_", {
    "u32 <- u32 u32": {
        "add_u32 add_co_u32": lambda a, b, scc: a + b,
        "sub_u32 sub_co_u32": lambda a, b, scc: a - b,
        "addc_u32 add_co_ci_u32": lambda a, b, scc: a + b + scc,
        "subb_u32 sub_co_ci_u32": lambda a, b, scc: a - b - scc,
        **{f"lshl{n}_add_u32": lambda a, b, scc, n=n: (a << n) + b for n in (1, 2, 3, 4)},
    },
    "i32 <- i32 i32": {
        "add_i32 add_co_i32": lambda a, b, scc: a + b,
        "sub_i32 sub_co_i32": lambda a, b, scc: a - b,
    },
    "i32 <- i32 i16": {"addk_i32 addk_co_i32": lambda a, b, scc: a + b},
})  # fmt: skip

# The first source if the condition holds, which becomes SCC; or else the second.
_SELECTS = table("s_", {
    "u32 <- u32 u32": {
        "cselect_b32": lambda a, b, scc: scc,
        "min_u32": lambda a, b, scc: a < b,
        "max_u32": lambda a, b, scc: a > b,
    },
    "i32 <- i32 i32": {"min_i32": lambda a, b, scc: a < b, "max_i32": lambda a, b, scc: a > b},
    "u64 <- u64 u64": {"cselect_b64": lambda a, b, scc: scc},
})  # fmt: skip

_COMPARISONS = {
    **{
        f"s_cmp_{name}_{t}": (relation, dtype, dtype)
        for name, relation in RELATIONS.items()
        for t, dtype in TYPES.items()
    },
    **{
        f"s_cmpk_{name}_{sign}32": (relation, TYPES[f"{sign}32"], TYPES[f"{sign}16"])
        for name, relation in RELATIONS.items()
        for sign in "iu"
    },
    "s_bitcmp0_b32": (lambda a, bit: a >> (bit & 31) & 1 == 0, U32, I32),
    "s_bitcmp1_b32": (lambda a, bit: a >> (bit & 31) & 1 == 1, U32, I32),
}

_READS_DESTINATION_FIRST = ("addk", "mulk", "bitset0", "bitset1")
_FP16_OVFL = "hwreg(HW_REG_MODE, 23, 1)", "hwreg(HW_REG_WAVE_MODE, 23, 1)"


def _keeping_scc(semantics, sources, scc):
    return semantics.function(*sources).astype(semantics.result), scc


def _nonzero(semantics, sources, scc):
    result = semantics.function(*sources).astype(semantics.result)
    return result, result != 0


def _overflowing(semantics, sources, scc):
    exact = semantics.function(*(source.astype(I64) for source in sources), scc)
    result = exact.astype(semantics.result)
    return result, result != exact


def _selecting(semantics, sources, scc):
    holds = semantics.function(*sources, scc)
    return np.where(holds, *sources), holds


def _operation(rule, semantics, instruction, kernel):
    """`rule` gives the result and the new SCC."""
    instruction.allow()
    destination, *sources = instruction.operands
    if (stem := instruction.name.split("_")[1]) in _READS_DESTINATION_FIRST:
        sources.insert(0, destination)
    elif stem in arithmetic.ACCUMULATING:
        sources.append(destination)
    readers, write = list(map(reader, sources, semantics.sources)), writer(destination)

    def step(waves):
        values = [read(waves) for read in readers]
        result, waves.scc[waves.rows] = rule(semantics, values, waves.scc[waves.rows])
        write(waves, result)

    return step


def _compare(relation, type_a, type_b, instruction, kernel):
    read_a, read_b = map(reader, instruction.operands, (type_a, type_b))

    def step(waves):
        waves.scc[waves.rows] = relation(read_a(waves), read_b(waves))

    return step


def _save_exec(function, bits, instruction, kernel):
    (destination, source), mask, dtype = instruction.operands, exec_operand(bits), TYPES[f"u{bits}"]
    read, read_exec = reader(source, dtype), reader(mask, dtype)
    write, write_exec = writer(destination), writer(mask)

    def step(waves):
        old = read_exec(waves)
        new = function(read(waves), old)
        write(waves, old)
        write_exec(waves, new)
        waves.scc[waves.rows] = new != 0

    return step


def _set_mode(instruction, kernel):
    field, value = instruction.operands
    if field not in [Operand("symbol", name) for name in _FP16_OVFL]:
        raise UnknownInstruction(f"{instruction.name} of {field.value}")

    def step(waves):
        waves.saturates[waves.rows] = value.value & 1

    return step


BINDERS = {
    **{
        name: partial(_operation, rule, semantics)
        for rule, entries in (
            (_keeping_scc, _KEEPS_SCC),
            (_nonzero, _SETS_SCC_IF_NONZERO),
            (_overflowing, _SETS_SCC_ON_OVERFLOW),
            (_selecting, _SELECTS),
        )
        for name, semantics in entries.items()
    },
    **{name: partial(_compare, *entry) for name, entry in _COMPARISONS.items()},
    **{
        f"s_{name}_saveexec_b{bits}": partial(_save_exec, function, bits)
        for name, function in _LOGIC.items()
        for bits in (32, 64)
    },
    "s_setreg_imm32_b32": _set_mode,
}
