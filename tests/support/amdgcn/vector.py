"""Binds the VALU instructions that work within a lane: their operands, modifiers and flags."""

from functools import partial

import numpy as np

from support.amdgcn import lanes
from support.amdgcn.arithmetic import ACCUMULATING, RELATIONS, SEMANTICS, fma, is_class, truth_table
from support.amdgcn.decode import VCC, Operand
from support.amdgcn.faults import UnknownInstruction
from support.amdgcn.formats import (
    E2M1,
    F16,
    F32,
    I32,
    I64,
    TYPES,
    U8,
    U16,
    U32,
    U64,
    fp8_of,
    pack_halves,
    to_bf16,
)
from support.amdgcn.waves import (
    exec_operand,
    field_writer,
    mask_reader,
    mask_writer,
    reader,
    writer,
)

_CARRYING = {  # on int64, so that the carry or borrow shows above bit 31
    "add_co_u32 addc_co_u32 add_co_ci_u32": lambda a, b, carry: a + b + carry,
    "sub_co_u32 subb_co_u32 sub_co_ci_u32": lambda a, b, borrow: a - b - borrow,
    "subrev_co_u32 subbrev_co_u32 subrev_co_ci_u32": lambda a, b, borrow: b - a - borrow,
}

_SELECTIONS = ("src0_sel", "src1_sel", "dst_sel", "dst_unused", "op_sel")


def _source_readers(instruction, operands, dtypes):
    modifiers, readers = instruction.modifiers, []
    for index, (operand, dtype) in enumerate(zip(operands, dtypes[: len(operands)], strict=True)):
        is_high = "op_sel" in modifiers and modifiers["op_sel"][index]
        field = "WORD_1" if is_high else modifiers.get(f"src{index}_sel")
        readers.append(reader(operand, dtype, field))
    return readers


def _result_writer(instruction, dtype, kernel):
    modifiers, destination = instruction.modifiers, instruction.operands[0]
    if (field := modifiers.get("dst_sel", "DWORD")) != "DWORD":
        if modifiers["dst_unused"] == "UNUSED_SEXT":
            raise UnknownInstruction(f"{instruction.name} with UNUSED_SEXT")
        return field_writer(destination, field, modifiers["dst_unused"] == "UNUSED_PRESERVE")
    if np.dtype(dtype).itemsize > 2:
        return writer(destination)
    if destination.half or modifiers.get("op_sel", [0])[-1]:
        return field_writer(destination, "WORD_1", keeps_rest=True)
    return field_writer(destination, "WORD_0", keeps_rest=kernel.generation > 9)


def _clamped(function, dtype):
    if np.issubdtype(dtype, np.floating):
        return lambda *values: np.nan_to_num(function(*values)).clip(0, 1)
    limits = np.iinfo(dtype)
    return lambda *values: function(*(v.astype(I64) for v in values)).clip(limits.min, limits.max)


def _elementwise_parts(instruction, kernel):
    """Functions that compute the result, and that write it."""
    name, modifiers = instruction.name, instruction.modifiers
    destination, *sources = instruction.operands
    instruction.allow(*_SELECTIONS, *lanes.DPP_MODIFIERS, "clamp", "bitop3")
    if name.startswith("v_cndmask"):
        dtype, function = TYPES[f"u{name[-2:]}"], lambda a, b, mask: np.where(mask, b, a)
        mask = sources[2] if len(sources) > 2 else Operand("s", VCC)
        readers = _source_readers(instruction, sources[:2], [dtype, dtype])
        readers.append(mask_reader(mask, kernel.wave_size))
    else:
        dtype, dtypes, function = SEMANTICS[name]
        sources += [destination] * (name.split("_")[1] in ACCUMULATING)
        readers = _source_readers(instruction, sources, dtypes)
    if function is truth_table:
        function = partial(function, modifiers.get("bitop3", 0))
    if "clamp" in modifiers:
        function = _clamped(function, dtype)
    write = _result_writer(instruction, dtype, kernel)
    if "row_mask" in modifiers:
        readers[0], write = lanes.with_dpp(modifiers, kernel.wave_size, readers[0], write)
    return lambda waves: function(*[r(waves) for r in readers]).astype(dtype, copy=False), write


def _elementwise(instruction, kernel):
    compute, write = _elementwise_parts(instruction, kernel)
    if instruction.partner is None:
        return lambda waves: write(waves, compute(waves))
    if BINDERS.get(instruction.partner.name) is not _elementwise:
        raise UnknownInstruction(instruction.partner.name)
    compute_second, write_second = _elementwise_parts(instruction.partner, kernel)

    def dual_issue(waves):
        first, second = compute(waves), compute_second(waves)
        write(waves, first)
        write_second(waves, second)

    return dual_issue


