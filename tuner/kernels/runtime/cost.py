"""How long a pipelined tile loop takes on a chip, in clocks: the search's prior.

A family's `cost.py` describes a config as one `Loop` for each launch. This module adds occupancy,
wave quantization, and a roofline over the matrix unit, shared memory, instruction issue, bytes in
flight, L2 and DRAM. The rates are rough, so each config is estimated on an ensemble of chips
around the nominal one, and the search learns from its trials which of them to believe.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tuner.core.target import Target
from tuner.core.tunable import Binary

Array = NDArray[np.float64]


class Unit(NamedTuple):
    """One SM or CU. Rates are for one clock."""

    flops: int  # of the matrix unit, on 16-bit operands
    dram_bytes: int  # its share of the chip's bandwidth
    simds: int = 4
    lanes: int = 128  # of all SIMDs together
    registers: int = 2**16
    max_registers: int = 255  # of one thread
    max_threads: int = 2048


_CDNA = Unit(1024, 8, lanes=64, registers=2**17, max_registers=512)
_RDNA = Unit(512, 4, simds=2, lanes=64, registers=3 * 2**15, max_registers=256, max_threads=1024)
# By architecture, or else by matrix unit.
_UNITS = {
    "mma": Unit(1024, 4, max_threads=1536),
    "sm_80": Unit(2048, 12),
    "wgmma": Unit(4096, 16),
    "tcgen05": Unit(8192, 24),
    "mfma": _CDNA,
    "gfx942": _CDNA._replace(flops=2048),
    "gfx950": _CDNA._replace(flops=4096, dram_bytes=12),
    "wmma": _RDNA,
    "gfx1200": _RDNA._replace(flops=1024),
    "gfx1201": _RDNA._replace(flops=1024),
    "none": _RDNA._replace(flops=256),
}

# The nominal value, and the deviation of its logarithm over the ensemble.
_UNCERTAIN = {
    "flops": (1.0, 0.2),  # these four multiply a Unit's or a Loop's own figures
    "dram": (1.0, 0.25),
    "instructions": (1.0, 0.5),
    "registers": (1.0, 0.4),
    "l2_bytes": (64.0, 0.3),  # a clock, to one unit
    "shared_bytes": (128.0, 0.3),  # a clock
    "latency": (700.0, 0.35),  # clocks of a round trip to memory
    "barrier": (40.0, 0.6),  # clocks
    "stall": (1.0, 0.6),  # clocks that a lone warp waits for each one that it issues in
    "drift": (0.6, 0.6),  # how far one warp's dots run beside the rest of another's step
    "run_overhead": (8.0, 0.8),  # bytes' worth, for each contiguous run that is loaded
    "edge": (1.0, 0.5),  # multiplies prologues and epilogues
}
_ENSEMBLE = 32
_BASE_REGISTERS = 32  # indices, pointers and loop state
_LAUNCH_CLOCKS = 1500
_MAX_RESIDENT = 16
_SURPRISE = 0.03  # a binary that moves its estimate by less is not worth rating all anew
_LIKE_PRESSURE = 0.15  # in the logarithm of registers wanted over registers allowed
_EDGE_BYTES_IN_FLIGHT = 256  # of a thread


class Loop(NamedTuple):
    """One launch. Work is that of one program in one step, unless it says otherwise."""

    kernel: str  # the name of its Binary
    programs: float  # or work items, if it is persistent
    steps: float  # of a program, on average
    max_steps: float
    num_warps: int
    num_stages: int
    shared_bytes: float
    registers: float  # of a thread, for its tiles
    load_bytes: float
    run_bytes: float  # how many of them are contiguous
    dram_bytes: float  # of the whole launch
    matrix_clocks: float = 0  # with the whole unit
    operand_bytes: float = 0  # read from shared memory
    instructions: float = 0  # of all threads, beside the matrix unit's
    barriers: float = 1
    is_async: bool = False  # whether a program's dots run beside its other instructions
    round_trips: float = 1  # dependent accesses to memory before and after a program's loop
    edge_bytes: float = 0  # that a program moves before and after its loop
    programs_per_unit: int = 0  # if it is persistent
    waves_per_eu: int = 0


class Dot(NamedTuple):
    """What one `tl.dot` costs a program."""

    clocks: float
    a_bytes: float  # read from shared memory, by all warps
    b_bytes: float
    accumulators: float  # of a thread
    fragments: float  # a thread's registers for operands
    is_async: bool


def unit_of(target: Target) -> Unit:
    return _UNITS.get(target.arch) or _UNITS[target.chip.matrix]


@lru_cache(4096)
def dot(
    target: Target, m: int, n: int, k: int, size: float, num_warps: int,
    instruction: int = 0, by_rows: bool = False,
) -> Dot:  # fmt: skip
    """[m, k] @ [k, n], of `size`-byte elements. `instruction` is `matrix_instr_nonkdim`.

    Warps share out the result, and each reads the operands of its part. Warps for which no part
    is left repeat another's. `by_rows` gives each whole rows, as a chained dot needs.
    """
    matrix, wave = target.chip.matrix, target.chip.wave
    rate = unit_of(target).flops * (2 / size if size <= 2 else 1 / 8)
    is_async = matrix in ("wgmma", "tcgen05") and m >= 64 and num_warps % 4 == 0
    if is_async:  # four warps act as one
        groups, min_m, min_n = num_warps // 4, 64, 8
        down = groups if by_rows else min(groups, m // 64)
    else:
        side = instruction or (32 if matrix == "mfma" and min(m, n) >= 32 else 16)
        groups, min_m, min_n = num_warps, side, 8 if target.vendor == "nvidia" else side
        square = 2 ** round(math.log2(groups * m / n) / 2)
        down = groups if by_rows else max(min(square, groups, m // min_m), 1)
        rate = min(rate, 2560 * 2 / size) if target.vendor == "nvidia" else rate  # mma.sync
    rows, columns = max(m / down, min_m), max(n * down / groups, min_n)
    accumulators = groups * rows * columns / (num_warps * wave)
    # An asynchronous instruction reads all of B for every 64 rows, and holds no operands.
    b_reads = rows / 64 if is_async else 1
    held = min(k, 32) if target.vendor == "nvidia" else k  # AMD's compiler loads a whole step
    copies = 2 if target.arch.startswith("gfx11") else 1  # both halves of a wave hold them
    return Dot(
        2 * groups * rows * columns * k / rate,
        groups * rows * k * size,
        groups * columns * k * size * b_reads,
        0 if is_async and matrix == "tcgen05" else accumulators,  # in tensor memory
        0 if is_async else copies * (rows + columns) * held * size / (4 * wave),
        is_async,
    )


def copy_cost(target: Target, size: float, threads: int, tma: bool) -> tuple[float, float]:
    """The instructions, and a thread's registers, that bring `size` bytes to shared memory."""
    if tma:
        return 8 * threads, 0
    vectors = size / 16
    if target.vendor == "nvidia":  # cp.async: an address each
        return 6 * vectors, 2 * vectors / threads
    return 8 * vectors, 5 * vectors / threads  # the data passes through registers


