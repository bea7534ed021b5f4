"""Compares what two launches have left in the storages of one replay."""

import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from tuner.core.fields import next_power_of_two
from tuner.integrations.autotune.replay import Outputs, Replay
from tuner.worker.verify import Expected

_ROW, _CHUNK = 256, 2**24
_FP8_ALLOWANCE = 64  # one step of its rounding is that many times the finest tolerance
# Partial results of two tilings differ in number by at least this. A dropped tail does not.
_MIN_PARTIALS_RATIO = 1.25
# Among that many partial sums, most are further than this from the finer tiling's in their place.
_ENOUGH_SUMS, _MIN_SUM_SHIFT = 8, 0.15


class Result:
    """A copy of what one launch has written. Other launches' errors are measured against it."""

    def __init__(
        self, replay: Replay, outputs: Outputs, tolerance: float, ignored: Collection[int] = ()
    ) -> None:
        self._initial, self._dtypes = replay.initial, replay.dtypes
        self._tolerance, self._ignored = tolerance, ignored
        pairs = enumerate(zip(outputs.storages, replay.initial, strict=True))
        self.written = {n: after.clone() for n, (after, before) in pairs if not after.equal(before)}
        storages = [self.written.get(n, before) for n, before in enumerate(replay.initial)]
        self.outputs = outputs._replace(storages=storages)

    def is_finite(self) -> bool:
        return all(bool(chunk.isfinite().all()) for chunk in self._floats())

    def has_nan(self) -> bool:
        return any(bool(chunk.isnan().any()) for chunk in self._floats())

    def error(self, outputs: Outputs) -> float:
        """The worst of all storages. Integers must be equal, and so must what was only read.

        Equal bytes count as no error, so this result itself must hold no NaN.
        """
        worst = 0.0
        for number, found in enumerate(outputs.storages):
            if number in self._ignored or found.equal(self.outputs.storages[number]):
                continue
            if number not in self.written:
                return 1.0
            dtype = self._dtypes[number]
            storages = found, self.written[number], self._initial[number]
            views = [each.view(dtype) for each in storages]
            error = _elementwise_error(views) if dtype.is_floating_point else 1.0
            if error > self._tolerance and outputs.grid != self.outputs.grid:
                error = min(error, _partials_error(views, outputs.grid, self.outputs.grid))
            worst = max(worst, error)
        return worst

    def _floats(self) -> Iterator[Tensor]:
        for number, after in self.written.items():
            if self._dtypes[number].is_floating_point and number not in self._ignored:
                yield from map(Tensor.float, after.view(self._dtypes[number]).split(_CHUNK))


def _elementwise_error(views: list[Tensor]) -> float:
    chunks = zip(*(each.split(_CHUNK) for each in views), strict=True)
    allowance = _FP8_ALLOWANCE if views[0].element_size() == 1 else 1
    return max(_chunk_error(*chunk) for chunk in chunks) / allowance


def _chunk_error(found: Tensor, wanted: Tensor, before: Tensor) -> float:
    """Relative to what was written: the random values around it may be far larger."""
    found, wanted = found.float(), wanted.float()
    difference = (found - wanted).masked_fill_(found == wanted, 0)  # equal infinities
    if not bool(difference.isfinite().all()):
        return math.inf
    scale = wanted.masked_fill((wanted == before.float()) | ~wanted.isfinite(), 0)
    scale, difference = (
        torch.nn.functional.pad(each, (0, -len(each) % _ROW)).view(-1, _ROW)
        for each in (scale, difference)
    )
    return Expected(scale).error(scale + difference)


def _partials_error(views: list[Tensor], grid_a: tuple[int, ...], grid_b: tuple[int, ...]) -> float:
    """For buffers in which each program leaves a partial sum, maximum or minimum for the caller.

    The launch with more programs must have left more values, which reduce to the same.
    """
    a, b, before = views
    if a.element_size() == 1 or a.is_complex():
        return math.inf
    # A hook may have cleared the rest of the buffer.
    sides = [(each, (each != before) & (each != 0), g) for each, g in ((a, grid_a), (b, grid_b))]
    sides.sort(key=lambda side: int(side[1].count_nonzero()))
    (a, in_a, coarse_grid), (b, in_b, fine_grid) = sides
    coarse, fine, in_same_places = a[in_a], b[in_b], b[in_a]
    if not len(coarse) or len(fine) < _MIN_PARTIALS_RATIO * len(coarse):
        return math.inf
    if not any(map(int.__gt__, fine_grid, coarse_grid)):
        return math.inf
    if len(coarse) > 1 and (coarse.equal(in_same_places) or coarse.equal(fine[: len(coarse)])):
        return math.inf  # the same output, with gaps or cut short
    if not bool(coarse.isfinite().all() & fine.isfinite().all()):
        return math.inf
    if len(fine) * math.prod(coarse_grid) == len(coarse) * math.prod(fine_grid) and any(
        _are_maxima(sign * coarse.double(), sign * fine.double()) for sign in (1, -1)
    ):
        return 0.0
    # Rows that add up to zero, as a normalization's do, have the same sum with any left out.
    shifts = (in_same_places.double() / coarse.double() - 1).abs()
    if len(coarse) >= _ENOUGH_SUMS and shifts.median() < _MIN_SUM_SHIFT:
        return math.inf
    if not a.is_floating_point():
        return 0.0 if coarse.sum() == fine.sum() else math.inf
    total = fine.sum(dtype=torch.float64)
    scale = torch.maximum(total.abs(), torch.linalg.vector_norm(fine, dtype=torch.float64))
    return float((coarse.sum(dtype=torch.float64) - total).abs() / scale)


def _are_maxima(coarse: Tensor, fine: Tensor) -> bool:
    """Whether `fine` can be cut into groups with these maxima. A mere sample of it seldom can.

    Only the groups of the i largest maxima hold values above the next one.
    """
    group = next_power_of_two(-(-len(fine) // len(coarse)))  # the last tile may be short
    floors = fine.sort(descending=True).values[::group]
    largest = coarse.sort(descending=True).values[: len(floors)]
    return bool((largest >= floors).all() & torch.isin(coarse, fine).all())
