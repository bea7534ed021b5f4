"""Tunes given keys now, in this process. A daemon on the same home may take some of them."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from tuner.client.hold import is_held
from tuner.core.key import Key
from tuner.core.snapshot import key_id
from tuner.core.target import Device
from tuner.daemon import cleanup
from tuner.daemon.admission import HELD
from tuner.daemon.jobstore import LocalJobStore
from tuner.daemon.precompile import Precompiler
from tuner.daemon.scheduler import Scheduler
from tuner.db import Store
from tuner.db.queue import RENEW_SECONDS, Job, State
from tuner.settings import Settings

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1


class Progress(NamedTuple):
    done: float  # in jobs, with the finished parts of those that are running
    running: list[str]
    ended: list[Job]  # since the last report
    seconds_left: float | None  # None until a job has ended


class Estimate:
    """Kernels differ severalfold in how long a job takes, so each has its own mean."""

    def __init__(self, began: float) -> None:
        self._began = began
        self._started: dict[Key, float] = {}
        self._durations: dict[str, list[float]] = defaultdict(list)

    def note(self, job: Job, now: float) -> None:
        if job.state is State.RUNNING:
            self._started.setdefault(job.key, now)
        elif not job.state.is_open and job.key in self._started:
            self._durations[job.key.kernel].append(now - self._started.pop(job.key))

    def seconds_left(self, waiting: Sequence[Key], now: float) -> float | None:
        if not (durations := [each for kernel in self._durations.values() for each in kernel]):
            return None
        means = {kernel: fmean(its) for kernel, its in self._durations.items()}
        usual, spent, left = fmean(durations), sum(durations), 0.0
        for key in waiting:
            so_far = now - self._started.get(key, now)
            spent += so_far
            left += max(means.get(key.kernel, usual) - so_far, 0)
        # Jobs run side by side, so their seconds pass faster than the clock's.
        return left * (now - self._began) / spent


def unfinished(store: Store, keys: Sequence[Key]) -> list[Key]:
    """Those without a winner, and those that were being tuned anew when a run was cut off."""
    tuned, jobs = store.results.winners_of(keys), store.queue.find(keys)
    return [key for key in keys if key not in tuned or (key in jobs and jobs[key].state.is_open)]


def tune(
    store: Store,
    settings: Settings,
    devices: Sequence[Device],
    keys: Sequence[Key],
    show: Callable[[Progress], None],
    *,
    seconds: float = float("inf"),
    also_compile: Sequence[Key] = (),
    sizes: Mapping[Key, Sequence[int]] | None = None,
) -> Mapping[Key, Job]:
    """Start `keys` in order, and return their jobs once all have ended or `seconds` have passed.

    Their winners, and those of `also_compile`, are then compiled into the user's Triton cache.
    """
    store.queue.request(keys, anew=True)
    store.queue.note_sizes(sizes or {})
    home, only = store.home, [key_id(key) for key in keys]
    try:
        with Scheduler(LocalJobStore(store), home, settings, devices, only) as scheduler:
            was_held = False

            def renew() -> None:
                store.queue.renew(scheduler.jobs)

            for _ in watch(store, keys, seconds, renew, scheduler.progress, show):
                if (held := is_held(home)) and not was_held:
                    log.warning("waiting: %s", HELD)
                was_held = held
                scheduler.dispatch()
            scheduler.interrupt()
            precompiler = Precompiler(store, scheduler.compilers)
            precompiler.run()
            precompiler.warm_own_cache(store.results.winners_of({*keys, *also_compile}).values())
    finally:
        store.publisher.publish()
    cleanup.prune(store, settings)
    return store.queue.find(keys)


def watch(
    store: Store,
    keys: Sequence[Key],
    seconds: float,
    renew: Callable[[], None],
    progress: Callable[[], dict[str, float]],
    show: Callable[[Progress], None],
    tick_seconds: float = _TICK_SECONDS,
) -> Iterator[list[Key]]:
    """Renews leases and shows progress until the jobs end. Yields the open keys at each tick."""
    began = time.monotonic()
    waiting, renew_at, estimate = list(keys), 0.0, Estimate(began)
    while waiting and (now := time.monotonic()) < began + seconds:
        if now > renew_at:
            renew()
            renew_at = now + RENEW_SECONDS
        yield waiting
        jobs = store.queue.find(waiting).values()
        for job in jobs:
            estimate.note(job, now)
        waiting, running = [job.key for job in jobs if job.state.is_open], progress()
        done = len(keys) - len(waiting) + sum(running.values())
        ended = [job for job in jobs if not job.state.is_open]
        show(Progress(done, list(running), ended, estimate.seconds_left(waiting, now)))
        time.sleep(tick_seconds if waiting else 0)
