"""Keeps a home's timing workers off the GPUs, as a server needs while it measures their memory.

Each side announces itself first and looks for the other second, so at least one sees the other:
a holder takes a lock file and then looks for workers, and a worker's starter takes a share of the
workers' lock and then looks for holders.
"""

import fcntl
import os
import time
from pathlib import Path

from tuner.client.log import warn_once
from tuner.core import lockfiles
from tuner.core.errors import summary
from tuner.core.files import try_lock
from tuner.core.home import Home

_HOLDS, _RESERVATIONS = "holds", "reservations"
_POLL_SECONDS = 0.02


class Hold:
    """It ends with `release`, or with the process that acquired it. No method raises."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._lock_file: Path | None = None
        self._reservation: Path | None = None

    def acquire(self, seconds: float = 30.0) -> bool:
        """True once no timing worker is left. None starts until every holder has released.

        False, with a warning, if the home cannot be written or a worker outlasts `seconds`. In
        the second case the hold stands all the same.
        """
        try:
            if self._lock_file is None or not lockfiles.is_ours(self._lock_file):
                self._lock_file = lockfiles.take(self._home.folder(_HOLDS))
            if _await_no_workers(self._home, time.monotonic() + seconds):
                return True
            warn_once(f"a timing worker is still on the GPU after {seconds:g} s")
        except (OSError, ValueError) as error:
            _warn_of(error)
        return False

    def admit_foreground(self) -> None:
        """After `acquire`: from here on only the daemon is kept off, while the holder tunes."""
        try:
            if self._reservation is None or not lockfiles.is_ours(self._reservation):
                self._reservation = lockfiles.take(self._home.folder(_RESERVATIONS))
        except (OSError, ValueError) as error:
            _warn_of(error)
        _release(self._lock_file)

    def release(self) -> None:
        _release(self._lock_file, self._reservation)


def is_held(home: Home) -> bool:
    return bool(lockfiles.live_in(home.root / _HOLDS))


def is_reserved(home: Home) -> bool:
    """For work in the foreground."""
    return bool(lockfiles.live_in(home.root / _RESERVATIONS))


def admit_worker(home: Home) -> int | None:
    """A descriptor that must stay open until the new worker has ended. None under a hold."""
    descriptor = _open_workers_lock(home)
    if try_lock(descriptor, fcntl.LOCK_SH) and not is_held(home):
        return descriptor
    os.close(descriptor)
    return None


def _warn_of(error: Exception) -> None:
    warn_once(f"the daemon cannot be kept off the GPU: {summary(error)}", "home")


def _release(*lock_files: Path | None) -> None:
    for lock_file in filter(None, lock_files):
        lockfiles.release(lock_file)


def _await_no_workers(home: Home, deadline: float) -> bool:
    descriptor = _open_workers_lock(home)
    try:
        while not try_lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_SECONDS)
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would leave it to a child forked just now
        return True
    finally:
        os.close(descriptor)


def _open_workers_lock(home: Home) -> int:
    return os.open(home.folder("locks") / "timing", os.O_RDWR | os.O_CREAT, 0o644)
