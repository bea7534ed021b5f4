"""Migrates a database to this release's schema, and checks a SQLite file for damage."""

from collections import deque

from sqlalchemy import Connection, inspect, text

from tuner.core.errors import BadInput, TunerError, quoted
from tuner.core.resources import shipped
from tuner.db.engine import Damaged, Database
from tuner.db.queue import State
from tuner.db.tables import metadata

_ADVISORY_LOCK = 0x74756E6572  # "tuner"
# SQLite checks its own structure, but not what is stored in it.
_JUNK = {
    "winners": "NOT (json_valid(config) & json_valid(shape) & json_valid(ifnull(overrides, 0)))",
    "jobs": f"state NOT IN {tuple(map(str, State))} OR NOT json_valid(ifnull(sizes, 0))",
    **dict.fromkeys(("bans", "hints", "trials"), "NOT json_valid(config)"),
}


def is_current(database: Database) -> bool:
    """Raises TunerError if the schema is not one that this release can migrate."""
    known = sorted(path.name[:4] for path in (shipped("migrations") / "versions").glob("*.py"))
    with database.read() as connection:
        found = _revision(connection)
    if found is not None and found not in known:
        is_ours = len(found) == len(known[-1]) and found.isdecimal()
        cause = (
            "a newer release; upgrade tuner" if is_ours else "a newer release or another program"
        )
        raise TunerError(f"{database.name} has schema {quoted(found)}, from {cause}")
    return found == known[-1]


def upgrade(database: Database) -> None:
    """For SQLite, under its lock: the switch to a write-ahead log ignores the busy timeout."""
    if is_current(database):
        return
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


def verify(database: Database) -> None:
    """Reads every page of a SQLite file, and raises Damaged."""
    with database.read() as connection:
        if (found := connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar()) != "ok":
            raise Damaged(database.name, " ".join(str(found).split())[-100:])
    if not is_current(database):
        return
    with database.read() as connection:
        for name, table in metadata.tables.items():
            columns = connection.exec_driver_sql(f"PRAGMA table_info({name})")
            if not {row[1] for row in columns} >= set(table.columns.keys()):
                raise Damaged(database.name, f"its table {name} is not whole")
            deque(connection.exec_driver_sql(f"SELECT * FROM {name}"), 0)  # decodes all its text
        for name, is_junk in _JUNK.items():
            if connection.exec_driver_sql(f"SELECT 1 FROM {name} WHERE {is_junk} LIMIT 1").first():
                raise Damaged(database.name, f"its table {name} holds junk")


def require_sound(database: Database) -> None:
    """For a SQLite file that a user has named."""
    try:
        verify(database)
    except Damaged:
        raise BadInput(f"{database.name} is damaged, or is no SQLite database") from None
    with database.read() as connection:
        if _revision(connection) is None:
            raise BadInput(f"{database.name} is not a database of tuner's")


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    found = connection.execute(text("SELECT version_num FROM alembic_version")).scalar()
    return None if found is None else str(found)
