"""Opens a home's database, migrated and if need be rebuilt, or says why it cannot."""

import logging
import os
import shutil
import tempfile
import weakref
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

from tuner.core import incidents
from tuner.core.home import Home
from tuner.db import recovery, schema
from tuner.db.engine import Database, DatabaseError, database_url, parts_of, sqlite_url
from tuner.db.locks import locked
from tuner.db.publisher import Feed, Publisher
from tuner.db.queue import Queue
from tuner.db.results import Results
from tuner.db.salvage import served_first

log = logging.getLogger(__name__)


class Store:
    """A SQLite file that is missing or damaged is rebuilt from the home's snapshots.

    Only `verify` reads all of it. Otherwise, damage deep inside raises Damaged once it is met.
    """

    def __init__(self, home: Home, *, verify: bool = False, read_only: bool = False) -> None:
        self.home, self.database = home, Database(database_url(home), read_only=read_only)
        file = self.database.file
        if file is not None and read_only and not recovery.is_ready(self.database, file, home):
            self.database = self._repaired_copy(file)
        self.queue = Queue(self.database)
        self.results = Results(self.database, self.queue)
        self.feed = Feed(self.database)
        self.publisher = Publisher(self.feed, home)
        if file is None:
            schema.upgrade(self.database)
        elif not read_only:
            if file == home.database:
                home.create()
            if blocked := unwritable_part(file):
                raise DatabaseError(f"{blocked} cannot be written")
            if verify or not recovery.is_ready(self.database, file, home):
                self.repair(verify=verify)

    @classmethod
    def existing(cls, home: Home) -> Self | None:
        """None if nothing was ever stored. Read-only if the database cannot be written."""
        if (file := Database(database_url(home)).file) is None:
            return cls(home)
        if not file.exists() and not served_first(home):
            return None
        return cls(home, read_only=unwritable_part(file) is not None)

    def verify(self) -> None:
        """Raises Damaged. It takes a new connection, since cached pages would hide the damage."""
        if self.database.file is not None:
            with closing(Database(sqlite_url(self.database.file))) as database:
                schema.verify(database)

    def repair(self, *, verify: bool = True) -> bool:
        """Open the file anew, and rebuild it if need be, which gives True. Other threads wait."""
        if (file := self.database.file) is None:
            return False
        if not (file == self.home.database or lock_of(file).exists() or recovery.is_empty(file)):
            self.verify()  # a mistyped URL may name anyone's file, which must stay where it is
        file.parent.mkdir(parents=True, exist_ok=True)
        with locked(lock_of(file)), self.database.exclusively():
            if told := recovery.repair(self.database, file, self.home, verify=verify):
                incidents.record(self.home, f"{file} {told}", is_loss=True)
        if told:
            with suppress(OSError):  # the snapshot in place serves the same winners
                self.publisher.publish()
        return told is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()

    def _repaired_copy(self, file: Path) -> Database:
        """A read-only file is migrated or rebuilt in a temporary folder."""
        copy = Path(tempfile.mkdtemp(prefix="tuner-"), file.name)
        database = Database(sqlite_url(copy), read_only=True)
        weakref.finalize(database, shutil.rmtree, copy.parent, ignore_errors=True)
        for part, copied in zip(parts_of(file)[:2], parts_of(copy), strict=False):
            with suppress(FileNotFoundError):
                shutil.copyfile(part, copied)
        writable = Database(sqlite_url(copy))
        database.name = writable.name = str(file)
        try:
            if told := recovery.repair(writable, copy, self.home, verify=False):
                log.warning("%s is read-only, so this holds for a copy: it %s", file, told)
        finally:
            writable.close()
        return database


def lock_of(file: Path) -> Path:
    return Path(f"{file}.lock")


def unwritable_part(file: Path) -> Path | None:
    """A writer needs the folder too, for the log."""
    paths = (file.parent, *parts_of(file))
    # Asked again, since SQLite deletes its log whenever the last connection closes.
    return next((p for p in paths if p.exists() and not os.access(p, os.W_OK) and p.exists()), None)
