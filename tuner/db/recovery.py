"""Makes a SQLite file usable: creates it, migrates it, or rebuilds it from the home's snapshots."""

import time
from contextlib import suppress
from pathlib import Path

from sqlalchemy import delete, select, tuple_, update

from tuner.core.home import Home
from tuner.db import schema
from tuner.db.engine import Damaged, Database, parts_of
from tuner.db.lineage import is_later, renamed
from tuner.db.publisher import Feed
from tuner.db.queue import Queue
from tuner.db.results import CARRIED
from tuner.db.salvage import Salvage, configs_of, salvage, served_first, stamp_of
from tuner.db.tables import bans, hints, key_of, origin, winners

_MAX_SET_ASIDE = 3
_BEHIND = "has lost changes that a snapshot holds"


def is_ready(database: Database, file: Path, home: Home) -> bool:
    """Whether it can be used as it is. Only its first pages are read."""
    with suppress(Damaged):
        return not is_empty(file) and schema.is_current(database) and not _is_behind(database, home)
    return False


def problem(database: Database, file: Path, home: Home, *, verify: bool) -> str | None:
    """Why it must be rebuilt, as in `<file> <problem>`."""
    if is_empty(file):
        return "is missing or empty" if served_first(home) or _has_log(file) else None
    try:
        if verify or not schema.is_current(database):
            schema.verify(database)
        return _BEHIND if _is_behind(database, home) else None
    except Damaged as error:
        return f"is damaged ({error.cause})"


def repair(database: Database, file: Path, home: Home, *, verify: bool) -> str | None:
    """The caller holds the file's lock. Returns what the user must be told, if it was rebuilt."""
    cause, aside = problem(database, file, home, verify=verify), None
    if is_empty(file) or cause not in (None, _BEHIND):
        aside = _set_aside(database, file)
        file.touch(0o644)
    schema.upgrade(database)
    if cause is None:
        return None
    found = salvage(home, aside)
    restored = _restore(database, found)
    banned = sum(not row["reason"].startswith(CARRIED) for row in found.bans.values())
    notes = [
        f"{cause}, so it was rebuilt: {restored} winners and {banned} bans were restored",
        "trials, starting points and queued misses may be lost",
        *[f"{found.unkeyed} winners have no key or time, and count as outdated"]
        * bool(found.unkeyed),
        *(f"{path} is damaged too, so winners may be lost" for path in found.damaged),
        *[f"the damaged file is kept as {aside}"] * bool(aside),
    ]
    return "; ".join(notes)


def is_empty(file: Path) -> bool:
    try:
        return not file.stat().st_size
    except (FileNotFoundError, NotADirectoryError):
        return True


def _has_log(file: Path) -> bool:
    return not is_empty(parts_of(file)[1])


def _is_behind(database: Database, home: Home) -> bool:
    """Its log was lost, say, or it is a backup. The snapshot is read first: it only ever trails."""
    published = next(filter(None, map(stamp_of, served_first(home)[:1])), None)
    with database.read() as connection:
        if not connection.dialect.has_table(connection, origin.name):
            return bool(published and published[1])
    stamp = Feed(database).stamp()
    return bool(published and (is_later(published, stamp) or (published[1] and not stamp[1])))


def _set_aside(database: Database, file: Path) -> Path | None:
    """The new file gets new inodes, since another process may still be writing to the old ones."""
    aside = Path(f"{file}.damaged-{time.time_ns()}")
    is_kept = not is_empty(file) or _has_log(file)
    # The log is moved first: closing the last connection would delete it.
    for part, moved in zip(parts_of(file)[::-1], parts_of(aside)[::-1], strict=True):
        with suppress(FileNotFoundError):
            if is_kept and not part.name.endswith("-shm"):
                part.rename(moved)
            else:
                part.unlink()
    database.close()
    for old in sorted(file.parent.glob(f"{file.name}.damaged-*[0-9]"))[:-_MAX_SET_ASIDE]:
        for part in parts_of(old):
            with suppress(OSError):
                part.unlink()
    return aside if aside.exists() else None


def _restore(database: Database, found: Salvage) -> int:
    """In one transaction. Under a new name, the next snapshot is written afresh."""
    queue = Queue(database)
    with database.write() as connection:
        own = connection.execute(select(origin)).one()
        name, revision = renamed(*found.names, own.database), max(found.revision, own.revision) + 1
        connection.execute(update(origin).values(database=name, revision=revision))
        upsert = database.insert(winners)
        replacing = upsert.on_conflict_do_update(
            index_elements=["id"],
            set_=dict(upsert.excluded),
            where=tuple_(winners.c.config, winners.c.tuned_at)
            != tuple_(upsert.excluded.config, upsert.excluded.tuned_at),
        )
        for statement, rows in (
            (replacing, found.winners.values()),
            (database.insert(bans).on_conflict_do_nothing(), found.bans.values()),
        ):
            if rows:
                connection.execute(statement, [row | {"revision": revision} for row in rows])
        if found.hints:
            connection.execute(database.insert(hints).on_conflict_do_nothing(), found.hints)
        for key in found.open_jobs:
            queue.reopen(connection, key, anew=False)
        restored = set(found.winners)
        # A backup may hold a ban that was lifted since.
        banned = set(map(tuple, connection.execute(select(bans.c.id, bans.c.config))))
        with_bans = select(winners).where(winners.c.id.in_(select(bans.c.id)))
        for row in connection.execute(with_bans).all():
            if any((row.id, config) in banned for config in configs_of(row._asdict())):
                connection.execute(delete(winners).where(winners.c.id == row.id))
                queue.reopen(connection, key_of(row), anew=True)
                restored.discard(row.id)
        return len(restored)
