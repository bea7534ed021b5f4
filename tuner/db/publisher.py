"""Writes snapshots: a copy of the last one, with what has changed since."""

import os
import secrets
import shutil
import sqlite3
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock
from sqlalchemy import Connection, select

from tuner.core.home import Home, write_atomically
from tuner.core.snapshot import POINTER, SCHEMA, SNAPSHOT_FORMAT, Place
from tuner.db.engine import Database
from tuner.db.tables import bans, origin, winners

_KEPT = 3  # a reader may have read the pointer just before it moved
_COLUMNS = ("id", "target", "shape", "config", *Place._fields)


class Publisher:
    def __init__(self, database: Database, home: Home) -> None:
        self._database, self._home = database, home
        self._lock = threading.Lock()

    def current(self) -> Path | None:
        try:
            name = (self._home.snapshots / POINTER).read_text(encoding="ascii").strip()
        except (OSError, ValueError):
            return None
        return self._home.snapshots / Path(name).name

    def is_current(self) -> bool:
        with self._database.read() as connection:
            return _origin_of(self.current()) == _origin(connection)

    def publish(self, *, verify: bool = False) -> None:
        """Bring the snapshot up to date. With `verify`, also if it is damaged deep inside."""
        if not verify and self.is_current():
            return
        self._home.snapshots.mkdir(parents=True, exist_ok=True)
        file_lock = FileLock(self._home.folder("locks") / "publish")
        with self._lock, file_lock, self._database.read() as connection:
            base, (database, revision) = self.current(), _origin(connection)
            its_database, its_revision = _origin_of(base, verify) or ("", 0)
            if (its_database, its_revision) == (database, revision):
                return
            if its_database != database or its_revision > revision:
                base, its_revision = None, -1
            # Readers tell snapshots apart by name, and a restored database reuses numbers.
            path = self._home.snapshots / f"{revision:08}-{secrets.token_hex(3)}.sqlite"
            try:
                _write(path, base, connection, its_revision, (database, revision))
                write_atomically(self._home.snapshots / POINTER, path.name)
            except BaseException:
                path.unlink(missing_ok=True)
                raise
            self._prune(path)

    def _prune(self, current: Path) -> None:
        others = [path for path in self._home.snapshots.glob("*.sqlite") if path != current]
        for path in sorted(others, key=lambda path: -path.stat().st_mtime_ns)[_KEPT - 1 :]:
            path.unlink(missing_ok=True)
        for leftover in self._home.snapshots.glob(".*.tmp"):
            if leftover.stat().st_mtime < time.time() - 60:
                leftover.unlink(missing_ok=True)


def _write(
    path: Path, base: Path | None, source: Connection, since: int, stamp: tuple[str, int]
) -> None:
    new_bans = source.execute(select(bans.c.id, bans.c.config).where(bans.c.revision > since))
    banned = [tuple(row) for row in new_bans]
    changed = select(*(winners.c[name] for name in _COLUMNS)).where(winners.c.revision > since)
    if base is not None:
        shutil.copyfile(base, path)
    with closing(sqlite3.connect(path)) as snapshot:
        # No journal: nothing points to the file until it is whole.
        snapshot.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;")
        if base is None:
            snapshot.executescript(SCHEMA)
        with snapshot:
            snapshot.executemany("INSERT OR IGNORE INTO bans VALUES (?, ?)", banned)
            snapshot.executemany("DELETE FROM winners WHERE id = ? AND config = ?", banned)
            snapshot.executemany(
                f"INSERT OR REPLACE INTO winners VALUES ({', '.join('?' * len(_COLUMNS))})",
                map(tuple, source.execute(changed)),
            )
            snapshot.execute("DELETE FROM origin")
            snapshot.execute("INSERT INTO origin VALUES (?, ?)", stamp)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _origin(connection: Connection) -> tuple[str, int]:
    row = connection.execute(select(origin)).one()
    return row.database, row.revision


def _origin_of(path: Path | None, verify: bool = False) -> tuple[str, int] | None:
    """None if there is no snapshot that could be built on."""
    if path is None:
        return None
    uri = f"{path.as_uri()}?immutable=1&mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as snapshot:
        sound = not verify or snapshot.execute("PRAGMA quick_check(1)").fetchone() == ("ok",)
        if sound and snapshot.execute("PRAGMA user_version").fetchone() == (SNAPSHOT_FORMAT,):
            found: tuple[str, int] | None = snapshot.execute("SELECT * FROM origin").fetchone()
            return found
    return None
