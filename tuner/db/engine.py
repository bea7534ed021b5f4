"""Connections and transactions, on SQLite and on PostgreSQL."""

import json
import os
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sqlalchemy import URL, Connection, Double, Engine, Table, Text, engine, event, exc, func, sql
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.pool import NullPool, QueuePool

from tuner.core.errors import BadInput, TunerError
from tuner.core.home import Home

_BUSY_SECONDS = 30
_OUTAGE_SECONDS, _RECONNECT_SECONDS = 60.0, 0.25
_CONNECTIONS = 3  # for each process; every node's count toward the server's max_connections
_SIGNS_OF_DAMAGE = re.compile("malformed|not a database|unsupported file format|decode to UTF-8")
_SHORT_READ = "SQLITE_IOERR_SHORT_READ"  # a truncated log; other I/O errors may be a full disk's
_BAD_URL = (
    "TUNER_DATABASE_URL must be sqlite:///PATH or postgresql://USER:PASSWORD@HOST/NAME,"
    " with special characters percent-encoded"
)
# The URL may set each of these otherwise. Without them, a host that vanishes hangs its clients.
_POSTGRES_DEFAULTS = {
    "application_name": "tuner",
    "client_encoding": "utf8",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "20000",
}


class DatabaseError(TunerError):
    """The database could not be reached, read or written."""


class Damaged(DatabaseError):
    """The SQLite file is corrupt, or is no longer the one that was opened."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        return f"{self.name} is damaged ({self.cause}); `tuner daemon start` rebuilds it"


def parts_of(file: Path) -> list[Path]:
    """A SQLite database, its write-ahead log and the log's index."""
    return [Path(f"{file}{suffix}") for suffix in ("", "-wal", "-shm")]


def sqlite_url(file: Path) -> URL:
    return URL.create("sqlite", database=str(file.absolute()))


def database_url(home: Home) -> URL:
    """No error quotes the variable: it may hold a password."""
    text = os.environ.get("TUNER_DATABASE_URL", "").strip()
    if not text:
        return sqlite_url(home.database)
    try:
        url = engine.make_url(text)
    except (exc.ArgumentError, ValueError):
        raise BadInput(_BAD_URL) from None
    backend = url.get_backend_name().lower()
    # After a second @, part of a password would pass for the host's or the database's name.
    if backend in ("postgresql", "postgres") and text.count("@") <= 1 and text.isprintable():
        return url.set(drivername="postgresql+psycopg")
    if backend == "sqlite" and url.database and url.database != ":memory:" and not url.host:
        return sqlite_url(Path(url.database))
    raise BadInput(_BAD_URL)


class _OutagePolicy(threading.local):
    goes_on: Callable[[], bool] = staticmethod(lambda: False)


