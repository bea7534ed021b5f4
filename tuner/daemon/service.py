"""The daemon's process: a scheduler, and the periodic work around it."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic

from apscheduler.schedulers.background import BackgroundScheduler

from tuner.core import incidents
from tuner.core.build import triton_build
from tuner.core.errors import BadInput, TunerError, summary
from tuner.core.home import Home
from tuner.daemon import cleanup
from tuner.daemon.capabilities import chosen_devices
from tuner.daemon.control import READY, DaemonLock, lock_file
from tuner.daemon.health import Heartbeat
from tuner.daemon.intake import Intake
from tuner.daemon.jobstore import LocalJobStore
from tuner.daemon.metrics import Metrics
from tuner.daemon.outdated import IdleQueuer
from tuner.daemon.precompile import Precompiler
from tuner.daemon.process import Postponed
from tuner.daemon.scheduler import Scheduler
from tuner.db import Store
from tuner.db.engine import Damaged, DatabaseError
from tuner.db.queue import RENEW_SECONDS, State
from tuner.devices import detect
from tuner.settings import Settings

log = logging.getLogger("tuner.daemon")

_LOG_BYTES, _OLD_LOGS = 4 * 2**20, 3
_REPEAT_ERROR_SECONDS = 60.0
_VERIFY_SECONDS = 3600.0


def run(home: Home, on_ready: Callable[[], None], *, echo: bool) -> None:
    """Serve until SIGTERM or SIGINT. With `echo`, the log goes to stderr too."""
    settings = Settings.load(home)
    devices = chosen_devices(detect(), settings)
    lock = DaemonLock(home)
    _start_logging(home, echo)
    with (
        Store(home, verify=True) as store,
        Scheduler(LocalJobStore(store), home, settings, devices) as scheduler,
    ):
        service = Service(store, scheduler, lock)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: service.stop())
        _leave_working_folder()
        log.info("started on %s with %s", ", ".join(scheduler.capabilities.targets), triton_build())
        service.serve(on_ready)
    log.info("stopped")


class Service:
    def __init__(self, store: Store, scheduler: Scheduler, lock: DaemonLock) -> None:
        self._store, self._scheduler, self._lock = store, scheduler, lock
        self._settings, self._capabilities = scheduler.settings, scheduler.capabilities
        self._precompiler = Precompiler(store, scheduler.compilers)
        self._intake = Intake(store, self._capabilities, self._precompiler)
        self._outdated = IdleQueuer(store, self._capabilities, self._settings.outdated_searches)
        self._heartbeat = Heartbeat(store.home, scheduler.stall)
        # Not an Event: a signal handler would deadlock on its lock if the main thread held that.
        self._is_stopping, self._wake = False, SimpleQueue[None]()
        self._fatal: TunerError | None = None
        self._complained_at: dict[str, float] = {}
        self._errors: dict[str, str] = {}  # by task, for as long as it fails
        self._repairing = threading.Lock()

    def serve(self, on_ready: Callable[[], None]) -> None:
        if port := self._settings.metrics_port:
            metrics = Metrics(self._store, self._scheduler, self._intake)
            metrics.serve(self._settings.metrics_address, port)
        self._judge_waiting_jobs(at_start=True)
        self._report()
        timers = BackgroundScheduler(
            timezone=UTC, job_defaults={"misfire_grace_time": None, "coalesce": True}
        )
        for seconds, task in (
            (0.2, self._take_in),
            (0.5, self._dispatch),
            (0.5, self._precompiler.run),
            (1.0, self._store.publisher.publish),
            (2.0, self._outdated.run),
            (RENEW_SECONDS, self._renew_leases),
            (5.0, self._delete_recordings),
            (15.0, self._judge_waiting_jobs),
            (15.0, self._review_declined),
            (300.0, self._prune),
        ):
            timers.add_job(
                self._guarded, "interval", [task], seconds=seconds, next_run_time=datetime.now(UTC)
            )
        timers.add_job(self._guarded, "interval", [self._store.verify], seconds=_VERIFY_SECONDS)
        timers.start()
        try:
            on_ready()
            while not self._await_stop(0.2):
                self._guarded(self._report)
                self._guarded(self._heartbeat.beat)
        finally:
            timers.shutdown(wait=False)
        if self._fatal is not None:
            log.error("%s", self._fatal)
            raise self._fatal

    def stop(self, cause: TunerError | None = None) -> None:
        self._fatal = self._fatal or cause
        self._is_stopping = True
        self._wake.put(None)

    def _await_stop(self, seconds: float) -> bool:
        with suppress(Empty):
            self._wake.get(timeout=seconds)
        return self._is_stopping

    def _take_in(self) -> None:
        if self._intake.run():
            self._review_declined()
            self._scheduler.dispatch()

    def _dispatch(self) -> None:
        self._scheduler.stop_idle_workers()
        self._scheduler.dispatch()

    def _judge_waiting_jobs(self, at_start: bool = False) -> None:
        """What one daemon could not serve, another may. In a fleet, others may serve the rest."""
        alone = at_start and not self._store.database.is_shared
        jobs = self._store.queue.in_state(State.UNSERVABLE, *[State.QUEUED] * alone)
        verdicts = ((job, self._capabilities.problem(job.key)) for job in jobs)
        changes = {
            job.key: problem
            for job, problem in verdicts
            if (alone and problem) or (job.state is State.UNSERVABLE and not problem)
        }
        if changes:
            self._store.queue.judge(changes)

    def _review_declined(self) -> None:
        """Forget the declined jobs that have ended, or that could now be done here."""
        if declined := self._scheduler.declined.copy():
            jobs, problem = self._store.queue.find(declined).values(), self._capabilities.problem
            kept = {job.key for job in jobs if job.state.is_open and problem(job.key)}
            self._scheduler.declined.difference_update(declined - kept)

    def _renew_leases(self) -> None:
        self._store.queue.renew(self._scheduler.jobs)

    def _delete_recordings(self) -> None:
        cleanup.delete_unused_recordings(self._store)

    def _prune(self) -> None:
        cleanup.prune(self._store, self._settings)

    def _report(self) -> None:
        self._lock.report(
            {
                "triton": triton_build(),
                "backends": self._settings.backends,
                "devices": self._scheduler.describe(),
                "abilities": self._scheduler.claim_filter(),
                "errors": list(filter(None, [self._intake.problem, *self._errors.copy().values()])),
            }
        )

    def _repair(self, damage: Damaged) -> None:
        """Jobs that were running lose their leases. Tasks that meet it meanwhile skip a turn."""
        if self._store.database.is_shared or not self._lock.is_intact:
            self.stop(damage)
        elif self._repairing.acquire(blocking=False):
            try:
                if not self._store.repair():
                    text = f"{damage.name} was opened again: {damage.cause}"
                    incidents.record(self._store.home, text, is_loss=False)
            finally:
                self._repairing.release()

    def _guarded(self, task: Callable[[], object]) -> None:
        """A full disk or a database that is away must not end the daemon, nor flood its log."""
        if not self._lock.is_intact:
            self.stop(TunerError(f"{lock_file(self._store.home)} has been deleted"))
        if self._is_stopping:
            return
        # These take as long as their backlog. Each compile has a time limit of its own.
        unbounded = (self._precompiler.run, self._outdated.run, self._prune, self._store.verify)
        name = task.__qualname__
        try:
            try:
                with nullcontext() if task in unbounded else self._heartbeat.watching(name):
                    task()
            except Damaged as damage:
                self._repair(damage)
            self._errors.pop(name, None)
        except Postponed:
            return
        except Exception as error:
            # `wait` would otherwise wait for ever for what these do.
            awaited = (self._take_in, self._precompiler.run, self._store.publisher.publish)
            if task in awaited and isinstance(error, OSError | DatabaseError):
                self._errors[name] = summary(error)
            if monotonic() > self._complained_at.get(name, 0):
                self._complained_at[name] = monotonic() + _REPEAT_ERROR_SECONDS
                log.error(
                    "%s", summary(error), exc_info=not isinstance(error, TunerError | OSError)
                )


def _start_logging(home: Home, echo: bool) -> None:
    home.folder("logs")
    to_file = RotatingFileHandler(home.log, "a", _LOG_BYTES, _OLD_LOGS, "utf-8")
    handlers: list[logging.Handler] = [to_file, *[logging.StreamHandler()] * echo]
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=handlers)
    logging.raiseExceptions = False
    logging.getLogger("tuner").setLevel(logging.INFO)
    logging.getLogger("apscheduler").setLevel(logging.ERROR)  # it warns of every run it skips


def _leave_working_folder() -> None:
    """Workers start for as long as the daemon lives, and that folder may be deleted meanwhile."""
    for name in ("TUNER_HOME", "TUNER_SYSFS", "PYTHONPATH"):
        if value := os.environ.get(name):
            parts = value.split(os.pathsep) if name == "PYTHONPATH" else [value]
            os.environ[name] = os.pathsep.join(str(Path(p).expanduser().absolute()) for p in parts)
    os.chdir("/")


def _detach() -> None:
    print(READY, flush=True)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)


if __name__ == "__main__":
    try:
        run(Home.from_environment(), _detach, echo=False)
    except (TunerError, OSError) as failure:
        print(summary(failure))
        sys.exit(2 if isinstance(failure, BadInput) else 1)
