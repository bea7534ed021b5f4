"""Loads, stores and atomics. They take effect at once; waitcnt.py knows when they would."""

import operator as op
from functools import partial
from typing import NamedTuple

import numpy as np

from support.amdgcn.decode import M0, Operand
from support.amdgcn.formats import F32, I32, I64, U8, U16, U32, sign_extend
from support.amdgcn.waitcnt import LDS, LOADS, returns_value
from support.amdgcn.waves import field_writer, read_bytes, reader, writer

ADD_TID_ENABLE = 1 << 23  # in a buffer resource's last dword. Only scratch has it.

_CACHE_POLICY = ("glc", "slc", "dlc", "nt", "sc0", "sc1", "th", "scope")


class Format(NamedTuple):
    size: int
    is_signed: bool = False
    field: str | None = None  # the half of the register, for a D16 access


_FORMATS = {
    name: Format(*entry)
    for names, entry in {
        "ubyte byte u8 b8": (1,),
        "sbyte i8": (1, True),
        "ushort short u16 b16": (2,),
        "sshort i16": (2, True),
        "dword b32": (4,),
        "dwordx2 b64": (8,),
        "dwordx3 b96": (12,),
        "dwordx4 b128": (16,),
        "dwordx8 b256": (32,),
        "dwordx16 b512": (64,),
    }.items()
    for name in names.split()
}
_FORMATS |= {
    spelling: entry._replace(field=field)
    for name, entry in _FORMATS.items()
    for d16, field in (("d16", "WORD_0"), ("d16_hi", "WORD_1"))
    for spelling in (f"{name}_{d16}", f"{d16}_{name}")
    if entry.size < 4
}

_ATOMICS = {  # the new value, from the old one and the operand
    "add add_u32": (U32, op.add),
    "sub sub_u32": (U32, op.sub),
    "add_f32": (F32, op.add),
    "smax max_i32": (I32, np.maximum),
    "smin min_i32": (I32, np.minimum),
    "umax max_u32": (U32, np.maximum),
    "umin min_u32": (U32, np.minimum),
    "and and_b32": (U32, op.and_),
    "or or_b32": (U32, op.or_),
    "xor xor_b32": (U32, op.xor),
    "swap swap_b32": (U32, lambda old, new: new),
}


class Place(NamedTuple):
    """Where an instruction accesses memory: one address for each lane that is set in `lanes`."""

    space: object
    addresses: np.ndarray
    lanes: np.ndarray

    def load(self, size):
        """[wave, lane, byte], with zeros for the other lanes."""
        loaded = self.space.load(self.addresses, size)
        if len(loaded) == self.lanes.size:
            return loaded.reshape(*self.lanes.shape, size)
        data = np.zeros((*self.lanes.shape, size), U8)
        data[self.lanes] = loaded
        return data

    def store(self, data):
        self.space.store(self.addresses, _of_lanes(data, self.lanes))


def _of_lanes(values, lanes):
    if values.shape[:2] != lanes.shape:
        values = values + np.zeros(lanes.shape, values.dtype)  # quicker than broadcast_to
    return values.reshape(lanes.size, *values.shape[2:]) if lanes.all() else values[lanes]


def _issuers(waves):
    """The wave of each active lane."""
    return _of_lanes(waves.ids[waves.rows, None], waves.lanes)


def _in_lds(waves, offsets, size):
    lds, lanes = waves.memory.lds, waves.lanes
    owners = _of_lanes(waves.workgroups[waves.rows, None], lanes)
    return Place(lds, lds.addresses(owners, _of_lanes(offsets, lanes), size), lanes)


def _in_scratch(waves, offsets, size):
    scratch, lanes = waves.memory.scratch, waves.lanes
    owners = _of_lanes(waves.ids[waves.rows, None] * waves.size + np.arange(waves.size), lanes)
    return Place(scratch, scratch.addresses(owners, _of_lanes(offsets, lanes), size), lanes)


# Each takes the operands that make an address, and gives a function from waves to a Place.


def _global(operands, offset, size):
    vector, base = operands
    read_vector, read_base = reader(vector, I64 if base.kind == "off" else U32), reader(base, I64)

    def locate(waves):
        addresses = read_base(waves) + offset + read_vector(waves)
        return Place(waves.memory.global_, _of_lanes(addresses, waves.lanes), waves.lanes)

    return locate


