"""Runs a kernel's grid.

Many workgroups are resident at once. The waves that are at the same basic block run it together,
and the earliest block goes first, so that waves which branched apart meet again.
"""

import math
import random
import struct
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from support.amdgcn import access, lanes, matrix, scalar, vector, waitcnt
from support.amdgcn.decode import FIRST_TTMP, VCC, Instruction, Operand
from support.amdgcn.faults import Fault, Hang, UnknownInstruction
from support.amdgcn.formats import U8, UNSIGNED
from support.amdgcn.memory import Allocation, GlobalMemory, Memory, PrivateMemory
from support.amdgcn.waves import Waves, reader

MAX_STEPS = 5_000_000  # for one batch of workgroups

_MAX_RESIDENT_WAVES = 256
_KERNARG_ALIGNMENT = 64  # the compiler widens its scalar loads, knowing that

_BINDERS = {**scalar.BINDERS, **vector.BINDERS, **lanes.BINDERS, **matrix.BINDERS, **access.BINDERS}
_WITHOUT_EFFECT = {  # on values. They steer timing and caches.
    "s_nop", "v_nop", "s_sleep", "s_setprio", "s_clause", "s_delay_alu", "s_wait_alu",
    "s_waitcnt_depctr", "s_inst_prefetch", "s_set_inst_prefetch_distance", "s_sendmsg",
    "s_barrier_signal", "buffer_inv", "buffer_invl2", "buffer_wbl2", "buffer_wbinvl1_vol",
    "buffer_gl0_inv", "buffer_gl1_inv", "global_inv", "global_wb", *waitcnt.WAITS,
}  # fmt: skip

_RUNNING, _AT_BARRIER, _ENDED = range(3)
_STOPS = {"s_barrier": _AT_BARRIER, "s_barrier_wait": _AT_BARRIER, "s_endpgm": _ENDED}


