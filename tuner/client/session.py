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
from tuner.client.shipped import candidates, stock_config
from tuner.client.snapshot import Snapshot, served_snapshot
from tuner.core.errors import BadInput, TunerError, quoted, summary
from tuner.core.fields import Shape
from tuner.core.home import Home
from tuner.core.key import Key, digest
from tuner.core.miss import MAX_REPORTED_SIZES, Miss
from tuner.core.space import Config, Overrides, config_at
from tuner.core.target import Target
from tuner.core.tunable import Tunable

MODES = ("live", "frozen", "off")
RECHECK_SECONDS = 0.4  # how long a caller may hold on to a choice

_POINTER_SECONDS = 0.2
_REPEAT_SECONDS = 30.0  # a report can be lost with its home, so a lasting miss is repeated
_MAX_SITES = 16384
_MAX_VARIANTS = _MAX_SIZES = 64

_Bans = frozenset[Config]


class Choice(NamedTuple):
    config: Config
    source: Literal["tuned", "nearest", "default"]


class Variant(NamedTuple):
    """How one caller specializes a kernel. Those with equal `similar` are reported as one."""

    call: Mapping[str, Any] | None
    cache: str
    similar: Hashable | None


class _Chosen(NamedTuple):
    snapshot: Snapshot | None
    bans: _Bans
    choice: Choice
    overrides: Overrides

    def serves(self, config: Config) -> bool:
        return config == self.choice.config or any(config == o.config for o in self.overrides)


_NOTHING_CHOSEN = _Chosen(None, frozenset(), Choice(Config(), "default"), ())


class Site:
    """One key, as this process knows it."""

    def __init__(self, session: "Session", tunable: Tunable, key: Key, target: Target) -> None:
        self._session, self._tunable, self._target = session, tunable, target
        self.key, self.bucket = key, key.bucket
        self._running: Config | None = None
        self._chosen = self._first = _NOTHING_CHOSEN  # now, and at the first launch
        self._sizes: dict[int, int] = {}  # uses, by size
        self._uses = 0
        self._reported: dict[str, tuple[int, float]] = {}  # by file: uses, and when

    @property
    def running(self) -> Config | None:
        """What this key's calls were last launched with."""
        return self._running

    @running.setter
    def running(self, config: Config | None) -> None:
        if config != self._running:
            if self._running is None:
                self._first = _Chosen(None, *self._chosen[1:])  # which keeps no snapshot open
            self._running = config
            self._session.note_running(self.key, config)

    def choice(self, size: int | None = None) -> Choice:
        """For one size of the kernel's `split_field`, or else for the top of the bucket."""
        snapshot, chosen = self._session.snapshot(), self._chosen
        if snapshot is not chosen.snapshot:
            winner = snapshot.winner(self.key)
            bans = snapshot.bans(self.key, unchecked=winner is None)
            if bans != chosen.bans:
                self._reported.clear()
            choice, overrides = self._choose(snapshot, winner, bans)
            allowed = tuple(each for each in overrides if self._is_allowed(each.config, bans))
            chosen = self._chosen = _Chosen(snapshot, bans, choice, allowed)
        if not chosen.overrides:
            return chosen.choice
        return Choice(config_at(size, chosen.choice.config, chosen.overrides), chosen.choice.source)

    def overrides(self) -> Overrides:
        """The ranges of sizes that do not get the config of the bucket's top."""
        self.choice()
        return self._chosen.overrides

    def is_chosen(self, config: Config) -> bool:
        """For any size, as of the last `choice`."""
        return self._chosen.serves(config)

    def is_new(self, config: Config) -> bool:
        """Whether it was chosen for no size when this key was first launched."""
        return not self._first.serves(config)

    def count_size(self, size: int, uses: int) -> None:
        """The daemon races the finalists at the sizes that are used most."""
        if size in self._sizes or len(self._sizes) < _MAX_SIZES:
            self._sizes[size] = self._sizes.get(size, 0) + uses

    def own_winner(self) -> Config | None:
        """This very shape and target's winner: the current one, or else the newest outdated one."""
        config, source = self.choice()
        if source == "tuned":
            return config
        winners = self._session.snapshot().own_winners(self._tunable, self.key)
        return next((each for each in winners if self._is_allowed(each, self._chosen.bans)), None)

    def is_banned(self, config: Config) -> bool:
        """Whether it was revoked for this key, or found to be wrong."""
        return config in self._chosen.bans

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
        sizes = self._sizes.copy()
        most_used = sorted(sizes, key=sizes.__getitem__, reverse=True)[:MAX_REPORTED_SIZES]
        miss = Miss(self.key, max(self._uses, 1), sizes=most_used)
        if variant is not None:
            call = None if variant.call is None else dict(variant.call)
            miss = miss._replace(call=call, cache=variant.cache)
        self._reported[name] = miss.uses, monotonic()  # first, so other threads skip a slow write
        if not self._session.spool.write(name, miss):
            self._reported.pop(name, None)

    def _choose(
        self, snapshot: Snapshot, winner: Config | None, bans: _Bans
    ) -> tuple[Choice, Overrides]:
        def is_allowed(config: Config) -> bool:
            return self._is_allowed(config, bans)

        tunable = self._tunable
        if winner is not None and is_allowed(winner):
            overrides = snapshot.overrides(self.key) if tunable.split_field else ()
            return Choice(winner, "tuned"), overrides
        stock = stock_config(tunable, self.bucket, self._target)
        stock = None if stock in bans else stock
        if self._session.mode != "off":
            is_wary = stock is not None or tunable.has_measured_default(self.bucket, self._target)
            for each in candidates(snapshot, tunable, self.key, only_trusted=is_wary):
                if is_allowed(each.config):
                    return Choice(each.config, "nearest"), each.overrides
        default = stock or Config(tunable.default(self.bucket, self._target))
        if default in bans:
            fallbacks = map(Config, tunable.fallbacks(self.bucket, self._target))
            default = next(filter(is_allowed, fallbacks), default)
        return Choice(default, "default"), ()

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
        path = self._pinned or served_snapshot(self.home)
        if path in (None, self._snapshot.path) or str(path) == os.devnull:  # pins the empty one
            return
        try:
            self._snapshot = Snapshot(path)
        except (OSError, ValueError, MemoryError, sqlite3.Error, TunerError) as error:
            warn_once(f"the snapshot {path} is unreadable: {summary(error)}", "home")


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
