"""A process's view of a home: its mode, its snapshot, and the keys that it has asked for.

Nothing here takes a lock, so no launch waits for another thread's file I/O. State is replaced by
single assignments: at worst, two threads do the same work, or a count of uses comes out low.
"""

import math
import os
import sqlite3
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from time import monotonic
from typing import Any, Literal, NamedTuple

from tuner.client.log import warn_once
from tuner.client.reporter import SpoolWriter
from tuner.client.shipped import configs_to_borrow
from tuner.client.snapshot import Snapshot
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
_MAX_SITES = 16384
_MAX_VARIANTS = 64

_Bans = frozenset[Config]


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
        self._chosen: tuple[Snapshot | None, _Bans, Choice | None] = None, frozenset(), None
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
        snapshot, (last_snapshot, last_bans, choice) = self._session.snapshot(), self._chosen
        if choice is None or snapshot is not last_snapshot:
            if (bans := snapshot.bans(self.key)) != last_bans:
                self._reported.clear()
            choice = self._choose(snapshot, bans)
            self._chosen = snapshot, bans, choice
        return choice

    def own_winner(self) -> Config | None:
        """This very shape and target's winner: the current one, or else the newest outdated one."""
        config, source = self.choice()
        if source == "tuned":
            return config
        winners = self._session.snapshot().own_winners(self._tunable, self.key)
        return next((each for each in winners if self._is_allowed(each, self._chosen[1])), None)

    def is_banned(self, config: Config) -> bool:
        """Whether it was revoked for this key, or found to be wrong."""
        return config in self._chosen[1]

    def report(self, uses: int, variant: Variant | None = None) -> None:
        """Count calls without a winner. The spool hears of them whenever their number doubles."""
        if self._session.mode == "off":
            return
        name = digest(self.key, variant and (variant.cache, variant.similar or variant.call))
        self._uses += uses
        reported, when = self._reported.get(name, (0, -_REPEAT_SECONDS))
        if reported and self._uses < 2 * reported and monotonic() < when + _REPEAT_SECONDS:
            return
        if not reported and len(self._reported) >= _MAX_VARIANTS:
            self._reported.clear()
        miss = Miss(self.key, max(self._uses, 1))
        if variant is not None:
            call = None if variant.call is None else dict(variant.call)
            miss = miss._replace(call=call, cache=variant.cache)
        self._reported[name] = miss.uses, monotonic()  # first, so other threads skip a slow write
        if not self._session.spool.write(name, miss):
            self._reported.pop(name, None)

    def _choose(self, snapshot: Snapshot, bans: _Bans) -> Choice:
        def is_allowed(config: Config) -> bool:
            return self._is_allowed(config, bans)

        if (winner := snapshot.winner(self.key)) is not None and is_allowed(winner):
            return Choice(winner, "tuned")
        if self._session.mode != "off":
            for config in filter(is_allowed, configs_to_borrow(snapshot, self._tunable, self.key)):
                return Choice(config, "nearest")
        default = Config(self._tunable.default(self.bucket, self._target))
        if default in bans:
            fallbacks = map(Config, self._tunable.fallbacks(self.bucket, self._target))
            default = next(filter(is_allowed, fallbacks), default)
        return Choice(default, "default")

    def _is_allowed(self, config: Config, bans: _Bans) -> bool:
        return config not in bans and self._tunable.allows(config, self.bucket, self._target)


class Session:
    def __init__(self, home: Home, mode: str, pinned: Path | None = None) -> None:
        self.home, self.mode, self.spool = home, mode, SpoolWriter(home)
        self._pinned = pinned
        self._snapshot = Snapshot()
        self._next_poll = 0.0 if mode != "off" else math.inf
        self._sites: dict[Key, Site] = {}
        self.running: dict[Key, Config] = {}
        self.on_running_change: Callable[[], None] = lambda: None

    def site(self, tunable: Tunable, shape: Shape, target: Target) -> Site:
        return self.site_of(tunable, Key.of(tunable, shape, target), target)

    def site_of(self, tunable: Tunable, key: Key, target: Target) -> Site:
        if (site := self._sites.get(key)) is None:
            if len(self._sites) >= _MAX_SITES:
                self._sites.clear()
            site = self._sites.setdefault(key, Site(self, tunable, key, target))
        return site

    def note_running(self, key: Key, config: Config | None) -> None:
        if config is None:
            self.running.pop(key, None)
        elif key in self.running or len(self.running) < _MAX_SITES:
            self.running[key] = config
        else:
            return
        self.on_running_change()

    def snapshot(self) -> Snapshot:
        if monotonic() >= self._next_poll:
            follows = self.mode == "live" and self._pinned is None
            next_poll = monotonic() + _POINTER_SECONDS if follows else math.inf
            if self._next_poll:  # other threads go on with the snapshot in hand, if there is one
                self._next_poll = next_poll
            self._open_newest()
            self._next_poll = next_poll
        return self._snapshot

    def _open_newest(self) -> None:
        """On any failure, the snapshot in hand stays."""
        try:
            path = self._pinned or newest_snapshot(self.home)
            if path != self._snapshot.path and str(path) != os.devnull:  # which pins the empty one
                self._snapshot = Snapshot(path)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, sqlite3.Error, TunerError) as error:
            warn_once(f"the snapshot in {self.home.root} is unreadable: {summary(error)}", "home")


_sessions: dict[tuple[str | None, ...], Session] = {}  # the current one, by its variables


def mode_from_environment() -> str:
    mode = os.environ.get("TUNER_MODE", "").strip().lower() or "live"
    if mode not in MODES:
        raise BadInput(f"TUNER_MODE must be one of {', '.join(MODES)}, not {quoted(mode)}")
    return mode


def current() -> Session:
    """The session that this process's environment asks for."""
    variables = tuple(map(os.environ.get, ("TUNER_HOME", "TUNER_MODE", "TUNER_SNAPSHOT")))
    if (session := _sessions.get(variables)) is None:
        try:
            mode = mode_from_environment()
        except BadInput as error:
            warn_once(f"{error}; using live")
            mode = "live"
        pinned = Path(variables[2]) if variables[2] else None
        session = _sessions.setdefault(variables, Session(Home.from_environment(), mode, pinned))
        for earlier in _sessions.copy().keys() - {variables}:
            _sessions.pop(earlier, None)
    return session
