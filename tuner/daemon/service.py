"""The daemon's process: a crew, and the periodic work that feeds it."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path
from time import monotonic

from apscheduler.schedulers.background import BackgroundScheduler

from tuner.core.errors import BadInput, TunerError, summary
from tuner.core.home import Home
from tuner.core.key import triton_build
from tuner.core.settings import Settings
from tuner.daemon import housekeeping
from tuner.daemon.crew import Crew
from tuner.daemon.intake import Intake
from tuner.daemon.metrics import serve_metrics
from tuner.daemon.presence import READY, Presence
from tuner.daemon.process import Postponed
from tuner.daemon.reach import chosen_devices
from tuner.db import Store
from tuner.db.engine import Damaged
from tuner.db.queue import State
from tuner.devices import detect

log = logging.getLogger("tuner.daemon")

_LOG_BYTES, _OLD_LOGS = 4 * 2**20, 3
_REPEAT_ERROR_SECONDS = 60.0


def run(home: Home, on_ready: Callable[[], None], *, echo: bool) -> None:
    """Serve until SIGTERM or SIGINT. With `echo`, the log goes to stderr too."""
    settings = Settings.load(home)
    devices = chosen_devices(detect(), settings)
    presence = Presence(home)
    _start_logging(home, echo)
    with Store(home, repair=True) as store, Crew(store, settings, devices) as crew:
        service = Service(crew, presence)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: service.stop())
        _leave_working_folder()
        log.info("started on %s with %s", ", ".join(crew.shared.reach.targets), triton_build())
        service.serve(on_ready)
    log.info("stopped")


class Service:
    def __init__(self, crew: Crew, presence: Presence) -> None:
        self._crew, self._presence, self._shared = crew, presence, crew.shared
        self._store, self._settings = crew.shared.store, crew.shared.settings
        self._intake = Intake(self._store, self._shared.reach, self._shared.delivery)
        self._stopping = threading.Event()
        self._fatal: TunerError | None = None
        self._complained_at: dict[str, float] = {}

    def serve(self, on_ready: Callable[[], None]) -> None:
        if self._settings.metrics_port:
            serve_metrics(self._settings.metrics_port, self._shared, self._intake)
        self._judge_waiting_jobs(at_start=True)
        self._report()
        scheduler = BackgroundScheduler(
            timezone=UTC, job_defaults={"misfire_grace_time": None, "coalesce": True}
        )
        for seconds, task in (
            (0.2, self._take_in),
            (0.5, self._supervise),
            (0.5, self._shared.delivery.catch_up),
            (1.0, self._store.publisher.publish),
            (5.0, self._crew.renew),
            (15.0, self._judge_waiting_jobs),
            (15.0, self._crew.reconsider),
            (300.0, self._tidy),
        ):
            scheduler.add_job(
                self._guarded, "interval", [task], seconds=seconds, next_run_time=datetime.now(UTC)
            )
        scheduler.start()
        try:
            on_ready()
            while not self._stopping.wait(0.2):
                self._guarded(self._report)
        finally:
            scheduler.shutdown(wait=False)
        if self._fatal is not None:
            log.error("%s", self._fatal)
            raise self._fatal

    def stop(self, cause: TunerError | None = None) -> None:
        self._fatal = self._fatal or cause
        self._stopping.set()

    def _take_in(self) -> None:
        if self._intake.run():
            self._crew.reconsider()
            self._crew.dispatch()

    def _supervise(self) -> None:
        self._crew.rest()
        self._crew.dispatch()

    def _judge_waiting_jobs(self, at_start: bool = False) -> None:
        """What one daemon could not serve, another may. In a fleet, others may serve the rest."""
        alone = at_start and not self._store.database.is_shared
        jobs = self._store.queue.in_state(State.UNSERVABLE, *[State.QUEUED] * alone)
        verdicts = ((job, self._shared.reach.obstacle(job.key)) for job in jobs)
        changes = {
            job.key: obstacle
            for job, obstacle in verdicts
            if (alone and obstacle) or (job.state is State.UNSERVABLE and not obstacle)
        }
        if changes:
            self._store.queue.judge(changes)

    def _tidy(self) -> None:
        housekeeping.tidy(self._store, self._settings)

    def _report(self) -> None:
        self._presence.report(
            {
                "triton": triton_build(),
                "backends": self._settings.backends,
                "devices": [supervisor.describe() for supervisor in self._crew.supervisors],
                "abilities": self._shared.abilities(),
            }
        )

    def _guarded(self, task: Callable[[], object]) -> None:
        """A full disk or a database that is away must not end the daemon, nor flood its log."""
        if not self._presence.is_intact:
            self.stop(TunerError(f"{self._store.home.root} has been deleted"))
        if self._stopping.is_set():
            return
        try:
            task()
        except Postponed:
            return
        except Damaged as error:
            self.stop(error)
        except Exception as error:
            if monotonic() > self._complained_at.get(task.__name__, 0):
                self._complained_at[task.__name__] = monotonic() + _REPEAT_ERROR_SECONDS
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
