"""What is known of a space before its first trial: the cost model, corrected by other shapes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tuner.core.fields import Shape
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.core.tunable import Binary, CostModel, Tunable

Array = NDArray[np.float64]
Point = tuple[Any, ...]  # a value for each axis

_KNEE = 0.3  # the logarithm of a slowdown beyond which differences matter less and less
_MAX_SHAPES, _MAX_TRIALS_PER_SHAPE = 4, 40
# Deviations of the logarithm of time: what one value of an axis adds to the model's error, and
# what does not carry over between shapes. The second grows with a config's loss.
_EFFECT_DEVIATION = 0.02
_TRANSFER_NOISE, _SLOW_TRANSFER_NOISE = 0.08, 0.3
_WORD_DISTANCE = 2  # another dtype or flag counts as this many doublings of a size


class ShapeTrials(NamedTuple):
    """The trials of another shape of this kernel, on this target."""

    model: CostModel  # of that shape
    times: Mapping[Config, float]


def nearest_first(
    tunable: Tunable,
    shape: Shape,
    target: Target,
    others: Iterable[tuple[Shape, Mapping[Config, float]]],
) -> Iterator[ShapeTrials]:
    """Other shapes' times, as `Explorer` takes them. A model is built only when it is reached."""

    def distance(other: Shape) -> float:
        return sum(
            abs(math.log2(max(value, 1) / max(other[name], 1)))
            if type(value) is type(other.get(name)) is int
            else _WORD_DISTANCE * (value != other.get(name))
            for name, value in shape.items()
        )

    for other, times in sorted(others, key=lambda pair: distance(pair[0])):
        if model := tunable.search_cost_model(other, target):
            yield ShapeTrials(model, times)


class Prior:
    """`earlier_shapes` goes from the most similar shape to the least."""

    def __init__(
        self,
        axes: Mapping[str, Sequence[Any]],
        model: CostModel,
        earlier_shapes: Iterable[ShapeTrials],
    ) -> None:
        self._axes, self._model = axes, model
        self._known: dict[Point, Array] = {}
        varied = [(name, values) for name, values in axes.items() if len(values) > 1]
        self._levels = [(name, value) for name, values in varied for value in values]
        self._earlier_shapes = earlier_shapes

    def log_times(self, points: Sequence[Point]) -> Array:
        """A row for each point, and a column for each chip of the model's ensemble."""
        if new := [point for point in dict.fromkeys(points) if point not in self._known]:
            configs = [dict(zip(self._axes, point, strict=True)) for point in new]
            logs = np.log(self._model.estimate(configs))
            if self._weights is not None:
                errors = np.einsum("ik,k->i", self._regressors(configs, logs), self._weights)
                logs += errors[:, None]
            self._known.update(zip(new, logs, strict=True))
        return np.array([self._known[point] for point in points])

    def learn(self, config: Config, binaries: Sequence[Binary]) -> bool:
        """Whether earlier answers are out of date."""
        if changed := self._model.learn(config, binaries):
            self._known.clear()
        return changed

    @cached_property
    def _weights(self) -> Array | None:
        """Ridge regression of the model's errors. Only differences within a shape carry over."""
        rows, errors = [], []
        for model, times in self._earlier_shapes:
            ours = (config for config in times if config.keys() == self._axes.keys())
            configs = sorted(ours, key=times.__getitem__)[:_MAX_TRIALS_PER_SHAPE]
            if len(configs) < 2:
                continue
            logs, measured = np.log(model.estimate(configs)), np.log([times[c] for c in configs])
            table = np.column_stack([self._regressors(configs, logs), measured - logs.mean(axis=1)])
            weights = 1 / (_TRANSFER_NOISE + _SLOW_TRANSFER_NOISE * (measured - measured[0]))
            table = (table - np.average(table, axis=0, weights=weights**2)) * weights[:, None]
            rows.append(table[:, :-1])
            errors.append(table[:, -1])
            if len(rows) == _MAX_SHAPES:
                break
        if not rows:
            return None
        x, y = np.vstack(rows), np.concatenate(errors)
        gram = np.einsum("ki,kj->ij", x, x) + np.eye(x.shape[1])
        return np.linalg.solve(gram, np.einsum("ki,k->i", x, y))

    def _regressors(self, configs: Sequence[Mapping[str, Any]], logs: Array) -> Array:
        """How the ensemble's chips differ on each config, and its value on each axis."""
        levels = [[config[name] == value for name, value in self._levels] for config in configs]
        return np.hstack([spread(logs), _EFFECT_DEVIATION * np.array(levels)])


def spread(logs: Array) -> Array:
    """Rows whose inner products are the covariances over the ensemble."""
    deviations: Array = (logs - logs.mean(axis=1, keepdims=True)) / np.sqrt(logs.shape[1])
    return deviations


def compress(losses: Array) -> Array:
    """Only the fast end matters, so a few terrible configs must not set the scale."""
    compressed: Array = np.minimum(losses, 0) + _KNEE * np.log1p(np.maximum(losses, 0) / _KNEE)
    return compressed
