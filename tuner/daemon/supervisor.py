"""One device's jobs. Several run side by side, so that some compile while another is timed."""

import logging
import math
import os
import socket
import sqlite3
import threading
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from tuner.client.snapshot import Snapshot
from tuner.core import registry
from tuner.core.errors import TunerError, summary
from tuner.core.key import Key
from tuner.core.settings import Settings
from tuner.core.snapshot import bucketed_fields, key_id
from tuner.core.space import Config
from tuner.core.target import CPU, Device, Target
from tuner.core.trial import Winner
from tuner.daemon.bench import Bench
from tuner.daemon.compilers import Compilers
from tuner.daemon.courtesy import Courtesy
from tuner.daemon.delivery import Delivery
from tuner.daemon.logbook import Logbook
from tuner.daemon.process import Killed, Postponed
from tuner.daemon.reach import Reach
from tuner.daemon.tuning import Tuning
from tuner.db import Store
from tuner.db.engine import DatabaseError
from tuner.db.queue import Abilities, Job

log = logging.getLogger(__name__)

_MOST_LANES = 4
_MOST_KILLS = 12  # of one job's workers, before that counts as its failure
_COMPILERS_PER_LANE = 3
_MOST_COMPILES_PER_JOB = 10  # any more would be chosen knowing too little of the others


@dataclass(frozen=True)
class Shared:
    """What all the supervisors of a process have in common."""

    store: Store
    settings: Settings
    reach: Reach
    compilers: Compilers
    delivery: Delivery
    patient: bool
    only: Collection[str] | None  # the ids of the jobs to take, if not all
    outcomes: Counter[str] = field(default_factory=Counter)  # of trials
    endings: Counter[str] = field(default_factory=Counter)  # of jobs
    declined: set[Key] = field(default_factory=set)  # left to the other nodes of a fleet

    def abilities(self, target: Target | None = None) -> Abilities:
        but = sorted(map(key_id, self.declined.copy()))
        return self.reach.abilities(target, self.only)._replace(but=but)


def card_of(device: Device) -> str:
    """Names a device among those of all hosts."""
    return f"{socket.gethostname()}/{device.identity}"


