"""An ask/tell search over one space: the seeds first, then guided steps from the best so far."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, combinations, islice, product
from typing import Any

import numpy as np

from tuner.core.space import Config, Space
from tuner.core.tunable import Binary, CostModel
from tuner.search.prior import Array, Point, Prior, ShapeTrials
from tuner.search.surrogate import Surrogate

_PARENTS = 4
_RANDOM_DRAWS = 24
_DRAWS_WHEN_STUCK = 4000
_PATIENCE, _WORTHWHILE_GAIN = 8, 1.01
_STALLED_SHARE = 0.25
# Of the trials. A cost model puts the likeliest first, so after so many in vain none is likely.
_FRUITLESS_SHARE = 0.6
_GAIN_WORTH_A_JOB = 0.03  # so a trial that takes 1% of a job's time must promise 0.03%
_MIN_RESULTS = 4  # before these are in, a step without a cost model would be a guess
_SURVEYED, _SHORTLISTED = 512, 128  # points that the cost model rates, and that stay candidates
_DESCENTS, _MAX_DESCENT_STEPS = 4, 12


class Explorer:
    """Several configs may be asked for before any is told, so that they compile side by side.

    `allowed` is a hard rule, and binds seeds too. The space's `keep` prunes only guided steps.
    `earlier_shapes` is read only with a `model`, and only as far as it is needed.
    """

    def __init__(
        self,
        space: Space,
        seeds: Iterable[Config],
        allowed: Callable[[Config], bool],
        trials: int,
        model: CostModel | None = None,
        earlier_shapes: Iterable[ShapeTrials] = (),
    ) -> None:
        self._space, self._allowed, self._trials = space, allowed, trials
        self._seeds = list(filter(allowed, dict.fromkeys(map(Config, [*seeds, *space.starts]))))
        # Other backends go right after the first seed: no budget is too small to try them.
        self._seeds[1:] = sorted(self._seeds[1:], key=self._on_axes)
        self._times: dict[Config, float | None] = {}
        self._pending: dict[Config, float] = {}  # with the gain that each promised
        self._admitted: dict[Point, Config | None] = {}
        self._neighbourhoods: dict[tuple[Point, bool], tuple[list[Point], Array]] = {}
        self._random = random.Random(0)
        self._prior = Prior(space.axes, model, earlier_shapes) if model else None
        self._surrogate = Surrogate(space.axes, self._prior)
        self._shortlist: list[Point] | None = None
        self._shortlist_features: Array | None = None
        self._promised = 0.0  # by the latest step

    def ask(self) -> Config | None:
        """None when the search is over, or has to hear of pending configs first."""
        if len(self._times) + len(self._pending) >= self._trials:
            return None
        config = next(filter(self._is_new, self._seeds), None) or self._step()
        if config is not None:
            self._pending[config] = self._promised
        return config

    def tell(self, config: Config, time_us: float | None, binaries: Sequence[Binary] = ()) -> None:
        """None for a config that failed. It need not have been asked for."""
        self._pending.pop(config, None)
        self._times[config] = time_us
        if not (self._prior and binaries and self._on_axes(config)):
            return
        if self._prior.learn(config, binaries):
            self._shortlist_features = None
            self._neighbourhoods.clear()

    @property
    def has_seeds_left(self) -> bool:
        return any(map(self._is_new, self._seeds))

    @property
    def has_trials_left(self) -> bool:
        return len(self._times) < self._trials

    @property
    def has_stalled(self) -> bool:
        """Whether every seed has been asked for, and the latest results have gained nothing."""
        return self._has_stalled_for(_PATIENCE)

    def is_late(self, share_of_time: float) -> bool:
        """Whether to stop: time is up, or trials neither gain nor promise what they cost."""
        fruitless = max(round(_FRUITLESS_SHARE * self._trials), 2 * _PATIENCE)
        awaits_seeds = any(seed in self._pending for seed in self._seeds)
        if self._prior and not awaits_seeds and self._has_stalled_for(fruitless):
            return True
        if not _STALLED_SHARE < share_of_time <= 1:
            return share_of_time > 1
        price = _GAIN_WORTH_A_JOB * share_of_time / max(len(self._times), 1)
        return self.has_stalled and max([self._promised, *self._pending.values()]) < price

    def ranking(self) -> list[Config]:
        """The configs that worked, fastest first."""
        timed = {config: time for config, time in self._times.items() if time is not None}
        return sorted(timed, key=timed.__getitem__)

    def _has_stalled_for(self, results: int) -> bool:
        times = [time or math.inf for time in self._times.values()]
        earlier, latest = times[:-results], times[-results:]
        if not earlier or self.has_seeds_left:
            return False
        return min(latest) > min(earlier) / _WORTHWHILE_GAIN

    def _step(self) -> Config | None:
        parents = [self._point(config) for config in self.ranking() if self._on_axes(config)]
        if not self._prior and len(parents) < _MIN_RESULTS and self._pending:
            return None
        rated = self._by_promise(parents) if parents or self._prior else ()
        # Checking a config costs more than rating it, so only the best rated are checked.
        for point, gain in chain(rated, ((point, 0.0) for point in self._anywhere())):
            if (config := self._admit(point)) is not None and self._is_new(config):
                self._promised = float(gain)
                return config
        self._promised = 0.0
        return None

    def _by_promise(self, parents: list[Point]) -> Iterator[tuple[Point, float]]:
        groups = [self._distant()]
        wide = 1 if self._prior else 2  # the shortlist already holds moves along several axes
        groups += (
            self._near(parent, rank < wide) for rank, parent in enumerate(parents[:_PARENTS])
        )
        points = [point for its_points, _ in groups for point in its_points]
        # Configs that differ only off the axes share a point, which takes the best one's time.
        told = [*self._times, *reversed(self.ranking())]
        times = {self._point(c): self._times[c] for c in told if self._on_axes(c)}
        pending = [self._point(config) for config in self._pending if self._on_axes(config)]
        promise = self._surrogate.promise(np.vstack([rows for _, rows in groups]), times, pending)
        return ((points[at], promise[at]) for at in np.argsort(-promise, kind="stable"))

    def _distant(self) -> tuple[list[Point], Array]:
        """Candidates that do not depend on the results: the model's shortlist, or random ones."""
        if not self._prior:
            drawn = list(self._draws(_RANDOM_DRAWS))
            return drawn, self._surrogate.features(drawn)
        if self._shortlist is None:
            self._shortlist = self._survey(self._prior)
            self._surrogate.anchor(self._shortlist)
        if self._shortlist_features is None:
            self._shortlist_features = self._surrogate.features(self._shortlist)
        return self._shortlist, self._shortlist_features

    def _survey(self, prior: Prior) -> list[Point]:
        """The points that come nearest to the best on some chip of the model's ensemble."""
        points = list(islice(self._anywhere(), _SURVEYED))
        logs = prior.log_times(points)
        if len(points) == _SURVEYED:  # there may be millions more, so go downhill from the best
            for chip in range(_DESCENTS):
                if start := next(self._admitted_by(logs[:, chip], points), None):
                    points += self._descend(prior, chip, start)
            points = list(dict.fromkeys(points))
            logs = prior.log_times(points)
        regret = (logs - np.quantile(logs, 0.05, axis=0)).min(axis=1)
        best = islice(self._admitted_by(regret, points), _SHORTLISTED)
        return [*best, *points[: 2 * _RANDOM_DRAWS]]  # and some at random, for a model that errs

    def _descend(self, prior: Prior, chip: int, point: Point) -> Iterator[Point]:
        """Every point that is rated on the way to a local optimum."""
        for _ in range(_MAX_DESCENT_STEPS):
            yield from (near := self._neighbours(point, widely=False))
            if (best := next(self._admitted_by(prior.log_times(near)[:, chip], near))) == point:
                return
            point = best

    def _admitted_by(self, scores: Array, points: list[Point]) -> Iterator[Point]:
        """Lowest first."""
        ranked = (points[at] for at in np.argsort(scores, kind="stable"))
        return (point for point in ranked if self._admit(point) is not None)

    def _near(self, parent: Point, widely: bool) -> tuple[list[Point], Array]:
        if (parent, widely) not in self._neighbourhoods:
            points = self._neighbours(parent, widely)
            self._neighbourhoods[parent, widely] = points, self._surrogate.features(points)
        return self._neighbourhoods[parent, widely]

    def _neighbours(self, parent: Point, widely: bool) -> list[Point]:
        """The parent and any change of one axis; `widely`, also one step along each of two axes.

        Limits such as shared memory tie axes together, so that neither can move alone.
        """
        axes, points = list(self._space.axes.values()), [parent]
        for axis, values in enumerate(axes):
            points += (_moved(parent, axis, value) for value in values if value != parent[axis])
        steps = list(map(_adjacent, axes, parent))
        for first, second in combinations(range(len(axes)), 2) if widely else ():
            for one, other in product(steps[first], steps[second]):
                points.append(_moved(_moved(parent, first, one), second, other))
        return points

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
        """Whether it has a value for each axis, if not always one that the axis lists.

        An axis of a single word tells the kind of config, and another kind's fields mean otherwise.
        """
        axes = self._space.axes
        kind = ((name, its[0]) for name, its in axes.items() if [*map(type, its)] == [str])
        return config.keys() >= axes.keys() and all(config[name] == word for name, word in kind)


def _moved(point: Point, axis: int, value: Any) -> Point:
    return (*point[:axis], value, *point[axis + 1 :])


def _adjacent(values: Any, value: Any) -> list[Any]:
    if value not in values:
        return list(values)
    index = values.index(value)
    return [values[other] for other in (index - 1, index + 1) if 0 <= other < len(values)]
