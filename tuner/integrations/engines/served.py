"""How a layer that tuner serves tells its calls, so that they are tuned and compiled ahead."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from tuner.core.fields import Count
from tuner.kernels.runtime.family import Family
from tuner.kernels.runtime.plan import Call, Operand
from tuner.kernels.runtime.tensors import operand_of

_SERVED = "tuner_served"
_ROWS = Count("m")


class Rivals(NamedTuple):
    """One call of a layer on the same random inputs."""

    ours: Callable[[], object]
    theirs: Callable[[], object]


@dataclass
class Contest:
    """A layer that can run on either kernel, and chooses by its number of rows."""

    incumbent: str  # the engine's kernel, with the engine's release
    label: str  # the layer's sizes, for the log
    unraced: bool  # whether tuner's kernel serves where no race was run
    rivals_at: Callable[[int], Rivals]
    is_triton: bool = False  # the incumbent, which so must be warmed
    raced: dict[int, bool] = field(default_factory=dict)  # whether tuner's won, by bucket
    is_settled: bool = False  # no more races will be run

    def is_ours(self, rows: int) -> bool:
        return self.raced.get(_ROWS.bucket(rows), self.unraced)

    @property
    def is_ever_ours(self) -> bool:
        return self.unraced or any(self.raced.values())


class Served(NamedTuple):
    """`calls_at` takes a number of rows, or for attention a `Batch`. It must launch nothing."""

    part: str  # of the engine's variable
    tunable: Family
    calls_at: Callable[[Any], Sequence[Call]]
    knows_strides: bool = True  # False if they show only once the layer has run
    contest: Contest | None = None


def declare(owner: Any, served: Served) -> None:
    """`owner` is the layer's module, or its attention implementation."""
    vars(owner)[_SERVED] = served


def declared(owner: Any) -> Served | None:
    served: Served | None = getattr(owner, "__dict__", {}).get(_SERVED)
    return served


def call_of(tunable: Family, **arguments: Any) -> Call:
    """From fields of the family's `Tensors` and `Options`. An Operand may stand for a tensor."""
    given = tunable.unpacked(arguments)
    operands = {
        name: operand_of(value.data) if isinstance(value, Tensor) else value
        for name in tunable.Tensors._fields
        if (value := given.pop(name, None)) is not None
    }
    return Call(operands, tunable.Options(**given)._asdict())


def with_rows(operand: Operand, rows: int) -> Operand:
    return operand._replace(shape=(rows, *operand.shape[1:]))
