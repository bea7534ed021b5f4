"""The snapshot format, shared by its writer and its readers.

A snapshot is a SQLite file that never changes once it is published. The file `current` beside
it holds the name of the newest. A name ends in the CRC-32 of the file, which applications do not
check. A snapshot has every column of a winner and a ban, so a lost database can be rebuilt from it.

Format 1 has two layouts. The first lacks the checksum, the `ADDED_COLUMNS`, `details` and the
reasons for bans, and calls the table `stamp` `origin`. Readers of either read both, and a publisher
builds only on a file of its own layout.
"""

import hashlib
import math
import re
import zlib
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from tuner.core.fields import Count, Shape
from tuner.core.files import read_regular
from tuner.core.home import Home
from tuner.core.key import Key, digest
from tuner.core.tunable import Tunable

SNAPSHOT_FORMAT = 1
POINTER = "current"
ADDED_COLUMNS = ("overrides", "source", "build", "tuned_at")  # the last three order old winners
_MAX_POINTER_BYTES = 256
_NAME = re.compile(r"[\w-]+\.sqlite")
_CHECKED_NAME = re.compile(r"[0-9]+-[0-9a-f]+-([0-9a-f]{8})\.sqlite")

SCHEMA = f"""
PRAGMA user_version = {SNAPSHOT_FORMAT};
CREATE TABLE stamp (database TEXT NOT NULL, revision INTEGER NOT NULL);
CREATE TABLE winners (
    id TEXT PRIMARY KEY, target TEXT NOT NULL, shape TEXT NOT NULL, config TEXT NOT NULL,
    layer INTEGER NOT NULL, batch INTEGER NOT NULL, kind INTEGER NOT NULL, size REAL NOT NULL,
    overrides TEXT, source TEXT NOT NULL, build TEXT NOT NULL, tuned_at REAL NOT NULL
) WITHOUT ROWID;
CREATE INDEX by_layer ON winners (layer, size);
CREATE INDEX by_batch ON winners (batch, size);
CREATE INDEX by_kind ON winners (kind, size);
CREATE TABLE bans (
    id TEXT NOT NULL, config TEXT NOT NULL, reason TEXT NOT NULL, PRIMARY KEY (id, config)
) WITHOUT ROWID;
-- What lookups never read is kept out of the pages that they do.
CREATE TABLE details (
    id TEXT PRIMARY KEY, kernel TEXT NOT NULL, time_us REAL NOT NULL, default_us REAL,
    stock_us REAL, error REAL NOT NULL, reason TEXT NOT NULL
) WITHOUT ROWID;
"""


class Place(NamedTuple):
    """Indexed coordinates, by which neighbours are found without reading every winner."""

    layer: int  # shared by keys that differ only in their bucketed sizes
    batch: int  # shared by keys that differ only in their exact sizes
    kind: int  # shared by keys of one architecture and kernel whose words and flags agree
    size: float

    @classmethod
    def of(cls, key: Key, bucketed: Collection[str]) -> "Place":
        shape = key.bucket
        exact: list[tuple[str, int]] = []
        counts: list[tuple[str, int]] = []
        words, size = [], 0.0
        for item in shape.items():
            if type(item[1]) is int:
                (counts if item[0] in bucketed else exact).append(item)
                size += math.log2(max(item[1], 1))
            else:
                words.append(item)
        kind = repr((key.target.partition(":")[0], key.kernel, words))
        layer, batch = _number(f"({kind}, {exact})"), _number(f"({kind}, {counts})")
        return cls(layer, batch, _number(f"({kind},)"), size)


def newest_snapshot(home: Home) -> Path:
    """Raises OSError if there is no pointer, and ValueError if it holds junk."""
    name = read_regular(home.snapshots / POINTER, _MAX_POINTER_BYTES).decode("ascii").strip()
    if not _NAME.fullmatch(name):
        raise ValueError("it names no snapshot")
    return home.snapshots / name


def snapshots_in(folder: Path) -> list[Path]:
    """The newest first."""
    written = {}
    with suppress(OSError):
        for path in folder.iterdir():
            with suppress(OSError):
                if _NAME.fullmatch(path.name):
                    written[path] = path.stat().st_mtime_ns, path.name
    return sorted(written, key=written.__getitem__, reverse=True)


def checksum(path: Path) -> str:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return f"{crc:08x}"


def matches_checksum(path: Path) -> bool | None:
    """False if it cannot be read, too. None for a file of the first layout, which has none."""
    try:
        if not path.is_file():
            return False
        return (
            None
            if (name := _CHECKED_NAME.fullmatch(path.name)) is None
            else name[1] == checksum(path)
        )
    except OSError:
        return False


@lru_cache
def key_id(key: Key) -> str:
    return digest(*key)


def bucketed_fields(tunable: Tunable) -> list[str]:
    return [field.name for field in tunable.fields if isinstance(field, Count)]


def words_of(shape: Shape) -> list[tuple[str, object]]:
    return [(name, value) for name, value in shape.items() if type(value) is not int]


@lru_cache
def _number(text: str) -> int:
    """The first 60 bits of the `digest` of the tuple that `text` spells."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=12).digest()) >> 36
