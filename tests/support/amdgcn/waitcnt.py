"""Which memory accesses a wave still has in flight, and what may not happen until they are done.

An access waits in a queue. A wait for a counter to fall to n retires all but the last n of its
queue, except that scalar loads return in any order, so only a wait for 0 retires them.
"""

import re
from typing import NamedTuple

import numpy as np

from support.amdgcn.decode import VCC, Instruction
from support.amdgcn.faults import MissingWait

LOADS, STORES, LDS, SCALAR = range(4)  # CDNA's stores queue with its loads

_QUEUES = {
    "vmcnt": (LOADS,), "vscnt": (STORES,), "lgkmcnt": (LDS, SCALAR), "expcnt": (),
    "loadcnt": (LOADS,), "storecnt": (STORES,), "dscnt": (LDS,), "kmcnt": (SCALAR,),
    "samplecnt": (), "bvhcnt": (),
}  # fmt: skip
_MAX_IN_FLIGHT = 64  # a wave stalls when a counter is full
# What an access holds up is a set of bits: VGPRs and AGPRs, SGPRs, and one for all atomics.
_FIRST_SGPR_BIT, _HOLDS_ATOMICS = 512, 1 << 1024
_VCC = 3 << _FIRST_SGPR_BIT + VCC
_VECTOR_MEMORY = re.compile(r"(global|buffer|scratch)_(load|store|atomic)")
_LDS_LOAD = re.compile(r"ds_(read|load|swizzle|bpermute|\w+_rtn)")
_WRITE_BACKS = ("buffer_wbl2", "global_wb")
_BARRIERS = ("s_barrier", "s_barrier_signal")

WAITS = {
    "s_waitcnt", "s_wait_loadcnt_dscnt", "s_wait_storecnt_dscnt",
    *(f"{prefix}_{counter}" for prefix in ("s_wait", "s_waitcnt") for counter in _QUEUES),
}  # fmt: skip


def returns_value(atomic):
    modifiers = atomic.modifiers
    is_asked = "glc" in modifiers or "sc0" in modifiers or "RETURN" in modifiers.get("th", "")
    return is_asked or "_rtn" in atomic.name


def loads_to_lds(instruction):
    return "lds" in instruction.modifiers or "_load_lds_" in instruction.name


def _limits_of(wait):
    """How many accesses may stay in flight, by queue."""
    if wait.name == "s_waitcnt":
        counts = {name: int(n) for name, n in re.findall(r"(\w+)\((\d+)\)", wait.text)}
    else:
        counters, value = wait.name.split("_")[2:], wait.operands[-1].value
        values = (value >> 8 & 63, value & 63) if len(counters) == 2 else (value,)
        counts = dict(zip(counters, values, strict=True))
    limits = {queue: count for name, count in counts.items() for queue in _QUEUES[name]}
    return {queue: count for queue, count in limits.items() if queue != SCALAR or not count}


def _queue_of(instruction, generation):
    """The queue that it joins or None, and whether its first operand is loaded."""
    name = instruction.name
    if name.startswith("s_load"):
        return SCALAR, True
    if name.startswith("ds_"):
        return LDS, bool(_LDS_LOAD.match(name))
    if match := _VECTOR_MEMORY.match(name):
        if match[2] == "load" or (match[2] == "atomic" and returns_value(instruction)):
            return LOADS, not loads_to_lds(instruction)
    elif name not in _WRITE_BACKS:
        return None, False
    return LOADS if generation == 9 else STORES, False


def _registers(operands):
    """As a set of bits."""
    bits = 0
    for kind, first, count, *_ in operands:
        if kind in ("v", "s"):
            bits |= (1 << count) - 1 << first + _FIRST_SGPR_BIT * (kind == "s")
    return bits


class _Effect(NamedTuple):
    instruction: Instruction
    needs: int  # what must not be held by any access in flight
    queue: int | None
    holds: int
    limits: dict[int, int] | None


def _effect(instruction, generation):
    name, operands = instruction.name, instruction.operands
    if name in WAITS:
        return _Effect(instruction, 0, None, 0, _limits_of(instruction))
    queue, is_load = _queue_of(instruction, generation)
    holds = _registers(operands[:1]) if is_load else 0
    needs = _registers(operands[is_load:])
    if instruction.partner:
        needs |= _registers(instruction.partner.operands)
    if "_vcc" in name:
        needs |= _VCC
    if "_atomic_" in name:
        needs |= _HOLDS_ATOMICS
    if name in _WRITE_BACKS:
        holds = _HOLDS_ATOMICS  # a release: other XCDs must find the data before the flag
    return _Effect(instruction, needs, queue, holds, None)


