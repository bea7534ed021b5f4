"""All that a running job may read from the database or write to it."""

from collections import Counter

from tuner.core.space import Config
from tuner.core.trial import Trial
from tuner.daemon.process import Postponed
from tuner.db import Store
from tuner.db.queue import Job
from tuner.exchange.hints import hints_for


class Logbook:
    def __init__(self, store: Store, job: Job, outcomes: Counter[str]) -> None:
        self._results, self._job, self._outcomes = store.results, job, outcomes

    def bans(self) -> frozenset[Config]:
        return frozenset(self._results.bans(self._job.key))

    def hints(self) -> list[Config]:
        return hints_for(self._results, self._job.key)

    def trials(self) -> list[Trial]:
        """Those that an interrupted run of this job has made. No time is from another card."""
        return self._results.resumable_trials(self._job)

    def record(self, trial: Trial) -> None:
        if not self._results.record(self._job, trial):
            raise Postponed  # the job has passed to someone else
        self._outcomes[trial.outcome] += 1
