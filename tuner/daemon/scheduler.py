"""Claims jobs for each device and runs them, several at once: some compile while one is timed."""

import logging
import math
import shutil
import socket
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, Self

from threadpoolctl import threadpool_limits

from tuner.core import registry
from tuner.core.errors import TunerError, summary
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.miss import recording_folder
from tuner.core.snapshot import key_id
from tuner.core.space import Config
from tuner.core.target import CPU, Device, Target
from tuner.core.trial import Trial, Winner
from tuner.daemon.admission import Admission
from tuner.daemon.capabilities import Capabilities
from tuner.daemon.compilers import Compilers
from tuner.daemon.jobstore import JobStore
from tuner.daemon.pace import Pace
from tuner.daemon.process import MachineFault, Postponed
from tuner.daemon.recheck import NeedsSearch, Recheck
from tuner.daemon.timing import TimingClient
from tuner.daemon.trials import Trials
from tuner.daemon.tuning import Tuning, trials_for
from tuner.db.engine import DatabaseError
from tuner.db.queue import IDLE, RECHECKS, ClaimFilter, Job, Priority
from tuner.settings import Settings

log = logging.getLogger(__name__)

_MAX_SEARCHES_PER_DEVICE = 6
_MAX_RECHECKS_PER_DEVICE = 128
# A recheck is a few compiles and a moment on the GPU, so many are needed to fill the compilers.
_RECHECKS_PER_COMPILER, _IDLE_RECHECKS_PER_COMPILER = 8, 2
_COMPILERS_PER_JOB = 2.5
_MAX_COMPILES_PER_JOB = 10  # any more would be chosen knowing too little of the others
_MAX_FAULTS = 12  # of the machine, in one attempt at a job, before that attempt fails
_SEARCH_SHARE = 0.9  # of a job's time; the race and the audit take the rest
_STALL_SECONDS = 600.0  # beyond the limits in the settings: for a worker to start, and make inputs
_TRIALS_PER_REQUEST = 16
_SWITCH_SECONDS = 5e-4


def card_of(device: Device) -> str:
    """Names a device among those of all hosts."""
    return f"{socket.gethostname()}/{device.identity}"


class Scheduler:
    """One for each process. Its owner calls `dispatch` often, and renews the leases of `jobs`.

    With `only`, it takes just the jobs with those ids, and does not wait for idle devices.
    `cache` is the Triton cache to compile into, in place of the home's. `calls` are a server's,
    whose layouts the candidates of those keys get.
    """

    def __init__(
        self,
        store: JobStore,
        home: Home,
        settings: Settings,
        devices: Sequence[Device],
        only: Collection[str] | None = None,
        *,
        cache: Path | None = None,
        only_rechecks: bool = False,
        pace: Pace | None = None,
        calls: Mapping[Key, Any] | None = None,
    ) -> None:
        # The search's matrices are small, and BLAS threads would spin on the compilers' cores.
        threadpool_limits(1, "blas")
        # The GPU idles while a reply from its worker waits for a searching thread to yield.
        sys.setswitchinterval(_SWITCH_SECONDS)
        self.store, self.home, self.settings = store, home, settings
        self._only, self.is_background = only, only is None
        self.only_rechecks, self.pace = only_rechecks, pace or Pace()
        self.capabilities = Capabilities(devices)
        self.compilers = Compilers(settings, cache or home.folder("cache"), calls)
        self.trial_outcomes: Counter[str] = Counter()
        self.job_endings: Counter[str] = Counter()
        self.declined: set[Key] = set()  # left to the other nodes of a fleet
        share = self.compilers.size / len(devices)
        self._runners = [_DeviceRunner(device, self, share) for device in devices]

    @property
    def jobs(self) -> list[Job]:
        return [job for runner in self._runners for job in list(runner.running)]

    def claim_filter(self, target: Target | None = None) -> ClaimFilter:
        but = sorted(map(key_id, self.declined.copy()))
        return self.capabilities.claim_filter(target, self._only)._replace(but=but)

    def dispatch(self) -> None:
        for runner in self._runners:
            runner.dispatch()

    def describe(self) -> list[dict[str, Any]]:
        return [runner.describe() for runner in self._runners]

    def progress(self) -> dict[str, float]:
        """Each running job, with the part of it that is done."""
        return {
            job["job"]: _SEARCH_SHARE * min(job["trials"] / runner.max_trials, 1)
            for runner in self._runners
            for job in runner.describe()["jobs"]
        }

    def stall(self) -> str | None:
        """Every wait of a job has a time limit, so one that outlasts them all is deadlocked."""
        limit = _STALL_SECONDS + self.settings.compile_seconds
        limit += _TRIALS_PER_REQUEST * self.settings.trial_seconds
        for runner in self._runners:
            moved_at = max(runner.moved_at, self.compilers.last_use)
            if runner.running and monotonic() > moved_at + limit:
                return f"its jobs have made no progress in {limit:g} s"
        return None

    def stop_idle_workers(self) -> None:
        idle = [runner.stop_if_idle() for runner in self._runners]
        if all(idle):
            self.compilers.stop_if_idle()

    def interrupt(self) -> None:
        """Running jobs go back to the queue, with their trials. The compilers stay usable."""
        for runner in self._runners:
            runner.interrupt()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.interrupt()
        self.compilers.close()
        for runner in self._runners:
            runner.join()


