"""Reads what is left in a home's snapshots and in a damaged database. Any value may be junk."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from sqlalchemy import Table

from tuner.core import registry
from tuner.core.build import triton_build
from tuner.core.errors import TunerError
from tuner.core.home import Home
from tuner.core.key import Key, source_digest
from tuner.core.miss import Miss
from tuner.core.server_records import servers_in
from tuner.core.snapshot import (
    SNAPSHOT_FORMAT,
    Place,
    key_id,
    matches_checksum,
    newest_snapshot,
    snapshots_in,
)
from tuner.core.space import Config, read_overrides
from tuner.db.engine import connect_read_only
from tuner.db.lineage import Stamp
from tuner.db.tables import bans, hints, winners

Row = dict[str, Any]

_UNKNOWN = "unknown"
_UNREADABLE = (sqlite3.Error, OSError, ValueError, MemoryError)
_JUNK = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
# For what the first layout of a snapshot lacks. The time is the least that an export may hold.
_DEFAULTS = {
    "time_us": 1e-6, "error": 0.0, "tuned_at": 0.0, "revision": 0,
    "reason": "it was recovered from a snapshot that held no time or reason",
}  # fmt: skip


@dataclass
class Salvage:
    """Rows for the database's tables."""

    winners: dict[str, Row] = field(default_factory=dict)
    bans: dict[tuple[str, str], Row] = field(default_factory=dict)
    hints: list[Row] = field(default_factory=list)
    open_jobs: list[Key] = field(default_factory=list)
    revision: int = 0
    names: list[str] = field(default_factory=list)  # of the snapshots' databases
    unkeyed: int = 0  # winners whose source and build are not known
    damaged: list[Path] = field(default_factory=list)  # snapshots


def readable_rows(file: Path, table: str) -> Iterator[Row]:
    """Up to the first page that is damaged."""
    with suppress(*_UNREADABLE):
        if not file.is_file():
            return
        with closing(connect_read_only(file)) as connection:
            connection.text_factory = lambda text: text.decode(errors="replace")
            connection.execute("PRAGMA writable_schema = ON")  # or a truncated file is refused
            cursor = connection.execute(f"SELECT * FROM {table}")
            names = [column[0] for column in cursor.description]
            yield from (dict(zip(names, row, strict=True)) for row in cursor)


def stamp_of(snapshot: Path) -> Stamp | None:
    for row in (row for table in ("stamp", "origin") for row in readable_rows(snapshot, table)):
        if type(row.get("database")) is str and type(row.get("revision")) is int:
            return row["database"], row["revision"]
    return None


def is_intact(snapshot: Path) -> bool:
    if (matches := matches_checksum(snapshot)) is not None:
        return matches
    with suppress(*_UNREADABLE), closing(connect_read_only(snapshot)) as connection:
        pragmas = ("user_version", "integrity_check(1)")
        found = [connection.execute(f"PRAGMA {pragma}").fetchone()[0] for pragma in pragmas]
        return found == [SNAPSHOT_FORMAT, "ok"]
    return False


def served_first(home: Home) -> list[Path]:
    """The snapshot that the pointer names, and then the others, newest first."""
    paths = snapshots_in(home.snapshots)
    with suppress(OSError, ValueError):
        return list(dict.fromkeys([newest_snapshot(home), *paths]))
    return paths


def salvage(home: Home, database: Path | None) -> Salvage:
    """The snapshots down to the newest that is intact, and then what only `database` has."""
    found = Salvage()
    stored = _sound_winners(readable_rows(database, "winners")) if database else {}
    if database:
        _add_bans(found, database)
        found.hints = _checked(hints, readable_rows(database, "hints"))
        jobs = readable_rows(database, "jobs")
        open_jobs = (row for row in jobs if row.get("state") in ("queued", "running"))
        found.open_jobs = list(filter(None, map(_verified_key, open_jobs)))
    keys = _KeyFinder(home, [*map(_key_of, stored.values()), *found.open_jobs])
    for snapshot in served_first(home):
        _add_bans(found, snapshot)
        details = {row.get("id"): row for row in readable_rows(snapshot, "details")}
        rows = (
            keys.complete({**_same_winner(stored, row), **row, **details.get(row.get("id"), {})})
            for row in readable_rows(snapshot, "winners")
        )
        found.winners = _checked_winners(rows) | found.winners
        if stamp := stamp_of(snapshot):
            found.names.insert(0, stamp[0])  # an intact one's first
        if is_intact(snapshot):
            found.revision = stamp[1] if stamp else 0
            break
        found.damaged.append(snapshot)
    # A damaged snapshot's rows may be wrong, and the database's may not have been published.
    newer = {
        name: row
        for name, row in stored.items()
        if found.damaged or row["revision"] > found.revision
    }
    found.winners = stored | found.winners | newer
    found.unkeyed = sum(row["build"] == _UNKNOWN for row in found.winners.values())
    return found