class Scoreboard:
    """A wave's queues depend only on its path, so each block is followed once from each state.

    A state is a number that stands for the four queues. 0 has nothing in flight.
    """

    def __init__(self, kernel):
        self._kernel = kernel
        self._effects = [_effect(each, kernel.generation) for each in kernel.instructions]
        self._states = [((), (), (), ())]
        self._numbers = {self._states[0]: 0}
        self._transitions = {}

    def after(self, state, start, end):
        """The state after the instructions from `start` to `end`. Raises MissingWait."""
        if (state, start) not in self._transitions:
            queues = self._follow(self._states[state], self._effects[start:end])
            if queues not in self._numbers:
                self._numbers[queues] = len(self._states)
                self._states.append(queues)
            self._transitions[state, start] = self._numbers[queues]
        return self._transitions[state, start]

    def _follow(self, state, effects):
        queues = list(state)
        held = list(map(_union, queues))
        for instruction, needs, queue, holds, limits in effects:
            for waited, limit in (limits or {}).items():
                queues[waited] = _last(queues[waited], limit)
                held[waited] = _union(queues[waited])
            for other, bits in enumerate(held):
                # Loads of one queue may share a destination, if they return in order.
                is_ordered = other == queue != SCALAR
                if clash := bits & (needs if is_ordered else needs | holds):
                    raise MissingWait(_describe(clash)).at(self._kernel, instruction)
            if queue is not None:
                queues[queue] = _last((*queues[queue], holds), _MAX_IN_FLIGHT)
                held[queue] |= holds
        return tuple(queues)


def _last(queue, count):
    """Without leading entries that hold nothing, so that equal states are found equal."""
    start = max(len(queue) - count, 0)
    while start < len(queue) and not queue[start]:
        start += 1
    return queue[start:]


def _union(queue):
    bits = 0
    for holds in queue:
        bits |= holds
    return bits


def _describe(clash):
    if clash & _HOLDS_ATOMICS:
        return "an atomic is issued before the s_waitcnt of the L2 write-back"
    file, number = divmod(clash.bit_length() - 1, 256)
    return f"{'vas'[file]}{number} is used before the s_waitcnt of its load"


class LdsWrites:
    """Writes to LDS through one queue: by LDS stores, or by loads from global memory.

    A store is a hazard to other waves once its own has passed a barrier without waiting for it.
    A load is one to every wave from the start.
    """

    def __init__(self, queue, waves, dwords):
        self._queue = queue
        self._issued, self._exposed, self._retired = np.zeros((3, waves), int)  # tickets
        self._wave, self._ticket = np.zeros((2, dwords), np.int32)  # of each dword's last write

    def issue(self, rows):
        self._issued[rows] += 1
        if self._queue == LOADS:
            self.expose(rows)

    def expose(self, rows):
        self._exposed[rows] = self._issued[rows]

    def wait(self, rows, limit):
        self._retired[rows] = np.maximum(self._retired[rows], self._issued[rows] - limit)

    def start(self, waves, addresses, size):
        dwords = _dwords(addresses, size)
        self._wave[dwords], self._ticket[dwords] = waves, self._issued[waves]

    def check(self, waves, addresses, size):
        if not (self._exposed > self._retired).any():
            return
        dwords = _dwords(addresses, size)
        writers, tickets = self._wave[dwords], self._ticket[dwords]
        in_flight = (self._retired[writers] < tickets) & (tickets <= self._exposed[writers])
        if (in_flight & ((writers != waves) | (self._queue == LOADS))).any():
            write = "load into it" if self._queue == LOADS else "store of another wave"
            raise MissingWait(f"LDS is used before the s_waitcnt of a {write}")


def counting_steps(instruction, generation, queue):
    """They tell that queue's `LdsWrites` what the instruction does to it."""
    if instruction.name in WAITS:
        if (limit := _limits_of(instruction).get(queue)) is not None:
            yield lambda waves: waves.memory.lds_writes[queue].wait(waves.rows, limit)
    elif instruction.name in _BARRIERS:
        yield lambda waves: waves.memory.lds_writes[queue].expose(waves.rows)
    elif _queue_of(instruction, generation)[0] == queue:
        yield lambda waves: waves.memory.lds_writes[queue].issue(waves.rows)


def _dwords(addresses, size):
    return addresses // 4 + np.arange(max(size // 4, 1))[:, None]
