"""Tunes one key: a search from the configs that applications run now, and then a final."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from itertools import islice
from time import monotonic

from tuner.core.errors import TunerError, summary
from tuner.core.space import TRITON, Config
from tuner.core.target import CPU, Target
from tuner.core.trial import BROKEN, HURRIED, Phase, Winner
from tuner.daemon.compilers import Compiled
from tuner.daemon.final import Final
from tuner.daemon.jobstore import History
from tuner.daemon.pace import Pace
from tuner.daemon.trials import Trials
from tuner.search import Explorer, nearest_first
from tuner.settings import Settings

log = logging.getLogger(__name__)

NEIGHBOURS, _HINTS = 4, 8
_INTERPRETER_TRIALS = 8


def trials_for(target: Target, settings: Settings) -> int:
    return min(settings.trials, _INTERPRETER_TRIALS) if target == CPU else settings.trials


class Tuning:
    def __init__(self, trials: Trials, settings: Settings, pace: Pace) -> None:
        self._trials, self._settings, self._pace = trials, settings, pace
        self._tunable, self._target, self._shape = trials.tunable, trials.target, trials.shape
        self._default = Config(self._tunable.default(self._shape, self._target))
        self._breakdown: str | None = None

    def run(self, history: History, compiles_at_once: Callable[[], int]) -> Winner:
        """Raises TunerError if no config is right, and Postponed if the job must wait."""
        trials = self._trials
        trials.excluded |= history.bans
        served = [history.winner, *history.neighbours]
        known = (config for config in served if config is not None and trials.is_allowed(config))
        borrowed = list(islice(known, NEIGHBOURS))
        incumbent = next(iter(borrowed), self._default)
        stock = self._tunable.stock_library(self._shape, self._target)
        stock = stock if stock is not None and trials.is_allowed(stock) else None
        if stock is not None or self._tunable.has_measured_default(self._shape, self._target):
            trusted = filter(None, [history.winner, *history.trusted])
            incumbent = next(filter(trials.is_allowed, trusted), stock or self._default)
        if self._tunable.has_own_incumbent:  # its applications borrow nothing
            self._default = self._own_incumbent()
            incumbent = incumbent if incumbent == history.winner else self._default
        overrides = tuple(each for each in history.overrides if trials.is_allowed(each.config))
        trials.in_use = [incumbent, self._default, *(each.config for each in overrides)]
        seeds = [*trials.in_use, *borrowed, *history.hints[:_HINTS]]
        is_hurried = self._search(seeds, history, compiles_at_once)
        required = [each.config for each in overrides]
        if is_hurried:  # its winner must still have met all that the user would have had
            starts = map(Config, self._tunable.space(self._shape, self._target).starts)
            required += [*trials.in_use, *(each for each in starts if each.backend != TRITON)]
        with self._pace.final():
            for config in required:  # even if the search has had no trial left for it
                if config not in trials.times and trials.is_allowed(config):
                    trials.run(config, Phase.SEARCH, trials.compile(config))
            final = Final(trials, self._default, history.sizes, overrides)
            final.invite_specialists(may_compile=not is_hurried)
            winner = self._decide(final, incumbent)
        if self._breakdown:
            return replace(winner, reason=f"{BROKEN}{self._breakdown}; {winner.reason}")
        return replace(winner, reason=HURRIED + winner.reason) if is_hurried else winner

    def _decide(self, final: Final, incumbent: Config) -> Winner:
        trials = self._trials
        fallbacks = map(Config, self._tunable.fallbacks(self._shape, self._target))
        while True:
            while trials.times:
                if (winner := final.run(incumbent)) is not None:
                    trials.confirm_failures()
                    return winner
            if (spare := next(filter(trials.is_allowed, fallbacks), None)) is None:
                trials.confirm_failures()
                raise TunerError(f"no config works; the last: {trials.last_failure}")
            trials.run(spare, Phase.SEARCH, trials.compile(spare))

    def _own_incumbent(self) -> Config:
        trials = self._trials
        for config in self._tunable.space(self._shape, self._target).starts:
            if trials.is_allowed(config):  # the compilers need not wait for the timing worker
                trials.compile(config)
        return trials.timer.incumbent(trials.key, self._settings.trial_seconds)

    def _search(
        self, seeds: Sequence[Config], history: History, at_once: Callable[[], int]
    ) -> bool:
        """True if the pace has cut it short."""
        trials, space = self._trials, self._tunable.space(self._shape, self._target)
        explorer = Explorer(
            space,
            seeds,
            trials.is_allowed,
            trials_for(self._target, self._settings),
            self._tunable.search_cost_model(self._shape, self._target),
            nearest_first(self._tunable, self._shape, self._target, history.other_shapes),
        )
        for trial in history.trials:
            trials.note(trial)
            explorer.tell(trial.config, trials.times.get(trial.config))
        start, allowed = monotonic(), self._settings.job_seconds
        compiling: dict[Future[Compiled], Config] = {}
        only_seeds = self._pace.seeds_first and history.winner is None
        try:
            while True:
                spent = (monotonic() - start) / allowed
                is_closing = self._pace.is_closing
                late = bool(trials.times) and (is_closing or explorer.is_late(spent))
                while not late and len(compiling) < at_once():
                    if only_seeds and (trials.times or compiling) and not explorer.has_seeds_left:
                        break
                    if (config := self._ask(explorer)) is None:
                        break
                    compiling[trials.compile(config)] = config
                awaited = [f for f, c in compiling.items() if not late or c in trials.in_use]
                if not awaited:
                    return (only_seeds or is_closing) and explorer.has_trials_left
                done = wait(awaited, timeout=1, return_when=FIRST_COMPLETED).done
                for future in filter(done.__contains__, awaited):
                    config = compiling.pop(future)
                    trials.run(config, Phase.SEARCH, future)
                    binaries = () if future.exception() else future.result().binaries
                    explorer.tell(config, trials.times.get(config), binaries)
        finally:
            for future in compiling:
                future.cancel()

    def _ask(self, explorer: Explorer) -> Config | None:
        """A search that breaks down, in a plugin's `keep` say, still has its trials."""
        try:
            return None if self._breakdown else explorer.ask()
        except Exception as error:
            if not self._trials.times:
                raise
            log.warning("%s: the search ends early", self._trials.key, exc_info=True)
            self._breakdown = summary(error)
            return None
