"""The schema as it stands. Every change needs a revision in migrations/versions.

A row's `id` is the digest of its key. Times are seconds since the epoch.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from sqlalchemy import Column, Connection, Index, MetaData, Table, text
from sqlalchemy.types import BigInteger, Double, Integer, Text, TypeDecorator

from tuner.core.key import Key
from tuner.core.snapshot import key_id

_KEYS_PER_QUERY = 500

metadata = MetaData()


class Prose(TypeDecorator[str]):
    """Text that may quote anything. PostgreSQL refuses NUL, and both refuse stray surrogates."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        return value and value.replace("\0", "\\x00").encode(errors="backslashreplace").decode()


def _required(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, nullable=False)


def _keyed(table: str, *columns: Any) -> Table:
    key = (_required(name, Text) for name in Key._fields)
    return Table(table, metadata, Column("id", Text, primary_key=True), *key, *columns)


def key_of(row: Any) -> Key:
    return Key(row.target, row.kernel, row.shape, row.source, row.build)


def rows_of(connection: Connection, table: Table, keys: Iterable[Key]) -> Iterator[Any]:
    ids = map(key_id, keys)
    while some := list(islice(ids, _KEYS_PER_QUERY)):
        yield from connection.execute(table.select().where(table.c.id.in_(some)))


# One row. `revision` counts the changes to winners and bans, so snapshots can catch up.
# `database` is its name (see lineage.py). A snapshot is built only on one with the same.
origin = Table(
    "origin",
    metadata,
    Column("database", Text, primary_key=True),
    _required("revision", BigInteger),
)

jobs = _keyed(
    "jobs",
    _required("state", Text),
    _required("priority", Integer),
    _required("uses", BigInteger),
    _required("round", Integer),  # grows each time the key is tuned anew
    _required("attempts", Integer),
    _required("not_before", Double),
    Column("lease", Text),
    Column("lease_until", Double),
    Column("reason", Prose),
    _required("queued_at", Double),
    _required("changed_at", Double),
    Column("sizes", Text),  # a JSON list: those within the bucket that applications use most
)
Index("jobs_by_state", jobs.c.state, jobs.c.changed_at)

# Spelled out, since a planner cannot match a parameter with an index's condition.
IS_QUEUED = text("state = 'queued'")
Index(
    "jobs_in_order",
    jobs.c.target,
    jobs.c.build,
    jobs.c.priority.desc(),
    jobs.c.uses.desc(),
    jobs.c.queued_at,
    postgresql_where=IS_QUEUED,
    sqlite_where=IS_QUEUED,
)

winners = _keyed(
    "winners",
    _required("config", Text),
    _required("time_us", Double),
    Column("default_us", Double),
    _required("error", Double),
    _required("reason", Prose),
    _required("tuned_at", Double),
    _required("revision", BigInteger),
    # Its Place: a snapshot can then be written by a node that lacks the kernel.
    _required("layer", BigInteger),
    _required("batch", BigInteger),
    _required("kind", BigInteger),
    _required("size", Double),
    Column("stock_us", Double),
    Column("overrides", Text),  # a JSON list of [first, last, config]
    Index("winners_by_revision", "revision"),
    Index("winners_by_layer", "layer", "size"),
    Index("winners_by_batch", "batch", "size"),
    Index("winners_by_kind", "kind", "size"),
)

trials = Table(
    "trials",
    metadata,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    _required("id", Text),
    _required("round", Integer),
    _required("phase", Text),
    _required("config", Text),
    _required("outcome", Text),
    Column("time_us", Double),
    Column("error", Double),
    _required("detail", Prose),
    _required("card", Text),  # times from different cards are never compared
    _required("at", Double),
    Index("trials_by_key", "id", "round"),
)

# Configs from elsewhere that a search should try early. `family` is a digest of the architecture,
# the kernel and the bucket, so a hint outlives upgrades and serves cards of any size.
hints = Table(
    "hints",
    metadata,
    Column("family", Text, primary_key=True),
    Column("config", Text, primary_key=True),
    _required("origin", Prose),
)

bans = Table(
    "bans",
    metadata,
    Column("id", Text, primary_key=True),
    Column("config", Text, primary_key=True),
    _required("reason", Prose),
    _required("revision", BigInteger),
    Index("bans_by_revision", "revision"),
)