class _DeviceRunner:
    def __init__(self, device: Device, scheduler: Scheduler, compilers: float) -> None:
        self._device, self._scheduler, self._store = device, scheduler, scheduler.store
        home, settings = scheduler.home, scheduler.settings
        self._admission = Admission(device, home, settings, scheduler.is_background)
        cache = scheduler.compilers.cache
        self._timer = TimingClient(device, home, settings, self._admission, cache)
        self._compilers = 0 if device.target == CPU else compilers
        self._searches = _slots(self._compilers / _COMPILERS_PER_JOB, _MAX_SEARCHES_PER_DEVICE)
        self._rechecks, self._idle_rechecks = (
            _slots(self._compilers * each, _MAX_RECHECKS_PER_DEVICE)
            for each in (_RECHECKS_PER_COMPILER, _IDLE_RECHECKS_PER_COMPILER)
        )
        threads = self._searches + self._rechecks + self._idle_rechecks + 1
        self._threads = ThreadPoolExecutor(threads, thread_name_prefix=f"device{device.index}")
        self.moved_at = 0.0  # when a job last started, ended or stored a trial
        self.max_trials = trials_for(device.target, settings)
        self.running: dict[Job, Trials | None] = {}
        self._lock, self._closed = threading.Lock(), False
        self._problem: str | None = None
        # Machine faults outlive a postponement, so that one that persists ends the job.
        self._faults: Counter[Key] = Counter()
        self._faults_by_config: dict[Key, Counter[Config]] = defaultdict(Counter)

    def dispatch(self) -> None:
        """Start jobs until every slot has one, if the device may be used."""
        claim_filter = self._scheduler.claim_filter(self._device.target)
        with self._lock:
            if self._closed or self._scheduler.pace.is_closing:
                return
            startable = claim_filter._replace(priorities=self._startable())
            waiting = self._store.has_claimable(startable)
            self._problem = self._admission.problem() if waiting else None
            while waiting and not self._problem:
                if (job := self._store.claim(startable, card_of(self._device))) is None:
                    return
                self.moved_at, self.running[job] = monotonic(), None
                self._threads.submit(self._work, job)
                startable = claim_filter._replace(priorities=self._startable())

    def _startable(self) -> list[Priority]:
        """The priorities that have a free slot. Idle work takes none from any other."""
        running = [job.priority for job in list(self.running)]
        awaited = [priority for priority in running if priority not in IDLE]
        rechecks = sum(priority in RECHECKS for priority in awaited)

        def has_slot(priority: Priority) -> bool:
            if priority is Priority.IDLE_SEARCH:
                return not running
            if priority is Priority.IDLE_RECHECK:
                return not awaited and len(running) < self._idle_rechecks
            if priority in RECHECKS:
                return rechecks < self._rechecks
            return len(awaited) - rechecks < self._searches

        return list(filter(has_slot, RECHECKS if self._scheduler.only_rechecks else Priority))

    def stop_if_idle(self) -> bool:
        return self._timer.stop_if_idle() and not self.running

    def describe(self) -> dict[str, Any]:
        jobs = [
            {"job": str(job.key), "trials": trials.searched if trials else 0}
            for job, trials in dict(self.running).items()
        ]
        state = "tuning" if jobs else "waiting" if self._problem else "idle"
        return {**self._device.to_json(), "state": state, "reason": self._problem, "jobs": jobs}

    def interrupt(self) -> None:
        with self._lock:
            self._closed = True
        self._timer.close()

    def join(self) -> None:
        self._threads.shutdown()

    def _work(self, job: Job) -> None:
        try:
            try:
                with self._store.waiting_out_outages(lambda: not self._closed):
                    ending = "postponed" if self._decline(job) else self._run(job)
            finally:
                self.moved_at = monotonic()
                del self.running[job]
            self._scheduler.job_endings[ending] += 1
            if ending != "postponed":
                self._faults.pop(job.key, None)
                self._faults_by_config.pop(job.key, None)
            if ending in ("done", "needs a search"):
                self.dispatch()
        except DatabaseError as error:
            # The job's lease is no longer renewed, so it will be queued again.
            log.error("%s: %s", job.key, error)

    def _decline(self, job: Job) -> bool:
        """Give back, with no failure counted, a job that another node or a later miss can serve."""
        in_fleet = self._scheduler.is_background and self._store.is_shared
        if not (in_fleet or registry.is_recorded(job.key.kernel)):
            return False
        if not (problem := self._scheduler.capabilities.problem(job.key)):
            return False
        if in_fleet:  # it stays open, or the node that has its recording would delete that
            self._scheduler.declined.add(job.key)
            self._store.put_back(job)
        else:  # its recording comes with the next miss
            self._store.mark_unservable(job, problem)
        return True

    def _run(self, job: Job) -> str:
        try:
            winner = self._tune(job)
            # A recorded call may hold users' tokens, so it goes as soon as it has served.
            shutil.rmtree(recording_folder(self._scheduler.home, job.key), ignore_errors=True)
            if self._store.promote(job, winner):
                log.info("%s: %.1f us with %s", job.key, winner.time_us, winner.config.text)
        except NeedsSearch as needed:
            log.info("%s needs a search: %s", job.key, needed)
            self._store.turn_to_search(job, str(needed))
            return "needs a search"
        except MachineFault as fault:
            return self._after_fault(job, fault)
        except Postponed as postponed:
            self._store.put_back(job, postponed.reason, postponed.seconds)
            return "postponed"
        except DatabaseError as error:
            log.error("%s: %s", job.key, error)
            self._store.put_back(job, seconds=1)
            return "postponed"
        except Exception as error:
            return self._fail(job, error)
        return "done"

    def _after_fault(self, job: Job, fault: MachineFault) -> str:
        """The foreground does not wait for a disk to be cleared: its user must hear of it."""
        self._faults[job.key] += 1
        may_pass = self._scheduler.is_background or fault.outcome is not None
        if not may_pass or self._faults[job.key] >= _MAX_FAULTS:
            return self._fail(job, fault)
        log.warning("%s is postponed: %s", job.key, fault)
        self._store.put_back(job, str(fault), self._faults[job.key] ** 2 / 8)
        return "postponed"

    def _fail(self, job: Job, error: Exception) -> str:
        unforeseen = not isinstance(error, TunerError | OSError)
        log.error("%s failed: %s", job.key, summary(error), exc_info=unforeseen)
        self._store.fail(job, summary(error))
        return "failed"

    def _tune(self, job: Job) -> Winner:
        scheduler, key = self._scheduler, job.key
        if problem := scheduler.capabilities.problem(key):
            raise TunerError(problem)
        cost = registry.of(key).cost(key.bucket)
        self._admission.require_memory(key, cost, self._timer.held_bytes)
        if job.priority in RECHECKS:
            record = partial(self._record, job)
            recheck = Recheck(key, self._timer, scheduler.compilers, scheduler.settings, record)
            with self._timer.holding(key, recheck.note_disagreement):
                return recheck.run(*self._store.predecessor(job))
        trials = self.running[job] = Trials(
            key, self._timer, scheduler.compilers, scheduler.settings,
            partial(self._record, job), self._faults_by_config[key],
        )  # fmt: skip
        tuning = Tuning(trials, scheduler.settings, scheduler.pace)
        with self._timer.holding(key, trials.note_disagreement, scheduler.compilers.calls.get(key)):
            return tuning.run(self._store.history(job), self._compiles_per_job)

    def _record(self, job: Job, trial: Trial) -> None:
        if not self._store.record(job, trial):
            raise Postponed  # the lease has passed on
        self.moved_at = monotonic()
        self._scheduler.trial_outcomes[trial.outcome] += 1

    def _compiles_per_job(self) -> int:
        """A few more than there are compilers, so that none idles while a trial is timed."""
        share = math.ceil(1.4 * self._compilers / max(len(self.running), 1))
        return min(max(share, 1), _MAX_COMPILES_PER_JOB)


def _slots(wanted: float, limit: int) -> int:
    return min(max(int(wanted), 1), limit)
