"""What `torch.compile` traces in place of `tuner.lookup`: the choice becomes a constant.

A dynamic size is guarded by its bucket, so that sizes which share a winner share a graph. torch is
not imported here: Dynamo finds these functions through attributes.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any, TypeVar

from tuner.client.session import Choice
from tuner.core import registry
from tuner.core.errors import BadInput
from tuner.core.fields import Count, Shape
from tuner.core.space import Config

F = TypeVar("F", bound=Callable[..., Any])


def traceable(lookup: F) -> F:
    """Leaves `lookup` itself as it is, so an eager call pays nothing."""

    @_constant
    def constant_lookup(kernel: str, device: Any, fields: Any) -> Any:
        config, source = lookup(kernel, device=device, **dict(fields))
        return tuple(config.items()), source

    def traced(kernel: str, /, *, device: Any = None, **fields: Any) -> Choice:
        ends = [(name, _ends(kernel, name, value)) for name, value in fields.items()]
        if _is_one_bucket(kernel, tuple(ends)):
            given = [(name, values[-1]) for name, values in ends]
        else:
            given = [(name, _specialized(value)) for name, value in fields.items()]
        items, source = constant_lookup(kernel, _specialized(device), tuple(given))
        return Choice(Config(items), source)

    lookup._torchdynamo_inline = traced  # type: ignore[attr-defined]
    return lookup


def _constant(function: F) -> F:
    """As `torch.compiler.assume_constant_result`: it runs once, untraced, on plain values."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _specialized(value: Any) -> Any:
    """Makes Dynamo guard on the exact value of a symbolic number."""
    if isinstance(value, bool):
        return True if value else False  # noqa: SIM210 (`bool` would leave it symbolic)
    return operator.index(value) if isinstance(value, int) else value


def _ends(kernel: str, name: str, value: Any) -> tuple[Any, ...]:
    """The smallest and the largest value that the guards let through."""
    if isinstance(value, int) and not isinstance(value, bool):
        for low, high in _ranges(kernel, name):
            if low <= value <= high:
                return low, high
    return (_specialized(value),)


@_constant
def _ranges(kernel: str, name: str) -> tuple[tuple[int, int], ...]:
    """Of a `Count`'s buckets. Other fields have none."""
    for field in registry.find(kernel).fields:
        if field.name == name and isinstance(field, Count):
            tops = sorted({field.bucket(1 << power) for power in range(field.top.bit_length() + 1)})
            highs = [*(top for top in tops[:-1] if top < field.most), field.most]
            lows = [max(field.least, 1), *(max(field.least, high + 1) for high in highs[:-1])]
            return tuple(zip(lows, highs, strict=True))
    return ()


@_constant
def _is_one_bucket(kernel: str, ends: Any) -> bool:
    """A kernel may bucket in its own way, so every corner of the guarded range is tried."""
    tunable, names = registry.find(kernel), [name for name, _ in ends]
    buckets: list[Shape | None] = []
    for corner in product(*(values for _, values in ends)):
        buckets.append(None)
        with suppress(BadInput):
            buckets[-1] = tunable.bucket(tunable.shape(dict(zip(names, corner, strict=True))))
    return buckets[-1] is not None and all(each in (None, buckets[-1]) for each in buckets)
