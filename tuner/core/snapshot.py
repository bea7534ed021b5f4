"""The snapshot format, shared by its writer and its readers.

A snapshot is a SQLite file that never changes once it is published. The file `current` beside
it holds the name of the newest.

Format 1 has two layouts. The first lacks the `ADDED_COLUMNS`, and calls the table `stamp`
`origin`. Readers of either read both, and a publisher builds only on a file of its own layout.
"""

import hashlib
import math
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from tuner.core.fields import Count, Shape
from tuner.core.files import read_at_most
from tuner.core.home import Home
from tuner.core.key import Key, digest
from tuner.core.tunable import Tunable

SNAPSHOT_FORMAT = 1
POINTER = "current"
ADDED_COLUMNS = ("overrides", "source", "build", "tuned_at")  # the last three order old winners
_MAX_POINTER_BYTES = 256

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
CREATE TABLE bans (id TEXT NOT NULL, config TEXT NOT NULL, PRIMARY KEY (id, config)) WITHOUT ROWID;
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
    name = read_at_most(home.snapshots / POINTER, _MAX_POINTER_BYTES).decode("ascii").strip()
    return home.snapshots / Path(name).name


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
