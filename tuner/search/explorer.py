"""An ask/tell search over one space: the seeds first, then guided steps from the best so far."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, combinations, product
from typing import Any

import numpy as np

from tuner.core.space import Config, Space
from tuner.search.surrogate import Array, Point, Surrogate

_PARENTS = 4
_RANDOM_DRAWS = 24
_DRAWS_WHEN_STUCK = 4000
_PATIENCE, _WORTHWHILE_GAIN = 8, 1.01
_STALLED_SHARE = 0.25
_LEAST_RESULTS = 4  # before these are in, a guided step would be a guess


class Explorer:
    """Several configs may be asked for before any is told, so that they compile side by side.

    `allowed` is a hard rule, and binds seeds too. The space's `keep` prunes only guided steps.
    """

    def __init__(
        self, space: Space, seeds: Iterable[Config], allowed: Callable[[Config], bool], trials: int
    ) -> None:
        self._space, self._allowed, self._trials = space, allowed, trials
        self._seeds = list(filter(allowed, dict.fromkeys(map(Config, [*seeds, *space.starts]))))
        # Other backends go right after the first seed: no budget is too small to try them.
        self._seeds[1:] = sorted(self._seeds[1:], key=self._on_axes)
        self._times: dict[Config, float | None] = {}
        self._pending: dict[Config, None] = {}
        self._admitted: dict[Point, Config | None] = {}
        self._neighbourhoods: dict[tuple[Point, bool], tuple[list[Point], Array]] = {}
        self._random = random.Random(0)
        self._surrogate = Surrogate(space.axes)

    def ask(self) -> Config | None:
        """None when the search is over, or has to hear of pending configs first."""
        if len(self._times) + len(self._pending) >= self._trials:
            return None
        config = next(filter(self._is_new, self._seeds), None) or self._step()
        if config is not None:
            self._pending[config] = None
        return config

    def tell(self, config: Config, time_us: float | None) -> None:
        """None for a config that failed. It need not have been asked for."""
        self._pending.pop(config, None)
        self._times[config] = time_us

    @property
    def has_stalled(self) -> bool:
        """Whether every seed has been asked for, and the latest results have gained nothing."""
        times = [time or math.inf for time in self._times.values()]
        earlier, latest = times[:-_PATIENCE], times[-_PATIENCE:]
        if not earlier or any(map(self._is_new, self._seeds)):
            return False
        return min(latest) > min(earlier) / _WORTHWHILE_GAIN

    def is_late(self, share_of_time: float) -> bool:
        """Whether to stop. Cheap trials go on though they gain nothing; dear ones do not."""
        return share_of_time > (_STALLED_SHARE if self.has_stalled else 1)

    def ranking(self) -> list[Config]:
        """The configs that worked, fastest first."""
        timed = {config: time for config, time in self._times.items() if time is not None}
        return sorted(timed, key=timed.__getitem__)

    def _step(self) -> Config | None:
        parents = [self._point(config) for config in self.ranking() if self._on_axes(config)]
        if len(parents) < _LEAST_RESULTS and self._pending:
            return None
        # Checking a config costs more than rating it, so only the best rated are checked.
        points = chain(self._by_promise(parents) if parents else (), self._anywhere())
        admitted = (config for config in map(self._admit, points) if config is not None)
        return next(filter(self._is_new, admitted), None)

    def _by_promise(self, parents: list[Point]) -> Iterator[Point]:
        points = list(self._draws(_RANDOM_DRAWS))
        features = [self._surrogate.features(points)]
        for rank, parent in enumerate(parents[:_PARENTS]):
            near, their_features = self._near(parent, widely=rank < 2)
            points += near
            features.append(their_features)
        # Configs that differ only off the axes share a point, which takes the best one's time.
        told = [*self._times, *reversed(self.ranking())]
        times = {self._point(c): self._times[c] for c in told if self._on_axes(c)}
        pending = [self._point(config) for config in self._pending if self._on_axes(config)]
        promise = self._surrogate.promise(np.vstack(features), times, pending)
        return (points[index] for index in np.argsort(-promise, kind="stable"))

    def _near(self, parent: Point, widely: bool) -> tuple[list[Point], Array]:
        """Any change of one axis; `widely`, also one step along each of two axes.

        Limits such as shared memory tie axes together, so that neither can move alone.
        """
        if (parent, widely) not in self._neighbourhoods:
            axes = list(self._space.axes.values())
            points = [parent]  # so that there is always one
            for axis, values in enumerate(axes):
                points += (_moved(parent, axis, value) for value in values if value != parent[axis])
            steps = list(map(_adjacent, axes, parent))
            for first, second in combinations(range(len(axes)), 2) if widely else ():
                for one, other in product(steps[first], steps[second]):
                    points.append(_moved(_moved(parent, first, one), second, other))
            self._neighbourhoods[parent, widely] = points, self._surrogate.features(points)
        return self._neighbourhoods[parent, widely]

    def _anywhere(self) -> Iterator[Point]:
        axes = self._space.axes.values()
        if (size := math.prod(map(len, axes))) > _DRAWS_WHEN_STUCK:
            yield from self._draws(_DRAWS_WHEN_STUCK)
        else:
            yield from self._random.sample(list(product(*axes)), size)

    def _draws(self, count: int) -> Iterator[Point]:
        for _ in range(count):
            yield tuple(map(self._random.choice, self._space.axes.values()))

    def _admit(self, point: Point) -> Config | None:
        if point not in self._admitted:
            config = Config(zip(self._space.axes, point, strict=True))
            good = self._allowed(config) and self._space.keep(config)
            self._admitted[point] = config if good else None
        return self._admitted[point]

    def _point(self, config: Config) -> Point:
        return tuple(map(config.__getitem__, self._space.axes))

    def _is_new(self, config: Config) -> bool:
        return config not in self._times and config not in self._pending

    def _on_axes(self, config: Config) -> bool:
        """Whether it has a value for each axis, if not always one that the axis lists."""
        return config.keys() >= self._space.axes.keys()


def _moved(point: Point, axis: int, value: Any) -> Point:
    return (*point[:axis], value, *point[axis + 1 :])


def _adjacent(values: Any, value: Any) -> list[Any]:
    if value not in values:
        return list(values)
    index = values.index(value)
    return [values[other] for other in (index - 1, index + 1) if 0 <= other < len(values)]
