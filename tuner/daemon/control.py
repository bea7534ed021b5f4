"""A home's daemon as a process: its lock, its status file, and starting and stopping it.

The lock tells whether one is running, so a killed daemon leaves nothing stale.
"""

import fcntl
import json
import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tuner.core.children import python_command
from tuner.core.errors import BadInput, TunerError
from tuner.core.files import read_regular, try_lock
from tuner.core.home import Home, write_atomically
from tuner.settings import Settings

READY = "ready"  # a detached daemon's last line to the process that started it

_SERVICE = "tuner.daemon.service"
_DAEMON_COMMAND = re.compile(f"{_SERVICE}|daemon start .*--foreground")
_MAX_REPORT_BYTES = 2**24
_START_SECONDS, _STOP_SECONDS = 300.0, 20.0
_SILENT_SECONDS = 10.0  # a daemon writes its report as soon as it has the lock
_LOOK_SECONDS = 0.5  # `is_running` holds the lock for a moment too


class DaemonLock:
    """Held by the daemon for as long as its process lives."""

    def __init__(self, home: Home) -> None:
        home.create()
        self._home = home
        self._lock = os.open(lock_file(home), os.O_RDWR | os.O_CREAT, 0o644)
        deadline = time.monotonic() + _LOOK_SECONDS
        while not try_lock(self._lock, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise TunerError(f"a daemon is already running in {home.root}")
            time.sleep(0.02)
        self.report({})

    @property
    def is_intact(self) -> bool:
        """False once the file has been deleted, after which another daemon could start."""
        try:
            return os.path.samestat(os.fstat(self._lock), lock_file(self._home).stat())
        except OSError:
            return False

    def report(self, facts: dict[str, Any]) -> None:
        """Written again if it has been damaged or removed, as by a cleaner of old files."""
        text, path = json.dumps({"pid": os.getpid(), **facts}), report_file(self._home)
        with suppress(OSError, BadInput):
            if read_regular(path, _MAX_REPORT_BYTES) == text.encode():
                return
        write_atomically(path, text)


def lock_file(home: Home) -> Path:
    return home.root / "daemon.lock"


def report_file(home: Home) -> Path:
    return home.root / "daemon.json"


def is_running(home: Home) -> bool:
    try:
        lock = os.open(lock_file(home), os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        return False
    try:
        return not try_lock(lock, fcntl.LOCK_SH)
    finally:
        os.close(lock)


def last_report(home: Home) -> dict[str, Any]:
    """What the running daemon says of itself. Empty if there is none."""
    try:
        if not is_running(home):
            return {}
        facts = json.loads(read_regular(report_file(home), _MAX_REPORT_BYTES))
    except (OSError, ValueError, RecursionError):
        return {}
    return facts if isinstance(facts, dict) else {}


def find_process(home: Home) -> psutil.Process | None:
    """The daemon, if it can be seen from here. In another container, its id means nothing."""
    lock, reported = str(lock_file(home).resolve()), last_report(home).get("pid")
    for pid in [reported] * (type(reported) is int) + psutil.pids():
        with suppress(psutil.Error, OSError, ValueError, OverflowError):
            process = psutil.Process(pid)
            is_likely = pid == reported or _DAEMON_COMMAND.search(" ".join(process.cmdline()))
            # Those that only look at the lock open it for reading.
            if is_likely and any(f.path == lock and f.mode != "r" for f in process.open_files()):
                return process
    return None


def start(home: Home) -> bool:
    """Return once a daemon is ready. False if it was running already."""
    Settings.load(home)
    if _await_ready(home):
        return False
    child = subprocess.Popen(
        python_command(_SERVICE),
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
    if not is_running(home):
        return False
    if (daemon := find_process(home)) is not None:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            for end in (daemon.terminate, daemon.kill):
                end()
                if _await_end(daemon):
                    return True
    if is_running(home):
        raise TunerError(f"the holder of {lock_file(home)} cannot be stopped from here")
    return True


def _await_ready(home: Home) -> bool:
    began = time.monotonic()
    while is_running(home):
        facts, waited = last_report(home), time.monotonic() - began
        if "devices" in facts or waited > _START_SECONDS:
            return True
        if not facts and waited > _SILENT_SECONDS:
            if find_process(home):
                return True
            raise TunerError(f"{lock_file(home)} is locked, and no daemon answers")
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
