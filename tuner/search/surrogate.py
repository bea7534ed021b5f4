"""A Gaussian process over the logarithm of time, which tells what a config promises.

It runs in the daemon's threads, beside busy compilers. So it multiplies with `einsum`: for larger
products BLAS would start a spinning thread on every core.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Point = tuple[Any, ...]  # a value for each axis

# Only the fast end matters. Without a ceiling, a few terrible configs would set the scale.
_CEILING = math.log(1.6)
_NOISE = 0.01
_LENGTHS = np.array([1.0, 2.0, 4.0, 8.0])  # in doublings of an axis
_GROWTH_BEFORE_REFIT = 1.15


class Surrogate:
    def __init__(self, axes: Mapping[str, Sequence[Any]]) -> None:
        self._axes = [(at, values) for at, values in enumerate(axes.values()) if len(values) > 1]
        self._codes: list[dict[Any, list[float]]] = [{} for _ in self._axes]
        widths = [len(_encode(values[0], values)) for _, values in self._axes]
        self._axis_of_feature = np.repeat(np.arange(len(widths)), np.array(widths, dtype=int))
        self._lengths, self._fitted_on = np.full(len(widths), 2.0), 0

    def features(self, points: Iterable[Point]) -> Array:
        """One row for each point."""
        rows = list(points)
        columns: list[Array] = [np.zeros((len(rows), 0))]
        for (at, values), codes in zip(self._axes, self._codes, strict=True):
            for value in {row[at] for row in rows} - codes.keys():
                codes[value] = _encode(value, values)
            columns.append(np.array([codes[row[at]] for row in rows]))
        return np.hstack(columns)

    def promise(
        self, asked: Array, times: Mapping[Point, float | None], pending: Sequence[Point]
    ) -> Array:
        """The expected improvement of each row of features. Some time must not be None."""
        best = min(time for time in times.values() if time is not None)
        losses = np.array(
            [_CEILING if t is None else min(math.log(t / best), _CEILING) for t in times.values()]
        )
        values, count = (losses - losses.mean()) / max(losses.std(), 0.02), len(losses)
        known = self.features([*times, *pending])
        if count >= _GROWTH_BEFORE_REFIT * self._fitted_on:
            self._fit(known[:count], values)
        covariance = self._kernel(known, known) + _NOISE * np.eye(len(known))
        cross = self._kernel(asked, known)
        weights = np.linalg.solve(covariance[:count, :count], values)
        mean = np.einsum("ik,k->i", cross[:, :count], weights)
        # A pending config has no time yet, but there will be little left to learn beside it.
        whitened = np.einsum("ik,jk->ij", cross, np.linalg.inv(np.linalg.cholesky(covariance)))
        deviation = np.sqrt(np.maximum(1 - (whitened**2).sum(axis=1), 1e-9))
        z = (values.min() - mean) / deviation
        below = 0.5 * np.array(list(map(math.erfc, (-z / math.sqrt(2)).tolist())))
        gain: Array = deviation * (z * below + np.exp(-0.5 * z**2) / math.sqrt(2 * math.pi))
        return gain

    def _fit(self, seen: Array, values: Array) -> None:
        """One pass over the axes, giving each the length that explains the times best."""
        self._fitted_on = len(seen)
        gaps = (seen[:, None] - seen[None]) ** 2
        squares = (gaps / self._lengths[self._axis_of_feature] ** 2).sum(axis=2)
        for axis, length in enumerate(self._lengths):
            own = gaps[..., self._axis_of_feature == axis].sum(axis=2)
            tried = squares + own * (_LENGTHS**-2 - length**-2)[:, None, None]
            factors = np.linalg.cholesky(_matern(tried) + _NOISE * np.eye(len(seen)))
            misfit = 0.5 * (np.linalg.solve(factors, values[None, :, None]) ** 2).sum(axis=(1, 2))
            volume = np.log(factors.diagonal(axis1=1, axis2=2)).sum(axis=1)
            choice = np.argmin(misfit + volume + np.log(_LENGTHS / 3) ** 2)
            self._lengths[axis], squares = _LENGTHS[choice], tried[choice]

    def _kernel(self, first: Array, second: Array) -> Array:
        lengths = self._lengths[self._axis_of_feature]
        a, b = first / lengths, second / lengths
        products = np.einsum("ik,jk->ij", a, b)
        return _matern((a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1)[None, :] - 2 * products)


def _matern(squares: Array) -> Array:
    """Matérn 3/2, of squared distances."""
    distance = np.sqrt(3 * np.maximum(squares, 0))
    similarity: Array = (1 + distance) * np.exp(-distance)
    return similarity


def _encode(value: Any, values: Sequence[Any]) -> list[float]:
    """A number by its logarithm; a word or flag by one feature for each choice."""
    if all(type(each) in (int, float) for each in values):
        return [math.log2(max(value, 0.5)) if type(value) in (int, float) else 0.0]
    return [0.7 * (value == each) for each in values]