def configs_of(winner: Row) -> list[str]:
    """Raises ValueError or TypeError if one is junk."""
    overrides = read_overrides(json.loads(winner["overrides"] or "[]"))
    return [
        Config({**json.loads(winner["config"])}).text,
        *(each.config.text for each in overrides),
    ]


class _KeyFinder:
    """A snapshot of the first layout has only the digest of a winner's kernel, source and build.

    Those that the home mentions are tried. Failing that, the row keeps its id and its place, so
    every application finds it as it did before.
    """

    def __init__(self, home: Home, known: list[Key]) -> None:
        self._home, self._known = home, known

    def complete(self, row: Row) -> Row:
        if "kernel" in row:
            return row
        with suppress(*_JUNK):
            blank = Key(row["target"], _UNKNOWN, row["shape"], f"{_UNKNOWN}-{row['id']}", _UNKNOWN)
            named = (blank._replace(kernel=kernel) for kernel in self._versions)
            key = next((each for each in named if Place.of(each, ()).kind == row["kind"]), blank)
            sources = {row.get("source", ""), *self._versions.get(key.kernel, ())}
            guesses = product(sources, {row.get("build", ""), *self._builds})
            keys = (key._replace(source=source, build=build) for source, build in guesses)
            return row | next((each for each in keys if key_id(each) == row["id"]), key)._asdict()
        return row

    @cached_property
    def _mentioned(self) -> list[Key]:
        keys = [*self._known, *(key for each in servers_in(self._home) for key in each.configs)]
        for pattern in ("spool/*.json", "pending/*/*.json", "recordings/*/miss.json"):
            for path in self._home.root.glob(pattern):
                with suppress(OSError, TunerError):
                    keys.append(Miss.read(path).key)
        return keys

    @cached_property
    def _builds(self) -> set[str]:
        # The first release's builds were only a name and a version.
        ours = triton_build()
        return {ours, ours.partition(" ")[0], *(key.build for key in self._mentioned)}

    @cached_property
    def _versions(self) -> dict[str, set[str]]:
        """Sources, by kernel."""
        found: dict[str, set[str]] = {name: set() for name in registry.names()}
        for name, sources in found.items():
            with suppress(OSError, TunerError):
                sources.add(source_digest(registry.find(name)))
        for key in self._mentioned:
            found.setdefault(key.kernel, set()).add(key.source)
        for path in self._home.root.glob("autotuned/*/*.json"):
            with suppress(OSError, *_JUNK):
                if path.is_file():
                    found.setdefault(json.loads(path.read_bytes())["name"], set()).add(path.stem)
        return found


def _same_winner(stored: dict[str, Row], row: Row) -> Row:
    same = stored.get(row.get("id", ""), {})
    return same if same.get("config") == row.get("config") else {}


def _add_bans(found: Salvage, file: Path) -> None:
    # `revoke --undo` lifts a ban of unknown cause only with `--all`.
    defaults = {"reason": "recovered from a snapshot", "revision": 0}
    for row in _checked(bans, (defaults | row for row in readable_rows(file, "bans"))):
        found.bans.setdefault((row["id"], row["config"]), row)


def _sound_winners(rows: Iterable[Row]) -> dict[str, Row]:
    return {name: row for name, row in _checked_winners(rows).items() if _verified_key(row)}


def _checked_winners(rows: Iterable[Row]) -> dict[str, Row]:
    found = {}
    for row in _checked(winners, (_DEFAULTS | row for row in rows)):
        with suppress(*_JUNK):
            if configs_of(row) and isinstance(json.loads(row["shape"]), dict):
                found[row["id"]] = row
    return found


def _checked(table: Table, rows: Iterable[Row]) -> list[Row]:
    """Those with a config, and with a value of the right type in each of the table's columns."""
    types = {
        column.name: (getattr(column.type, "impl", column.type).python_type,)
        + (type(None),) * bool(column.nullable)
        for column in table.columns
    }
    found = []
    for row in rows:
        with suppress(*_JUNK):
            is_typed = all(type(row.get(name)) in allowed for name, allowed in types.items())
            if is_typed and isinstance(json.loads(row["config"]), dict):
                found.append({name: row.get(name) for name in types})
    return found


def _key_of(row: Row) -> Key:
    return Key(*(str(row.get(name)) for name in Key._fields))


def _verified_key(row: Row) -> Key | None:
    return key if key_id(key := _key_of(row)) == row.get("id") else None