def _has_vcc(waves):
    return reader(Operand("s", VCC), UNSIGNED[waves.size // 8])(waves)[:, 0] != 0


_BRANCHES = {  # whether each wave takes it
    "s_branch": lambda waves: True,
    "s_cbranch_scc0": lambda waves: ~waves.scc[waves.rows, 0],
    "s_cbranch_scc1": lambda waves: waves.scc[waves.rows, 0],
    "s_cbranch_vccz": lambda waves: ~_has_vcc(waves),
    "s_cbranch_vccnz": _has_vcc,
    "s_cbranch_execz": lambda waves: ~waves.lanes.any(axis=1),
    "s_cbranch_execnz": lambda waves: waves.lanes.any(axis=1),
}


class Dispatch(NamedTuple):
    grid: tuple[int, int, int]
    threads: int  # of a workgroup
    lds_bytes: int  # beyond the kernel's fixed ones
    arguments: list[bytes]
    allocations: list[Allocation]


class _Block(NamedTuple):
    end: int
    steps: list[tuple[Callable, Instruction]]
    status: int  # of a wave that has run it
    is_taken: Callable | None
    target: int | None


class Program:
    """A kernel with its instructions bound. Raises UnknownInstruction, even for dead code."""

    def __init__(self, kernel):
        self.kernel, code = kernel, kernel.instructions
        self._lds_queues = [waitcnt.LDS] + [waitcnt.LOADS] * any(map(waitcnt.loads_to_lds, code))
        self._scoreboard = waitcnt.Scoreboard(kernel)
        halves = (half for each in code for half in (each, each.partner) if half)
        vgprs = (o.value + o.count for half in halves for o in half.operands if o.kind == "v")
        self._vgpr_count = max(vgprs, default=1)
        starts = {0, len(code)}
        for index, each in enumerate(code):
            if each.name in _BRANCHES:
                starts |= {index + 1, kernel.labels[each.operands[0].value]}
            elif each.name in _STOPS:
                starts.add(index + 1)
        self._blocks = {start: self._block(start, end) for start, end in pairwise(sorted(starts))}

    def _block(self, start, end):
        code, steps = self.kernel.instructions[start:end], []
        for instruction in code:
            try:
                steps += [(step, instruction) for step in self._steps_of(instruction)]
            except Fault as fault:
                raise fault.at(self.kernel, instruction) from None
        is_taken = _BRANCHES.get(code[-1].name)
        target = is_taken and self.kernel.labels[code[-1].operands[0].value]
        return _Block(end, steps, _STOPS.get(code[-1].name, _RUNNING), is_taken, target)

    def _steps_of(self, instruction):
        name = instruction.name
        for queue in self._lds_queues:
            yield from waitcnt.counting_steps(instruction, self.kernel.generation, queue)
        if name in _BINDERS:
            yield _BINDERS[name](instruction, self.kernel)
        elif not (name in _WITHOUT_EFFECT or name in _BRANCHES or name in _STOPS):
            raise UnknownInstruction(name)

    def run(self, dispatch, seed=None, max_steps=MAX_STEPS):
        """Returns how often its waves ran each instruction, by name.

        Without a seed, workgroups start in order and waves keep in step where they can.
        With one, workgroups are shuffled, and some end before others start. From each barrier to
        the next, a random half of a workgroup's waves runs before the other half.
        """
        order = None if seed is None else random.Random(seed)
        workgroups = list(range(math.prod(dispatch.grid)))
        resident = _MAX_RESIDENT_WAVES * self.kernel.wave_size // dispatch.threads
        if order:
            order.shuffle(workgroups)
            resident = min(resident, max(math.ceil(len(workgroups) / 2), 1))
        runs = Counter()  # of blocks
        with np.errstate(all="ignore"):
            for first in range(0, len(workgroups), resident):
                waves = self._launch(dispatch, np.array(workgroups[first : first + resident]))
                runs += self._run_to_end(waves, order, max_steps)
        executed = Counter()
        for start, count in runs.items():
            for instruction in self.kernel.instructions[start : self._blocks[start].end]:
                executed[instruction.name] += count
        return executed

    def _launch(self, dispatch, workgroups):
        """Waves in the state that the descriptor asks for. All else is poison."""
        kernel, descriptor = self.kernel, self.kernel.descriptor
        per_group = dispatch.threads // kernel.wave_size
        wave_in_group, owners = np.divmod(np.arange(per_group * len(workgroups)), len(workgroups))
        kernarg, packet = _kernarg_segment(kernel, dispatch), _dispatch_packet(dispatch)
        lds_bytes = descriptor["group_segment_fixed_size"] + dispatch.lds_bytes
        lds = PrivateMemory("LDS", len(workgroups), lds_bytes)
        scratch_bytes = descriptor["private_segment_fixed_size"]
        memory = Memory(
            GlobalMemory([kernarg, packet, *dispatch.allocations]),
            lds,
            PrivateMemory("scratch", len(owners) * kernel.wave_size, scratch_bytes),
            {q: waitcnt.LdsWrites(q, len(owners), lds.dwords) for q in self._lds_queues},
        )
        waves = Waves(kernel.wave_size, self._vgpr_count, owners, memory)
        waves.v[0] = wave_in_group[:, None] * kernel.wave_size + np.arange(kernel.wave_size)
        x, y, z = np.unravel_index(workgroups[owners], dispatch.grid, order="F")
        sgprs = dict(enumerate(_user_sgprs(descriptor, kernarg, packet)))
        if kernel.generation >= 12:
            temporaries = {7: y | z << 16, 8: wave_in_group << 25, 9: x}
            sgprs |= {FIRST_TTMP + number: value for number, value in temporaries.items()}
        else:
            first = descriptor["user_sgpr_count"]
            sgprs.update(enumerate(_system_sgprs(descriptor, x, y, z), first))
        for number, value in sgprs.items():
            waves.s[number, :, 0] = value
        return waves

    def _run_to_end(self, waves, order, steps_left):
        pc, status, in_flight = np.zeros((3, len(waves.ids)), int)
        delay, runs = _delays(waves, order, len(self.kernel.instructions)), Counter()
        while (status != _ENDED).any():
            if not (is_running := status == _RUNNING).any():
                # Every wave that has not ended is at a barrier.
                is_waiting = status == _AT_BARRIER
                earliest = waves.workgroups[is_waiting & (pc == pc[is_waiting].min())]
                status[is_waiting & np.isin(waves.workgroups, earliest)] = _RUNNING
                delay = _delays(waves, order, len(self.kernel.instructions))
                continue
            turn = pc + delay
            ids = np.flatnonzero(is_running & (turn == turn[is_running].min()))
            start = int(pc[ids[0]])
            block = self._blocks[start]
            if (steps_left := steps_left - (block.end - start)) < 0:
                raise Hang("it does not end").at(self.kernel, self.kernel.instructions[start])
            states = in_flight[ids].tolist()
            in_flight[ids] = [self._scoreboard.after(state, start, block.end) for state in states]
            waves.select(ids)
            self._run_block(block, waves)
            status[ids], pc[ids] = block.status, block.end
            if block.is_taken:
                pc[ids] = np.where(block.is_taken(waves), block.target, block.end)
            runs[start] += len(ids)
        return runs

    def _run_block(self, block, waves):
        for step, instruction in block.steps:
            try:
                step(waves)
            except Fault as fault:
                raise fault.at(self.kernel, instruction) from None


def _delays(waves, order, code_size):
    """What is added to each wave's place in the code when the next to run are chosen."""
    if order is None:
        return 0
    workgroups = waves.workgroups.max() + 1
    per_group = len(waves.ids) // workgroups
    is_late = np.array(order.sample(range(per_group), per_group)) % 2
    return np.repeat(is_late * code_size, workgroups)


def _kernarg_segment(kernel, dispatch):
    size = kernel.descriptor["kernarg_size"]
    segment, given = bytearray(size + _KERNARG_ALIGNMENT), iter(dispatch.arguments)
    hidden = {"hidden_dynamic_lds_size": dispatch.lds_bytes, "hidden_grid_dims": 3}
    for axis, count, threads in zip("xyz", dispatch.grid, (dispatch.threads, 1, 1), strict=True):
        hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": threads}
    for offset, size, kind in kernel.arguments:
        is_hidden = kind.startswith("hidden")
        value = hidden.get(kind, 0).to_bytes(size, "little") if is_hidden else next(given)
        segment[offset : offset + size] = value
    return Allocation("the kernel's arguments", np.frombuffer(segment, U8))


def _dispatch_packet(dispatch):
    """HSA's, as far as the sizes of the workgroup and the grid."""
    x, y, z = dispatch.grid
    packet = struct.pack("<4x3H2x3I40x", dispatch.threads, 1, 1, x * dispatch.threads, y, z)
    return Allocation("the dispatch packet", np.frombuffer(packet, U8))


def _user_sgprs(descriptor, kernarg, packet):
    """Arguments are not preloaded: the code starts with a prologue for firmware that does not."""
    for name, dwords, value in (
        ("private_segment_buffer", 4, access.ADD_TID_ENABLE << 96),
        ("dispatch_ptr", 2, packet.start),
        ("queue_ptr", 2, 0),
        ("kernarg_segment_ptr", 2, kernarg.start),
        ("dispatch_id", 2, 0),
        ("flat_scratch_init", 2, 0),
        ("private_segment_size", 1, descriptor["private_segment_fixed_size"]),
    ):
        if descriptor.get(f"user_sgpr_{name}"):
            yield from (value >> 32 * index & 0xFFFFFFFF for index in range(dwords))


def _system_sgprs(descriptor, x, y, z):
    values = {
        "workgroup_id_x": x, "workgroup_id_y": y, "workgroup_id_z": z,
        "private_segment_wavefront_offset": 0,
    }  # fmt: skip
    return [value for name, value in values.items() if descriptor.get(f"system_sgpr_{name}")]
