"""Reads one snapshot. Nothing is loaded ahead, so its size does not matter."""

import heapq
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
from tuner.core.snapshot import ADDED_COLUMNS, SNAPSHOT_FORMAT, Place, bucketed_fields, key_id
from tuner.core.space import Config, Overrides, read_overrides
from tuner.core.tunable import Tunable

_ROWS_EACH_WAY = 6
# Beyond three doublings of a batch, the default is the better guess: a decode tile would be
# several times slower than it in prefill. All batches of a few rows are alike.
_MAX_BATCH_RATIO = 8
_FEW_ROWS = 8
_MAX_PARSED = 4096

_EPSILON = 1e-9  # a size is a sum of logarithms, whose last digit may differ between hosts

_Row = tuple[str, str, int, float]  # target, shape, layer and size: where a shape's winners are
_Sizes = list[tuple[str, int, bool]]  # name, size, and whether it is bucketed

# It takes a Place, and gives _Rows.
_NEIGHBOURS = " UNION ALL ".join(
    f"SELECT * FROM (SELECT target, shape, layer, size FROM winners WHERE {group} = ?{position}"
    f" AND size {side} ?4 ORDER BY size {order} LIMIT {_ROWS_EACH_WAY})"
    for position, group in enumerate(Place._fields[:3], 1)
    for side, order in ((">=", "ASC"), ("<", "DESC"))
)
# It takes a _Row.
_HISTORY = f"""SELECT config, {{}} FROM winners WHERE target = ?1 AND shape = ?2
    AND layer = ?3 AND size BETWEEN ?4 - {_EPSILON} AND ?4 + {_EPSILON}"""


class Candidate(NamedTuple):
    distance: float
    config: Config
    is_own: bool  # it won on this very shape and target
    shape: Shape
    overrides: Overrides = ()  # only its own shape's


class Snapshot:
    """With no path, the empty snapshot. One that turns out to be damaged reads as empty too.

    The file is immutable, so SQLite takes no locks and keeps no file position: a connection stays
    good after a fork, and after the file has been pruned. Threads that read at the same time each
    take a connection of their own, so that none waits for another's read.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._idle: SimpleQueue[sqlite3.Connection] = SimpleQueue()
        self._history_query, self._has_overrides = "", False
        self._histories: dict[_Row, list[Any]] = {}  # misses meet the same neighbours again
        if path is None:
            return
        self._uri = f"{path.absolute().as_uri()}?immutable=1&mode=ro"
        with fork_guard():  # SQLite has process-wide mutexes
            connection = self._connect()
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            columns = {row[1] for row in connection.execute("PRAGMA table_info(winners)")}
        if version != SNAPSHOT_FORMAT:
            raise TunerError(f"its format is {version}, and this release reads {SNAPSHOT_FORMAT}")
        added = (name if name in columns else "''" for name in ADDED_COLUMNS)
        self._history_query = _HISTORY.format(", ".join(added))
        self._has_overrides = "overrides" in columns
        self._idle.put(connection)

    def winner(self, key: Key) -> Config | None:
        return next(iter(self._configs("winners", key)), None)

    def overrides(self, key: Key) -> Overrides:
        query = "SELECT overrides FROM winners WHERE id = ?"
        rows = self._rows(query, (key_id(key),)) if self._has_overrides else []
        return _parsed_overrides(rows[0][0]) if rows else ()

    def bans(self, key: Key) -> frozenset[Config]:
        return frozenset(self._configs("bans", key))

    def own_winners(self, tunable: Tunable, key: Key) -> list[Config]:
        """Of this very shape and target: the current one, then outdated ones, newest first."""
        place = Place.of(key, bucketed_fields(tunable))
        row = key.target, key.shape, place.layer, place.size
        return [config for config, _ in self._winners_at(row, key)]

    def by_distance(self, tunable: Tunable, key: Key) -> Iterator[Candidate]:
        """Own winners, then those of similar shapes, nearest first. They may not be allowed."""
        if self.path is None:
            return
        bucketed = bucketed_fields(tunable)
        place, sizes = Place.of(key, bucketed), sizes_of(_parsed(key.shape) or {}, bucketed)
        rows = filter(_is_sound, set(self._rows(_NEIGHBOURS, place)))
        # Sizes differ by no more than the distance, so far rows need no distance worked out.
        heap = [(abs(row[3] - place.size) - _EPSILON, False, row) for row in rows]
        if any(bound <= 0 and row[2] == place.layer for bound, _, row in heap):
            own = key.target, key.shape, place.layer, place.size
            for config, overrides in self._winners_at(own, key):
                yield Candidate(0.0, config, True, key.bucket, _parsed_overrides(overrides))
        heapq.heapify(heap)
        while heap:
            bound, is_exact, row = heapq.heappop(heap)
            if is_exact:
                for config, _ in self._winners_at(row, key):
                    yield Candidate(bound, config, False, _parsed(row[1]) or {})
                continue
            is_own = row[1] == key.shape and row[0] == key.target
            if not is_own and (apart := distance(sizes, _parsed(row[1]) or {})) is not None:
                heapq.heappush(heap, (apart + 0.5 * (row[0] != key.target), True, row))

    def _winners_at(self, row: _Row, key: Key) -> list[tuple[Config, Any]]:
        """Each with the text of its overrides."""

        def recency(winner: Any) -> tuple[Any, ...]:
            text, _, source, build, tuned_at = winner
            same = source == key.source, build == key.build
            stored = tuned_at if isinstance(tuned_at, float) else 0.0
            return all(same), version_of(str(build)), same, stored, str(text)

        if (winners := self._histories.get(row)) is None:
            if len(self._histories) >= _MAX_PARSED:
                self._histories.clear()
            winners = self._histories[row] = self._rows(self._history_query, row)
        if len(winners) > 1:
            winners = sorted(winners, key=recency, reverse=True)
        return [(config, row[1]) for row in winners if (config := _parsed(row[0])) is not None]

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


def _is_sound(row: tuple[Any, ...]) -> bool:
    """A damaged page can hold values of any type."""
    return type(row[0]) is type(row[1]) is str and type(row[2]) is int and type(row[3]) is float


@lru_cache(_MAX_PARSED)
def _parsed(text: Any) -> Config | None:
    """A shape or a config. One miss after another meets the same few, so they are kept."""
    try:
        value = json.loads(text)
    except (ValueError, TypeError):
        return None
    return Config(value) if isinstance(value, dict) else None


def _parsed_overrides(text: Any) -> Overrides:
    try:
        return read_overrides(json.loads(text)) if text else ()
    except (ValueError, TypeError):
        return ()


def sizes_of(shape: Shape, bucketed: list[str]) -> _Sizes:
    return [(name, size, name in bucketed) for name, size in shape.items() if type(size) is int]


def distance(sizes: _Sizes, other: Shape) -> float | None:
    """In doublings, those of a bucketed size counting twice. None if too far to borrow from."""
    product = 1.0
    for name, size, is_bucketed in sizes:
        if (its := other.get(name)) != size and type(its) is int:
            small, large = (size, its) if size < its else (its, size)
            ratio = large / small if small > 0 else max(large, 1)
            if is_bucketed and ratio > _MAX_BATCH_RATIO and large > _FEW_ROWS * _MAX_BATCH_RATIO:
                return None
            product *= ratio * ratio if is_bucketed else ratio
    return math.log2(product)
