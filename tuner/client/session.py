"""A process's view of a home: its mode, its snapshot, and the keys that it has asked for."""

import os
import sqlite3
import threading
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from time import monotonic
from typing import Any, Literal, NamedTuple

from tuner.client.log import warn_once
from tuner.client.shipped import configs_to_borrow
from tuner.client.snapshot import Snapshot
from tuner.client.spool import SpoolWriter
from tuner.core.errors import BadInput, TunerError, quoted, summary
from tuner.core.fields import Shape
from tuner.core.home import Home
from tuner.core.key import Key, digest
from tuner.core.miss import Miss
from tuner.core.snapshot import newest_snapshot
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.core.tunable import Tunable

MODES = ("live", "frozen", "off")
RECHECK_SECONDS = 0.4  # how long a caller may hold on to a choice

_POINTER_SECONDS = 0.2
_REPEAT_SECONDS = 30.0  # a report can be lost with its home, so a lasting miss is repeated
_MOST_SITES = 16384
_MOST_VARIANTS = 64


class Choice(NamedTuple):
    config: Config
    source: Literal["tuned", "nearest", "default"]


class Variant(NamedTuple):
    """How one caller specializes a kernel. Those with equal `similar` are reported as one."""

    call: Mapping[str, Any] | None
    cache: str
    similar: Hashable | None


class Site:
    """One key, as this process knows it."""

    def __init__(self, session: "Session", tunable: Tunable, key: Key, target: Target) -> None:
        self._session, self._tunable, self._target = session, tunable, target
        self.key, self.bucket = key, key.bucket
        self._running: Config | None = None
        self._snapshot: Snapshot | None = None
        self._bans: frozenset[Config] = frozenset()
        self._uses = 0
        self._reported: dict[str, tuple[int, float]] = {}  # by file: uses, and when

    @property
    def running(self) -> Config | None:
        """What this key's calls were last launched with."""
        return self._running

    @running.setter
    def running(self, config: Config | None) -> None:
        if config != self._running:
            self._running = config
            self._session.note_running(self.key, config)

    def choice(self) -> Choice:
        with _lock:
            snapshot = self._session.snapshot()
            if snapshot is not self._snapshot:
                bans = snapshot.bans(self.key)
                if bans != self._bans:
                    self._reported.clear()
                self._bans = bans
                self._choice = self._choose(snapshot)
                self._snapshot = snapshot
            return self._choice

    def is_banned(self, config: Config) -> bool:
        """Whether it was revoked for this key, or found to be wrong."""
        return config in self._bans

    def report(self, uses: int, variant: Variant | None = None) -> None:
        """Count calls without a winner. The spool hears of them whenever their number doubles."""
        if self._session.mode == "off":
            return
        name = digest(self.key, variant and (variant.cache, variant.similar or variant.call))
        with _lock:
            self._uses += uses
            told, when = self._reported.get(name, (0, -_REPEAT_SECONDS))
            if told and self._uses < 2 * told and monotonic() < when + _REPEAT_SECONDS:
                return
            if not told and len(self._reported) >= _MOST_VARIANTS:
                self._reported.clear()
            miss = Miss(self.key, max(self._uses, 1))
            if variant is not None:
                call = None if variant.call is None else dict(variant.call)
                miss = miss._replace(call=call, cache=variant.cache)
            if self._session.spool.write(name, miss):
                self._reported[name] = miss.uses, monotonic()

    def _choose(self, snapshot: Snapshot) -> Choice:
        if (winner := snapshot.winner(self.key)) is not None and self._is_allowed(winner):
            return Choice(winner, "tuned")
        is_off = self._session.mode == "off"
        for config in () if is_off else configs_to_borrow(snapshot, self._tunable, self.key):
            if self._is_allowed(config):
                return Choice(config, "nearest")
        default = Config(self._tunable.default(self.bucket, self._target))
        if self.is_banned(default):
            spare = map(Config, self._tunable.fallbacks(self.bucket, self._target))
            default = next(filter(self._is_allowed, spare), default)
        return Choice(default, "default")

    def _is_allowed(self, config: Config) -> bool:
        allowed = self._tunable.allows(config, self.bucket, self._target)
        return allowed and not self.is_banned(config)


class Session:
    def __init__(self, home: Home, mode: str, pinned: Path | None = None) -> None:
        self.home, self.mode, self.spool = home, mode, SpoolWriter(home)
        self._pinned = pinned
        self._snapshot, self._name = Snapshot(), ""
        self._next_look = 0.0 if mode != "off" else float("inf")
        self._sites: dict[Key, Site] = {}
        self.running: dict[Key, Config] = {}
        self.on_running_change: Callable[[], None] = lambda: None

    def site(self, tunable: Tunable, shape: Shape, target: Target) -> Site:
        return self.site_of(tunable, Key.of(tunable, shape, target), target)

    def site_of(self, tunable: Tunable, key: Key, target: Target) -> Site:
        with _lock:
            if key not in self._sites:
                if len(self._sites) >= _MOST_SITES:
                    self._sites.clear()
                self._sites[key] = Site(self, tunable, key, target)
            return self._sites[key]

    def note_running(self, key: Key, config: Config | None) -> None:
        if config is None:
            self.running.pop(key, None)
        elif key in self.running or len(self.running) < _MOST_SITES:
            self.running[key] = config
        else:
            return
        self.on_running_change()

    def snapshot(self) -> Snapshot:
        if monotonic() >= self._next_look:
            follows = self.mode == "live" and self._pinned is None
            self._next_look = monotonic() + _POINTER_SECONDS if follows else float("inf")
            self._open_newest()
        return self._snapshot

    def _open_newest(self) -> None:
        """On any failure, the snapshot in hand stays."""
        try:
            path = self._pinned or newest_snapshot(self.home)
            if path.name != self._name and str(path) != os.devnull:  # which pins the empty one
                self._snapshot, self._name = Snapshot(path), path.name
        except FileNotFoundError:
            pass
        except (OSError, ValueError, sqlite3.Error, TunerError) as error:
            warn_once(f"the snapshot in {self.home.root} is unreadable: {summary(error)}", "home")


def mode_from_environment() -> str:
    mode = os.environ.get("TUNER_MODE", "").strip().lower() or "live"
    if mode not in MODES:
        raise BadInput(f"TUNER_MODE must be one of {', '.join(MODES)}, not {quoted(mode)}")
    return mode


def current() -> Session:
    """The session that this process's environment asks for."""
    global _current
    asked = tuple(map(os.environ.get, ("TUNER_HOME", "TUNER_MODE", "TUNER_SNAPSHOT")))
    with _lock:
        if _current is None or _current[0] != asked:
            try:
                mode = mode_from_environment()
            except BadInput as error:
                warn_once(f"{error}; using live")
                mode = "live"
            pinned = Path(asked[2]) if asked[2] else None
            _current = asked, Session(Home.from_environment(), mode, pinned)
        return _current[1]


_current: tuple[tuple[str | None, ...], Session] | None = None
_lock = threading.RLock()


def fork_guard() -> AbstractContextManager[Any]:
    """No fork happens while a thread holds this."""
    return _lock


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


# No thread is halfway through a query when the process forks.
os.register_at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_renew_lock,
)
