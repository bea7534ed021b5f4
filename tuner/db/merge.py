"""Merges a SQLite database into PostgreSQL, in one transaction.

Nothing that the fleet has is lost, so the homes of many nodes can be merged one after another,
and merging one twice changes nothing.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, Table, func, select, text

from tuner.core.errors import BadInput
from tuner.db import schema
from tuner.db.engine import Database, sqlite_url
from tuner.db.locks import locked
from tuner.db.results import next_revision
from tuner.db.store import Store, lock_of
from tuner.db.tables import key_of, metadata, origin

_TABLES = [table for table in metadata.tables.values() if table is not origin]


class Tally(NamedTuple):
    table: str
    rows: int
    copied: int  # for the others, the fleet had its own


def merge(file: Path, store: Store) -> list[Tally]:
    """The file stays where it is. Rows are staged first, so that the queue is locked briefly."""
    source = _opened(file)
    try:
        with source.read() as theirs, store.database.write() as ours:
            rows = {table.name: _stage(table, theirs, ours) for table in _TABLES}
            copied = _merge_staged(ours, store)
    finally:
        source.close()
    return [Tally(name, count, copied[name]) for name, count in rows.items()]


def _opened(file: Path) -> Database:
    if not file.is_file():
        raise BadInput(f"there is no database at {file}")
    source = Database(sqlite_url(file))
    schema.require_sound(source)
    with locked(lock_of(file)):
        schema.upgrade(source)
    return source


def _stage(table: Table, theirs: Connection, ours: Connection) -> int:
    """Copies it into the temporary table `new_<name>`."""
    staged, columns = f"new_{table.name}", _listed(table.columns.keys())
    ours.execute(text(f"CREATE TEMP TABLE {staged} (LIKE {table.name}) ON COMMIT DROP"))
    with ours.connection.cursor().copy(f"COPY {staged} ({columns}) FROM STDIN") as copy:
        for row in theirs.execute(select(table)):
            copy.write_row(row)
    ours.execute(text(f"ANALYZE {staged}"))
    return theirs.execute(select(func.count()).select_from(table)).scalar_one()


def _merge_staged(ours: Connection, store: Store) -> dict[str, int]:
    def copy(table: str, rest: str = "", **replaced: str) -> int:
        names = [each.name for each in metadata.tables[table].columns if each.name != "number"]
        values = ", ".join(replaced.get(name, f'new."{name}"') for name in names)
        query = f"INSERT INTO {table} ({_listed(names)}) SELECT {values} FROM new_{table} new"
        options = {"preserve_rowcount": True}
        return ours.execute(text(f"{query} {rest}"), execution_options=options).rowcount

    ours.execute(text("LOCK TABLE jobs IN EXCLUSIVE MODE"))
    revision = str(next_revision(ours))
    copied = {
        "hints": copy("hints", "ON CONFLICT DO NOTHING"),
        "bans": copy("bans", "ON CONFLICT DO NOTHING", revision=revision),
    }
    # A ban from either side holds for both.
    banned = "USING bans WHERE (it.id, it.config) = (bans.id, bans.config) RETURNING it.*"
    withdrawn = ours.execute(text(f"DELETE FROM winners it {banned}")).all()
    refused = ours.execute(text(f"DELETE FROM new_winners it {banned}")).all()
    ours.execute(text("DELETE FROM new_winners new USING winners WHERE new.id = winners.id"))

    ours.execute(text(_ADOPTED))
    adopted, later = "JOIN adopted USING (id)", "new.round + adopted.rounds"
    copied["trials"] = copy("trials", f"{adopted} ORDER BY new.number", round=later)
    ours.execute(text(f"DELETE FROM jobs WHERE id IN (SELECT id FROM new_jobs {adopted})"))
    state = "CASE new.state WHEN 'running' THEN 'queued' ELSE new.state END"
    copied["jobs"] = copy("jobs", adopted, round=later, state=state, lease="NULL")
    ours.execute(text(_ANSWERED))
    copied["winners"] = copy("winners", revision=revision)

    for row in [*withdrawn, *refused]:
        if ours.scalar(text("SELECT 1 FROM winners WHERE id = :id"), {"id": row.id}) is None:
            store.queue.reopen(ours, key_of(row), anew=True)
    return copied


# The keys whose job and trials come along: those that the fleet has never heard of, and those
# whose winner comes along. Their rounds follow the fleet's own.
_ADOPTED = """
CREATE TEMP TABLE adopted ON COMMIT DROP AS
SELECT id, coalesce(jobs.round, 0) AS rounds
FROM (SELECT id FROM new_jobs UNION SELECT id FROM new_trials) offered LEFT JOIN jobs USING (id)
WHERE CASE
    WHEN EXISTS (SELECT FROM new_winners WHERE id = offered.id)
    THEN jobs.state IS DISTINCT FROM 'running'
    ELSE jobs.id IS NULL
        AND NOT EXISTS (SELECT FROM winners WHERE id = offered.id)
        AND (EXISTS (SELECT FROM new_jobs WHERE id = offered.id)
            OR NOT EXISTS (SELECT FROM trials WHERE id = offered.id))
END;
ANALYZE adopted
"""
# An imported winner has no job of its own to take the place of the fleet's.
_ANSWERED = """
UPDATE jobs SET state = 'done', reason = NULL FROM new_winners new
WHERE jobs.id = new.id AND jobs.state <> 'running'
    AND NOT EXISTS (SELECT FROM new_jobs WHERE id = new.id)
"""


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)