def _compare(relation, dtypes, instruction, kernel):
    instruction.allow("src0_sel", "src1_sel", "op_sel")
    *destinations, a, b = instruction.operands
    destinations += [exec_operand(kernel.wave_size)] * instruction.name.startswith("v_cmpx")
    read_a, read_b = _source_readers(instruction, (a, b), dtypes)
    writers = [mask_writer(each, kernel.wave_size) for each in destinations]

    def step(waves):
        holds = relation(read_a(waves), read_b(waves))
        for write in writers:
            write(waves, holds)

    return step


def _with_carry(function, instruction, kernel):
    instruction.allow("src0_sel", "src1_sel", "dst_sel", "dst_unused")
    _, carry_out, a, b, *carry_in = instruction.operands
    read_a, read_b = _source_readers(instruction, (a, b), (U32, U32))
    read_carry = mask_reader(carry_in[0], kernel.wave_size) if carry_in else lambda waves: 0
    write = _result_writer(instruction, U32, kernel)
    write_carry = mask_writer(carry_out, kernel.wave_size)

    def step(waves):
        result = function(read_a(waves).astype(I64), read_b(waves).astype(I64), read_carry(waves))
        write(waves, result.astype(U32))
        write_carry(waves, result >> 32 != 0)

    return step


def _with_flag(dtypes, function, instruction, kernel):
    """`function` gives the result, and a flag for each lane."""
    instruction.allow()
    destination, flag, *sources = instruction.operands
    readers = _source_readers(instruction, sources, dtypes)
    write, write_flag = writer(destination), mask_writer(flag, kernel.wave_size)

    def step(waves):
        result, is_set = function(*[read(waves) for read in readers])
        write(waves, result)
        write_flag(waves, is_set)

    return step


def _mad_u64(a, b, c):
    result = a.astype(U64) * b + c
    return result, result < c


def _mad_i64(a, b, c):
    """The flag is bit 64 of the exact sum."""
    product = a.astype(I64) * b
    return product + c, (product >> 1) + (c >> 1) + (product & c & 1) < 0


def _packed(semantics, instruction, kernel):
    """Two operations side by side. op_sel and op_sel_hi pick each one's half of every source."""
    instruction.allow("op_sel", "op_sel_hi", "neg_lo", "neg_hi")
    (dtype, dtypes, function), (destination, *sources) = semantics, instruction.operands
    is_wide = destination.count == 2

    def half(select, default, negate):
        selected = instruction.modifiers.get(select, [default] * 3)
        negated = instruction.modifiers.get(negate, [0] * 3)
        readers = []
        for source, kind, part, sign in zip(sources, dtypes, selected, negated, strict=False):
            source = source._replace(is_negated=bool(sign))
            field = None if is_wide else f"WORD_{part}"
            readers.append(reader(source.dword(part) if is_wide else source, kind, field))
        return lambda waves: function(*[read(waves) for read in readers]).astype(dtype)

    low, high = half("op_sel", 0, "neg_lo"), half("op_sel_hi", 1, "neg_hi")
    if is_wide:
        return _pair_step(destination, low, high)
    write = writer(destination)
    return lambda waves: write(waves, pack_halves(low(waves), high(waves)))


def _pair_step(destination, low, high):
    write_low, write_high = writer(destination.dword(0)), writer(destination.dword(1))

    def step(waves):
        first, second = low(waves), high(waves).copy()
        write_low(waves, first)
        write_high(waves, second)

    return step


def _packed_move(instruction, kernel):
    instruction.allow("op_sel", "op_sel_hi")
    (destination, a, b), parts = instruction.operands, instruction.modifiers.get("op_sel", [0, 0])
    return _pair_step(destination, reader(a.dword(parts[0]), U32), reader(b.dword(parts[1]), U32))


def _mixed_fma(field, instruction, kernel):
    """op_sel_hi marks the sources that are fp16, and op_sel picks their half."""
    instruction.allow("op_sel", "op_sel_hi")
    destination, *sources = instruction.operands
    parts, are_f16 = (instruction.modifiers.get(name, [0] * 3) for name in ("op_sel", "op_sel_hi"))
    readers = [
        reader(source, F16, f"WORD_{part}") if is_f16 else reader(source, F32)
        for source, part, is_f16 in zip(sources, parts, are_f16, strict=True)
    ]
    write = field_writer(destination, field, keeps_rest=True) if field else writer(destination)
    dtype = F16 if field else F32
    return lambda waves: write(waves, fma(*[read(waves) for read in readers]).astype(dtype))


def _scale_reader(operands):
    """Only the exponent of a scale counts."""
    read = reader(operands[0] if operands else Operand("constant", 1.0), U32)
    return lambda waves: (read(waves) & 0x7F800000).view(F32)


