"""A Gaussian process over the logarithm of time, which picks the next config to try."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tuner.core.space import Config

Array = NDArray[np.float64]

# Only the fast end matters. Without a ceiling, a few terrible configs would set the scale.
_CEILING = math.log(1.6)
_NOISE = 0.01
_LENGTHS = (1.0, 2.0, 4.0, 8.0)  # in doublings of an axis


class Surrogate:
    def __init__(self, axes: Mapping[str, Sequence[Any]]) -> None:
        self._axes = {name: values for name, values in axes.items() if len(values) > 1}
        self._features: dict[Config, list[float]] = {}
        self._axis_of_feature = np.array(
            [
                axis
                for axis, values in enumerate(self._axes.values())
                for _ in _encode(values[0], values)
            ],
            dtype=int,
        )
        self._lengths = np.full(len(self._axes), 2.0)

    def most_promising(
        self,
        candidates: Sequence[Config],
        times: Mapping[Config, float | None],
        pending: Sequence[Config],
    ) -> Config:
        """The candidate with the largest expected improvement. Some time must not be None."""
        best = min(time for time in times.values() if time is not None)
        losses = np.array(
            [_CEILING if t is None else min(math.log(t / best), _CEILING) for t in times.values()]
        )
        centre, spread = losses.mean(), max(losses.std(), 0.02)
        seen, values = self._matrix(list(times)), (losses - centre) / spread
        self._fit(seen, values)
        asked = self._matrix(candidates)
        mean = self._kernel(asked, seen) @ np.linalg.solve(self._covariance(seen), values)
        # A pending config has no time yet, but there will be little left to learn beside it.
        known = self._matrix([*times, *pending])
        cross = self._kernel(asked, known)
        explained = (cross * np.linalg.solve(self._covariance(known), cross.T).T).sum(axis=1)
        deviation = np.sqrt(np.maximum(1 - explained, 1e-9))
        z = (values.min() - mean) / deviation
        below = np.array([0.5 * math.erfc(-value / math.sqrt(2)) for value in z])
        density = np.exp(-0.5 * z**2) / math.sqrt(2 * math.pi)
        return candidates[int(np.argmax(deviation * (z * below + density)))]

    def _fit(self, seen: Array, values: Array) -> None:
        """One pass over the axes, giving each the length that explains the times best."""
        for axis in range(len(self._lengths)):
            costs = []
            for length in _LENGTHS:
                self._lengths[axis] = length
                factor = np.linalg.cholesky(self._covariance(seen))
                misfit = 0.5 * (np.linalg.solve(factor, values) ** 2).sum()
                costs.append(misfit + np.log(factor.diagonal()).sum() + math.log(length / 3) ** 2)
            self._lengths[axis] = _LENGTHS[int(np.argmin(costs))]

    def _covariance(self, points: Array) -> Array:
        return self._kernel(points, points) + _NOISE * np.eye(len(points))

    def _kernel(self, first: Array, second: Array) -> Array:
        """Matérn 3/2."""
        lengths = self._lengths[self._axis_of_feature]
        a, b = first / lengths, second / lengths
        squares = (a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1)[None, :] - 2 * a @ b.T
        distance = np.sqrt(3 * np.maximum(squares, 0))
        similarity: Array = (1 + distance) * np.exp(-distance)
        return similarity

    def _matrix(self, configs: Sequence[Config]) -> Array:
        for config in configs:
            if config not in self._features:
                encoded = (_encode(config[name], values) for name, values in self._axes.items())
                self._features[config] = [feature for axis in encoded for feature in axis]
        return np.array([self._features[config] for config in configs], dtype=float)


def _encode(value: Any, values: Sequence[Any]) -> list[float]:
    """A number by its logarithm; a word or flag by one feature for each choice."""
    if all(type(each) in (int, float) for each in values):
        return [math.log2(max(value, 0.5)) if type(value) in (int, float) else 0.0]
    return [0.7 * (value == each) for each in values]
