"""A miss, and the file in the spool that reports it."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tuner.core.errors import BadInput
from tuner.core.files import read_regular
from tuner.core.home import Home
from tuner.core.key import Key, digest

SPOOL_FORMAT = 1
MAX_SPOOL_FILES = 10_000
MAX_SPOOL_FILE_BYTES = 64 * 1024
MAX_REPORTED_SIZES = 4
RECORDED_MISS = "miss.json"
_MAX_KEY_PART = 1024
_MAX_USES = 2**53


class NewerFormat(BadInput):
    """Written by a later release. The file is left for that release to read."""


class Miss(NamedTuple):
    key: Key
    uses: int  # calls that one process has made without a winner
    call: dict[str, Any] | None = None  # the arguments' layout, for `Tunable.compile`
    cache: str | None = None  # the application's Triton cache folder
    sizes: Sequence[int] = ()  # of the kernel's `split_field`, the most used first

    def encode(self) -> str:
        return json.dumps({"format": SPOOL_FORMAT, **self._asdict(), "key": self.key._asdict()})

    @classmethod
    def read(cls, path: Path) -> "Miss":
        """A link is not followed, since it could lead anywhere."""
        return cls.decode(read_regular(path, MAX_SPOOL_FILE_BYTES, os.O_NOFOLLOW))

    @classmethod
    def decode(cls, content: bytes) -> "Miss":
        if len(content) > MAX_SPOOL_FILE_BYTES:
            raise BadInput(f"larger than {MAX_SPOOL_FILE_BYTES} bytes")
        try:
            data = json.loads(content)
            version = data["format"]
            if type(version) is int and version > SPOOL_FORMAT:
                raise NewerFormat(f"spool format {version} is from a later release")
            miss = cls(Key(**data["key"]), data["uses"], data["call"], data["cache"])
            miss = miss._replace(sizes=tuple(data.get("sizes", ()))[:MAX_REPORTED_SIZES])
        except NewerFormat:
            raise
        except (ValueError, KeyError, TypeError, RecursionError):
            raise BadInput("not a miss report") from None
        well_formed = (
            version == SPOOL_FORMAT
            and all(_is_text(part, _MAX_KEY_PART) for part in miss.key)
            and type(miss.uses) is int
            and 0 <= miss.uses <= _MAX_USES
            and all(type(size) is int for size in miss.sizes)
            and isinstance(miss.call, dict | None)
            and (miss.cache is None or _is_text(miss.cache, 4096))
        )
        if not well_formed:
            raise BadInput("not a miss report")
        return miss


def recording_folder(home: Home, key: Key) -> Path:
    """Where an application leaves a call for the daemon to replay, with the miss that it is for."""
    return home.root / "recordings" / digest(*key)


def recordings_in(home: Home) -> dict[Path, Key | None]:
    """Each recording's folder, and its key if that can be read."""
    found: dict[Path, Key | None] = dict.fromkeys((home.root / "recordings").glob("*"))
    for folder in found:
        with suppress(OSError, BadInput):
            found[folder] = Miss.read(folder / RECORDED_MISS).key
    return found


def _is_text(value: Any, max_length: int) -> bool:
    return isinstance(value, str) and len(value) <= max_length and value.isprintable()
