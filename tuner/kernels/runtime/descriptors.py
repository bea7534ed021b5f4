"""Tensor descriptors at launch, where only their address changes from call to call."""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

_REMEMBERED_ADDRESSES = 256


class Argument(NamedTuple):
    """What a launch takes in place of one descriptor: `at(address)`, and then `fixed`."""

    at: Callable[[int], Any]
    fixed: Sequence[Any] = ()


class _Address(int):
    """Stands for the tensor under a descriptor."""

    data_ptr = int.__int__


def prepare(run: Any, descriptors: Sequence[Any]) -> tuple[Any, list[Argument]]:
    """A compiled kernel's launcher, and the arguments that it takes for its descriptors.

    Triton encodes every descriptor again at each launch, which costs as much host time as all the
    rest. Where its launcher is built as in 3.6, the encodings are remembered and that is skipped.
    """
    inner = getattr(run, "launch", None)
    found = inspect.getclosurevars(inner) if descriptors and inspect.isfunction(inner) else None
    encode = found and found.globals.get("make_tensordesc_arg")
    layouts = found and found.nonlocals.get("tensordesc_meta")
    if not (found and encode and layouts and all(layouts) and "launcher" in found.nonlocals):
        return run, [_argument(descriptor, lambda moved: [moved]) for descriptor in descriptors]
    direct = copy.copy(run)
    direct.launch = found.nonlocals["launcher"]
    return direct, [
        _argument(
            descriptor,
            lambda moved, layout=layout: encode(moved, layout),  # type: ignore[misc]
            (*descriptor.shape, *descriptor.strides),
        )
        for descriptor, layout in zip(descriptors, layouts, strict=True)
    ]


def _argument(
    descriptor: Any, encode: Callable[[Any], Sequence[Any]], fixed: Sequence[Any] = ()
) -> Argument:
    @lru_cache(_REMEMBERED_ADDRESSES)
    def at(address: int) -> Any:
        moved = copy.copy(descriptor)
        moved.base = _Address(address)
        return encode(moved)[0]

    return Argument(at, fixed)