def gemm_loop(
    kernel: str, target: Target, config: Mapping[str, Any], tile: tuple[int, int, int],
    size: float, num_warps: int, num_stages: int, tma: tuple[bool, bool], promotes: bool,
    rows: float, w_size: float = 0, unpacking: float = 0, **launch: Any,
) -> Loop:  # fmt: skip
    """The main loop of x @ w.T on a `tile` of (m, n, k), of whose rows `rows` exist on average.

    `tma` is for x and for w. `promotes` adds each step's product to a second accumulator, as fp8
    does. `launch` has the Loop's fields that depend on the grid.

    Packed weights are loaded at `w_size` bytes each, and widened by `unpacking` instructions.
    """
    (m, n, k), threads, w_size = tile, num_warps * target.chip.wave, w_size or size
    sides = (n, m) if config.get("swap") else (m, n)
    product = dot(target, *sides, k, size, num_warps, config.get("matrix_instr_nonkdim", 0))
    x_issue, x_registers = copy_cost(target, m * k * size, threads, tma[0])
    w_issue, w_registers = copy_cost(target, n * k * w_size, threads, tma[1])
    stage_bytes, operand_bytes = (m * size + n * w_size) * k, product.a_bytes + product.b_bytes
    buffers = max(num_stages - (not product.is_async), 1)
    shared_bytes = buffers * stage_bytes + launch.pop("staging_bytes", 0)
    if unpacking and config.get("swap"):  # each warp widens what it multiplies, in registers
        w_issue += unpacking * product.a_bytes / size
        operand_bytes -= product.a_bytes * (1 - w_size / size)
    elif unpacking:
        w_issue += unpacking * n * k
        operand_bytes, shared_bytes = operand_bytes + n * k * size, shared_bytes + n * k * size
    return Loop(
        kernel,
        num_warps=num_warps,
        num_stages=num_stages,
        shared_bytes=shared_bytes,
        registers=(1 + promotes) * product.accumulators
        + (product.fragments + x_registers + w_registers),
        load_bytes=(rows * size + n * w_size) * k,
        run_bytes=k * size,
        matrix_clocks=product.clocks * (2 if config.get("late_scales") else 1),
        operand_bytes=operand_bytes + (0 if product.is_async else stage_bytes),
        instructions=x_issue + w_issue + 16 * threads + 2 * promotes * m * n,
        barriers=1 if product.is_async else 2,
        is_async=product.is_async and not promotes,
        waves_per_eu=config.get("waves_per_eu", 0),
        **launch,
    )


