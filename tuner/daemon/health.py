"""The daemon's heartbeat, and the probe that listens for it.

A beat is a new modification time of the daemon's lock file. So it needs no socket, no room on the
disk and no clock that both sides share. A database that is away does not stop it: a restart would
not bring that back.
"""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic, sleep

from tuner.core.home import Home
from tuner.daemon import control

log = logging.getLogger(__name__)

_BEAT_SECONDS, _LISTEN_SECONDS = 1.0, 0.05
_MAX_TASK_SECONDS = 120.0  # twice the longest wait for a lock in the database


class Heartbeat:
    """It stops while a watched task is overdue, or while `problem_in_jobs` names one."""

    def __init__(self, home: Home, problem_in_jobs: Callable[[], str | None]) -> None:
        self._file, self._problem_in_jobs = control.lock_file(home), problem_in_jobs
        self._began: dict[str, float] = {}
        self._next_beat, self._is_stuck = 0.0, False

    @contextmanager
    def watching(self, task: str) -> Iterator[None]:
        self._began[task] = monotonic()
        try:
            yield
        finally:
            del self._began[task]

    def beat(self) -> None:
        if monotonic() < self._next_beat:
            return
        self._next_beat = monotonic() + _BEAT_SECONDS
        if (problem := self._problem()) is None:
            os.utime(self._file)
        elif not self._is_stuck:
            log.error("the daemon is stuck: %s", problem)
        self._is_stuck = problem is not None

    def _problem(self) -> str | None:
        for task, began in self._began.copy().items():
            if monotonic() > began + _MAX_TASK_SECONDS:
                return f"{task} has not returned in {_MAX_TASK_SECONDS:g} s"
        return self._problem_in_jobs()


def problem(home: Home, seconds: float) -> str | None:
    """Why the home's daemon is not healthy. None as soon as its heart beats."""
    deadline, first = monotonic() + seconds, None
    while control.is_running(home):
        changed = control.lock_file(home).stat().st_mtime_ns
        if first not in (None, changed):
            return None
        if monotonic() > deadline:
            return f"the daemon has shown no sign of life for {seconds:g} s; see {home.log}"
        first = changed
        sleep(_LISTEN_SECONDS)
    return f"no daemon is running in {home.root}"
