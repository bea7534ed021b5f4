"""Writes snapshots: a copy of the last one, with what has changed since."""

import math
import os
import secrets
import shutil
import sqlite3
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import Connection, select, union_all

from tuner.core import incidents
from tuner.core.home import Home, write_atomically
from tuner.core.snapshot import (
    ADDED_COLUMNS,
    POINTER,
    SCHEMA,
    Place,
    checksum,
    matches_checksum,
    newest_snapshot,
    snapshots_in,
)
from tuner.db.engine import Damaged, Database
from tuner.db.lineage import Stamp, is_later
from tuner.db.locks import locked
from tuner.db.salvage import readable_rows, stamp_of
from tuner.db.tables import bans, origin, winners

_KEPT = 3  # a reader may have read the pointer just before it moved
_COLUMNS = ("id", "target", "shape", "config", *Place._fields, *ADDED_COLUMNS)
_DETAILS = ("id", "kernel", "time_us", "default_us", "stock_us", "error", "reason")
_SETTLED_SECONDS = 0.1  # a write within one tick of the file system's clock changes no time


class Changes(NamedTuple):
    stamp: Stamp
    is_whole: bool  # if so, they build on no earlier snapshot
    bans: list[tuple[Any, ...]]
    winners: list[tuple[Any, ...]]  # _COLUMNS, then the rest of _DETAILS