def _to_fp8(instruction, kernel):
    instruction.allow("op_sel")
    _, a, b, *scale = instruction.operands
    readers, read_scale = (reader(a, F32), reader(b, F32)), _scale_reader(scale)
    is_high = instruction.operands[0].half or instruction.modifiers.get("op_sel", [0])[-1]
    write = field_writer(instruction.operands[0], f"WORD_{int(bool(is_high))}", keeps_rest=True)
    encode = fp8_of(kernel.arch).encode

    def step(waves):
        scale, saturates = read_scale(waves), waves.saturates[waves.rows]
        low, high = (encode(read(waves) / scale, saturates) for read in readers)
        write(waves, low | high.astype(U16) << 8)

    return step


def _from_fp8(narrow, instruction, kernel):
    """Two values, from one half of the source. They are fp32 unless `narrow` makes them 16 bits."""
    instruction.allow("src0_sel", "op_sel")
    destination, source, *scale = instruction.operands
    (read,), read_scale = _source_readers(instruction, [source], [U16]), _scale_reader(scale)
    decode, write = fp8_of(kernel.arch).decode, writer(destination)

    def part(shift):
        return lambda waves: decode((read(waves) >> shift).astype(U8)) * read_scale(waves)

    low, high = part(0), part(8)
    if narrow is None:
        return _pair_step(destination, low, high)
    return lambda waves: write(waves, pack_halves(narrow(low(waves)), narrow(high(waves))))


def _from_fp4(narrow, instruction, kernel):
    """Two e2m1 values, the low nibble first, from the byte that the bits of op_sel number."""
    instruction.allow("op_sel")
    destination, source, *scale = instruction.operands
    low, high, *_ = instruction.modifiers.get("op_sel", [0, 0])
    read, read_scale = reader(source, U32, f"BYTE_{low + 2 * high}"), _scale_reader(scale)
    write = writer(destination)

    def step(waves):
        byte, scale = read(waves), read_scale(waves)
        write(waves, pack_halves(*(narrow(E2M1[code] * scale) for code in (byte & 15, byte >> 4))))

    return step


def _one_from_fp8(instruction, kernel):
    instruction.allow("src0_sel", "byte_sel")
    (destination, source), modifiers = instruction.operands, instruction.modifiers
    read = reader(source, U32, modifiers.get("src0_sel", f"BYTE_{modifiers.get('byte_sel', 0)}"))
    decode, write = fp8_of(kernel.arch).decode, writer(destination)
    return lambda waves: write(waves, decode(read(waves).astype(U8)))


BINDERS = {
    **dict.fromkeys((*SEMANTICS, "v_cndmask_b16", "v_cndmask_b32"), _elementwise),
    **{
        f"v_{compare}_{name}_{t}": partial(_compare, relation, (dtype, dtype))
        for compare in ("cmp", "cmpx")
        for name, relation in RELATIONS.items()
        for t, dtype in TYPES.items()
    },
    **{
        f"v_{compare}_class_{t}": partial(_compare, is_class, (TYPES[t], U32))
        for compare in ("cmp", "cmpx")
        for t in ("f16", "f32")
    },
    **{
        f"v_{name}": partial(_with_carry, function)
        for names, function in _CARRYING.items()
        for name in names.split()
    },
    **{
        f"v_pk_{name[2:]}": partial(_packed, semantics)
        for name, semantics in SEMANTICS.items()
        if name.endswith(("16", "add_f32", "mul_f32", "fma_f32"))
        and not name.startswith(("v_cvt", "v_fmac"))
    },
    "v_pk_mov_b32": _packed_move,
    "v_mad_u64_u32": partial(_with_flag, (U32, U32, U64), _mad_u64),
    "v_mad_co_u64_u32": partial(_with_flag, (U32, U32, U64), _mad_u64),
    "v_mad_i64_i32": partial(_with_flag, (I32, I32, I64), _mad_i64),
    "v_mad_co_i64_i32": partial(_with_flag, (I32, I32, I64), _mad_i64),
    "v_div_scale_f32": partial(_with_flag, (F32, F32, F32), lambda a, _b, _c: (a, False)),
    "v_fma_mix_f32": partial(_mixed_fma, None),
    "v_fma_mixlo_f16": partial(_mixed_fma, "WORD_0"),
    "v_fma_mixhi_f16": partial(_mixed_fma, "WORD_1"),
    "v_cvt_pk_fp8_f32": _to_fp8,
    "v_cvt_scalef32_pk_fp8_f32": _to_fp8,
    "v_cvt_f32_fp8": _one_from_fp8,
    "v_cvt_pk_f32_fp8": partial(_from_fp8, None),
    "v_cvt_scalef32_pk_f32_fp8": partial(_from_fp8, None),
    "v_cvt_scalef32_pk_bf16_fp8": partial(_from_fp8, to_bf16),
    "v_cvt_scalef32_pk_f16_fp8": partial(_from_fp8, lambda values: values.astype(F16)),
    "v_cvt_scalef32_pk_bf16_fp4": partial(_from_fp4, to_bf16),
    "v_cvt_scalef32_pk_f16_fp4": partial(_from_fp4, lambda values: values.astype(F16)),
}
