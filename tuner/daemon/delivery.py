"""Compiles winners into the Triton caches of the applications that missed them.

An application moves to a winner only once its binary is there, so it never waits for a compiler.
Until then each report is kept in `pending/<key>/`, where it outlives the daemon.

A recorded call may hold users' tokens, so it is deleted here as soon as it has served.
"""

import logging
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

from tuner.core import registry
from tuner.core.errors import BadInput, TunerError, summary
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.miss import Miss, recording_folder, recordings_in
from tuner.core.snapshot import key_id
from tuner.core.space import TRITON, Config
from tuner.core.target import CPU, Target
from tuner.core.trial import Winner
from tuner.daemon.compilers import Compiled, Compilers
from tuner.db import Store
from tuner.db.queue import State

log = logging.getLogger(__name__)

_MOST_PER_KEY = 64
_SWEEP_SECONDS = 5.0
# How long a recording waits for its miss: which may reopen a job, or may have to make one.
_CLOSED_JOB_SECONDS, _NO_JOB_SECONDS = 30.0, 3600.0


def undelivered(home: Home) -> int:
    return sum(1 for _ in (home.root / "pending").glob("*/*.json"))


class Delivery:
    def __init__(self, store: Store, compilers: Compilers) -> None:
        self._store, self._compilers = store, compilers
        self._folder = store.home.root / "pending"
        self._keys: dict[str, Key] = {}
        self._next_sweep = 0.0

    def keep(self, report: Path, miss: Miss) -> None:
        """Move a file here from the spool."""
        folder = self._store.home.folder("pending") / key_id(miss.key)
        folder.mkdir(exist_ok=True)
        if len(list(folder.iterdir())) < _MOST_PER_KEY:
            report.replace(folder / report.name)
        else:
            report.unlink()

    def deliver(self, configs: Mapping[Key, Config]) -> None:
        started: list[tuple[Path, Future[Compiled] | None]] = []
        for key, config in configs.items():
            for path, miss in _reports(self._folder / key_id(key)):
                future = None
                if config.backend == TRITON:
                    future = self._compilers.submit(key, config, call=miss.call, cache=miss.cache)
                started.append((path, future))
        for path, future in started:
            try:
                problem = future and future.result().problem
            except TunerError as error:
                problem = summary(error)
            if problem:
                log.warning("a winner did not compile for an application: %s", problem)
            path.unlink(missing_ok=True)
        for key in configs:
            shutil.rmtree(recording_folder(self._store.home, key), ignore_errors=True)

    def precompile(self, winners: Iterable[Winner]) -> None:
        """For applications yet to start: into the Triton cache that this environment names."""
        home = os.environ.get("TRITON_HOME") or "~"
        cache = Path(os.environ.get("TRITON_CACHE_DIR") or f"{home}/.triton/cache")
        folder = os.path.abspath(os.path.expanduser(cache))  # noqa: PTH100, PTH111
        started = []
        for winner in winners:
            key, target = winner.key, Target.parse(winner.key.target)
            if winner.config.backend == TRITON and target != CPU:
                calls = [None, *registry.of(key).likely_calls(key.bucket, target)]
                started += [
                    self._compilers.submit(key, winner.config, call=call, cache=folder, kind=kind)
                    for kind, call in enumerate(calls)
                ]
        wait(started)

    def catch_up(self) -> None:
        """Serve the reports that came after their winner, and drop those that will get none."""
        if time.monotonic() > self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
            self._sweep_recordings()
        folders = list(self._folder.glob("*"))
        self._keys = {
            folder.name: key
            for folder in folders
            if (key := self._keys.get(folder.name) or _key_in(folder))
        }
        for folder in folders:
            with suppress(OSError):
                folder.rmdir()  # if it is empty
        if not self._keys:
            return
        jobs = self._store.queue.find(self._keys.values())
        closed = [
            key for key in self._keys.values() if key not in jobs or not jobs[key].state.is_open
        ]
        winners = self._store.results.winners_of(closed)
        for key in set(closed) - set(winners):
            shutil.rmtree(self._folder / key_id(key), ignore_errors=True)
        self.deliver({key: winner.config for key, winner in winners.items()})

    def _sweep_recordings(self) -> None:
        """Delete those that no open job is going to use."""
        keys = recordings_in(self._store.home)
        jobs = self._store.queue.find(filter(None, keys.values())) if keys else {}
        for folder, key in keys.items():
            state = jobs[key].state if key in jobs else None
            if state is not None and state.is_open:
                continue
            kept = {None: _NO_JOB_SECONDS, State.DONE: 0}.get(state, _CLOSED_JOB_SECONDS)
            with suppress(OSError):
                if folder.stat().st_mtime < time.time() - kept:
                    shutil.rmtree(folder, ignore_errors=True)


def _reports(folder: Path) -> Iterable[tuple[Path, Miss]]:
    for path in list(folder.glob("*.json")):
        try:
            yield path, Miss.decode(path.read_bytes())
        except (OSError, BadInput):
            path.unlink(missing_ok=True)


def _key_in(folder: Path) -> Key | None:
    return next((miss.key for _, miss in _reports(folder)), None)
