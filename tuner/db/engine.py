"""Connections and transactions, on SQLite and on PostgreSQL."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sqlalchemy import URL, Connection, Table, create_engine, event, make_url
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError

from tuner.core.errors import BadInput, TunerError
from tuner.core.home import Home

_BUSY_SECONDS = 30
_SIGNS_OF_DAMAGE = re.compile("malformed|not a database")


class DatabaseError(TunerError):
    """The database could not be reached, read or written."""


class Damaged(DatabaseError):
    """The SQLite file is corrupt."""


def database_url(home: Home) -> URL:
    """No error quotes the variable: it may hold a password."""
    text = os.environ.get("TUNER_DATABASE_URL", "").strip()
    if not text:
        return URL.create("sqlite", database=str(home.database))
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        url = URL.create("unreadable")
    if url.get_backend_name() in ("postgresql", "postgres") and "@" not in (url.host or ""):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return URL.create("sqlite", database=str(Path(url.database or "").absolute()))
    raise BadInput(
        "TUNER_DATABASE_URL must be sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME,"
        " with special characters percent-encoded"
    )


class Database:
    def __init__(self, url: URL) -> None:
        self._url = url
        self.file = Path(url.database or "") if url.drivername == "sqlite" else None
        self.name = str(self.file or url.set(query={}).render_as_string(hide_password=True))
        if self.file is not None:
            self._engine = create_engine(
                url, connect_args={"timeout": _BUSY_SECONDS}, max_overflow=-1
            )
            event.listen(self._engine, "connect", _configure_sqlite)
            return
        limits = {"connect_timeout": 5, "tcp_user_timeout": 20_000}
        try:
            self._engine = create_engine(url, pool_pre_ping=True, connect_args=limits)
        except ImportError:
            raise TunerError("PostgreSQL needs `pip install 'triton-tuner[postgres]'`") from None

    @property
    def is_shared(self) -> bool:
        """Whether other nodes may be working on the same queue."""
        return self.file is None

    @contextmanager
    def read(self) -> Iterator[Connection]:
        with self._transaction("BEGIN") as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """SQLite takes its lock at once: a reader that turns writer fails without waiting."""
        with self._transaction("BEGIN IMMEDIATE") as connection:
            yield connection

    def insert(self, table: Table) -> Any:
        """An INSERT that can say what to do on conflict."""
        return (postgresql if self.is_shared else sqlite).insert(table)

    def use_write_ahead_log(self) -> None:
        with self._transaction("PRAGMA journal_mode = WAL"):
            return

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _transaction(self, sqlite_opening: str) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                if self.file is not None:
                    connection.exec_driver_sql(sqlite_opening)
                yield connection
        except DBAPIError as error:
            cause = self._without_password(" ".join(str(error.orig).split()))[:300]
            if self.file is not None and _SIGNS_OF_DAMAGE.search(cause):
                raise Damaged(
                    f"{self.name} is damaged ({cause}); `tuner daemon start` sets it aside"
                ) from None
            raise DatabaseError(f"database {self.name}: {cause}") from None

    def _without_password(self, text: str) -> str:
        for password in (self._url.password, *self._url.normalized_query.get("password", ())):
            if password:
                text = text.replace(password, "***").replace(quote(password), "***")
        return text


def _configure_sqlite(connection: Any, _record: Any) -> None:
    connection.isolation_level = None  # transactions are begun by hand
    connection.execute("PRAGMA synchronous = NORMAL")
