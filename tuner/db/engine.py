"""Connections and transactions, on SQLite and on PostgreSQL."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sqlalchemy import URL, Connection, Double, Engine, Table, Text, engine, event, exc, func, sql
from sqlalchemy.dialects import postgresql, sqlite

from tuner.core.errors import BadInput, TunerError
from tuner.core.home import Home

_BUSY_SECONDS = 30
_OUTAGE_SECONDS, _RECONNECT_SECONDS = 60.0, 0.25
_CONNECTIONS = 3  # for each process; every node's count toward the server's max_connections
_SIGNS_OF_DAMAGE = re.compile("malformed|not a database")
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
    """The SQLite file is corrupt."""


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
    def __init__(self, url: URL) -> None:
        self._url, self._outage_policy = url, _OutagePolicy()
        self.file = Path(url.database or "") if url.drivername == "sqlite" else None
        if self.file is not None:
            self.name, self._engine = str(self.file), _sqlite_engine(url)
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

    @contextmanager
    def _transaction(self, sqlite_opening: str, isolation: str = "") -> Iterator[Connection]:
        try:
            with self._connect() as connection:
                if self.is_shared and isolation:
                    connection.execution_options(isolation_level=isolation)
                with connection.begin():
                    if not self.is_shared:
                        connection.exec_driver_sql(sqlite_opening)
                    yield connection
        except exc.TimeoutError:
            raise DatabaseError(f"database {self.name}: it does not answer") from None
        except (exc.DBAPIError, self._engine.dialect.loaded_dbapi.Error) as error:
            told = self._without_password(str(getattr(error, "orig", error)))
            cause = " ".join(told.split())[:300]
            if self.file is not None and _SIGNS_OF_DAMAGE.search(cause):
                raise Damaged(
                    f"{self.name} is damaged ({cause}); `tuner daemon start` sets it aside"
                ) from None
            raise DatabaseError(f"database {self.name}: {cause}") from None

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


def _sqlite_engine(url: URL) -> Engine:
    made = engine.create_engine(url, connect_args={"timeout": _BUSY_SECONDS}, max_overflow=-1)
    event.listen(made, "connect", _configure_sqlite)
    return made


def _configure_sqlite(connection: Any, _record: Any) -> None:
    connection.isolation_level = None  # transactions are begun by hand
    connection.execute("PRAGMA synchronous = NORMAL")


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
