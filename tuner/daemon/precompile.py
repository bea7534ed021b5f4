"""The precompile stage: compiles winners into the Triton caches of applications.

An application switches to a winner only once its binary is there, so it never waits for a
compiler. Its miss report names its cache and its arguments' layout, and is kept in
`pending/<key>/` until the key's job has ended. Only this module touches that folder.
"""

import logging
import shutil
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from filelock import FileLock, Timeout

from tuner.core import registry
from tuner.core.build import own_cache
from tuner.core.errors import BadInput, TunerError, summary
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.miss import Miss, recording_folder
from tuner.core.snapshot import key_id
from tuner.core.space import TRITON, Config
from tuner.core.target import CPU, Target
from tuner.core.trial import Winner
from tuner.daemon.compilers import Compiled, Compilers
from tuner.daemon.process import MachineFault
from tuner.db import Store
from tuner.db.queue import Priority

log = logging.getLogger(__name__)

_FOLDER = "pending"
_MAX_REPORTS_PER_KEY = 64
_MAX_FAULTS, _RETRY_SECONDS = 3, 5.0  # an application's cache may never become writable


def pending_count(home: Home) -> int:
    return sum(1 for _ in (home.root / _FOLDER).glob("*/*.json"))


class Precompiler:
    def __init__(self, store: Store, compilers: Compilers) -> None:
        self._store, self._compilers = store, compilers
        self._folder = store.home.root / _FOLDER
        self._keys: dict[Path, Key] = {}  # by folder, so that a waiting report is read once
        self._faults: Counter[Path] = Counter()
        self._retry_at: dict[Path, float] = {}

    def add(self, report: Path, miss: Miss) -> None:
        """Take a file over from the spool."""
        folder = self._store.home.folder(_FOLDER) / key_id(miss.key)
        folder.mkdir(exist_ok=True)
        if len(list(folder.iterdir())) < _MAX_REPORTS_PER_KEY:
            report.replace(folder / report.name)
        else:
            report.unlink()

    def run(self) -> None:
        """Compile for the reports whose job has ended, and drop those that got no winner."""
        if folders := list(self._folder.glob("*")):
            # One process at a time owns the stage: `tuner tune` runs it too, for want of a daemon.
            lock = FileLock(self._store.home.folder("locks") / "precompile", timeout=0)
            with suppress(Timeout), lock:
                for report, compiling in list(self._start(folders)):
                    self._finish(report, compiling)

    def _start(self, folders: list[Path]) -> Iterator[tuple[Path, list[Future[Compiled]]]]:
        self._keys = {
            folder: key for folder in folders if (key := self._keys.get(folder) or _key_in(folder))
        }
        jobs = self._store.queue.find(self._keys.values())
        # An idle search may be hours away, and an application is waiting for the winner at hand.
        awaited = (job for job in jobs.values() if job.priority != Priority.IDLE_SEARCH)
        still_open = {job.key for job in awaited if job.state.is_open}
        ended = {folder: key for folder, key in self._keys.items() if key not in still_open}
        winners = self._store.results.winners_of(ended.values())
        for key in winners:  # a call recorded after its key was tuned may hold users' tokens too
            shutil.rmtree(recording_folder(self._store.home, key), ignore_errors=True)
        for folder, key in ended.items():
            for report, miss in _reports(folder):
                if key not in winners or not (configs := _to_compile(winners[key])):
                    self._drop(report)
                elif monotonic() >= self._retry_at.get(report, 0):
                    try:
                        submit = partial(self._compilers.submit, call=miss.call, cache=miss.cache)
                        work = [submit(key, config) for config in configs]
                    except TunerError as error:  # its kernel is no longer installed
                        self._drop(report, summary(error))
                    else:
                        yield report, work
        for folder in folders:
            with suppress(OSError):
                folder.rmdir()  # if it is empty

    def _finish(self, report: Path, compiling: list[Future[Compiled]]) -> None:
        try:
            problems = [each.result().problem for each in compiling]
            self._drop(report, next(filter(None, problems), None))
        except MachineFault as fault:
            self._faults[report] += 1
            self._retry_at[report] = monotonic() + _RETRY_SECONDS
            if self._faults[report] >= _MAX_FAULTS:
                self._drop(report, summary(fault))
        except TunerError as error:
            self._drop(report, summary(error))

    def _drop(self, report: Path, problem: str | None = None) -> None:
        if problem:
            log.warning("a winner did not compile for an application: %s", problem)
        report.unlink(missing_ok=True)
        self._faults.pop(report, None)
        self._retry_at.pop(report, None)


class OwnCache:
    """Compiles winners into the user's Triton cache, for applications yet to start."""

    def __init__(self, store: Store, compilers: Compilers) -> None:
        self._store, self._compilers = store, compilers
        self._added: set[tuple[Key, Config]] = set()
        self._waiting: deque[Callable[[], Future[Compiled]]] = deque()
        self._started: list[Future[Compiled]] = []

    def add(self, keys: Iterable[Key]) -> None:
        """Only compilers that no search needs are put to work. Call it again to go on."""
        for key, winner in self._store.results.winners_of(keys).items():
            for config in _to_compile(winner) if Target.parse(key.target) != CPU else ():
                if (key, config) not in self._added:
                    self._added.add((key, config))
                    self._waiting += self._requests(key, config)
        self._start(min(self._compilers.idle, len(self._waiting)))

    def finish(self) -> None:
        self._start(len(self._waiting))
        wait(self._started)

    def _start(self, count: int) -> None:
        self._started += (self._waiting.popleft()() for _ in range(count))

    def _requests(self, key: Key, config: Config) -> Iterator[Callable[[], Future[Compiled]]]:
        tunable = registry.of(key)
        submit = partial(self._compilers.submit, key, config, cache=str(own_cache()))
        calls: list[Any] = [None]
        try:
            calls += tunable.likely_calls(key.bucket, Target.parse(key.target))
        except Exception as error:  # a plugin's, which must not end the tuning of other shapes
            log.warning("%s is compiled for no likely call: %s", key, summary(error))
        yield from (partial(submit, call=call, kind=kind) for kind, call in enumerate(calls))
        yield from (partial(submit, shape=variant) for variant in tunable.variants(key.bucket))


def _to_compile(winner: Winner) -> list[Config]:
    return [config for config in winner.configs if config.backend == TRITON]


def _reports(folder: Path) -> Iterator[tuple[Path, Miss]]:
    for path in list(folder.glob("*.json")):
        try:
            yield path, Miss.decode(path.read_bytes())
        except (OSError, BadInput):
            path.unlink(missing_ok=True)


def _key_in(folder: Path) -> Key | None:
    return next((miss.key for _, miss in _reports(folder)), None)