class Database:
    """It creates no SQLite file. `read_only` writes nothing, not even beside the file."""

    def __init__(self, url: URL, *, read_only: bool = False) -> None:
        self._url, self._outage_policy = url, _OutagePolicy()
        self._idle, self._transactions = threading.Condition(), 0
        self._opened: dict[Path, os.stat_result] = {}
        self._read_only = read_only
        self.file = Path(url.database or "") if url.drivername == "sqlite" else None
        if self.file is not None:
            self.name, self._engine = str(self.file), _sqlite_engine(self.file, read_only)
        else:
            self.name = url.set("postgresql", query={}).render_as_string(hide_password=True)
            self._engine = _postgres_engine(url)

    @property
    def is_shared(self) -> bool:
        """Whether other nodes may be working on the same queue."""
        return self.file is None

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """All its queries see the database as it was at the first."""
        with self._transaction("BEGIN", "REPEATABLE READ") as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """SQLite takes its lock at once: a reader that turns writer fails without waiting."""
        with self._transaction("BEGIN IMMEDIATE") as connection:
            yield connection

    @contextmanager
    def waiting_out_outages(self, goes_on: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """This thread's transactions wait for a server that is restarting, while `goes_on`."""
        before, self._outage_policy.goes_on = self._outage_policy.goes_on, goes_on
        try:
            yield
        finally:
            self._outage_policy.goes_on = before

    def insert(self, table: Table) -> Any:
        """An INSERT that can say what to do on conflict."""
        return (postgresql if self.is_shared else sqlite).insert(table)

    def clock(self) -> Any:
        """Seconds since the epoch, in SQL. The nodes' clocks may differ, so it is the server's."""
        if self.is_shared:
            return func.date_part("epoch", func.statement_timestamp(), type_=Double)
        return sql.literal(time.time(), Double)

    def among(self, column: Any, texts: Collection[str]) -> Any:
        """Like IN, without its limit on the number of values."""
        if self.is_shared:
            listed = sql.any_(sql.literal(list(texts), postgresql.ARRAY(Text)))
            return column.bool_op("=")(listed)  # `==` would be negated to `!= ANY`
        values = func.json_each(json.dumps(list(texts))).table_valued("value")
        return column.in_(sql.select(values.c.value))

    def use_write_ahead_log(self) -> None:
        with self._transaction("PRAGMA journal_mode = WAL"):
            return

    def close(self) -> None:
        self._engine.dispose()
        self._opened = {}

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Closes every connection, and keeps other threads from opening one meanwhile."""
        with self._idle:
            self._idle.wait_for(lambda: not self._transactions)
            self.close()
            yield

    def check_files(self) -> None:
        """SQLite goes on writing to a file that has been deleted, and reports success."""
        for path, opened in self._opened.items():
            try:
                now = path.stat()
            except FileNotFoundError:
                raise Damaged(self.name, f"{path.name} has been deleted") from None
            if not os.path.samestat(now, opened):
                raise Damaged(self.name, f"{path.name} has been replaced")
            if now.st_size < opened.st_size and not path.name.endswith("-wal"):
                raise Damaged(self.name, f"{path.name} has been truncated")

    def _note_files(self) -> None:
        """The pool keeps a connection open from now on, so SQLite deletes none of them."""
        if self.file is not None and not self._read_only and not self._opened:
            with suppress(OSError):
                self._opened = {path: path.stat() for path in parts_of(self.file)}

    @contextmanager
    def _transaction(self, sqlite_opening: str, isolation: str = "") -> Iterator[Connection]:
        with self._idle:
            self._transactions += 1
        try:
            self.check_files()
            with self._connect() as connection:
                if self.is_shared and isolation:
                    connection.execution_options(isolation_level=isolation)
                with connection.begin():
                    if not self.is_shared:
                        connection.exec_driver_sql(sqlite_opening)
                    yield connection
                self._note_files()
        except exc.TimeoutError:
            raise DatabaseError(f"database {self.name}: it does not answer") from None
        except (exc.DBAPIError, self._engine.dialect.loaded_dbapi.Error) as error:
            original = getattr(error, "orig", error)
            cause = " ".join(self._without_password(str(original)).split())[:300]
            is_cut_short = getattr(original, "sqlite_errorname", None) == _SHORT_READ
            if self.file is not None and (is_cut_short or _SIGNS_OF_DAMAGE.search(cause)):
                raise Damaged(self.name, cause) from None
            raise DatabaseError(f"database {self.name}: {cause}") from None
        except UnicodeDecodeError:  # SQLite's message quotes a schema that is junk
            if self.file is None:
                raise
            raise Damaged(self.name, "its schema cannot be read") from None
        finally:
            with self._idle:
                self._transactions -= 1
                self._idle.notify_all()

    def _connect(self) -> Connection:
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while True:
            try:
                return self._engine.connect()
            except exc.OperationalError:
                if (
                    not (self.is_shared and self._outage_policy.goes_on())
                    or time.monotonic() > deadline
                ):
                    raise
            except UnicodeError:  # from the look-up of a name that no host can have
                raise BadInput(_BAD_URL) from None
            time.sleep(_RECONNECT_SECONDS)

    def _without_password(self, text: str) -> str:
        given = self._url.normalized_query.get
        for secret in (self._url.password, *given("password", ()), *given("sslpassword", ())):
            if secret:
                text = text.replace(secret, "***").replace(quote(secret, safe=""), "***")
        return text


def connect_read_only(file: Path) -> sqlite3.Connection:
    """Even a reader needs the log's index, which it cannot make in a read-only folder."""
    _, has_log, has_index = (part.exists() for part in parts_of(file))
    how = "immutable=1" if not has_log else "readonly_shm=1" if has_index else "vfs=unix-none"
    connection = _connect_sqlite(file, f"mode=ro&{how}")
    if has_log and not has_index:  # it is then built in memory; without a lock, in that VFS
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    return connection


def _sqlite_engine(file: Path, read_only: bool) -> Engine:
    def connect() -> sqlite3.Connection:
        connection = _connect_sqlite(file, "mode=rw")
        connection.execute("PRAGMA synchronous = NORMAL")
        return connection

    url = sqlite_url(file)
    if read_only:  # no pool, since an immutable connection never sees a later change
        return engine.create_engine(
            url, creator=lambda: connect_read_only(file), poolclass=NullPool
        )
    return engine.create_engine(url, creator=connect, poolclass=QueuePool, max_overflow=-1)


def _connect_sqlite(file: Path, options: str) -> sqlite3.Connection:
    """Transactions are begun by hand."""
    uri = f"{file.absolute().as_uri()}?{options}"
    return sqlite3.connect(
        uri, _BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
    )


def _postgres_engine(url: URL) -> Engine:
    try:
        made = engine.create_engine(
            url.set(query={**_POSTGRES_DEFAULTS, **url.query}), isolation_level="READ COMMITTED",
            pool_size=_CONNECTIONS, max_overflow=0, pool_pre_ping=True,
        )  # fmt: skip
    except ImportError:
        raise TunerError("PostgreSQL needs `pip install 'triton-tuner[postgres]'`") from None
    except (exc.ArgumentError, ValueError):
        raise BadInput(_BAD_URL) from None
    event.listen(made, "connect", _configure_postgres)
    return made


def _configure_postgres(connection: Any, _record: Any) -> None:
    """A node that freezes inside a transaction must not hold up the others for good."""
    connection.execute(
        f"SET lock_timeout = '{2 * _BUSY_SECONDS}s';"
        f" SET idle_in_transaction_session_timeout = '{_BUSY_SECONDS}s'"
    )
    connection.commit()