class LoopModel:
    """A `CostModel` for a kernel whose launches run one after another."""

    def __init__(
        self, target: Target, describe: Callable[[Mapping[str, Any]], Sequence[Loop]]
    ) -> None:
        self._target, self._describe = target, describe
        self._loops: dict[tuple[Any, ...], Sequence[Loop]] = {}
        self._clocks: dict[Loop, Array] = {}
        self._compiled: dict[tuple[Any, ...], tuple[Loop, Binary]] = {}

    def loops(self, config: Mapping[str, Any]) -> Sequence[Loop]:
        if (key := tuple(config.items())) not in self._loops:
            self._loops[key] = self._describe(config)
        return self._loops[key]

    def estimate(self, configs: Sequence[Mapping[str, Any]]) -> Array:
        launches = list(map(self.loops, configs))
        loops = [loop for its_loops in launches for loop in its_loops]
        if new := list({loop: None for loop in loops if loop not in self._clocks}):
            self._clocks.update(zip(new, self._estimate(new), strict=True))
        firsts = np.cumsum([0, *map(len, launches[:-1])])
        return np.add.reduceat(np.array([self._clocks[loop] for loop in loops]), firsts)

    def learn(self, config: Mapping[str, Any], binaries: Sequence[Binary]) -> bool:
        before, left = self.estimate([config]), list(binaries)
        for loop in self.loops(config):
            if binary := next((each for each in left if each.name == loop.kernel), None):
                left.remove(binary)
                self._compiled[_footprint(loop)] = loop, binary
        after = self._estimate(self.loops(config)).sum(axis=0)
        if is_surprise := bool(np.abs(np.log(after / before)).mean() > _SURPRISE):
            self._clocks.clear()
        return is_surprise

    def _estimate(self, loops: Sequence[Loop]) -> Array:
        table = _table(loops)
        wanted, limit = _registers(table, self._target, _CHIPS.registers)
        spills = np.maximum(_excess(wanted, limit) + self._missed_spills(table), 0)
        for row, loop in enumerate(loops if self._compiled else ()):
            if compiled := self._compiled.get(_footprint(loop)):
                table.shared_bytes[row] = compiled[1].shared_bytes
                if compiled[1].spills is not None:
                    spills[row] = compiled[1].spills
        resident = _occupancy(table, self._target, np.minimum(wanted, limit))
        return _clocks(table, self._target, _CHIPS, resident, spills)

    def _missed_spills(self, table: Any) -> Any:
        """The estimate's error on compiled loops that are under a like register pressure."""
        known = [pair for pair in self._compiled.values() if pair[1].spills is not None]
        if not known:
            return 0
        wanted, limit = _registers(_table([loop for loop, _ in known]), self._target, 1)
        errors = np.array([[binary.spills] for _, binary in known]) - _excess(wanted, limit)
        gaps = np.log(np.divide(*_registers(table, self._target, 1)) / (wanted / limit).T)
        weights = np.exp(-((gaps / _LIKE_PRESSURE) ** 2))
        total = (weights * errors.T).sum(axis=1, keepdims=True)
        return total / (weights.sum(axis=1, keepdims=True) + 1)  # the estimate has a vote too


def _table(loops: Sequence[Loop]) -> SimpleNamespace:
    """A column for each of Loop's numbers."""
    columns = np.array([loop[1:] for loop in loops], dtype=float).T[:, :, None]
    return SimpleNamespace(**dict(zip(Loop._fields[1:], columns, strict=True)))


def _footprint(loop: Loop) -> tuple[Any, ...]:
    """Loops that agree in this differ only in their grids, so one's binary speaks for all."""
    return (
        loop.kernel, loop.num_warps, loop.num_stages, loop.shared_bytes, loop.registers,
        loop.matrix_clocks, loop.waves_per_eu,
    )  # fmt: skip


def _registers(loop: Any, target: Target, overhead: Any) -> tuple[Array, Array]:
    """How many a thread wants, and how many it may have."""
    unit = unit_of(target)
    sharing = np.maximum(loop.num_warps, loop.waves_per_eu * unit.simds) * target.chip.wave
    wanted = loop.registers + (_BASE_REGISTERS + loop.registers / 4) * overhead
    return wanted, np.minimum(unit.max_registers, unit.registers / sharing)


def _excess(wanted: Array, limit: Array) -> Array:
    """A compiler recomputes and reorders before it spills."""
    return np.maximum(wanted - 1.1 * limit, 0)


