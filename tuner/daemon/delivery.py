"""Compiles winners into the Triton caches of the applications that missed them.

An application moves to a winner only once its binary is there, so it never waits for a compiler.
Until then each report is kept in `pending/<key>/`, where it outlives the daemon.
"""

import logging
import os
import shutil
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

from tuner.core.errors import BadInput, TunerError, summary
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.miss import Miss
from tuner.core.snapshot import key_id
from tuner.core.space import TRITON, Config
from tuner.core.target import CPU
from tuner.core.trial import Winner
from tuner.daemon.compilers import Compiled, Compilers
from tuner.db import Store

log = logging.getLogger(__name__)

_MOST_PER_KEY = 64


def undelivered(home: Home) -> int:
    return sum(1 for _ in (home.root / "pending").glob("*/*.json"))


class Delivery:
    def __init__(self, store: Store, compilers: Compilers) -> None:
        self._store, self._compilers = store, compilers
        self._folder = store.home.root / "pending"
        self._keys: dict[str, Key] = {}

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

    def precompile(self, winners: Iterable[Winner]) -> None:
        """For applications yet to start: into the Triton cache that this environment names."""
        home = os.environ.get("TRITON_HOME") or "~"
        cache = Path(os.environ.get("TRITON_CACHE_DIR") or f"{home}/.triton/cache")
        folder = os.path.abspath(os.path.expanduser(cache))  # noqa: PTH100, PTH111
        wait(
            self._compilers.submit(winner.key, winner.config, cache=folder)
            for winner in winners
            if winner.config.backend == TRITON and winner.key.target != str(CPU)
        )

    def catch_up(self) -> None:
        """Serve the reports that came after their winner, and drop those that will get none."""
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


def _reports(folder: Path) -> Iterable[tuple[Path, Miss]]:
    for path in list(folder.glob("*.json")):
        try:
            yield path, Miss.decode(path.read_bytes())
        except (OSError, BadInput):
            path.unlink(missing_ok=True)


def _key_in(folder: Path) -> Key | None:
    return next((miss.key for _, miss in _reports(folder)), None)
