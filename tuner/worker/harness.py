"""Checks and times a Tunable's configs at one shape."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median
from time import perf_counter
from typing import Any

from tuner.core.fields import Shape, shape_text
from tuner.core.space import Config
from tuner.core.tunable import Tunable
from tuner.worker import measure
from tuner.worker.verify import Gate, Poison, Wrong

_TRIAL_SECONDS = 0.004
_SAMPLE_ROUNDS, _SAMPLE_SECONDS = 3, 0.002
# An audit goes on while it is under both the calls and the seconds of any of these.
_AUDIT_LIMITS = ((4, math.inf), (32, 1.0), (256, 0.1))
_RECHECK_LIMITS = ((4, math.inf), (64, 0.01))


class Harness:
    """Holds cold input sets and the reference for `shape`, which may be any size in a bucket.

    Its methods raise Wrong when an output fails the gate. Inputs are laid out as in `served`, if
    a server has told its call.
    """

    def __init__(
        self,
        tunable: Tunable,
        shape: Shape,
        device: str,
        *,
        is_timed: bool = True,
        served: Any = None,
    ) -> None:
        self._tunable, self._shape, self._device, self._served = tunable, shape, device, served
        count = measure.cold_set_count(tunable.cost(shape).bytes, device) if is_timed else 1
        self._input_sets = self._like_served(shape, count) or tunable.input_sets(
            shape, device, count
        )
        self._gate = self._gate_for(self._input_sets[0])
        self.disagreements = self._gate.disagreements

    def check(self, config: Config) -> float:
        """The error of one call."""
        output = self._run_poisoned(self._input_sets[0], config)
        return self._gate.check(output, "on the first call")

    def time(self, config: Config) -> float:
        """One short timing, in microseconds. On a GPU, the timed graph's output is checked too."""
        timer = self._timer(config)
        time_us = timer.microseconds(_TRIAL_SECONDS)
        self._check_replay(timer)
        return time_us

    def race(
        self, configs: Sequence[Config], is_contended: Callable[[], bool] = lambda: False
    ) -> list[list[float]]:
        """Each config's time in each round."""
        return measure.race([self._timer(config) for config in configs], is_contended)

    def race_at(self, sample: Shape, configs: Sequence[Config]) -> list[list[float]]:
        """A short race at another shape, on inputs that are made for it and then let go."""
        there = Harness(self._tunable, sample, self._device, served=self._served)
        for config in configs:
            with _blamed_on(config):
                output = there._run_poisoned(there._input_sets[0], config)
                there._gate.check(output, f"at {shape_text(sample)}")
        timers = [there._timer(config) for config in configs]
        return measure.race(timers, rounds=_SAMPLE_ROUNDS, seconds=_SAMPLE_SECONDS)

    def audit(self, config: Config) -> float:
        """The worst error over many calls on fresh data, at both ends and in each variant."""
        worst = 0.0
        for shape in self._tunable.shapes_to_audit(self._shape):
            (inputs,) = self._like_served(shape, 1) or [self._tunable.inputs(shape, self._device)]
            error = self._repeat(config, shape, inputs, self._gate_for(inputs), _AUDIT_LIMITS)
            worst = max(worst, error)
        return worst

    def recheck(
        self, audited: Sequence[Config], raced: Sequence[Config]
    ) -> tuple[dict[Config, float], list[float]]:
        """A brief audit and a short race, against the one reference that is already here.

        Gives each config's worst error, and the times of `raced`.
        """
        errors, inputs = {}, self._input_sets[0]
        for config in dict.fromkeys([*audited, *raced]):
            limits = _RECHECK_LIMITS if config in audited else ((1, math.inf),)
            with _blamed_on(config):
                errors[config] = self._repeat(config, self._shape, inputs, self._gate, limits)
        timers = [self._timer(config) for config in raced]
        rounds = measure.race(timers, rounds=_SAMPLE_ROUNDS, seconds=_SAMPLE_SECONDS)
        for config, timer in zip(raced, timers, strict=True):
            with _blamed_on(config):
                self._check_replay(timer)
        return errors, list(map(median, rounds))

    def _like_served(self, shape: Shape, count: int) -> list[Any]:
        if self._served is None:
            return []
        return self._tunable.inputs_like(self._served, shape, self._device, count)

    def _repeat(
        self,
        config: Config,
        shape: Shape,
        inputs: Any,
        gate: Gate,
        limits: Sequence[tuple[int, float]],
    ) -> float:
        worst, calls, start = 0.0, 0, perf_counter()
        while any(calls < n and perf_counter() < start + span for n, span in limits):
            calls += 1
            when = f"on call {calls} at {shape_text(shape)}"
            worst = max(worst, gate.check(self._run_poisoned(inputs, config), when))
        return worst

    def _check_replay(self, timer: measure.Timer) -> None:
        if self._device != "cpu" and not self._tunable.is_timed_by_launch:
            self._gate.check(timer.output(), "when replayed in a graph")

    def _gate_for(self, inputs: Any) -> Gate:
        return Gate(self._tunable.reference(inputs), self._tunable.tolerance(self._shape))

    def _run_poisoned(self, inputs: Any, config: Config) -> Any:
        with Poison():
            return self._tunable.run(inputs, config)

    def _timer(self, config: Config) -> measure.Timer:
        run: Any = self._tunable.launch if self._tunable.is_timed_by_launch else self._tunable.run
        return measure.timer_for(lambda inputs: run(inputs, config), self._input_sets, self._device)


@contextmanager
def _blamed_on(config: Config) -> Iterator[None]:
    try:
        yield
    except Wrong as wrong:
        wrong.config = config
        raise
