"""A call and its launches as plain data.

A family turns a `Call` and a config into a `Plan` without touching a tensor. So an application,
a compile worker that has no GPU, and `tuner check` all arrive at the very same binaries.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import mul
from typing import Any, NamedTuple

from tuner.core.dtypes import nbytes
from tuner.core.errors import BadInput

COUNTERS = "counters"


class Unfit(BadInput):
    """The config suits the shape but not this call, say its strides. The next one is tried."""


class Operand(NamedTuple):
    """A tensor without its data. Strides count elements."""

    dtype: str  # a key of DTYPES, or torch's name for a dtype that no kernel takes
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True  # to 16 bytes

    @classmethod
    def dense(cls, dtype: str, *shape: int) -> "Operand":
        strides, step = [], 1
        for size in reversed(shape):
            strides.append(step)
            step *= size or 1
        return cls(dtype, shape, tuple(reversed(strides)))

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        if 0 in self.shape:
            return 0
        return 1 + sum(map(mul, self.shape, self.strides)) - sum(self.strides)

    @property
    def nbytes(self) -> int:
        return nbytes(self.dtype, self.span)

    @property
    def is_contiguous(self) -> bool:
        dense = Operand.dense(self.dtype, *self.shape).strides
        axes = zip(self.shape, self.strides, dense, strict=True)
        return 0 in self.shape or all(size == 1 or own == step for size, own, step in axes)

    @property
    def may_overlap(self) -> bool:
        """Whether two of its elements may be one place in memory."""
        reach = 0
        for step, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and step <= reach:
                return 0 not in self.shape
            reach += step * (size - 1)
        return False

    @property
    def tileable(self) -> bool:
        """Whether a tensor descriptor can describe it."""
        *outer, inner = self.strides
        whole = all(step and nbytes(self.dtype, step) % 16 == 0 for step in outer)
        return self.aligned and inner == 1 and whole and self.span > 0


class Output(NamedTuple):
    """A tensor that a call returns. While torch traces the call, its sizes are symbols."""

    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Call:
    """Tensors that were passed as None are left out of `operands`. Options are JSON scalars."""

    operands: Mapping[str, Operand]
    options: Mapping[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {"operands": dict(self.operands), "options": dict(self.options)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Call":
        operands = {
            name: Operand(dtype, tuple(shape), tuple(strides), aligned)
            for name, (dtype, shape, strides, aligned) in data["operands"].items()
        }
        return cls(operands, data["options"])


class Pointer(NamedTuple):
    """The address of an operand, a scratch buffer or COUNTERS, plus `offset` elements."""

    name: str
    offset: int = 0
    unbounded: bool = False  # its size is no part of the shape, so one binary must serve any
    as_bytes: bool = False  # for fp8 on a chip for which Triton knows no such type


class Descriptor(NamedTuple):
    """A tensor descriptor, made on the host. Only for targets with `has_tma`."""

    base: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    layout: Any = None  # in shared memory, for a Gluon kernel


@dataclass(frozen=True)
class Launch:
    """`arguments` has every parameter of `kernel`: a Pointer, a Descriptor, None or a scalar.

    Compile-time constants go as one named tuple, to a parameter `C: tl.constexpr`.
    """

    kernel: Any
    grid: tuple[int, ...]
    arguments: Mapping[str, Any]
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Plan:
    """Launches, in order. One whose grid is empty is skipped.

    `scratch` buffers hold garbage at the start. COUNTERS points to `counters` int32 zeros, which
    the launches must leave as zeros again: that saves a launch to clear them.
    """

    launches: Sequence[Launch]
    scratch: Mapping[str, Operand] = field(default_factory=dict)
    counters: int = 0

    @property
    def needed(self) -> list[Launch]:
        return [launch for launch in self.launches if all(launch.grid)]

    def buffers(self, call: Call) -> dict[str, Operand]:
        """Everything that a Pointer may name."""
        return {**call.operands, **self.scratch, COUNTERS: Operand.dense("i32", self.counters)}
