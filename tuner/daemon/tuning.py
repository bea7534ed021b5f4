"""Tunes one key: a search, a race between the finalists, and an audit of the one that wins it."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from statistics import median
from time import monotonic

from tuner.client.shipped import configs_to_borrow
from tuner.client.snapshot import Snapshot
from tuner.core import registry
from tuner.core.errors import TunerError
from tuner.core.fields import Shape
from tuner.core.key import Key
from tuner.core.settings import Settings
from tuner.core.space import TRITON, Config
from tuner.core.target import CPU, Target
from tuner.core.trial import Outcome, Phase, Trial, Winner
from tuner.daemon.bench import Bench
from tuner.daemon.compilers import Compiled, Compilers
from tuner.daemon.logbook import Logbook
from tuner.daemon.process import Killed
from tuner.search import Explorer, finalists, judge

_NEIGHBOURS, _HINTS = 4, 8
_INTERPRETER_TRIALS = 8
_GRACE_SECONDS = 60.0
_MOST_KILLS = 3  # then it is this config that makes the host run out of memory
_CALLS_PER_REQUEST = 16  # about as many as a race or an audit makes of a slow config


def trials_for(target: Target, settings: Settings) -> int:
    return min(settings.trials, _INTERPRETER_TRIALS) if target == CPU else settings.trials


class Tuning:
    """Every trial goes into the logbook at once, so a run that is cut off can be taken up again."""

    def __init__(
        self, key: Key, logbook: Logbook, bench: Bench, compilers: Compilers, settings: Settings
    ) -> None:
        self.key, self._logbook, self._bench = key, logbook, bench
        self._compilers, self._settings = compilers, settings
        self._tunable, self._target = registry.of(key), Target.parse(key.target)
        self._shape = key.bucket
        self._default = Config(self._tunable.default(self._shape, self._target))
        self._banned: frozenset[Config] = frozenset()
        self._times: dict[Config, float] = {}
        self._last_failure = "none is allowed"
        self.trials = 0

    def run(
        self, snapshot: Snapshot, compiles_at_once: Callable[[], int], kills: Counter[Config]
    ) -> Winner:
        """Raises TunerError if no config is right, and Postponed if the device is wanted.

        `kills` counts, over all runs of this job, the workers that were killed under each config.
        """
        self._banned = self._logbook.bans()
        served = [snapshot.winner(self.key), *configs_to_borrow(snapshot, self._tunable, self.key)]
        known = (config for config in served if config is not None and self._is_allowed(config))
        borrowed = list(islice(known, _NEIGHBOURS))
        incumbent = next(iter(borrowed), self._default)
        if self._tunable.has_own_incumbent:  # its applications borrow nothing
            self._default = self._own_incumbent()
            incumbent = incumbent if incumbent == snapshot.winner(self.key) else self._default
        self._in_use, self._kills = (incumbent, self._default), kills
        seeds = [incumbent, self._default, *borrowed, *self._logbook.hints()[:_HINTS]]
        self._search(seeds, self._in_use, compiles_at_once)
        fallbacks = map(Config, self._tunable.fallbacks(self._shape, self._target))
        while True:
            while self._times:
                if (winner := self._final(incumbent)) is not None:
                    return winner
            if (spare := next(filter(self._is_allowed, fallbacks), None)) is None:
                raise TunerError(f"no config works; the last: {self._last_failure}")
            self._try(spare, self._compile(spare).result())

    def _own_incumbent(self) -> Config:
        for config in self._tunable.space(self._shape, self._target).starts:
            if self._is_allowed(config):  # the compilers need not wait for the timing worker
                self._compile(config)
        return self._bench.incumbent(self.key, self._settings.trial_seconds)

    def _search(
        self, seeds: Sequence[Config], required: Sequence[Config], at_once: Callable[[], int]
    ) -> None:
        space = self._tunable.space(self._shape, self._target)
        explorer = Explorer(
            space, seeds, self._is_allowed, trials_for(self._target, self._settings)
        )
        for trial in self._logbook.trials():
            self._count(trial)
            explorer.tell(trial.config, self._times.get(trial.config))
        start, allowed = monotonic(), self._settings.job_seconds
        compiling: dict[Future[Compiled], Config] = {}
        try:
            while True:
                spent = (monotonic() - start) / allowed
                late = bool(self._times) and explorer.is_late(spent)
                while not late and len(compiling) < at_once():
                    if (config := explorer.ask()) is None:
                        break
                    compiling[self._compile(config)] = config
                awaited = [f for f, config in compiling.items() if not late or config in required]
                if not awaited:
                    return
                done = wait(awaited, timeout=1, return_when=FIRST_COMPLETED).done
                for future in filter(done.__contains__, awaited):
                    config = compiling.pop(future)
                    self._try(config, future.result())
                    explorer.tell(config, self._times.get(config))
        finally:
            for future in compiling:
                future.cancel()

    def _final(self, incumbent: Config) -> Winner | None:
        """None if a finalist has been struck out. The race is then run again without it."""
        racers = finalists(self._times, [incumbent, self._default])
        rounds = self._bench.race(self.key, racers, sum(map(self._time_limit, racers)))
        if rounds is None:
            # Only an audit of each tells which one it was.
            if all([self._audit(config).ok for config in racers]):  # noqa: C419
                raise TunerError("the finalists failed together, though each is sound alone")
            return None
        medians = {config: median(times) for config, times in rounds.items()}
        for config, time_us in medians.items():
            self._record(Trial(config, Phase.FINAL, Outcome.OK, time_us))
        config, reason = judge(rounds, incumbent)
        if not (audit := self._audit(config)).ok:
            return None
        default_us = medians.get(self._default)
        return Winner(self.key, config, medians[config], default_us, audit.error or 0.0, reason)

    def _try(self, config: Config, compiled: Compiled) -> None:
        self._record(_refusal(config, Phase.SEARCH, compiled) or self._on_bench(config))

    def _audit(self, config: Config) -> Trial:
        compiled = self._compile(config, self._tunable.low_end(self._shape)).result()
        return self._record(
            _refusal(config, Phase.AUDIT, compiled) or self._on_bench(config, Phase.AUDIT)
        )

    def _on_bench(self, config: Config, phase: Phase = Phase.SEARCH) -> Trial:
        run = self._bench.audit if phase is Phase.AUDIT else self._bench.trial
        try:
            trial = run(self.key, config, self._time_limit(config))
            if trial.outcome is Outcome.HUNG and config in self._in_use:
                # A ban is for good, and what applications run is more likely slow than stuck.
                trial = run(self.key, config, self._time_limit(config) + _GRACE_SECONDS)
        except Killed as killed:
            self._kills[config] += 1
            if self._kills[config] < _MOST_KILLS:
                raise
            detail = f"{killed.reason}, {_MOST_KILLS} times"
            return Trial(config, phase, Outcome.NO_MEMORY, detail=detail)
        return trial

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
        if config in self._banned or not self._settings.allows_backend(config.backend):
            return False
        if self._target == CPU and config.backend != TRITON:
            return False
        return self._tunable.allows(config, self._shape, self._target)

    def _record(self, trial: Trial) -> Trial:
        self._logbook.record(trial)
        self._count(trial)
        return trial

    def _count(self, trial: Trial) -> None:
        self.trials += trial.phase is Phase.SEARCH
        if not trial.ok:
            self._times.pop(trial.config, None)
            self._banned |= {trial.config}
            self._last_failure = f"{trial.outcome}: {trial.detail}"
        elif trial.time_us is not None and self._is_allowed(trial.config):
            self._times[trial.config] = trial.time_us


def _refusal(config: Config, phase: Phase, compiled: Compiled) -> Trial | None:
    if compiled.problem is None:
        return None
    return Trial(config, phase, compiled.outcome, detail=compiled.problem)
