"""The fields that make up a shape: how each is spelled, bounded and bucketed."""

import operator
import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tuner.core.dtypes import FLOATS, SPELLINGS
from tuner.core.errors import BadInput, quoted

Shape = Mapping[str, Any]
"""Field names to ints, bools and strings, all fields present and in canonical spelling."""

MAX_SIZE = 2**31 - 1

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def cdiv(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


@dataclass(frozen=True)
class Field:
    """A field is required unless it has a `default`, or is `derived` by `Tunable.complete`."""

    name: str
    _: KW_ONLY
    default: Any = None
    derived: bool = False

    def parse(self, value: Any) -> Any:
        raise NotImplementedError

    def bucket(self, value: Any) -> Any:
        return value

    def refuse(self, value: Any, expected: str) -> BadInput:
        return BadInput(f"{self.name} must be {expected}, not {quoted(value)}")


@dataclass(frozen=True, kw_only=True)
class Size(Field):
    """A model's own size, which is keyed exactly."""

    least: int = 0
    most: int = MAX_SIZE

    def parse(self, value: Any) -> int:
        size = _whole_number(value)
        if size is None or not self.least <= size <= self.most:
            raise self.refuse(value, f"a whole number from {self.least} to {self.most}")
        return size


@dataclass(frozen=True, kw_only=True)
class Count(Size):
    """A size that varies from call to call. It is keyed by the next power of two.

    Sizes up to `bottom` share the first bucket, and sizes above `top` share the last.
    """

    bottom: int = 1
    top: int = 16384

    def bucket(self, value: int) -> int:
        return min(max(next_power_of_two(value), self.bottom), self.top)

    def low_end(self, bucket: int) -> int:
        return 1 if bucket <= self.bottom else bucket // 2 + 1


@dataclass(frozen=True, kw_only=True)
class OneOf(Field):
    """One of a few words, in any letter case. `aliases` maps other spellings to them."""

    words: tuple[str, ...]
    aliases: Mapping[str, str] | None = None

    def parse(self, value: Any) -> str:
        spelled = str(value).strip().lower().removeprefix("torch.")
        word = (self.aliases or {}).get(spelled, spelled)
        if word not in self.words:
            raise self.refuse(value, "one of " + ", ".join(self.words))
        return word


@dataclass(frozen=True, kw_only=True)
class Flag(Field):
    def parse(self, value: Any) -> bool:
        truth = _TRUTHS.get(str(value).strip().lower())
        if truth is None:
            raise self.refuse(value, "true or false")
        return truth


def dtype_field(
    name: str = "dtype", words: tuple[str, ...] = FLOATS, *, derived: bool = False
) -> OneOf:
    """A field that takes tuner's dtype names, torch's, and torch dtypes themselves."""
    return OneOf(name, words=words, aliases=SPELLINGS, derived=derived)


def shape_text(shape: Shape) -> str:
    """The shape as the command line takes it."""
    return " ".join(f"{name}={str(value).lower()}" for name, value in shape.items())


def _whole_number(value: Any) -> int | None:
    if isinstance(value, str):
        return int(value) if re.fullmatch(r"\s*[+-]?[0-9](_?[0-9]){0,30}\s*", value) else None
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None
