"""Ranks the winners that a key may borrow. Applications and the search share this order."""

import heapq
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tuner.core.build import version_of
from tuner.core.fields import Shape
from tuner.core.key import Key
from tuner.core.snapshot import Place, bucketed_fields
from tuner.core.space import Config, Overrides, read_overrides
from tuner.core.tunable import Tunable

ROWS_EACH_WAY = 6
# Beyond three doublings of a batch, the default is the better guess: a decode tile would be
# several times slower than it in prefill. All batches of a few rows are alike.
_MAX_BATCH_RATIO = 8
_FEW_ROWS = 8
_MAX_PARSED = 4096

EPSILON = 1e-9  # a size is a sum of logarithms, whose last digit may differ between hosts

Row = tuple[str, str, int, float]  # target, shape, layer and size: where a shape's winners are
_Sizes = list[tuple[str, int, bool]]  # name, size, and whether it is bucketed


class Candidate(NamedTuple):
    distance: float
    config: Config
    is_own: bool  # it won on this very shape and target
    shape: Shape
    overrides: Overrides = ()  # only its own shape's


class WinnerIndex(ABC):
    """Winners that do not change: a snapshot's, or the database's within one transaction."""

    def __init__(self) -> None:
        self._histories: dict[Row, Sequence[Any]] = {}  # misses meet the same neighbours again

    @property
    def is_empty(self) -> bool:
        """True only if that is known without a query. A miss then need not work out its place."""
        return False

    @abstractmethod
    def rows_near(self, place: Place) -> Sequence[Row]:
        """Of its layer, its batch and its kind: the ROWS_EACH_WAY next larger and next smaller."""

    @abstractmethod
    def winners_at(self, row: Row) -> Sequence[Any]:
        """The config and the ADDED_COLUMNS of each, whose size is the row's within EPSILON."""

    def own_winners(self, tunable: Tunable, key: Key) -> list[Config]:
        """Of this very shape and target: the current one, then outdated ones, newest first."""
        place = Place.of(key, bucketed_fields(tunable))
        row = key.target, key.shape, place.layer, place.size
        return [config for config, _ in self._newest_first(row, key)]

    def by_distance(self, tunable: Tunable, key: Key) -> Iterator[Candidate]:
        """Own winners, then those of similar shapes, nearest first. They may not be allowed."""
        if self.is_empty:
            return
        bucketed = bucketed_fields(tunable)
        place, sizes = Place.of(key, bucketed), sizes_of(parsed(key.shape) or {}, bucketed)
        rows = filter(_is_sound, set(self.rows_near(place)))
        # Sizes differ by no more than the distance, so far rows need no distance worked out.
        heap = [(abs(row[3] - place.size) - EPSILON, False, row) for row in rows]
        if any(bound <= 0 and row[2] == place.layer for bound, _, row in heap):
            own = key.target, key.shape, place.layer, place.size
            for config, overrides in self._newest_first(own, key):
                yield Candidate(0.0, config, True, key.bucket, parsed_overrides(overrides))
        heapq.heapify(heap)
        while heap:
            bound, is_exact, row = heapq.heappop(heap)
            if is_exact:
                for config, _ in self._newest_first(row, key):
                    yield Candidate(bound, config, False, parsed(row[1]) or {})
                continue
            is_own = row[1] == key.shape and row[0] == key.target
            if not is_own and (apart := distance(sizes, parsed(row[1]) or {})) is not None:
                heapq.heappush(heap, (apart + 0.5 * (row[0] != key.target), True, row))

    def _newest_first(self, row: Row, key: Key) -> list[tuple[Config, Any]]:
        """Each with the text of its overrides."""

        def recency(winner: Any) -> tuple[Any, ...]:
            text, _, source, build, tuned_at = winner
            same = source == key.source, build == key.build
            stored = tuned_at if isinstance(tuned_at, float) else 0.0
            return all(same), version_of(str(build)), same, stored, str(text)

        if (winners := self._histories.get(row)) is None:
            if len(self._histories) >= _MAX_PARSED:
                self._histories.clear()
            winners = self._histories[row] = self.winners_at(row)
        if len(winners) > 1:
            winners = sorted(winners, key=recency, reverse=True)
        return [(config, row[1]) for row in winners if (config := parsed(row[0])) is not None]


def _is_sound(row: tuple[Any, ...]) -> bool:
    """A damaged page can hold values of any type."""
    return type(row[0]) is type(row[1]) is str and type(row[2]) is int and type(row[3]) is float


@lru_cache(_MAX_PARSED)
def parsed(text: Any) -> Config | None:
    """A shape or a config. One miss after another meets the same few, so they are kept."""
    try:
        value = json.loads(text)
    except (ValueError, TypeError, RecursionError):
        return None
    return Config(value) if isinstance(value, dict) else None


def parsed_overrides(text: Any) -> Overrides:
    try:
        return read_overrides(json.loads(text)) if text else ()
    except (ValueError, TypeError, RecursionError):
        return ()


def sizes_of(shape: Shape, bucketed: list[str]) -> _Sizes:
    return [(name, size, name in bucketed) for name, size in shape.items() if type(size) is int]


def distance(sizes: _Sizes, other: Shape, max_ratio: float = math.inf) -> float | None:
    """In doublings, those of a bucketed size counting twice. None if too far to borrow from."""
    product = 1.0
    for name, size, is_bucketed in sizes:
        if (its := other.get(name)) != size and type(its) is int:
            small, large = (size, its) if size < its else (its, size)
            ratio = large / small if small > 0 else max(large, 1)
            if is_bucketed and ratio > _MAX_BATCH_RATIO and large > _FEW_ROWS * _MAX_BATCH_RATIO:
                return None
            product *= ratio * ratio if is_bucketed else ratio
            if product > max_ratio:
                return None
    return math.log2(product)
