"""Whether a home has a daemon. A lock tells, so that a killed daemon leaves nothing stale."""

import fcntl
import json
import os
import time
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError
from tuner.core.files import try_lock
from tuner.core.home import Home, write_atomically

READY = "ready"  # a detached daemon's last word to the process that started it

_REPORT = "daemon.json"
_LOOK_SECONDS = 0.5  # `is_running` holds the lock for a moment too


class Presence:
    """Held by the daemon for as long as its process lives."""

    def __init__(self, home: Home) -> None:
        home.root.mkdir(parents=True, exist_ok=True)
        self._home = home
        self._lock = os.open(lock_file(home), os.O_RDWR | os.O_CREAT, 0o644)
        deadline = time.monotonic() + _LOOK_SECONDS
        while not try_lock(self._lock, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise TunerError(f"a daemon is already running in {home.root}")
            time.sleep(0.02)
        self._last: dict[str, Any] | None = None
        self.report({})

    @property
    def is_intact(self) -> bool:
        """False once the home has been deleted, after which another daemon could start in it."""
        try:
            return os.path.samestat(os.fstat(self._lock), lock_file(self._home).stat())
        except OSError:
            return False

    def report(self, facts: dict[str, Any]) -> None:
        if facts != self._last:
            write_atomically(self._home.root / _REPORT, json.dumps({"pid": os.getpid(), **facts}))
            self._last = facts


def lock_file(home: Home) -> Path:
    return home.root / "daemon.lock"


def is_running(home: Home) -> bool:
    try:
        with lock_file(home).open("rb") as lock:
            return not try_lock(lock.fileno(), fcntl.LOCK_SH)
    except (FileNotFoundError, NotADirectoryError):
        return False


def last_report(home: Home) -> dict[str, Any]:
    """What the running daemon says of itself. Empty if there is none."""
    try:
        facts = json.loads((home.root / _REPORT).read_bytes()) if is_running(home) else {}
    except (OSError, ValueError):
        return {}
    return facts if isinstance(facts, dict) else {}
