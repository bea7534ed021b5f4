"""The file locks under which a database is repaired or migrated, and a snapshot is written."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from tuner.db.engine import DatabaseError

_MAX_WAIT_SECONDS = 120.0


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """A holder that is suspended must not hang every other command."""
    try:
        held = FileLock(path).acquire(_MAX_WAIT_SECONDS)
    except Timeout:
        raise DatabaseError(f"another process keeps {path} locked") from None
    with held:
        yield
