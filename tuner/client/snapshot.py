"""Reads one snapshot. Nothing is loaded ahead, so its size does not matter."""

import json
import sqlite3
from functools import lru_cache
from pathlib import Path
from typing import Any

from tuner.client.log import warn_once
from tuner.core.errors import TunerError, summary
from tuner.core.fields import Shape
from tuner.core.key import Key
from tuner.core.snapshot import SNAPSHOT_FORMAT, Place, bucketed_fields, key_id, octave
from tuner.core.space import Config
from tuner.core.tunable import Tunable

_ROWS_EACH_WAY = 6
# Beyond three doublings of a batch, the default is the better guess: a decode tile would be
# several times slower than it in prefill. All batches of a few rows are alike.
_FARTHEST_FACTOR = 8
_FEW_ROWS = 8
_MOST_PARSED = 4096

_NEIGHBOURS = " UNION ".join(
    f"SELECT * FROM (SELECT target, shape, config FROM winners WHERE {group} = :{group}"
    f" AND size {side} :size ORDER BY size {order} LIMIT {_ROWS_EACH_WAY})"
    for group in ("layer", "batch", "kind")
    for side, order in ((">=", "ASC"), ("<", "DESC"))
)


class Snapshot:
    """With no path, the empty snapshot. One that turns out to be damaged reads as empty too.

    The file is immutable, so SQLite takes no locks and keeps no file position: the connection
    stays good after a fork, and after the file has been pruned.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        if path is not None:
            uri = f"{path.absolute().as_uri()}?immutable=1&mode=ro"
            self._connection = sqlite3.connect(uri, uri=True, check_same_thread=False)
            (version,) = self._connection.execute("PRAGMA user_version").fetchone()
            if version != SNAPSHOT_FORMAT:
                raise TunerError(
                    f"its format is {version}, and this release reads {SNAPSHOT_FORMAT}"
                )

    def winner(self, key: Key) -> Config | None:
        return next(iter(self._configs("winners", key)), None)

    def bans(self, key: Key) -> frozenset[Config]:
        return frozenset(self._configs("bans", key))

    def by_distance(self, tunable: Tunable, key: Key) -> list[tuple[float, Config]]:
        """Winners of similar shapes, nearest first. They may not be allowed for this shape."""
        bucketed, found = bucketed_fields(tunable), []
        shape, place = key.bucket, Place.of(key, bucketed)._asdict()
        for its_target, its_shape, text in self._rows(_NEIGHBOURS, place):
            apart, config = distance(shape, _parsed(its_shape) or {}, bucketed), _parsed(text)
            if apart is not None and config is not None:
                found.append((apart + 0.5 * (its_target != key.target), config))
        return sorted(found, key=lambda each: (each[0], each[1].text))

    def _configs(self, table: str, key: Key) -> list[Config]:
        rows = self._rows(f"SELECT config FROM {table} WHERE id = ?", (key_id(key),))
        return [config for (text,) in rows if (config := _parsed(text)) is not None]

    def _rows(self, query: str, parameters: Any) -> list[Any]:
        if self._connection is None:
            return []
        try:
            return self._connection.execute(query, parameters).fetchall()
        except (sqlite3.Error, ValueError) as error:
            warn_once(f"{self.path} is damaged, so defaults are used: {summary(error)}", "home")
            return []


@lru_cache(_MOST_PARSED)
def _parsed(text: Any) -> Config | None:
    """A shape or a config. One miss after another meets the same few, so they are kept."""
    try:
        value = json.loads(text)
    except (ValueError, TypeError):
        return None
    return Config(value) if isinstance(value, dict) else None


def distance(shape: Shape, other: Shape, bucketed: list[str]) -> float | None:
    """In doublings, those of a bucketed size counting twice. None if too far to borrow from."""
    total = 0.0
    for name, size in shape.items():
        if type(size) is not int or type(its := other.get(name)) is not int or its == size:
            continue
        small, large = (size, its) if size < its else (its, size)
        if name in bucketed and large > max(small, _FEW_ROWS) * _FARTHEST_FACTOR:
            return None
        total += (octave(large) - octave(small)) * (2 if name in bucketed else 1)
    return total
