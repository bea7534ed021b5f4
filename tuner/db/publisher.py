"""Writes snapshots: a copy of the last one, with what has changed since."""

import os
import secrets
import shutil
import sqlite3
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from sqlalchemy import Connection, select, union_all

from tuner.core.home import Home, write_atomically
from tuner.core.snapshot import (
    ADDED_COLUMNS,
    POINTER,
    SCHEMA,
    SNAPSHOT_FORMAT,
    Place,
    newest_snapshot,
)
from tuner.db.engine import Database
from tuner.db.tables import bans, origin, winners

_KEPT = 3  # a reader may have read the pointer just before it moved
_COLUMNS = ("id", "target", "shape", "config", *Place._fields, *ADDED_COLUMNS)


Stamp = tuple[str, int]  # a database, and its revision


class Changes(NamedTuple):
    stamp: Stamp
    is_whole: bool  # if so, they build on no earlier snapshot
    bans: list[tuple[Any, ...]]
    winners: list[tuple[Any, ...]]


class Feed:
    """What snapshots are written from. It hands out plain data, which can travel to any node."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def stamp(self) -> Stamp:
        with self._database.read() as connection:
            return _stamp(connection)

    def changes(self, after: Stamp | None) -> Changes:
        with self._database.read() as connection:
            stamp = _stamp(connection)
            banned = select(bans.c.id, bans.c.config)
            changed: Any = select(*(winners.c[name] for name in _COLUMNS))
            is_whole = after is None or after[0] != stamp[0] or after[1] > stamp[1]
            if after is not None and not is_whole:
                banned = banned.where(bans.c.revision > after[1])
                # A ban clears its key in the snapshot, so a winner that it spared is sent again.
                spared = changed.where(winners.c.id.in_(banned.with_only_columns(bans.c.id)))
                changed = union_all(changed.where(winners.c.revision > after[1]), spared)
            rows = (list(map(tuple, connection.execute(query))) for query in (banned, changed))
            return Changes(stamp, is_whole, *rows)


class Publisher:
    def __init__(self, feed: Feed, home: Home) -> None:
        self._feed, self._home = feed, home
        self._lock = threading.Lock()

    def current(self) -> Path | None:
        try:
            return newest_snapshot(self._home)
        except (OSError, ValueError):
            return None

    def is_current(self) -> bool:
        return _stamp_of(self.current()) == self._feed.stamp()

    def publish(self, *, verify: bool = False) -> None:
        """Bring the snapshot up to date. With `verify`, also if it is damaged deep inside."""
        if not verify and self.is_current():
            return
        self._home.snapshots.mkdir(parents=True, exist_ok=True)
        file_lock = FileLock(self._home.folder("locks") / "publish")
        with self._lock, file_lock:
            base = self.current()
            changes = self._feed.changes(published := _stamp_of(base, verify))
            if changes.stamp == published:
                return
            # Readers tell snapshots apart by name, and a restored database reuses numbers.
            path = self._home.snapshots / f"{changes.stamp[1]:08}-{secrets.token_hex(3)}.sqlite"
            try:
                _write(path, None if changes.is_whole else base, changes)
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


def _write(path: Path, base: Path | None, changes: Changes) -> None:
    if base is not None:
        shutil.copyfile(base, path)
    with closing(sqlite3.connect(path)) as snapshot:
        # No journal: nothing points to the file until it is whole.
        snapshot.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;")
        if base is None:
            snapshot.executescript(SCHEMA)
        with snapshot:
            snapshot.executemany("INSERT OR IGNORE INTO bans VALUES (?, ?)", changes.bans)
            cleared = (ban[:1] for ban in changes.bans)
            snapshot.executemany("DELETE FROM winners WHERE id = ?", cleared)
            snapshot.executemany(
                f"INSERT OR REPLACE INTO winners VALUES ({', '.join('?' * len(_COLUMNS))})",
                changes.winners,
            )
            snapshot.execute("DELETE FROM stamp")
            snapshot.execute("INSERT INTO stamp VALUES (?, ?)", changes.stamp)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _stamp(connection: Connection) -> Stamp:
    row = connection.execute(select(origin)).one()
    return row.database, row.revision


def _stamp_of(path: Path | None, verify: bool = False) -> Stamp | None:
    """None if there is no snapshot that could be built on."""
    if path is None:
        return None
    uri = f"{path.as_uri()}?immutable=1&mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as snapshot:
        sound = not verify or snapshot.execute("PRAGMA quick_check(1)").fetchone() == ("ok",)
        if sound and snapshot.execute("PRAGMA user_version").fetchone() == (SNAPSHOT_FORMAT,):
            found: Stamp | None = snapshot.execute("SELECT * FROM stamp").fetchone()
            return found
    return None
