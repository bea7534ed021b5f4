"""Tunes one key: a search, races between the finalists across its bucket, and an audit."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from itertools import islice
from statistics import median
from time import monotonic

from tuner.core import registry
from tuner.core.errors import TunerError
from tuner.core.fields import Shape, shape_text
from tuner.core.key import Key
from tuner.core.snapshot import bucketed_fields
from tuner.core.space import TRITON, Config, Overrides
from tuner.core.target import CPU, Target
from tuner.core.trial import Outcome, Phase, Trial, Winner
from tuner.daemon.compilers import Compiled, Compilers
from tuner.daemon.jobstore import History
from tuner.daemon.process import MachineFault
from tuner.daemon.timing import TimingClient
from tuner.search import Explorer, bucket, finalists, judge, nearest_first
from tuner.search.promotion import contenders
from tuner.settings import Settings

log = logging.getLogger(__name__)

_NEIGHBOURS, _HINTS = 4, 8
_INTERPRETER_TRIALS = 8
_NOISE, _INTERPRETER_NOISE = 1.02, 1.5  # ratios within which two short timings count as equal
_HOPELESS = 2.0  # a library that is this far behind at the top is raced no further
_GRACE_SECONDS = 60.0
_MAX_FAULTS_PER_CONFIG = 3  # then the job goes on without it: it may be what exhausts the host
_MAX_EXTRA_SPILLS = 64  # registers, beyond the timed config that spills least
_CALLS_PER_REQUEST = 16  # about as many as a race or an audit makes of a slow config


def trials_for(target: Target, settings: Settings) -> int:
    return min(settings.trials, _INTERPRETER_TRIALS) if target == CPU else settings.trials


class Tuning:
    """Every trial goes to `record` at once, so a run that is cut off can be resumed.

    `faults` counts the machine faults under each config, over all runs of this job.
    """

    def __init__(
        self,
        key: Key,
        timer: TimingClient,
        compilers: Compilers,
        settings: Settings,
        record: Callable[[Trial], None],
        faults: Counter[Config],
    ) -> None:
        self.key, self._timer, self._compilers, self._settings = key, timer, compilers, settings
        self._store_trial, self._faults = record, faults
        self._tunable, self._target = registry.of(key), Target.parse(key.target)
        self._shape = key.bucket
        self._default = Config(self._tunable.default(self._shape, self._target))
        self._excluded: set[Config] = set()
        self._times: dict[Config, float] = {}
        self._spills: dict[Config, int] = {}
        self._unconfirmed: list[Trial] = []  # failures that may be the machine's
        self._last_failure = "none is allowed"
        self.trials = 0

    def run(self, history: History, compiles_at_once: Callable[[], int]) -> Winner:
        """Raises TunerError if no config is right, and Postponed if the job must wait."""
        self._excluded |= history.bans
        served = [history.winner, *history.neighbours]
        known = (config for config in served if config is not None and self._is_allowed(config))
        borrowed = list(islice(known, _NEIGHBOURS))
        incumbent = next(iter(borrowed), self._default)
        self._sizes, self._stock = history.sizes, self._tunable.stock(self._shape, self._target)
        if self._stock is not None and self._is_allowed(self._stock):
            trusted = filter(None, [history.winner, *history.trusted])
            incumbent = next(filter(self._is_allowed, trusted), self._stock)
        if self._tunable.has_own_incumbent:  # its applications borrow nothing
            self._default = self._own_incumbent()
            incumbent = incumbent if incumbent == history.winner else self._default
        self._in_use = incumbent, self._default
        seeds = [incumbent, self._default, *borrowed, *history.hints[:_HINTS]]
        self._search(seeds, history, compiles_at_once)
        fallbacks = map(Config, self._tunable.fallbacks(self._shape, self._target))
        while True:
            while self._times:
                if (winner := self._final(incumbent)) is not None:
                    self._confirm_failures()
                    return winner
            if (spare := next(filter(self._is_allowed, fallbacks), None)) is None:
                self._confirm_failures()
                raise TunerError(f"no config works; the last: {self._last_failure}")
            self._try(spare, Phase.SEARCH, self._compile(spare))

    def note_disagreement(self, config: Config, detail: str) -> None:
        """The timing worker repeats these with every request."""
        self._record(Trial(config, Phase.SEARCH, Outcome.WRONG, detail=detail))

    def _own_incumbent(self) -> Config:
        for config in self._tunable.space(self._shape, self._target).starts:
            if self._is_allowed(config):  # the compilers need not wait for the timing worker
                self._compile(config)
        return self._timer.incumbent(self.key, self._settings.trial_seconds)

    def _search(
        self, seeds: Sequence[Config], history: History, at_once: Callable[[], int]
    ) -> None:
        space = self._tunable.space(self._shape, self._target)
        explorer = Explorer(
            space,
            seeds,
            self._is_allowed,
            trials_for(self._target, self._settings),
            self._tunable.cost_model(self._shape, self._target),
            nearest_first(self._tunable, self._shape, self._target, history.other_shapes),
        )
        for trial in history.trials:
            self._count(trial)
            explorer.tell(trial.config, self._times.get(trial.config))
        start, allowed = monotonic(), self._settings.job_seconds
        compiling: dict[Future[Compiled], Config] = {}
        try:
            while True:
                spent = (monotonic() - start) / allowed
                late = bool(self._times) and explorer.is_late(spent)
                while not late and len(compiling) < at_once():
                    if (config := self._ask(explorer)) is None:
                        break
                    compiling[self._compile(config)] = config
                awaited = [f for f, c in compiling.items() if not late or c in self._in_use]
                if not awaited:
                    return
                done = wait(awaited, timeout=1, return_when=FIRST_COMPLETED).done
                for future in filter(done.__contains__, awaited):
                    config = compiling.pop(future)
                    self._try(config, Phase.SEARCH, future)
                    binaries = () if future.exception() else future.result().binaries
                    explorer.tell(config, self._times.get(config), binaries)
        finally:
            for future in compiling:
                future.cancel()

    def _ask(self, explorer: Explorer) -> Config | None:
        """A search that breaks down, in a plugin's `keep` say, still has its trials."""
        try:
            return explorer.ask()
        except Exception:
            if not self._times:
                raise
            log.warning("%s: the search ends early", self.key, exc_info=True)
            return None

    def _final(self, incumbent: Config) -> Winner | None:
        """None if a finalist has failed. The race is then run again without it."""
        racers = finalists(self._times, [incumbent, self._default])
        rounds = self._race(racers)
        if not self._times.keys() >= set(racers):  # a new worker has found a disagreement
            return None
        if isinstance(rounds, Trial):
            self._find_failing_racer(racers, rounds)
            return None
        medians = {config: median(times) for config, times in rounds.items()}
        for config, time_us in medians.items():
            self._record(Trial(config, Phase.FINAL, Outcome.OK, time_us))
        config, reason = judge(rounds, incumbent)
        libraries = [each for each in medians if each.backend != TRITON]
        library = min(libraries, key=medians.__getitem__, default=None)
        baselines = self._baselines(medians, library, incumbent)
        if (verdict := self._judge_bucket(medians, config, baselines)) is None:
            return None
        if verdict[0] != config:
            config, reason = verdict[0], "it held up best across the bucket"
        default_us = medians.get(self._default)
        stock_us = (
            default_us if self._tunable.has_own_incumbent else medians.get(library or Config())
        )
        winner = Winner(
            self.key, config, medians[config], default_us, 0.0, reason, stock_us, verdict[1]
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
        self, top: Mapping[Config, float], favourite: Config, baselines: list[Config]
    ) -> tuple[Config, Overrides] | None:
        """Race the contenders at sizes across the bucket. None if one of them has failed."""
        racers = list(dict.fromkeys([favourite, *contenders(top), *baselines]))
        shapes = self._samples(steps=8 if self._stock in racers else 4) if racers[1:] else []
        # One binary may not serve all sizes.
        wait([self._compile(config, shape) for shape in shapes for config in racers])
        samples = []
        for shape in shapes:
            if not isinstance(rounds := self._race(racers, shape), Trial):
                samples.append(self._sample(shape, {c: median(t) for c, t in rounds.items()}))
            elif rounds.outcome is not Outcome.NO_MEMORY:  # a second set of inputs may not fit
                self._find_failing_racer(racers, rounds, shape)
                return None
        if not samples:
            return favourite, ()
        samples.append(self._sample(self._shape, {config: top[config] for config in racers}))
        rule = bucket.Judge(baselines, _INTERPRETER_NOISE if self._target == CPU else _NOISE)
        if self._tunable.split_field is None:
            return rule.choose(samples, favourite), ()
        return rule.split(samples, favourite)

    def _samples(self, steps: int) -> list[Shape]:
        top, field = self._shape, self._tunable.split_field
        if field is None:
            shapes = self._tunable.samples(top)
        else:
            low, steps = self._tunable.low_end(top)[field], 1 if self._target == CPU else steps
            shapes = [{**top, field: n} for n in bucket.grid(low, top[field], steps, self._sizes)]
        return list({shape_text(shape): shape for shape in shapes if shape != top}.values())

    def _sample(self, shape: Shape, times: Mapping[Config, float]) -> bucket.Sample:
        """Stores the times too."""
        where = shape_text({name: shape[name] for name in bucketed_fields(self._tunable)})
        for config, time_us in times.items():
            self._record(Trial(config, Phase.SAMPLE, Outcome.OK, time_us, detail=where))
        size = self._tunable.size_of(shape)
        return bucket.Sample(times, size, size is not None and bucket.is_hot(size, self._sizes))

    def _race(
        self, racers: Sequence[Config], sample: Shape | None = None
    ) -> dict[Config, list[float]] | Trial:
        return self._timer.race(self.key, racers, sum(map(self._time_limit, racers)), sample)

    def _find_failing_racer(
        self, racers: Sequence[Config], failure: Trial, sample: Shape | None = None
    ) -> None:
        """A failed race does not say whose fault it was. So each is audited, then raced alone."""
        if None in [self._audit(config) for config in racers]:
            return
        for config in racers:
            if isinstance(alone := self._race([config], sample), Trial):
                self._record(alone)
                return
        raise TunerError(f"the finalists fail together, though not alone: {failure.detail}")

    def _audit(self, config: Config) -> Trial | None:
        compiling = self._compile(config, self._tunable.low_end(self._shape))
        return self._try(config, Phase.AUDIT, compiling)

    def _try(self, config: Config, phase: Phase, compiling: Future[Compiled]) -> Trial | None:
        """The trial, if the config has passed it."""
        if config in self._excluded:
            return None
        try:
            compiled = compiling.result()
            if (
                problem := compiled.problem or self._spill_problem(config, phase, compiled)
            ) is None:
                trial, is_certain = self._measure(config, phase), True
            else:
                trial = Trial(config, phase, compiled.outcome, detail=problem)
                is_certain = not compiled.timed_out
        except MachineFault as fault:
            self._faults[config] += fault.outcome is not None
            if fault.outcome is None or self._faults[config] < _MAX_FAULTS_PER_CONFIG:
                raise
            detail = f"{fault}, {_MAX_FAULTS_PER_CONFIG} times"
            trial, is_certain = Trial(config, phase, fault.outcome, detail=detail), False
        if is_certain:
            self._record(trial)
        else:
            self._unconfirmed.append(trial)
            self._count(trial)
        return None if config in self._excluded else trial

    def _spill_problem(self, config: Config, phase: Phase, compiled: Compiled) -> str | None:
        """AMD only: an NVIDIA binary tells its stack's size, which is not all spills."""
        if self._target.vendor != "amd" or phase is not Phase.SEARCH or not compiled.binaries:
            return None
        spills = self._spills[config] = max(binary.spills or 0 for binary in compiled.binaries)
        least = min((self._spills[c] for c in self._times if c in self._spills), default=spills)
        is_hopeless = spills > least + _MAX_EXTRA_SPILLS and config not in self._in_use
        return f"it spills {spills} registers" if is_hopeless else None

    def _measure(self, config: Config, phase: Phase) -> Trial:
        run = self._timer.audit if phase is Phase.AUDIT else self._timer.trial
        trial = run(self.key, config, self._time_limit(config))
        if trial.outcome is Outcome.HUNG and config in self._in_use:
            # A ban is for good, and what applications run is more likely slow than stuck.
            trial = run(self.key, config, self._time_limit(config) + _GRACE_SECONDS)
        return trial

    def _confirm_failures(self) -> None:
        """Kills and compile timeouts are their configs' only if Triton has been seen to work."""
        if self._unconfirmed and not any(config.backend == TRITON for config in self._times):
            raise TunerError(f"no Triton config runs here: {self._unconfirmed[-1].detail}")
        for trial in self._unconfirmed:
            self._store_trial(trial)

    def _compile(self, config: Config, shape: Shape | None = None) -> Future[Compiled]:
        if self._compiles_ahead(config):
            return self._compilers.submit(self.key, config, shape=shape)
        nothing: Future[Compiled] = Future()
        nothing.set_result(Compiled([]))
        return nothing

    def _compiles_ahead(self, config: Config) -> bool:
        return self._target != CPU and config.backend == TRITON and self._tunable.compiles_ahead

    def _time_limit(self, config: Config) -> float:
        limit = self._settings.trial_seconds
        if self._target != CPU and not self._compiles_ahead(config):
            limit += self._settings.compile_seconds
        return limit + _CALLS_PER_REQUEST * self._times.get(config, 0) / 1e6

    def _is_allowed(self, config: Config) -> bool:
        if config in self._excluded or not self._settings.allows_backend(config.backend):
            return False
        if self._target == CPU and config.backend != TRITON:
            return False
        return self._tunable.allows(config, self._shape, self._target)

    def _record(self, trial: Trial) -> None:
        """A config fails once. It may have been found to disagree during this very trial."""
        if trial.config not in self._excluded:
            self._store_trial(trial)
            self._count(trial)

    def _count(self, trial: Trial) -> None:
        self.trials += trial.phase is Phase.SEARCH
        if not trial.ok:
            self._times.pop(trial.config, None)
            self._excluded.add(trial.config)
            self._last_failure = f"{trial.outcome}: {trial.detail}"
        elif trial.phase is not Phase.SAMPLE and trial.time_us and self._is_allowed(trial.config):
            self._times[trial.config] = trial.time_us
