"""All that a running job may read from the database or write to it."""

from collections import Counter

from tuner.core.server_records import servers_in
from tuner.core.space import Config
from tuner.core.trial import Trial
from tuner.daemon.process import Postponed
from tuner.db import Store
from tuner.db.queue import Job
from tuner.exchange.hints import hints_for


class Logbook:
    def __init__(self, store: Store, job: Job, outcomes: Counter[str]) -> None:
        self._results, self._job, self._outcomes = store.results, job, outcomes
        self._home = store.home

    def bans(self) -> frozenset[Config]:
        return frozenset(self._results.bans(self._job.key))

    def hints(self) -> list[Config]:
        """What servers run on comes first: without its time, a restart's gain is unknown."""
        key = self._job.key
        in_use = {c for server in servers_in(self._home) for c in server.configs.get(key, ())}
        return [*sorted(in_use, key=lambda config: config.text), *hints_for(self._results, key)]

    def trials(self) -> list[Trial]:
        """Those that an interrupted run of this job has made. No time is from another card."""
        return self._results.resumable_trials(self._job)

    def record(self, trial: Trial) -> None:
        if not self._results.record(self._job, trial):
            raise Postponed  # the job has passed to someone else
        self._outcomes[trial.outcome] += 1
