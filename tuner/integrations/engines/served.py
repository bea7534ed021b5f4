"""How a layer that tuner serves tells its calls, so that they are tuned and compiled ahead."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tuner.kernels.runtime.family import Family
from tuner.kernels.runtime.plan import Call, Operand
from tuner.kernels.runtime.tensors import operand_of

_SERVED = "tuner_served"


class Served(NamedTuple):
    """`calls_at` takes a number of rows, or for attention a `Batch`. It must launch nothing."""

    part: str  # of the engine's variable
    tunable: Family
    calls_at: Callable[[Any], Sequence[Call]]
    knows_strides: bool = True  # False if they show only once the layer has run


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
