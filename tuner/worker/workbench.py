"""One shape's inputs and reference, and the checks and timings that are made on them."""

import math
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import torch

from tuner.core.fields import Shape, shape_text
from tuner.core.space import Config
from tuner.core.tunable import Tunable
from tuner.worker.stopwatch import GraphStopwatch, WallStopwatch
from tuner.worker.verify import Expected, Poison

_MOST_INPUT_SETS = 64
_LEAST_COLD_BYTES = 200e6
_LAST_LEVEL_CACHE_OF_AMD = 256 * 2**20  # its Infinity Cache, which torch does not report
_TRIAL_SECONDS = 0.004
_ROUNDS, _ROUND_SECONDS = 7, 0.01
# An audit goes on while it is under both the calls and the seconds of any of these.
_REPEATS = ((4, math.inf), (32, 1.0), (256, 0.1))


class Wrong(Exception):
    def __init__(self, error: float, tolerance: float, when: str) -> None:
        finite = math.isfinite(error)
        found = (
            f"error {error:.2g} is above {tolerance:.2g}" if finite else "NaN or unwritten output"
        )
        super().__init__(f"{found} {when}")
        self.error = error if finite else None


class Disturbed(Exception):
    """Another process used the GPU, so the timing means nothing."""


class Workbench:
    def __init__(self, tunable: Tunable, bucket: Shape, device: str) -> None:
        self._tunable, self._bucket, self._device = tunable, bucket, device
        self._input_sets = tunable.input_sets(bucket, device, self._sets_to_stay_cold())
        self._expected = self._expectation(self._input_sets[0])

    @property
    def disagreements(self) -> Mapping[Config, str]:
        """The configs whose results differed while the reference was chosen, and how."""
        return getattr(self._expected, "disagreements", {})

    def check(self, config: Config) -> float:
        """The error of one call. Raises Wrong past the tolerance, as every method here does."""
        output = self._run_poisoned(self._input_sets[0], config)
        return self._gate(self._expected.error(output), "on the first call")

    def time(self, config: Config) -> float:
        watch = self._stopwatch(config)
        time_us = watch.microseconds(_TRIAL_SECONDS)
        if self._device != "cpu" and not self._tunable.is_timed_by_launch:
            self._gate(self._expected.error(watch.output()), "when replayed in a graph")
        return time_us

    def race(self, configs: Sequence[Config], is_steady: Callable[[], bool]) -> list[list[float]]:
        """Each config's time in each round. They take turns, so clocks drift for all alike."""
        watches = [self._stopwatch(config) for config in configs]
        times: list[list[float]] = [[] for _ in configs]
        turns = list(zip(watches, times, strict=True))
        for _ in range(_ROUNDS):
            for watch, its_times in turns:
                its_times.append(watch.microseconds(_ROUND_SECONDS))
            if not is_steady():
                raise Disturbed
            turns.reverse()
        return times

    def audit(self, config: Config) -> float:
        """The worst error on fresh data at both ends of the bucket, over many calls."""
        worst, low_end = 0.0, self._tunable.low_end(self._bucket)
        for shape in [self._bucket] if low_end == self._bucket else [self._bucket, low_end]:
            inputs = self._tunable.inputs(shape, self._device)
            expected = self._expectation(inputs)
            calls, start = 0, perf_counter()
            while any(calls < most and perf_counter() < start + span for most, span in _REPEATS):
                calls += 1
                error = expected.error(self._run_poisoned(inputs, config))
                worst = max(worst, self._gate(error, f"on call {calls} at {shape_text(shape)}"))
        return worst

    def _expectation(self, inputs: Any) -> Any:
        reference = self._tunable.reference(inputs)
        return Expected(reference) if isinstance(reference, torch.Tensor) else reference

    def _run_poisoned(self, inputs: Any, config: Config) -> Any:
        with Poison():
            return self._tunable.run(inputs, config)

    def _gate(self, error: float, when: str) -> float:
        if error > (tolerance := self._tunable.tolerance(self._bucket)):
            raise Wrong(error, tolerance, when)
        return error

    def _stopwatch(self, config: Config) -> GraphStopwatch | WallStopwatch:
        kind = WallStopwatch if self._device == "cpu" else GraphStopwatch
        run: Any = self._tunable.launch if self._tunable.is_timed_by_launch else self._tunable.run
        return kind(lambda inputs: run(inputs, config), self._input_sets)

    def _sets_to_stay_cold(self) -> int:
        if self._device == "cpu":
            return 1
        cache = getattr(torch.cuda.get_device_properties(0), "L2_cache_size", 0)
        cold = max(
            _LEAST_COLD_BYTES, 3 * cache, 2 * _LAST_LEVEL_CACHE_OF_AMD * bool(torch.version.hip)
        )
        touched = max(self._tunable.cost(self._bucket).bytes, 1)
        return min(max(math.ceil(cold / touched), 2), _MOST_INPUT_SETS)
