"""A home's daemon as a process: its lock, its status file, and starting and stopping it.

The lock tells whether one is running, so a killed daemon leaves nothing stale.
"""

import fcntl
import json
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tuner.core.errors import BadInput, TunerError
from tuner.core.files import try_lock
from tuner.core.home import Home, write_atomically
from tuner.daemon.process import python_command
from tuner.settings import Settings

READY = "ready"  # a detached daemon's last line to the process that started it

_REPORT = "daemon.json"
_START_SECONDS, _STOP_SECONDS = 300.0, 20.0
_LOOK_SECONDS = 0.5  # `is_running` holds the lock for a moment too


class DaemonLock:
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


def start(home: Home) -> bool:
    """Return once a daemon is ready. False if it was running already."""
    Settings.load(home)
    if _await_ready(home):
        return False
    child = subprocess.Popen(
        python_command("tuner.daemon.service"),
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        start_new_session=True,
    )  # fmt: skip
    assert child.stdout is not None
    with child.stdout as said:
        last_line = said.read().decode(errors="replace").strip().rpartition("\n")[2]
    if last_line == READY:
        return True
    status = child.wait()
    if _await_ready(home):  # another start won the race
        return False
    raise (BadInput if status == 2 else TunerError)(last_line or "the daemon ended as it started")


def stop(home: Home) -> bool:
    """Return once the daemon and its workers are gone. False if none was running."""
    if not _await_ready(home):
        return False
    facts = last_report(home)
    with suppress(psutil.NoSuchProcess, psutil.AccessDenied, KeyError):
        daemon = psutil.Process(facts["pid"])
        # In another container, that id is some other process's.
        if any(file.path == str(lock_file(home).resolve()) for file in daemon.open_files()):
            for end in (daemon.terminate, daemon.kill):
                end()
                if _await_end(daemon):
                    return True
    if is_running(home):
        raise TunerError(f"the daemon in {home.root} cannot be stopped from here")
    return True


def _await_ready(home: Home) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while is_running(home):
        if "devices" in last_report(home) or time.monotonic() > deadline:
            return True
        time.sleep(0.05)
    return False


def _await_end(process: psutil.Process) -> bool:
    """A container may have no init to reap it, so a zombie counts as gone."""
    deadline = time.monotonic() + _STOP_SECONDS
    while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
