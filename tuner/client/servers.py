"""Keeps a record of the configs that a server runs on, for `tuner daemon status` to judge."""

import threading
from collections.abc import Sequence

from tuner.client import reporter, session
from tuner.client.log import warn_once
from tuner.core import lockfiles, server_records
from tuner.core.errors import summary
from tuner.core.home import write_atomically

_MAX_NAME_LENGTH = 1024


class _Record:
    def __init__(self, of: session.Session, name: str) -> None:
        self._session, self.name = of, name
        self.verdicts: Sequence[str] = ()
        self.lock_file = lockfiles.take(of.home.folder(server_records.FOLDER))
        self._is_due = threading.Event()

    def write_soon(self) -> None:
        """Many changes in a row cost one write. A forked child leaves its parent's record alone."""
        if not self._is_due.is_set() and lockfiles.is_ours(self.lock_file):
            self._is_due.set()
            reporter.submit(self._write)

    def _write(self) -> None:
        self._is_due.clear()
        try:
            content = server_records.encode(self.name, self._session.running.copy(), self.verdicts)
            write_atomically(server_records.record_of(self.lock_file), content)
        except OSError as error:
            _warn(error)


_records: dict[session.Session, _Record] = {}


def announce(name: str, verdicts: Sequence[str] = ()) -> None:
    """Record this process as a rank of the server `name`, now and as it meets more keys.

    It also writes the misses that are waiting, and never raises.
    """
    try:
        current, name = session.current(), str(name)[:_MAX_NAME_LENGTH]
        if current.mode != "off":
            record = _records.get(current)
            if record is None or not lockfiles.is_ours(record.lock_file):
                record = _records[current] = _Record(current, name)
            record.name, current.on_running_change = name, record.write_soon
            record.verdicts = verdicts
            record.write_soon()
            server_records.prune(current.home, restarted=name)
    except (OSError, ValueError) as error:
        _warn(error)
    reporter.flush()


def _warn(error: Exception) -> None:
    warn_once(f"`tuner daemon status` will not know this server: {summary(error)}", "home")
