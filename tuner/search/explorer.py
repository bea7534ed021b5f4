"""An ask/tell search over one space: the seeds first, then guided steps from the best so far."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations, product
from typing import Any

from tuner.core.space import Config, Space
from tuner.search.surrogate import Surrogate

_PARENTS = 4
_RANDOM_DRAWS = 24
_DRAWS_WHEN_STUCK = 4000
_PATIENCE, _WORTHWHILE_GAIN = 8, 1.01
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
        self._admitted: dict[tuple[Any, ...], Config | None] = {}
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

    def ranking(self) -> list[Config]:
        """The configs that worked, fastest first."""
        timed = {config: time for config, time in self._times.items() if time is not None}
        return sorted(timed, key=timed.__getitem__)

    def _step(self) -> Config | None:
        parents = list(filter(self._on_axes, self.ranking()))
        if len(parents) < _LEAST_RESULTS and self._pending:
            return None
        points = [*self._near(parents[:_PARENTS]), *self._draws(_RANDOM_DRAWS)]
        candidates = self._admit(points) or self._admit(self._draws(_DRAWS_WHEN_STUCK))
        if not candidates or not parents:
            return next(iter(candidates), None)
        times = {config: time for config, time in self._times.items() if self._on_axes(config)}
        pending = list(filter(self._on_axes, self._pending))
        return self._surrogate.most_promising(candidates, times, pending)

    def _near(self, parents: list[Config]) -> Iterator[tuple[Any, ...]]:
        """Any change of one axis; for the best two, also one step along each of two axes.

        Limits such as shared memory tie axes together, so that neither can move alone.
        """
        axes = list(self._space.axes.values())
        for rank, parent in enumerate(parents):
            point = [parent[name] for name in self._space.axes]
            for axis, values in enumerate(axes):
                yield from (_moved(point, {axis: value}) for value in values)
            if rank >= 2:
                continue
            steps = [_adjacent(values, value) for values, value in zip(axes, point, strict=True)]
            for first, second in combinations(range(len(axes)), 2):
                for one, other in product(steps[first], steps[second]):
                    yield _moved(point, {first: one, second: other})

    def _draws(self, count: int) -> Iterator[tuple[Any, ...]]:
        for _ in range(count):
            yield tuple(self._random.choice(values) for values in self._space.axes.values())

    def _admit(self, points: Iterable[tuple[Any, ...]]) -> list[Config]:
        configs = []
        for point in dict.fromkeys(points):
            if point not in self._admitted:
                config = Config(zip(self._space.axes, point, strict=True))
                good = self._allowed(config) and self._space.keep(config)
                self._admitted[point] = config if good else None
            if (admitted := self._admitted[point]) is not None and self._is_new(admitted):
                configs.append(admitted)
        return configs

    def _is_new(self, config: Config) -> bool:
        return config not in self._times and config not in self._pending

    def _on_axes(self, config: Config) -> bool:
        """Whether it has a value for each axis, if not always one that the axis lists."""
        return config.keys() >= self._space.axes.keys()


def _moved(point: list[Any], changes: dict[int, Any]) -> tuple[Any, ...]:
    return tuple(changes.get(axis, value) for axis, value in enumerate(point))


def _adjacent(values: Any, value: Any) -> list[Any]:
    if value not in values:
        return list(values)
    index = values.index(value)
    return [values[other] for other in (index - 1, index + 1) if 0 <= other < len(values)]