class Feed:
    """What snapshots are written from. It hands out plain data, which can travel to any node."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def stamp(self) -> Stamp:
        with self._database.read() as connection:
            return self._stamp(connection)

    def changes(self, after: Stamp | None) -> Changes:
        with self._database.read() as connection:
            stamp = self._stamp(connection)
            banned = select(bans.c.id, bans.c.config, bans.c.reason)
            changed: Any = select(*(winners.c[name] for name in (*_COLUMNS, *_DETAILS[1:])))
            is_whole = after is None or after[0] != stamp[0] or after[1] > stamp[1]
            if after is not None and not is_whole:
                banned = banned.where(bans.c.revision > after[1])
                # A ban clears its key in the snapshot, so a winner that it spared is sent again.
                spared = changed.where(winners.c.id.in_(banned.with_only_columns(bans.c.id)))
                changed = union_all(changed.where(winners.c.revision > after[1]), spared)
            rows = (list(map(tuple, connection.execute(query))) for query in (banned, changed))
            return Changes(stamp, is_whole, *rows)

    def _stamp(self, connection: Connection) -> Stamp:
        rows = connection.execute(select(origin)).all()
        if len(rows) != 1 or type(rows[0].revision) is not int:
            raise Damaged(self._database.name, "its revision cannot be read")
        return rows[0].database, rows[0].revision


class Publisher:
    def __init__(self, feed: Feed, home: Home) -> None:
        self._feed, self._home = feed, home
        self._lock = threading.Lock()
        self._verified: tuple[object, Stamp | None] = None, None  # a file's identity, and its stamp

    def current(self) -> Path | None:
        try:
            return newest_snapshot(self._home)
        except (OSError, ValueError):
            return None

    def is_current(self) -> bool:
        return self._stamp_if_intact(self.current()) == self._feed.stamp()

    def publish(self, *, verify: bool = False) -> None:
        """Bring the snapshot up to date, or write it again if it is damaged.

        A file that has not been written to since it was checked is read again only with `verify`.
        """
        if not verify and self.is_current():
            return
        folder, lock = self._home.snapshots, self._home.folder("locks") / "publish"
        folder.mkdir(exist_ok=True)
        with self._lock, locked(lock):
            self._verified = None, None
            base = self.current()
            changes = self._feed.changes(published := self._stamp_if_intact(base))
            if changes.stamp == published:
                return
            served = base or next(iter(snapshots_in(folder)), None)
            if served and changes.is_whole:
                self._keep_if_dropped(served, changes)
            is_damaged = base is not None and not published and matches_checksum(base) is False
            path = _write(folder, None if changes.is_whole else base, changes)
            write_atomically(folder / POINTER, path.name)
            if is_damaged or (served and not base):
                text = f"{base or folder / POINTER} was damaged or missing, and is written again"
                incidents.record(self._home, text, is_loss=False)
            _prune(folder, path, base if is_damaged else None)

    def _stamp_if_intact(self, path: Path | None) -> Stamp | None:
        """None if there is no snapshot that could be built on."""
        if path is None:
            return None
        try:
            facts = path.stat()
        except OSError:
            return None
        verified, identity = self._verified, (path, facts.st_ino, facts.st_size, facts.st_ctime_ns)
        if verified[0] != identity:
            is_settled = facts.st_ctime < time.time() - _SETTLED_SECONDS
            verified = identity, stamp_of(path) if matches_checksum(path) else None
            if is_settled and verified[1]:
                self._verified = verified
        return verified[1]

    def _keep_if_dropped(self, served: Path, changes: Changes) -> None:
        """Another database, or an older state of this one, may lack what is served."""
        if matches_checksum(served) is False:
            return
        known = {row[0] for row in (*changes.winners, *changes.bans)}
        rows = list(readable_rows(served, "winners"))
        dropped, unbanned, older = sum(row["id"] not in known for row in rows), 0, 0
        if not is_later(changes.stamp, stamp_of(served) or ("", 0)):  # which may have lifted bans
            bans_served = {(row["id"], row["config"]) for row in readable_rows(served, "bans")}
            unbanned = len(bans_served - {ban[:2] for ban in changes.bans})
            tuned_at = {row[0]: row[_COLUMNS.index("tuned_at")] for row in changes.winners}
            older = sum(tuned_at.get(row["id"], math.inf) < row.get("tuned_at", 0) for row in rows)
        findings = {
            f"lacks {dropped} of the winners, which are no longer served": dropped,
            f"lacks {unbanned} of the bans, so those configs may be served again": unbanned,
            f"has older winners for {older} of the shapes": older,
        }
        if found := [text for text, count in findings.items() if count]:
            aside = Home(self._home.folder("replaced"))
            kept = Path(shutil.copyfile(served, aside.folder("snapshots") / served.name))
            _prune(aside.snapshots, kept, None)
            text = (
                f"compared with {served}, the database {', and '.join(found)};"
                f" `TUNER_HOME={aside.root} TUNER_DATABASE_URL= tuner export FILE` saves"
                " those winners for `tuner import`"
            )
            incidents.record(self._home, text, is_loss=bool(dropped or unbanned))


def _write(folder: Path, base: Path | None, changes: Changes) -> Path:
    # Readers tell snapshots apart by name, and a restored database reuses numbers.
    stem = f"{changes.stamp[1]:08}-{secrets.token_hex(3)}"
    partial = folder / f".{stem}.tmp"
    try:
        if base is not None:
            shutil.copyfile(base, partial)
        _apply(partial, changes)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        return partial.rename(folder / f"{stem}-{checksum(partial)}.sqlite")
    except sqlite3.Error as error:
        raise OSError(f"no snapshot can be written in {folder}: {error}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _apply(path: Path, changes: Changes) -> None:
    tables = {
        "winners": (_COLUMNS, (row[: len(_COLUMNS)] for row in changes.winners)),
        "details": (_DETAILS, ((row[0], *row[len(_COLUMNS) :]) for row in changes.winners)),
    }
    with closing(sqlite3.connect(path)) as snapshot:
        # No journal: nothing points to the file until it is whole.
        snapshot.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;")
        if changes.is_whole:
            snapshot.executescript(SCHEMA)
        with snapshot:
            snapshot.executemany("INSERT OR IGNORE INTO bans VALUES (?, ?, ?)", changes.bans)
            for table, (columns, rows) in tables.items():
                cleared = (ban[:1] for ban in changes.bans)
                snapshot.executemany(f"DELETE FROM {table} WHERE id = ?", cleared)
                marks = ", ".join("?" * len(columns))
                snapshot.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({marks})", rows)
            snapshot.execute("DELETE FROM stamp")
            snapshot.execute("INSERT INTO stamp VALUES (?, ?)", changes.stamp)


def _prune(folder: Path, current: Path, damaged: Path | None) -> None:
    others = [path for path in snapshots_in(folder) if path not in (current, damaged)]
    for path in filter(None, (*others[_KEPT - 1 :], damaged)):
        with suppress(OSError):
            path.unlink()
    for leftover in folder.glob(".*.tmp"):
        with suppress(OSError):
            if leftover.stat().st_mtime < time.time() - 60:
                leftover.unlink()
