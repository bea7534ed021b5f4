"""Tunes given keys now, in this process. A daemon on the same home may take some of them."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from tuner.client.hold import is_held
from tuner.core.build import own_cache
from tuner.core.key import Key
from tuner.core.snapshot import key_id
from tuner.core.target import CPU, Device
from tuner.daemon import cleanup, control
from tuner.daemon.admission import HELD
from tuner.daemon.capabilities import Capabilities
from tuner.daemon.compilers import Compilers
from tuner.daemon.intake import Intake, unread
from tuner.daemon.jobstore import LocalJobStore
from tuner.daemon.outdated import Survey
from tuner.daemon.precompile import OwnCache, Precompiler
from tuner.daemon.scheduler import Scheduler
from tuner.db import Store
from tuner.db.queue import IDLE, RECHECKS, RENEW_SECONDS, Job, Priority, State
from tuner.settings import Settings

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_DAEMON_INTAKE_SECONDS = 5.0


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
    """Those with no winner or with a partial one, and those being tuned anew when a run ended."""
    winners, jobs = store.results.winners_of(keys), store.queue.find(keys)
    tuned = {key for key, winner in winners.items() if not winner.is_partial}
    return [key for key in keys if key not in tuned or (key in jobs and jobs[key].state.is_open)]


def failed_searches(store: Store, keys: Sequence[Key]) -> dict[Key, str]:
    """The cause for each key whose search raised, whether or not it has a winner."""
    winners, jobs = store.results.winners_of(keys), store.queue.find(keys)
    causes = {key: winner.reason for key, winner in winners.items() if winner.is_broken}
    causes |= {key: job.reason or "" for key, job in jobs.items() if job.state is State.FAILED}
    return {key: causes[key] for key in keys if key in causes}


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

    Their winners, and those of `also_compile`, are compiled into the user's Triton cache.
    """
    store.queue.request(keys, anew=True)
    store.queue.note_sizes(sizes or {})
    with scheduler_for(store, settings, devices, keys) as scheduler:
        cache = OwnCache(store, scheduler.compilers)

        def compile_and_show(progress: Progress) -> None:
            cache.add(job.key for job in progress.ended)
            show(progress)

        _run(store, scheduler, keys, seconds, compile_and_show)
        _precompile(store, scheduler, cache, {*keys, *also_compile})
    return store.queue.find(keys)


def recheck(
    store: Store,
    settings: Settings,
    devices: Sequence[Device],
    found: Survey,
    show: Callable[[Progress], None],
    seconds: float,
    on_checked: Callable[[], None],
) -> None:
    """Check the outdated winners again. Those that fail are left in the queue, as searches.

    Only winners are compiled, so that is done once, straight into the user's Triton cache.
    """
    keys, deadline = found.outdated, time.monotonic() + seconds
    store.queue.request(keys, anew=True, priority=Priority.ASKED_RECHECK)
    found.carry_over_use(store)
    cache = _if_writable(own_cache()) if any(each.target != CPU for each in devices) else None
    options: dict[str, Any] = {"cache": cache, "only_rechecks": True}
    with scheduler_for(store, settings, devices, keys, **options) as scheduler:
        _run(store, scheduler, keys, seconds, show)
        store.publisher.publish()
        on_checked()
        if time.monotonic() < deadline:  # or else the compilers are still busy with the others
            _precompile(store, scheduler, OwnCache(store, scheduler.compilers), keys)


def queued(store: Store, settings: Settings, devices: Sequence[Device]) -> list[Job]:
    """The jobs that someone has asked for, oldest first, with those of the misses in the spool."""
    home, capabilities = store.home, Capabilities(devices)
    deadline = time.monotonic() + _DAEMON_INTAKE_SECONDS
    while control.is_running(home) and unread(home) and time.monotonic() < deadline:
        time.sleep(_TICK_SECONDS)
    if not control.is_running(home):  # a daemon reads the spool itself, and may have another Triton
        with closing(Compilers(settings, home.folder("cache"))) as compilers:
            Intake(store, capabilities, Precompiler(store, compilers)).run()
    jobs = store.queue.in_state(State.QUEUED, State.RUNNING, State.UNSERVABLE)
    return [job for job in reversed(jobs) if job.priority not in IDLE]


@contextmanager
def scheduler_for(
    store: Store, settings: Settings, devices: Sequence[Device], keys: Sequence[Key], **options: Any
) -> Iterator[Scheduler]:
    jobs, only = LocalJobStore(store), [key_id(key) for key in keys]
    try:
        with Scheduler(jobs, store.home, settings, devices, only, **options) as scheduler:
            scheduler.capabilities.expect(key.source for key in keys)
            yield scheduler
    finally:
        store.publisher.publish()
    cleanup.prune(store, settings)


def dispatching(
    store: Store,
    scheduler: Scheduler,
    keys: Sequence[Key],
    seconds: float,
    show: Callable[[Progress], None],
    awaited: Collection[Priority],
) -> Iterator[None]:
    """Keeps the slots filled, and yields at each tick while an `awaited` job is open."""

    def renew() -> None:
        store.queue.renew(scheduler.jobs)

    def is_pending(job: Job) -> bool:
        return job.state.is_open and job.priority in awaited

    was_held = False
    for _ in watch(store, keys, seconds, renew, scheduler.progress, show, is_pending=is_pending):
        if (held := is_held(store.home)) and not was_held:
            log.warning("waiting: %s", HELD)
        was_held = held
        scheduler.dispatch()
        yield


def _run(
    store: Store,
    scheduler: Scheduler,
    keys: Sequence[Key],
    seconds: float,
    show: Callable[[Progress], None],
) -> None:
    awaited = RECHECKS if scheduler.only_rechecks else tuple(Priority)
    for _ in dispatching(store, scheduler, keys, seconds, show, awaited):
        pass
    scheduler.interrupt()


def _precompile(store: Store, scheduler: Scheduler, cache: OwnCache, keys: Iterable[Key]) -> None:
    Precompiler(store, scheduler.compilers).run()
    cache.add(keys)
    cache.finish()


def _if_writable(folder: Path) -> Path | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK | os.X_OK) else None


def watch(
    store: Store,
    keys: Sequence[Key],
    seconds: float,
    renew: Callable[[], None],
    progress: Callable[[], dict[str, float]],
    show: Callable[[Progress], None],
    tick_seconds: float = _TICK_SECONDS,
    is_pending: Callable[[Job], bool] = lambda job: job.state.is_open,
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
        waiting, running = [job.key for job in jobs if is_pending(job)], progress()
        done = len(keys) - len(waiting) + sum(running.values())
        ended = [job for job in jobs if not is_pending(job)]
        left = estimate.seconds_left(waiting, now)
        show(Progress(done, list(running), ended, left and min(left, began + seconds - now)))
        time.sleep(tick_seconds if waiting else 0)
