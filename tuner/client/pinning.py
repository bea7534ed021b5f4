"""Keeps one snapshot for a command and all its children, however many are published meanwhile."""

import fcntl
import os
import shutil
import time
from contextlib import suppress

from tuner.client.log import warn_once
from tuner.core.errors import summary
from tuner.core.home import Home
from tuner.core.snapshot import newest_snapshot

_KEPT_SECONDS = 7 * 86_400  # for commands that leave children behind, and so lose their lock


def pin_snapshot(home: Home) -> str:
    """The value for TUNER_SNAPSHOT. This process, and what it execs, holds a lock on the file."""
    try:
        name = newest_snapshot(home).name
    except (OSError, ValueError):
        return os.devnull
    try:
        pinned = home.folder("pinned") / name
        if not pinned.exists():
            partial = pinned.with_name(f".{os.getpid()}")
            shutil.copyfile(home.snapshots / name, partial)
            partial.replace(pinned)
        pinned.touch()
        descriptor = os.open(pinned, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.set_inheritable(descriptor, True)
    except OSError as error:
        warn_once(f"the snapshot is pinned only until it is pruned: {summary(error)}", "home")
        return str(home.snapshots / name)
    for other in pinned.parent.iterdir():
        with suppress(OSError), other.open("rb") as file:
            if other.stat().st_mtime < time.time() - _KEPT_SECONDS:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                other.unlink()
    return str(pinned)
