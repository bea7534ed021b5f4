"""Picks a job's winner: races between the finalists across the bucket, and an audit."""

from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from dataclasses import replace
from statistics import median

from tuner.core.errors import TunerError
from tuner.core.fields import Shape, shape_text
from tuner.core.snapshot import bucketed_fields
from tuner.core.space import TRITON, Config, Overrides, config_at
from tuner.core.target import CPU
from tuner.core.trial import Outcome, Phase, Trial, Winner
from tuner.daemon.trials import Trials
from tuner.search import bucket, finalists, judge
from tuner.search.promotion import contenders, specialist

_NOISE, _INTERPRETER_NOISE = 1.02, 1.5  # ratios within which two short timings count as equal
_HOPELESS = 2.0  # a library that is this far behind at the top is raced no further


class Final:
    """`sizes` are those within the bucket that applications have reported.

    `served` are the ranges in which they run another config than the incumbent.
    """

    def __init__(
        self, trials: Trials, default: Config, sizes: Sequence[int], served: Overrides
    ) -> None:
        self._trials, self._default, self._sizes, self._served = trials, default, sizes, served
        self._tunable, self._target, self._shape = trials.tunable, trials.target, trials.shape
        self._stock = self._tunable.stock_library(self._shape, self._target)
        self._specialists: list[Config] = []

    def invite_specialists(self, may_compile: bool) -> None:
        """Add what the cost model favours at reported sizes and at the low end, though it may be
        slow at the top. For the low end, nothing more is compiled.
        """
        trials, tunable, field = self._trials, self._tunable, self._tunable.split_field
        if field is None:
            return
        for size in dict.fromkeys([*self._sizes, tunable.low_end(self._shape)[field]]):
            shape = {**self._shape, field: size}
            if shape == self._shape or not (
                model := tunable.search_cost_model(shape, self._target)
            ):
                continue
            is_worth_a_compile = may_compile and size in self._sizes
            starts = tunable.space(shape, self._target).starts if is_worth_a_compile else ()
            candidates = [*trials.times, *filter(trials.is_allowed, map(Config, starts))]
            # Any contender may drop out in the race at the top, so none is counted on here.
            for rival in contenders(trials.times):
                if config := specialist(model, candidates, [rival, *self._specialists]):
                    self._specialists.append(config)
        untried = {c: trials.compile(c) for c in self._specialists if c not in trials.times}
        for config, compiling in untried.items():
            trials.run(config, Phase.SEARCH, compiling)

    def run(self, incumbent: Config) -> Winner | None:
        """None if a finalist has failed. The race is then run again without it."""
        in_use = [incumbent, self._default, *(each.config for each in self._served)]
        racers = finalists(self._trials.times, [*in_use, *self._specialists])
        rounds = self._race(racers)
        if not self._trials.times.keys() >= set(racers):  # a new worker has found a disagreement
            return None
        if isinstance(rounds, Trial):
            self._find_failing_racer(racers, rounds)
            return None
        medians = {config: median(times) for config, times in rounds.items()}
        for config, time_us in medians.items():
            self._trials.record(Trial(config, Phase.FINAL, Outcome.OK, time_us))
        config, reason = judge(rounds, incumbent)
        libraries = [each for each in medians if each.backend != TRITON]
        library = min(libraries, key=medians.__getitem__, default=None)
        if (verdict := self._judge_bucket(medians, config, library, incumbent)) is None:
            return None
        if verdict[0] != config:
            config, reason = verdict[0], "it held up best across the bucket"
        default_us = medians.get(self._default)
        stock_us = (
            default_us if self._tunable.has_own_incumbent else medians.get(library or Config())
        )
        winner = Winner(
            self._trials.key, config, medians[config], default_us, 0.0, reason, stock_us, verdict[1]
        )
        audits = [self._audit(each) for each in winner.configs]
        if None in audits:
            return None
        return replace(winner, error=max(audit.error or 0.0 for audit in filter(None, audits)))

    def _baselines(
        self, times: Mapping[Config, float], library: Config | None, incumbent: Config
    ) -> list[Config]:
        """What the user would have had. The default is not that where a library serves first."""
        wanted = [incumbent] if self._stock in times else [self._default, incumbent]
        if library is not None and times[library] <= _HOPELESS * min(times.values()):
            wanted.insert(0, library)
        return [config for config in dict.fromkeys(wanted) if config in times]

    def _judge_bucket(
        self,
        top: Mapping[Config, float],
        favourite: Config,
        library: Config | None,
        incumbent: Config,
    ) -> tuple[Config, Overrides] | None:
        """Race the contenders at sizes across the bucket. None if one of them has failed."""
        served = tuple(each for each in self._served if each.config in top)

        def judge_at(size: int | None) -> bucket.Judge:
            baselines = self._baselines(top, library, config_at(size, incumbent, served))
            return bucket.Judge(baselines, _INTERPRETER_NOISE if self._target == CPU else _NOISE)

        baselines = [*judge_at(None).baselines, *(each.config for each in served)]
        rivals = [*contenders(top), *filter(top.__contains__, self._specialists)]
        racers = list(dict.fromkeys([favourite, *rivals, *baselines]))
        shapes = self._samples(steps=8 if self._stock in racers else 4) if racers[1:] else []
        # One binary may not serve all sizes.
        wait([self._trials.compile(config, shape) for shape in shapes for config in racers])
        samples = []
        for shape in shapes:
            if not isinstance(rounds := self._race(racers, shape), Trial):
                samples.append(self._sample(shape, {c: median(t) for c, t in rounds.items()}))
            elif rounds.outcome is not Outcome.NO_MEMORY:  # a second set of inputs may not fit
                self._find_failing_racer(racers, rounds, shape)
                return None
        if not samples:
            return favourite, tuple(each for each in served if each.config != favourite)
        samples.append(self._sample(self._shape, {config: top[config] for config in racers}))
        if self._tunable.split_field is None:
            return judge_at(None).choose(samples, favourite), ()
        return judge_at(None).split(samples, favourite, judge_at)

    def _samples(self, steps: int) -> list[Shape]:
        top, field = self._shape, self._tunable.split_field
        if field is None:
            shapes = self._tunable.shapes_to_race(top)
        else:
            low, steps = self._tunable.low_end(top)[field], 1 if self._target == CPU else steps
            # Both sides of each edge, so that a range is judged by times from within it.
            edges = [n for a, b, _ in self._served for n in (a - 1, a, b, b + 1)]
            sizes = bucket.grid(low, top[field], steps, [*self._sizes, *edges])
            shapes = [{**top, field: size} for size in sizes]
        return list({shape_text(shape): shape for shape in shapes if shape != top}.values())

    def _sample(self, shape: Shape, times: Mapping[Config, float]) -> bucket.Sample:
        """Stores the times too."""
        where = shape_text({name: shape[name] for name in bucketed_fields(self._tunable)})
        for config, time_us in times.items():
            self._trials.record(Trial(config, Phase.SAMPLE, Outcome.OK, time_us, detail=where))
        size = self._tunable.split_field_value(shape)
        return bucket.Sample(times, size, size is not None and bucket.is_hot(size, self._sizes))

    def _race(
        self, racers: Sequence[Config], sample: Shape | None = None
    ) -> dict[Config, list[float]] | Trial:
        return self._trials.timer.race(
            self._trials.key, racers, sum(map(self._trials.time_limit, racers)), sample
        )

    def _find_failing_racer(
        self, racers: Sequence[Config], failure: Trial, sample: Shape | None = None
    ) -> None:
        """Only a wrong result says whose fault it was. Else each is audited, then raced alone."""
        if failure.outcome is Outcome.WRONG:  # which may be too rare to be seen again
            self._trials.record(failure)
            return
        if None in [self._audit(config) for config in racers]:
            return
        for config in racers:
            if isinstance(alone := self._race([config], sample), Trial):
                self._trials.record(alone)
                return
        raise TunerError(f"the finalists fail together, though not alone: {failure.detail}")

    def _audit(self, config: Config) -> Trial | None:
        shapes = self._tunable.shapes_to_audit(self._shape)
        compiling = [self._trials.compile(config, shape) for shape in shapes]
        failed = (each for each in compiling if each.exception() or each.result().problem)
        return self._trials.run(config, Phase.AUDIT, next(failed, compiling[0]))
