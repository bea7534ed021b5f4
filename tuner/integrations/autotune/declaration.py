"""What there is to know of an autotuned kernel apart from any call: enough to make its keys."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError
from tuner.core.fields import Count, Field
from tuner.core.home import Home
from tuner.core.key import digest
from tuner.core.space import Config

FORMAT = 1
DTYPES = "dtypes"  # the last field of every shape

_MAX_BUCKET = 2**30
_MAX_WORD_LENGTH = 160
_WORD = re.compile(r"[a-z0-9_.,()+-]+")
_NUMBER = re.compile(r"-?[0-9]{1,20}")
_TRUTHS = {"true": True, "false": False}


class Unreplayable(TunerError):
    """The daemon could not repeat this call. The kernel keeps working, untuned."""


@dataclass(frozen=True)
class Value(Field):
    """One of the arguments that the kernel names as its key, as `field_value` spells it."""

    def parse(self, value: Any) -> Any:
        if isinstance(value, int):
            return value
        word = str(value).strip().lower()
        return int(word) if _NUMBER.fullmatch(word) else _TRUTHS.get(word, word)


@dataclass(frozen=True)
class Declaration:
    name: str  # module:function
    fields: tuple[str, ...]
    bucketed: tuple[str, ...]
    first: Config
    code: str  # a digest of the kernel, all that it calls, and its configs
    has_reference: bool = False

    @cached_property
    def text(self) -> str:
        members = {name: getattr(self, name) for name in self.__dataclass_fields__}
        if not self.has_reference:  # as declarations were first written, so their keys hold
            del members["has_reference"]
        return json.dumps({"format": FORMAT, **members}, sort_keys=True)

    @cached_property
    def source(self) -> str:
        """The source in its keys. It equals `source_digest` of a file that holds `text`."""
        return hashlib.blake2b(self.text.encode(), digest_size=12).hexdigest()

    def shape_fields(self) -> list[Field]:
        return [
            Count(name, top=_MAX_BUCKET) if name in self.bucketed else Value(name)
            for name in self.fields
        ]

    @classmethod
    def decode(cls, data: Mapping[str, Any]) -> "Declaration":
        fields, bucketed = tuple(data["fields"]), tuple(data["bucketed"])
        first, has_reference = Config(data["first"]), data.get("has_reference", False)
        return cls(data["name"], fields, bucketed, first, data["code"], has_reference)


def declarations_of(home: Home, kernel: str) -> Path:
    """A folder with one file for each version. They outlive recordings, and hold no data."""
    return home.root / "autotuned" / digest(kernel.lower())


def field_names(arguments: list[str]) -> tuple[str, ...]:
    """Fields are in lower case, in which two arguments may be spelled alike."""
    names: list[str] = []
    for argument in arguments:
        name = argument.lower()
        while name in names or name == DTYPES:
            name += "_"
        names.append(name)
    return (*names, DTYPES)


def field_value(value: Any) -> int | str:
    """A whole number, a truth, or a word that the command line gives back unchanged."""
    if isinstance(value, int) and abs(value) < 2**64:
        return value if isinstance(value, bool) else int(value)
    text = "none" if value is None else str(value).replace(" ", "").removeprefix("torch.")
    if len(text) <= _MAX_WORD_LENGTH and _WORD.fullmatch(text) and Value("").parse(text) == text:
        return text
    return f"{''.join(_WORD.findall(text.lower()))[:24]}~{digest(text)[:8]}"
