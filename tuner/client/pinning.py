"""Keeps one snapshot for a command and all its children, however many are published meanwhile."""

import fcntl
import os
import shutil
import time
from contextlib import suppress

from tuner.client.log import warn_once
from tuner.client.snapshot import served_snapshot
from tuner.core.errors import summary
from tuner.core.files import try_lock
from tuner.core.home import Home
from tuner.core.snapshot import matches_checksum

_KEPT_SECONDS = 7 * 86_400  # for commands that leave children behind, and so lose their lock


def pin_snapshot(home: Home) -> str:
    """The value for TUNER_SNAPSHOT. This process, and what it execs, holds a lock on the file."""
    if (served := served_snapshot(home)) is None:
        return os.devnull
    try:
        pinned = home.folder("pinned") / served.name
        if matches_checksum(pinned) is False:
            partial = pinned.with_name(f".{os.getpid()}")
            shutil.copyfile(served, partial)
            partial.replace(pinned)
        pinned.touch()
        descriptor = os.open(pinned, os.O_RDONLY)
        try_lock(descriptor, fcntl.LOCK_SH)
        os.set_inheritable(descriptor, True)
        others = list(pinned.parent.iterdir())
    except OSError as error:
        warn_once(f"the snapshot is pinned only until it is pruned: {summary(error)}", "home")
        return str(served)
    for other in others:
        with suppress(OSError):
            if other.is_file() and other.stat().st_mtime < time.time() - _KEPT_SECONDS:
                with other.open("rb") as file:
                    if try_lock(file.fileno(), fcntl.LOCK_EX):
                        other.unlink()
    return str(pinned)
