"""Starts and stops a home's daemon, from outside it."""

import subprocess
import time
from contextlib import suppress

import psutil

from tuner.core.errors import BadInput, TunerError
from tuner.core.home import Home
from tuner.core.settings import Settings
from tuner.daemon import presence
from tuner.daemon.process import python_command

_START_SECONDS = 300.0
_STOP_SECONDS = 20.0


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
    if last_line == presence.READY:
        return True
    status = child.wait()
    if _await_ready(home):  # another start won the race
        return False
    raise (BadInput if status == 2 else TunerError)(last_line or "the daemon ended as it started")


def stop(home: Home) -> bool:
    """Return once the daemon and its workers are gone. False if none was running."""
    if not _await_ready(home):
        return False
    facts = presence.last_report(home)
    with suppress(psutil.NoSuchProcess, psutil.AccessDenied, KeyError):
        daemon = psutil.Process(facts["pid"])
        # In another container, that id is some other process's.
        if any(
            file.path == str(presence.lock_file(home).resolve()) for file in daemon.open_files()
        ):
            for end in (daemon.terminate, daemon.kill):
                end()
                if _await_end(daemon):
                    return True
    if presence.is_running(home):
        raise TunerError(f"the daemon in {home.root} cannot be stopped from here")
    return True


def _await_ready(home: Home) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while presence.is_running(home):
        if "devices" in presence.last_report(home) or time.monotonic() > deadline:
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
