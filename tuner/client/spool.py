"""Leaves misses in the spool, where they wait for a daemon however long that takes."""

import os
from time import monotonic

from tuner.client.log import warn_once
from tuner.core.errors import summary
from tuner.core.home import Home, write_atomically
from tuner.core.miss import LARGEST_SPOOL_FILE, MAX_SPOOL_FILES, Miss

_WRITES_PER_COUNT = 256  # listing the folder costs more than a write, so it is done this rarely
_PAUSE_SECONDS = 2.0


class SpoolWriter:
    def __init__(self, home: Home) -> None:
        self._home, self._folder = home, str(home.spool)
        self._room = 0
        self._paused_until = 0.0

    def write(self, name: str, miss: Miss) -> bool:
        """Replaces an earlier report of that name. False if the miss must be reported again."""
        if monotonic() < self._paused_until:
            return False
        content = miss.encode()
        if len(content) > LARGEST_SPOOL_FILE:
            content = miss._replace(call=None).encode()
        try:
            try:
                written = self._write_if_room(name, content)
            except FileNotFoundError:  # the home has been deleted
                self._room = 0
                written = self._write_if_room(name, content)
            if written:
                return True
            warn_once(f"{self._home.spool} is full; `tuner daemon start` works it off")
        except OSError as error:
            warn_once(f"misses cannot be reported, so nothing is tuned: {summary(error)}", "home")
        self._paused_until = monotonic() + _PAUSE_SECONDS
        return False

    def _write_if_room(self, name: str, content: str) -> bool:
        if (room := self._room) <= 0:
            waiting = len(os.listdir(self._home.folder("spool")))
            room = min(MAX_SPOOL_FILES - waiting, _WRITES_PER_COUNT)
        if room <= 0:
            return False
        self._room = room - 1
        write_atomically(f"{self._folder}/{name}.json", content, mode=0o600)
        return True
