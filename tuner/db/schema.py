"""Brings a database to this release's schema, or says why it cannot be."""

import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from sqlalchemy import Connection, inspect, text

from tuner.core.errors import BadInput, TunerError, quoted
from tuner.core.resources import shipped
from tuner.db.engine import Damaged, Database

_ADVISORY_LOCK = 0x74756E6572  # "tuner"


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
