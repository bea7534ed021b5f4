"""Reads one snapshot. Nothing is loaded ahead, so its size does not matter."""

import sqlite3
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from tuner.client.fork import fork_guard
from tuner.client.log import warn_once
from tuner.client.neighbours import (
    EPSILON,
    ROWS_EACH_WAY,
    Row,
    WinnerIndex,
    parsed,
    parsed_overrides,
)
from tuner.core.errors import TunerError, summary
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.snapshot import (
    ADDED_COLUMNS,
    POINTER,
    SNAPSHOT_FORMAT,
    Place,
    key_id,
    newest_snapshot,
    snapshots_in,
)
from tuner.core.space import Config, Overrides

# It takes a Place, and gives Rows.
_NEIGHBOURS = " UNION ALL ".join(
    f"SELECT * FROM (SELECT target, shape, layer, size FROM winners WHERE {group} = ?{position}"
    f" AND size {side} ?4 ORDER BY size {order} LIMIT {ROWS_EACH_WAY})"
    for position, group in enumerate(Place._fields[:3], 1)
    for side, order in ((">=", "ASC"), ("<", "DESC"))
)
# It takes a Row.
_HISTORY = f"""SELECT config, {{}} FROM winners WHERE target = ?1 AND shape = ?2
    AND layer = ?3 AND size BETWEEN ?4 - {EPSILON} AND ?4 + {EPSILON}"""


class Snapshot(WinnerIndex):
    """With no path, the empty snapshot. One that turns out to be damaged reads as empty too.

    The file is immutable, so SQLite takes no locks and keeps no file position: a connection stays
    good after a fork, and after the file has been pruned. Threads that read at the same time each
    take a connection of their own, so that none waits for another's read.
    """

    def __init__(self, path: Path | None = None) -> None:
        super().__init__()
        self.path = path
        self._idle: SimpleQueue[sqlite3.Connection] = SimpleQueue()
        self._history_query, self._has_overrides = "", False
        self._has_bans: bool | None = None
        if path is None:
            return
        if not path.is_file():  # opening a pipe would block
            raise TunerError("there is no such file")
        self._uri = f"{path.absolute().as_uri()}?immutable=1&mode=ro"
        with fork_guard():  # SQLite has process-wide mutexes
            connection = self._connect()
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            columns = {row[1] for row in connection.execute("PRAGMA table_info(winners)")}
        if version != SNAPSHOT_FORMAT:
            raise TunerError(f"its format is {version}, and this release reads {SNAPSHOT_FORMAT}")
        added = (name if name in columns else "''" for name in ADDED_COLUMNS)
        self._history_query = _HISTORY.format(", ".join(added))
        self._has_overrides = "overrides" in columns
        self._idle.put(connection)

    @property
    def is_empty(self) -> bool:
        return self.path is None

    def winner(self, key: Key) -> Config | None:
        return None if self.is_empty else next(iter(self._configs("winners", key)), None)

    def overrides(self, key: Key) -> Overrides:
        query = "SELECT overrides FROM winners WHERE id = ?"
        rows = self._rows(query, (key_id(key),)) if self._has_overrides else []
        return parsed_overrides(rows[0][0]) if rows else ()

    def bans(self, key: Key, *, unchecked: bool = False) -> frozenset[Config]:
        """What is served `unchecked`, without a winner, obeys its shape's earlier bans too."""
        if self._has_bans is None:  # without any, a miss is spared a query
            self._has_bans = bool(self._rows("SELECT id FROM bans LIMIT 1", ()))
        if not self._has_bans:
            return frozenset()
        return frozenset(self._configs("bans", key, *[key.unversioned] * unchecked))

    def rows_near(self, place: Place) -> list[Row]:
        return self._rows(_NEIGHBOURS, place)

    def winners_at(self, row: Row) -> list[Any]:
        return self._rows(self._history_query, row)

    def _configs(self, table: str, *keys: Key) -> list[Config]:
        query = " UNION ALL ".join([f"SELECT config FROM {table} WHERE id = ?"] * len(keys))
        rows = self._rows(query, [*map(key_id, keys)])
        configs = [config for (text,) in rows if (config := parsed(text)) is not None]
        if len(configs) < len(rows):
            warn_once(f"{self.path} is damaged: a config in it cannot be read", "home")
        return configs

    def _rows(self, query: str, parameters: Any) -> list[Any]:
        if self.path is None:
            return []
        with fork_guard():
            connection = self._take_connection()
            try:
                return connection.execute(query, parameters).fetchall()
            except (sqlite3.Error, ValueError, MemoryError) as error:  # a length may be junk
                warn_once(f"{self.path} is damaged, so defaults are used: {summary(error)}", "home")
                return []
            finally:
                self._idle.put(connection)

    def _take_connection(self) -> sqlite3.Connection:
        try:
            return self._idle.get_nowait()
        except Empty:
            try:
                return self._connect()
            except sqlite3.Error:  # it has been pruned, so the open connections are all there are
                return self._idle.get()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._uri, uri=True, check_same_thread=False)


def served_snapshot(home: Home) -> Path | None:
    """Without a pointer that can be read, the newest file stands in: each is whole once named."""
    try:
        return newest_snapshot(home)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except (OSError, ValueError) as error:
        warn_once(f"{home.snapshots / POINTER} is unreadable: {summary(error)}", "home")
    return next(iter(snapshots_in(home.snapshots)), None)
