"""Reads one snapshot. Nothing is loaded ahead, so its size does not matter."""

import json
import math
import sqlite3
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from tuner.client.fork import fork_guard
from tuner.client.log import warn_once
from tuner.core.build import version_of
from tuner.core.errors import TunerError, summary
from tuner.core.fields import Shape
from tuner.core.key import Key
from tuner.core.snapshot import PROVENANCE, SNAPSHOT_FORMAT, Place, bucketed_fields, key_id
from tuner.core.space import Config
from tuner.core.tunable import Tunable

_ROWS_EACH_WAY = 6
# Beyond three doublings of a batch, the default is the better guess: a decode tile would be
# several times slower than it in prefill. All batches of a few rows are alike.
_MAX_BATCH_RATIO = 8
_FEW_ROWS = 8
_MAX_PARSED = 4096

_NEIGHBOURS = " UNION ALL ".join(
    f"SELECT * FROM (SELECT target, shape, layer, size FROM winners WHERE {group} = :{group}"
    f" AND size {side} :size ORDER BY size {order} LIMIT {_ROWS_EACH_WAY})"
    for group in ("layer", "batch", "kind")
    for side, order in ((">=", "ASC"), ("<", "DESC"))
)
# A size is a sum of logarithms, whose last digit may differ on the host that stored it.
_HISTORY = """SELECT config, {} FROM winners WHERE target = :target AND shape = :shape
    AND layer = :layer AND size BETWEEN :size - 1e-9 AND :size + 1e-9"""


class Candidate(NamedTuple):
    distance: float
    config: Config
    is_own: bool  # it won on this very shape and target


class _Row(NamedTuple):
    """Where the winners of one shape and target are."""

    target: str
    shape: str
    layer: int
    size: float


class Snapshot:
    """With no path, the empty snapshot. One that turns out to be damaged reads as empty too.

    The file is immutable, so SQLite takes no locks and keeps no file position: a connection stays
    good after a fork, and after the file has been pruned. Threads that read at the same time each
    take a connection of their own, so that none waits for another's read.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._idle: SimpleQueue[sqlite3.Connection] = SimpleQueue()
        self._history = ""
        if path is None:
            return
        self._uri = f"{path.absolute().as_uri()}?immutable=1&mode=ro"
        with fork_guard():  # SQLite has process-wide mutexes
            connection = self._connect()
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            columns = {row[1] for row in connection.execute("PRAGMA table_info(winners)")}
        if version != SNAPSHOT_FORMAT:
            raise TunerError(f"its format is {version}, and this release reads {SNAPSHOT_FORMAT}")
        self._history = _HISTORY.format(", ".join(n if n in columns else "''" for n in PROVENANCE))
        self._idle.put(connection)

    def winner(self, key: Key) -> Config | None:
        return next(iter(self._configs("winners", key)), None)

    def bans(self, key: Key) -> frozenset[Config]:
        return frozenset(self._configs("bans", key))

    def own_winners(self, tunable: Tunable, key: Key) -> list[Config]:
        """Of this very shape and target: the current one, then outdated ones, newest first."""
        place = Place.of(key, bucketed_fields(tunable))
        return self._winners_at(_Row(key.target, key.shape, place.layer, place.size), key)

    def by_distance(self, tunable: Tunable, key: Key) -> Iterator[Candidate]:
        """Own winners, then those of similar shapes, nearest first. They may not be allowed."""
        if self.path is None:
            return
        shape, bucketed = key.bucket, bucketed_fields(tunable)
        place = Place.of(key, bucketed)
        for config in self._winners_at(_Row(key.target, key.shape, place.layer, place.size), key):
            yield Candidate(0.0, config, is_own=True)
        found = []
        for row in set(self._rows(_NEIGHBOURS, place._asdict())):
            apart = distance(shape, _parsed(row[1]) or {}, bucketed)
            if apart is not None and row[:2] != (key.target, key.shape):
                found.append((apart + 0.5 * (row[0] != key.target), f"{row[1]}{row[0]}", row))
        for apart, _, row in sorted(found):
            for config in self._winners_at(_Row(*row), key):
                yield Candidate(apart, config, is_own=False)

    def _winners_at(self, row: _Row, key: Key) -> list[Config]:
        def recency(winner: Any) -> tuple[Any, ...]:
            text, source, build, tuned_at = winner
            same = source == key.source, build == key.build
            stored = tuned_at if isinstance(tuned_at, float) else 0.0
            return all(same), version_of(str(build)), same, stored, str(text)

        winners = self._rows(self._history, row._asdict())
        if len(winners) > 1:
            winners.sort(key=recency, reverse=True)
        return [config for text, *_ in winners if (config := _parsed(text)) is not None]

    def _configs(self, table: str, key: Key) -> list[Config]:
        rows = self._rows(f"SELECT config FROM {table} WHERE id = ?", (key_id(key),))
        return [config for (text,) in rows if (config := _parsed(text)) is not None]

    def _rows(self, query: str, parameters: Any) -> list[Any]:
        if self.path is None:
            return []
        with fork_guard():
            connection = self._take_connection()
            try:
                return connection.execute(query, parameters).fetchall()
            except (sqlite3.Error, ValueError) as error:
                warn_once(f"{self.path} is damaged, so defaults are used: {summary(error)}", "home")
                return []
            finally:
                self._idle.put(connection)

    def _take_connection(self) -> sqlite3.Connection:
        try:
            return self._idle.get_nowait()
        except Empty:
            try:
                return self._connect()
            except sqlite3.Error:  # it has been pruned, so the open connections are all there are
                return self._idle.get()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._uri, uri=True, check_same_thread=False)


@lru_cache(_MAX_PARSED)
def _parsed(text: Any) -> Config | None:
    """A shape or a config. One miss after another meets the same few, so they are kept."""
    try:
        value = json.loads(text)
    except (ValueError, TypeError):
        return None
    return Config(value) if isinstance(value, dict) else None


def distance(
    shape: Shape, other: Shape, bucketed: list[str], limit: float = math.inf
) -> float | None:
    """In doublings, those of a bucketed size counting twice. None if too far to borrow from."""
    total = 0.0
    for name, size in shape.items():
        if (its := other.get(name)) == size or type(size) is not int or type(its) is not int:
            continue
        small, large = (size, its) if size < its else (its, size)
        ratio = large / small if small > 0 else max(large, 1)
        if name not in bucketed:
            total += math.log2(ratio)
        elif ratio > _MAX_BATCH_RATIO and large > _FEW_ROWS * _MAX_BATCH_RATIO:
            return None
        else:
            total += 2 * math.log2(ratio)
        if total > limit:
            return None
    return total