class Supervisor:
    def __init__(self, device: Device, shared: Shared, share_of_compilers: float) -> None:
        self.device, self._shared, self._store = device, shared, shared.store
        self._owner = f"{socket.gethostname()}:{os.getpid()}:{device.index}"
        home, settings = shared.store.home, shared.settings
        self._courtesy = Courtesy(device, home, settings, shared.patient)
        self._bench = Bench(device, home, settings, self._courtesy, shared.compilers.cache)
        self._compilers = 0 if device.target == CPU else share_of_compilers
        self._lanes = min(max(int(self._compilers // _COMPILERS_PER_LANE), 1), _MOST_LANES)
        self._threads = ThreadPoolExecutor(self._lanes, thread_name_prefix=f"device{device.index}")
        self._running: dict[Job, Tuning | None] = {}
        self._lock, self._closed = threading.Lock(), False
        self._objection: str | None = None
        self._kills: Counter[Key] = Counter()
        self._kills_by_config: dict[Key, Counter[Config]] = {}

    @property
    def jobs(self) -> list[Job]:
        return list(self._running)

    def dispatch(self) -> None:
        """Start jobs until every lane has one, if the device may be used."""
        queue = self._store.queue
        abilities = self._shared.abilities(self.device.target)
        with self._lock:
            if self._closed or len(self._running) >= self._lanes:
                return
            waiting = queue.has_claimable(abilities)
            self._objection = self._courtesy.objection() if waiting else None
            while waiting and not self._objection and len(self._running) < self._lanes:
                if (job := queue.claim(self._owner, abilities, card_of(self.device))) is None:
                    return
                self._running[job] = None
                self._threads.submit(self._work, job)

    def rest(self) -> bool:
        return self._bench.rest() and not self._running

    def describe(self) -> dict[str, Any]:
        jobs = [
            {"job": str(job.key), "trials": tuning.trials if tuning else 0}
            for job, tuning in dict(self._running).items()
        ]
        state = "tuning" if jobs else "waiting" if self._objection else "idle"
        return {**self.device.to_json(), "state": state, "reason": self._objection, "jobs": jobs}

    def interrupt(self) -> None:
        with self._lock:
            self._closed = True
        self._bench.close()

    def join(self) -> None:
        self._threads.shutdown()

    def _work(self, job: Job) -> None:
        try:
            try:
                with self._store.database.waiting_out_outages(lambda: not self._closed):
                    ending = self._carry_out(job)
            finally:
                del self._running[job]
            self._shared.endings[ending] += 1
            if ending != "postponed":
                self._kills.pop(job.key, None)
                self._kills_by_config.pop(job.key, None)
            if ending == "done":
                self.dispatch()
        except DatabaseError as error:
            # The job's lease is no longer renewed, so it will be queued again.
            log.error("%s: %s", job.key, error)

    def _carry_out(self, job: Job) -> str:
        in_fleet = self._shared.patient and self._store.database.is_shared
        if in_fleet and self._shared.reach.obstacle(job.key):
            # It stays open, for the node that has its recording, say, and would else delete that.
            self._shared.declined.add(job.key)
            self._store.queue.put_back(job)
            return "postponed"
        if registry.is_recorded(job.key.kernel) and (why := self._shared.reach.obstacle(job.key)):
            # No failure: its recording is on another node, or comes with the next miss.
            self._store.queue.put_back(job)
            self._store.queue.judge({job.key: why})
            return "postponed"
        try:
            self._publish(job, self._tune(job))
        except Killed as killed:
            return self._after_kill(job, str(killed.reason))
        except Postponed as postponed:
            self._store.queue.put_back(job, postponed.reason, postponed.seconds)
            return "postponed"
        except DatabaseError as error:
            log.error("%s: %s", job.key, error)
            self._store.queue.put_back(job, seconds=1)
            return "postponed"
        except Exception as error:
            unforeseen = not isinstance(error, TunerError | OSError)
            log.error("%s failed: %s", job.key, summary(error), exc_info=unforeseen)
            self._store.queue.fail(job, summary(error))
            return "failed"
        return "done"

    def _after_kill(self, job: Job, reason: str) -> str:
        self._kills[job.key] += 1
        if self._kills[job.key] < _MOST_KILLS:
            self._store.queue.put_back(job, reason, self._kills[job.key] ** 2 / 8)
            return "postponed"
        self._store.queue.fail(job, reason)
        return "failed"

    def _tune(self, job: Job) -> Winner:
        shared, key = self._shared, job.key
        if obstacle := shared.reach.obstacle(key):
            raise TunerError(obstacle)
        cost = registry.of(key).cost(key.bucket)
        self._courtesy.room.require(key, cost, self._bench.held_bytes)
        logbook = Logbook(self._store, job, shared.outcomes)
        tuning = Tuning(key, logbook, self._bench, shared.compilers, shared.settings)
        self._running[job] = tuning
        kills = self._kills_by_config.setdefault(key, Counter())
        with self._bench.holding(key):
            return tuning.run(self._snapshot(), self._compiles_per_job, kills)

    def _publish(self, job: Job, winner: Winner) -> None:
        """Binaries go first, so that applications can move to the winner as soon as they see it."""
        self._shared.delivery.deliver({job.key: winner.config})
        bucketed = bucketed_fields(registry.of(job.key))
        if self._store.results.promote(job, winner, bucketed):
            log.info("%s: %.1f us with %s", job.key, winner.time_us, winner.config.text)
            self._store.publisher.publish()

    def _snapshot(self) -> Snapshot:
        self._store.publisher.publish()
        try:
            return Snapshot(self._store.publisher.current())
        except sqlite3.Error:
            return Snapshot()

    def _compiles_per_job(self) -> int:
        """A few more than there are compilers, so that none idles while a trial is timed."""
        share = math.ceil(1.4 * self._compilers / max(len(self._running), 1))
        return min(max(share, 1), _MOST_COMPILES_PER_JOB)
