"""The lease broker: the driver holds its actors' leases for them.

So a job outlives its actor: it waits for the actor that takes that card next, and its times count.
"""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from time import monotonic

from tuner.core.trial import Winner
from tuner.daemon.jobstore import LocalJobStore
from tuner.db import Store
from tuner.db.engine import DatabaseError
from tuner.db.queue import ClaimFilter, Job

_ORPHAN_SECONDS = 30.0  # after that, any card may start the job again


class LeaseBroker:
    def __init__(self, store: Store) -> None:
        self.store, self._lock = store, threading.Lock()
        self._held: dict[Job, object] = {}  # by whom
        self._orphans: dict[Job, float] = {}  # kept until when

    def hold(self, job: Job, holder: object) -> None:
        with self._lock:
            self._held[job] = holder

    def release(self, job: Job) -> None:
        with self._lock:
            self._held.pop(job, None)

    def orphan(self, holder: object) -> None:
        """Keep the jobs of a lost actor for its successor."""
        with self._lock:
            for job in [job for job, its in self._held.items() if its is holder]:
                del self._held[job]
                self._orphans[job] = monotonic() + _ORPHAN_SECONDS

    def find_orphan(self, card: str, only: Collection[str], adopter: object = None) -> Job | None:
        with self._lock:
            job = next((job for job in self._orphans if job.card == card and job.id in only), None)
            if job is not None and adopter is not None:
                del self._orphans[job]
                self._held[job] = adopter
            return job

    def renew(self) -> None:
        with self._lock:
            expired = [job for job, until in self._orphans.items() if until < monotonic()]
            for job in expired:
                del self._orphans[job]
            kept = [*self._held, *self._orphans]
        for job in expired:
            self.store.queue.put_back(job)
        self.store.queue.renew(kept)

    def close(self) -> None:
        """Unfinished jobs go back to the queue. If it is out of reach, their leases lapse."""
        with suppress(DatabaseError):
            for job in [*self._held, *self._orphans]:
                self.store.queue.put_back(job)


class BrokeredJobStore(LocalJobStore):
    """One actor's store, on the driver. `only` has the ids of the jobs that are wanted of it."""

    def __init__(self, broker: LeaseBroker, card: str, only: Collection[str]) -> None:
        super().__init__(broker.store)
        self._broker, self._card, self._only = broker, card, only
        self.has_ended_a_job = False

    def has_claimable(self, claim_filter: ClaimFilter) -> bool:
        orphan = self._broker.find_orphan(self._card, self._only)
        return orphan is not None or super().has_claimable(claim_filter._replace(only=self._only))

    def claim(self, claim_filter: ClaimFilter, card: str) -> Job | None:
        job = self._broker.find_orphan(card, self._only, adopter=self)
        if job is None and (job := super().claim(claim_filter._replace(only=self._only), card)):
            self._broker.hold(job, self)
        return job

    def promote(self, job: Job, winner: Winner) -> bool:
        with self._ending(job):
            return super().promote(job, winner)

    def put_back(self, job: Job, reason: str | None = None, seconds: float = 0) -> None:
        with self._ending(job):
            super().put_back(job, reason, seconds)

    def turn_to_search(self, job: Job, reason: str) -> None:
        with self._ending(job):
            super().turn_to_search(job, reason)

    def fail(self, job: Job, reason: str) -> None:
        with self._ending(job):
            super().fail(job, reason)

    @contextmanager
    def _ending(self, job: Job) -> Iterator[None]:
        """If the write fails, the lease is no longer renewed, and lapses."""
        try:
            yield
        finally:
            self.has_ended_a_job = True
            self._broker.release(job)
