"""A Gaussian process over the logarithm of time, which tells what a config promises.

With a prior, its mean is the cost model's, and its covariance is the sum of two parts: how the
model's ensemble of chips disagrees, and a Matérn kernel over the axes for what the model misses.

It runs in the daemon's threads, beside busy compilers. So it multiplies with `einsum`: for larger
products BLAS would start a spinning thread on every core.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tuner.search.prior import Array, Point, Prior, compress, spread

# Only the fast end matters. Without a ceiling, a few terrible configs would set the scale.
_CEILING = math.log(1.6)
_NOISE = 0.01  # a variance, as a share of the Matérn kernel's
_LENGTHS = np.array([1.0, 2.0, 4.0, 8.0])  # in doublings of an axis
_GROWTH_BEFORE_REFIT = 1.15
_PRIOR_WORTH = 5  # results; with a prior, no fewer are worth a fit

# With a prior. All are deviations of the logarithm of time.
_MODEL_ERRORS = np.array([0.015, 0.03, 0.06, 0.12, 0.24])
_USUAL_ERROR = 0.12
_OFFSET_DEVIATION = 0.5
_SLOPE_DEVIATION = 0.4
_SLOW_NOISE = 0.12  # for each unit of loss: slow configs are slow for reasons of their own


class _Rows(NamedTuple):
    """Points, as the process sees them."""

    axes: Array
    mean: Array
    linear: Array  # features of a linear kernel

    def first(self, count: int) -> "_Rows":
        return _Rows(*(part[:count] for part in self))


class Surrogate:
    def __init__(self, axes: Mapping[str, Sequence[Any]], prior: Prior | None) -> None:
        self._axes = [(at, values) for at, values in enumerate(axes.values()) if len(values) > 1]
        self._codes: list[dict[Any, list[float]]] = [{} for _ in self._axes]
        widths = [len(_encode(values[0], values)) for _, values in self._axes]
        self._axis_of_feature = np.repeat(np.arange(len(widths)), np.array(widths, dtype=int))
        self._lengths = np.full(len(widths), 2.0)
        self._fitted_on = _PRIOR_WORTH if prior else 0
        self._prior, self._scale = prior, _USUAL_ERROR
        self._usual_length = 2 if prior else 3  # what a model leaves over is less smooth
        self._floor: Array | float = 0.0

    def anchor(self, points: Sequence[Point]) -> None:
        """The prior counts losses from the best of these, on each chip. It outdates `features`."""
        if self._prior and points:
            self._floor = self._prior.log_times(points).min(axis=0)

    def features(self, points: Sequence[Point]) -> Array:
        """One row for each point."""
        columns: list[Array] = [np.zeros((len(points), 0))]
        for (at, values), codes in zip(self._axes, self._codes, strict=True):
            for value in {point[at] for point in points} - codes.keys():
                codes[value] = _encode(value, values)
            columns.append(np.array([codes[point[at]] for point in points]))
        if self._prior:
            losses = compress(self._prior.log_times(points) - self._floor)
            mean = losses.mean(axis=1, keepdims=True)
            offset = np.full_like(mean, _OFFSET_DEVIATION)
            columns += [mean, offset, _SLOPE_DEVIATION * mean, spread(losses)]
        return np.hstack(columns)

    def promise(
        self, features: Array, times: Mapping[Point, float | None], pending: Sequence[Point]
    ) -> Array:
        """The expected improvement of each row, in the logarithm of time.

        Without a prior, some time must not be None.
        """
        asked = self._rows(features)
        if not times and not pending:
            return np.exp(-asked.mean)
        known, count = self._rows(self.features([*times, *pending])), len(times)
        losses, noise = self._losses(times)
        if count >= _GROWTH_BEFORE_REFIT * self._fitted_on:
            self._fit(known.first(count), losses - known.mean[:count], noise)
        noise = np.pad(noise, (0, len(pending))) + _NOISE * self._scale**2
        covariance = self._kernel(known, known) + np.diag(noise)
        cross = self._kernel(asked, known)
        weights = np.linalg.solve(covariance[:count, :count], losses - known.mean[:count])
        mean = asked.mean + np.einsum("ik,k->i", cross[:, :count], weights)
        # A pending config has no time yet, but there will be little left to learn beside it.
        whitened = np.einsum("ik,jk->ij", cross, np.linalg.inv(np.linalg.cholesky(covariance)))
        variance = self._scale**2 + (asked.linear**2).sum(axis=1) - (whitened**2).sum(axis=1)
        deviation = np.sqrt(np.maximum(variance, 1e-9 * self._scale**2))
        z = ((losses if count else known.mean).min() - mean) / deviation
        below = 0.5 * np.array(list(map(math.erfc, (-z / math.sqrt(2)).tolist())))
        gain: Array = deviation * (z * below + np.exp(-0.5 * z**2) / math.sqrt(2 * math.pi))
        return gain

    def _rows(self, features: Array) -> _Rows:
        width = len(self._axis_of_feature)
        mean = features[:, width] if self._prior else np.zeros(len(features))
        return _Rows(features[:, :width], mean, features[:, width + 1 :])

    def _losses(self, times: Mapping[Point, float | None]) -> tuple[Array, Array]:
        """What the process is fitted to, and each value's own variance."""
        logs = np.log([math.inf if time is None else time for time in times.values()])
        losses = logs - min(logs.min(initial=math.inf), 1e9)
        if self._prior:
            losses = np.where(np.isinf(losses), _CEILING, compress(losses))
            return losses, (_SLOW_NOISE * losses) ** 2
        losses = np.minimum(losses, _CEILING)
        self._scale = max(losses.std(), 0.02)
        return losses - losses.mean(), np.zeros(len(losses))

    def _fit(self, seen: _Rows, errors: Array, noise: Array) -> None:
        """One pass over the scale and the axes' lengths, giving each its most probable value."""
        self._fitted_on, eye = len(errors), np.eye(len(errors))
        fixed = np.einsum("ik,jk->ij", seen.linear, seen.linear) + np.diag(noise)

        def likeliest(squares: Array, scales: Any, penalty: Array) -> int:
            factors = np.linalg.cholesky(scales**2 * (_matern(squares) + _NOISE * eye) + fixed)
            misfit = 0.5 * (np.linalg.solve(factors, errors[None, :, None]) ** 2).sum(axis=(1, 2))
            volume = np.log(factors.diagonal(axis1=1, axis2=2)).sum(axis=1)
            return int(np.argmin(misfit + volume + penalty))

        gaps = (seen.axes[:, None] - seen.axes[None]) ** 2
        squares = (gaps / self._lengths[self._axis_of_feature] ** 2).sum(axis=2)
        if self._prior:
            penalty = np.log(_MODEL_ERRORS / _USUAL_ERROR) ** 2
            self._scale = _MODEL_ERRORS[likeliest(squares, _MODEL_ERRORS[:, None, None], penalty)]
        for axis, length in enumerate(self._lengths):
            own = gaps[..., self._axis_of_feature == axis].sum(axis=2)
            tried = squares + own * (_LENGTHS**-2 - length**-2)[:, None, None]
            choice = likeliest(tried, self._scale, np.log(_LENGTHS / self._usual_length) ** 2)
            self._lengths[axis], squares = _LENGTHS[choice], tried[choice]

    def _kernel(self, first: _Rows, second: _Rows) -> Array:
        lengths = self._lengths[self._axis_of_feature]
        a, b = first.axes / lengths, second.axes / lengths
        products = np.einsum("ik,jk->ij", a, b)
        squares = (a**2).sum(axis=1)[:, None] + (b**2).sum(axis=1)[None, :] - 2 * products
        linear: Array = np.einsum("ik,jk->ij", first.linear, second.linear)
        return self._scale**2 * _matern(squares) + linear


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
