"""Opens a home's database, and migrates it to this release's schema or says why it cannot."""

import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from filelock import FileLock
from sqlalchemy import Connection, inspect, text

from tuner.core.errors import BadInput, TunerError, quoted
from tuner.core.home import Home
from tuner.core.resources import shipped
from tuner.db.engine import Damaged, Database, database_url
from tuner.db.publisher import Feed, Publisher
from tuner.db.queue import Queue
from tuner.db.results import Results

log = logging.getLogger(__name__)

_ADVISORY_LOCK = 0x74756E6572  # "tuner"


class Store:
    """With `repair`, a damaged database is set aside and a new one begun."""

    def __init__(self, home: Home, *, repair: bool = False) -> None:
        self.home, self.database = home, Database(database_url(home))
        if repair and (aside := set_aside_if_damaged(self.database)):
            log.error("the database was damaged, and is kept as %s", aside)
        ensure_current(self.database)
        self.queue = Queue(self.database)
        self.results = Results(self.database, self.queue)
        self.feed = Feed(self.database)
        self.publisher = Publisher(self.feed, home)

    @classmethod
    def existing(cls, home: Home) -> Self | None:
        """None if nothing was ever stored. Commands that only read should create nothing."""
        file = Database(database_url(home)).file
        return cls(home) if file is None or file.exists() else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()


def ensure_current(database: Database) -> None:
    if database.file is None:
        _upgrade(database)
        return
    database.file.parent.mkdir(parents=True, exist_ok=True)
    # The first switch to a write-ahead log ignores the busy timeout, so it needs a lock too.
    with _file_lock(database.file):
        _upgrade(database)


def set_aside_if_damaged(database: Database) -> Path | None:
    """The damaged file's new name. It is kept, so that what it holds can be recovered."""
    if database.file is None or not database.file.exists():
        return None
    with _file_lock(database.file):
        if _is_sound(database):
            return None
        aside = Path(f"{database.file}.damaged-{time.time_ns()}")
        # The log is moved first: closing the last connection would delete it.
        for suffix in ("-wal", "-shm", ""):
            if (part := Path(f"{database.file}{suffix}")).exists():
                part.rename(f"{aside}{suffix}")
        database.close()
        return aside


def require_sound(database: Database) -> None:
    """For a SQLite file that a user has named."""
    if not _is_sound(database):
        raise BadInput(f"{database.name} is damaged, or is no SQLite database")
    with database.read() as connection:
        if _revision(connection) is None:
            raise BadInput(f"{database.name} is not a database of tuner's")


def _is_sound(database: Database) -> bool:
    with suppress(Damaged), database.read() as connection:
        return connection.exec_driver_sql("PRAGMA quick_check(1)").scalar() == "ok"
    return False


def _upgrade(database: Database) -> None:
    known = sorted(path.name[:4] for path in (shipped("migrations") / "versions").glob("*.py"))
    with database.read() as connection:
        found = _revision(connection)
    if found == known[-1]:
        return
    if found is not None and found not in known:
        is_ours = len(found) == len(known[-1]) and found.isdecimal()
        cause = (
            "a newer release; upgrade tuner" if is_ours else "a newer release or another program"
        )
        raise TunerError(f"{database.name} has schema {quoted(found)}, from {cause}")
    from alembic import command  # only now: importing it takes as long as SQLAlchemy
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(shipped("migrations")).replace("%", "%%"))
    if database.file is not None:
        database.use_write_ahead_log()
    with database.write() as connection:
        if database.is_shared:
            connection.execute(text(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})"))
        config.attributes["connection"] = connection
        command.upgrade(config, "head")


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    return connection.execute(text("SELECT version_num FROM alembic_version")).scalar()


def _file_lock(file: Path) -> FileLock:
    return FileLock(f"{file}.lock")