def _buffer(operands, offset, size):
    """A raw buffer. A lane whose offset is past its records loads zeros and stores nothing."""
    vector, resource, scalar = operands
    read_vector, read_scalar = reader(vector, U32), reader(scalar, U32)
    read_base = reader(resource, I64)
    read_records, read_flags = (reader(resource.dword(index), U32) for index in (2, 3))

    def locate(waves):
        offsets = read_vector(waves) + offset
        if read_flags(waves)[0, 0] & ADD_TID_ENABLE:  # its scalar offset counts the whole wave
            return _in_scratch(waves, offsets + read_scalar(waves) // waves.size, size)
        lanes = waves.lanes & (offsets < read_records(waves))
        addresses = (read_base(waves) & 2**48 - 1) + read_scalar(waves) + offsets
        return Place(waves.memory.global_, _of_lanes(addresses, lanes), lanes)

    return locate


def _scratch(operands, offset, size):
    read_vector, read_scalar = (reader(operand, I32) for operand in operands)
    return lambda waves: _in_scratch(waves, read_vector(waves) + read_scalar(waves) + offset, size)


def _lds(operands, offset, size, *, is_written=False):
    read = reader(operands[0], U32)

    def locate(waves):
        place = _in_lds(waves, read(waves) + offset, size)
        issuers = _issuers(waves)
        for writes in waves.memory.lds_writes.values():
            writes.check(issuers, place.addresses, size)
        if is_written:
            waves.memory.lds_writes[LDS].start(issuers, place.addresses, size)
        return place

    return locate


_written_lds = partial(_lds, is_written=True)


def _locator(space, instruction, operands, size, *modifiers):
    instruction.allow("offset", "offen", *_CACHE_POLICY, *modifiers)
    return space(operands, instruction.modifiers.get("offset", 0), size)


def _data_and_address(space, operands):
    """Only a buffer instruction names its data first."""
    position = 0 if space is _buffer else 1
    return operands[position], operands[:position] + operands[position + 1 :]


def _widen(data, format_):
    """Loaded bytes as [dword, wave, lane]."""
    if format_.size >= 4:
        return data.view(U32).transpose(2, 0, 1)
    values = data.view(U8 if format_.size == 1 else U16).transpose(2, 0, 1)
    return (sign_extend(values, 8 * format_.size) if format_.is_signed else values).astype(U32)


def _set_vgprs(waves, destination, dwords):
    waves.set_vgpr(slice(destination.value, destination.value + len(dwords)), dwords)


def _load(space, format_, instruction, kernel):
    if "lds" in instruction.modifiers:
        return _load_to_lds(space, format_, instruction, kernel)
    (destination, *address), size = instruction.operands, format_.size
    locate = _locator(space, instruction, address, size)
    if format_.field:
        write = field_writer(destination, format_.field, keeps_rest=True)
        return lambda waves: write(waves, _widen(locate(waves).load(size), format_)[0])
    return lambda waves: _set_vgprs(waves, destination, _widen(locate(waves).load(size), format_))


def _store(space, format_, instruction, kernel):
    data, address = _data_and_address(space, instruction.operands)
    locate = _locator(space, instruction, address, format_.size)
    first = 2 * (format_.field == "WORD_1")
    stored = slice(first, first + format_.size)
    return lambda waves: locate(waves).store(read_bytes(waves, data)[..., stored])


def _load_to_lds(space, format_, instruction, kernel):
    """The lanes' data goes to consecutive slots from M0 on."""
    locate = _locator(space, instruction, instruction.operands, format_.size, "lds")
    read_m0, size = reader(Operand("s", M0), U32), max(format_.size, 4)
    slots = np.arange(kernel.wave_size) * (4 if size == 4 else 16)
    slots += instruction.modifiers.get("offset", 0)

    def step(waves):
        dwords = _widen(locate(waves).load(format_.size), format_)
        place = _in_lds(waves, read_m0(waves) + slots, size)
        place.store(dwords.transpose(1, 2, 0).copy().view(U8))
        waves.memory.lds_writes[LOADS].start(_issuers(waves), place.addresses, size)

    return step


def _pair_locators(space, instruction, address, size, stride):
    instruction.allow("offset0", "offset1")
    offsets = (instruction.modifiers.get(f"offset{index}", 0) for index in (0, 1))
    return [space([address], offset * size * stride, size) for offset in offsets]


def _load_pair(size, stride, instruction, kernel):
    destination, address = instruction.operands
    locators = _pair_locators(_lds, instruction, address, size, stride)

    def step(waves):
        data = np.concatenate([locate(waves).load(size) for locate in locators], axis=2)
        _set_vgprs(waves, destination, _widen(data, Format(2 * size)))

    return step


def _store_pair(size, stride, instruction, kernel):
    address, *data = instruction.operands
    locators = _pair_locators(_written_lds, instruction, address, size, stride)

    def step(waves):
        for locate, operand in zip(locators, data, strict=True):
            locate(waves).store(read_bytes(waves, operand))

    return step


def _load_transposed(dtype, instruction, kernel):
    """Every 16 lanes load a matrix of 16 columns, row after row. Each lane gets one column."""
    destination, *address = instruction.operands
    locate = _locator(_lds, instruction, address, 8)

    def step(waves):
        loaded = locate(waves).load(8).view(dtype)
        columns = loaded.reshape(-1, loaded.shape[2], 16).swapaxes(1, 2).copy()
        _set_vgprs(waves, destination, _widen(columns.reshape(loaded.shape), Format(8)))

    return step


def _atomic(space, dtype, function, instruction, kernel):
    """One lane after another."""
    operands, returns = instruction.operands, returns_value(instruction)
    write = writer(operands[0] if returns else Operand("off"))
    data, address = _data_and_address(space, operands[returns and space is not _buffer :])
    locate, read = _locator(space, instruction, address, 4), reader(data, dtype)

    def step(waves):
        memory, addresses, lanes = locate(waves)
        values = _of_lanes(read(waves), lanes)
        old, result = np.zeros((len(values), 1), dtype), np.zeros(lanes.shape, dtype)
        for index in range(len(values)):
            one = slice(index, index + 1)
            old[one] = memory.load(addresses[one], 4).view(dtype)
            memory.store(addresses[one], function(old[one], values[one, None]).view(U8))
        result[lanes] = old[:, 0]
        write(waves, result)

    return step


def _scalar_load(format_, instruction, kernel):
    instruction.allow("offset", *_CACHE_POLICY)
    destination, base, offset = instruction.operands
    read_base = reader(base, I64)
    read_offset = reader(offset, U32 if offset.kind == "s" else I32)
    constant, size = instruction.modifiers.get("offset", 0), format_.size
    registers = slice(destination.value, destination.value + destination.count)

    def step(waves):
        addresses = (read_base(waves) + read_offset(waves) + constant)[:, 0] & -min(size, 4)
        data = waves.memory.global_.load(addresses, size)
        waves.s[registers, waves.rows] = _widen(data[:, None], format_)

    return step


def _binders():
    spaces = {"global": _global, "buffer": _buffer, "scratch": _scratch}
    for suffix, format_ in _FORMATS.items():
        for prefix, space in spaces.items():
            yield f"{prefix}_load_{suffix}", partial(_load, space, format_)
            yield f"{prefix}_store_{suffix}", partial(_store, space, format_)
        for load, store in (("ds_read", "ds_write"), ("ds_load", "ds_store")):
            yield f"{load}_{suffix}", partial(_load, _lds, format_)
            yield f"{store}_{suffix}", partial(_store, _written_lds, format_)
        yield f"global_load_lds_{suffix}", partial(_load_to_lds, _global, format_)
        yield f"s_load_{suffix}", partial(_scalar_load, format_)
    for suffix, size in (("b32", 4), ("b64", 8)):
        for cdna, rdna, stride in (("2", "2addr", 1), ("2st64", "2addr_stride64", 64)):
            for name in (f"ds_read{cdna}", f"ds_load_{rdna}"):
                yield f"{name}_{suffix}", partial(_load_pair, size, stride)
            for name in (f"ds_write{cdna}", f"ds_store_{rdna}"):
                yield f"{name}_{suffix}", partial(_store_pair, size, stride)
    yield "ds_read_b64_tr_b16", partial(_load_transposed, U16)
    yield "ds_read_b64_tr_b8", partial(_load_transposed, U8)
    for names, entry in _ATOMICS.items():
        for name in names.split():
            yield f"global_atomic_{name}", partial(_atomic, _global, *entry)
            yield f"buffer_atomic_{name}", partial(_atomic, _buffer, *entry)
            yield f"ds_{name}", partial(_atomic, _written_lds, *entry)
            yield f"ds_{name.replace('_', '_rtn_')}", partial(_atomic, _written_lds, *entry)


BINDERS = dict(_binders())