def _occupancy(loop: Any, target: Target, registers: Array) -> Array:
    """The programs that are resident on a unit."""
    unit, threads = unit_of(target), loop.num_warps * target.chip.wave
    reserved = 1024 * (target.vendor == "nvidia")  # by the driver, for each program
    by_shared = (target.chip.shared_bytes + reserved) / np.maximum(loop.shared_bytes + reserved, 1)
    by_threads = np.minimum(unit.max_threads, unit.registers / registers) / threads
    by_grid = np.where(loop.programs_per_unit, loop.programs_per_unit, _MAX_RESIDENT)
    resident: Array = np.floor(np.minimum(np.minimum(by_shared, by_grid), by_threads) + 1e-6)
    return np.maximum(resident, 1)


def _clocks(loop: Any, target: Target, chip: Any, resident: Array, spills: Array) -> Array:
    """`loop` has a column for each of Loop's fields, and `chip` a row for each of _UNCERTAIN."""
    unit = unit_of(target)
    threads = loop.num_warps * target.chip.wave
    spilled_bytes = 8 * spills * threads  # stored and loaded in each step

    # One step of one program: the clocks for which it holds each of the unit's resources.
    scatter = 1 + chip.run_overhead / loop.run_bytes
    matrix = loop.matrix_clocks / chip.flops
    shared = (loop.operand_bytes + spilled_bytes) / chip.shared_bytes
    issue = (loop.instructions + spilled_bytes / 4) * chip.instructions / unit.lanes
    load = loop.load_bytes * scatter / chip.l2_bytes
    busy = _soft_max(matrix, shared, issue)

    # Its critical path. Too few warps leave SIMDs idle, and cannot cover each other's stalls.
    warps_per_simd = loop.num_warps / unit.simds
    idle = np.maximum(1 / warps_per_simd, 1)
    dots = _soft_max(matrix * idle, shared)
    stalls = chip.stall / np.maximum(warps_per_simd, 1)
    others = issue * idle * (1 + stalls) + loop.barriers * chip.barrier
    drift = np.minimum(chip.drift * np.maximum(1 - 1 / warps_per_simd, 0), 1)
    in_turn = dots + others - drift * np.minimum(dots, others)
    path = np.where(loop.is_async, _soft_max(dots, others), in_turn)
    # Little's law. A buffer that is refilled in place is not in flight while it is read.
    in_place = (loop.num_stages == 1) | ((target.vendor == "nvidia") & (loop.is_async == 0))
    fetch = (chip.latency + load + in_place * dots) / np.maximum(loop.num_stages - 1, 1)

    # Outside the loop nothing is pipelined, and what is in flight must fit the threads' registers.
    trips = 1 + loop.round_trips + loop.edge_bytes / (threads * _EDGE_BYTES_IN_FLIGHT)
    edge = chip.edge * (trips * chip.latency + loop.edge_bytes / chip.l2_bytes) + path
    dram = loop.dram_bytes * scatter / (loop.programs * unit.dram_bytes * target.units * chip.dram)

    def step(together: Any) -> Array:
        contention = busy * np.sqrt(np.sqrt(together**4 - 1))
        return _soft_max(path, contention, together * load, fetch)

    # Whole waves, then the rest. Between waves, other programs or a prefetch cover an edge.
    slots = resident * target.units
    waves = np.ceil(loop.programs / slots) - 1
    rest = loop.programs - waves * slots
    exposed = edge / (resident + (loop.programs_per_unit > 0))
    full_step, last_step = step(resident), step(np.ceil(rest / target.units))
    wave = _soft_max(loop.steps * full_step + exposed, slots * dram)
    quantized = waves * wave + _soft_max(loop.steps * last_step, rest * dram)
    # Programs of unequal length blur the waves, and the longest may end alone.
    ragged = np.minimum(loop.max_steps / loop.steps - 1, 1) * (waves > 0)
    blurred = ragged * wave * loop.programs / slots + (1 - ragged) * quantized
    steps_left = loop.max_steps - blurred / np.where(waves > 0, full_step, last_step)
    clocks: Array = _LAUNCH_CLOCKS + edge + blurred + np.maximum(steps_left, 0) * step(1)
    return clocks


def _soft_max(*terms: Any) -> Array:
    """The 4-norm: work that overlaps never does so perfectly."""
    norm: Array = np.sqrt(np.sqrt(sum(np.square(np.square(term)) for term in terms)))
    return norm


def _ensemble() -> SimpleNamespace:
    """Orthogonal draws in opposite pairs, so that few of them have the right mean and spread."""
    half = _ENSEMBLE // 2
    draws = np.linalg.qr(np.random.RandomState(0).normal(size=(half, len(_UNCERTAIN))))[0]
    rows = math.sqrt(half) * np.vstack([draws, -draws]).T
    return SimpleNamespace(
        **{
            name: nominal * np.exp(deviation * row)
            for (name, (nominal, deviation)), row in zip(_UNCERTAIN.items(), rows, strict=True)
        }
    )


_CHIPS = _ensemble()
