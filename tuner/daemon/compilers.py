"""The pool of compile workers, which all of a node's GPUs share."""

import heapq
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import psutil

from tuner.core import registry
from tuner.core.fields import Shape
from tuner.core.key import Key
from tuner.core.snapshot import Place, bucketed_fields
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.core.trial import Outcome
from tuner.core.tunable import Binary
from tuner.daemon.faults import checked_call
from tuner.daemon.process import Postponed, Worker, WorkerLost
from tuner.devices import blind_environment
from tuner.settings import Settings

_MAX_WORKERS = 32
_BYTES_PER_WORKER = 2**30
_CALLS_PER_WORKER = 200  # Triton keeps every kernel that it has compiled
_LINGER_SECONDS = 10.0
_MIN_CPU_SHARE = 0.5  # a compile only computes, and its low priority makes it easy to starve


_Task = tuple[int, Callable[[], None]]  # with its place in the order of requests


class Compiled(NamedTuple):
    binaries: list[Binary]
    problem: str | None = None  # why it cannot launch
    outcome: Outcome = Outcome.UNFIT  # of a trial that ends with that problem
    timed_out: bool = False


class Compilers:
    """A key that has one of a server's `calls` is compiled for the layout of that."""

    def __init__(
        self, settings: Settings, cache: Path, calls: Mapping[Key, Any] | None = None
    ) -> None:
        self.cache, self._seconds, self.calls = cache, settings.compile_seconds, calls or {}
        self.size = pool_size(settings)
        self._threads = ThreadPoolExecutor(self.size, thread_name_prefix="compile")
        self._lock = threading.Lock()
        self._idle: dict[Worker, str] = {}  # with the architecture that each has compiled for
        self._busy: set[Worker] = set()
        self._followers: dict[Hashable, list[_Task]] = {}
        self._ready: list[_Task] = []  # a heap
        self._places = itertools.count()
        self.last_use, self._closed = 0.0, False

    @property
    def idle(self) -> int:
        """How many more compiles would start at once."""
        return max(self.size - len(self._busy) - len(self._ready), 0)

    def submit(
        self,
        key: Key,
        config: Config,
        *,
        shape: Shape | None = None,
        call: Any = None,
        cache: str | None = None,
        kind: int = 0,
    ) -> Future[Compiled]:
        """By default for the top of the key's bucket, and into the cache that tuning fills.

        Calls of different `kind` are known not to share binaries.
        """
        shape = shape or key.bucket
        if call is None and (served := self.calls.get(key)) is not None:
            call = registry.of(key).call_like(served, shape, Target.parse(key.target))
        request = {"key": key, "config": config, "shape": shape, "call": call}
        folder, result = cache or str(self.cache), Future[Compiled]()
        # The buckets of one layer mostly share binaries. So such a request waits for the first
        # of its group without taking a worker, and then finds the binary in the cache.
        group = (Place.of(key, bucketed_fields(registry.of(key))).layer, config, folder, kind)
        work = partial(self._compile, key, request, folder)
        task = next(self._places), partial(self._run, group, result, work)
        with self._lock:
            if self._closed:
                raise Postponed
            if group in self._followers:
                self._followers[group].append(task)
            else:
                self._followers[group] = []
                self._start(task)
        return result

    def stop_if_idle(self) -> None:
        with self._lock:
            if not self._busy and monotonic() >= self.last_use + _LINGER_SECONDS:
                while self._idle:
                    self._idle.popitem()[0].stop()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in [*self._idle, *self._busy]:
                worker.stop()
        self._threads.shutdown()

    def _start(self, task: _Task) -> None:
        """The oldest request goes first. Else a job's followers would wait for all later jobs."""
        heapq.heappush(self._ready, task)
        self._threads.submit(self._run_oldest)

    def _run_oldest(self) -> None:
        with self._lock:
            _, run = heapq.heappop(self._ready)
        run()

    def _run(self, group: Hashable, result: Future[Compiled], work: Callable[[], Compiled]) -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)
        with self._lock:
            followers, closed = self._followers.pop(group, []), self._closed
            for task in [] if closed else followers:
                self._start(task)
        for _, run in followers if closed else []:
            run()  # it ends at once, as postponed

    def _compile(self, key: Key, request: dict[str, Any], cache: str) -> Compiled:
        target = Target.parse(key.target)
        worker = self._take(target.arch)
        try:
            reply = checked_call(
                worker, Path(cache), "compile", self._seconds, **request, cache=cache
            )
        except WorkerLost as lost:
            timed_out = lost.outcome is Outcome.HUNG  # slow to compile is no reason for a ban
            outcome = Outcome.UNFIT if timed_out else lost.outcome
            return Compiled([], f"in the compiler: {lost}", outcome, timed_out)
        finally:
            self._give_back(worker, target.arch)
        if "failure" in reply:
            return Compiled([], reply["failure"])
        binaries = [Binary(**binary) for binary in reply["binaries"]]
        needed = max((binary.shared_bytes for binary in binaries), default=0)
        if needed > (limit := target.chip.shared_bytes):
            return Compiled(binaries, f"it needs {needed} bytes of shared memory, of {limit}")
        return Compiled(binaries)

    def _take(self, arch: str) -> Worker:
        """A worker keeps to one architecture.

        Triton 3.6 gives every AMD chip the fp8 conversions of the first that it compiled one for.
        """
        with self._lock:
            if self._closed:
                raise Postponed
            self._idle = {each: its for each, its in self._idle.items() if each.is_alive}
            worker = next((each for each, its in reversed(self._idle.items()) if its == arch), None)
            if worker is not None:
                del self._idle[worker]
            else:
                if len(self._idle) + len(self._busy) >= self.size and self._idle:
                    self._idle.popitem()[0].stop()
                environment = {**blind_environment(), "TRITON_INTERPRET": "0"}
                worker = Worker(
                    "tuner.worker.compiler", environment=environment, min_cpu_share=_MIN_CPU_SHARE
                )
            self._busy.add(worker)
            return worker

    def _give_back(self, worker: Worker, arch: str) -> None:
        with self._lock:
            self._busy.discard(worker)
            self.last_use = monotonic()
            if worker.is_alive and worker.calls < _CALLS_PER_WORKER:
                self._idle[worker] = arch
            else:
                worker.stop()


def pool_size(settings: Settings) -> int:
    """One core is left for the timing worker. A container's quota counts, not its host's cores."""
    if settings.compile_workers:
        return settings.compile_workers
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, int(quota) // int(period))
    fitting = int(psutil.virtual_memory().available) // _BYTES_PER_WORKER
    return max(min(cores - 1, fitting, _MAX_WORKERS), 1)
