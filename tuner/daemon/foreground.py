"""Tunes given keys now, in this process. A daemon on the same home may take some of them."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from tuner.client.hold import is_held
from tuner.core.key import Key
from tuner.core.settings import Settings
from tuner.core.snapshot import key_id
from tuner.core.target import Device
from tuner.daemon import housekeeping
from tuner.daemon.courtesy import HELD
from tuner.daemon.crew import Crew
from tuner.daemon.tuning import trials_for
from tuner.db import Store
from tuner.db.queue import Job, State

log = logging.getLogger(__name__)

_TICK_SECONDS, _RENEW_SECONDS = 0.1, 2.0
_SEARCH_SHARE = 0.9  # of a job's time; the race and the audit take the rest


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
) -> Mapping[Key, Job]:
    """Start `keys` in order, and return their jobs once all have ended or `seconds` have passed.

    Their winners, and those of `also_compile`, are then compiled into the user's Triton cache.
    """
    store.queue.request(keys, anew=True)
    try:
        with Crew(store, settings, devices, only=[key_id(key) for key in keys]) as crew:
            _drive(crew, keys, show, time.monotonic() + seconds)
            for supervisor in crew.supervisors:
                supervisor.interrupt()
            winners = store.results.winners_of({*keys, *also_compile})
            crew.shared.delivery.precompile(winners.values())
    finally:
        store.publisher.publish()
    housekeeping.tidy(store, settings)
    return store.queue.find(keys)


def _drive(
    crew: Crew, keys: Sequence[Key], show: Callable[[Progress], None], deadline: float
) -> None:
    waiting, renew_at, estimate = list(keys), 0.0, Estimate(time.monotonic())
    held = False
    while waiting and (now := time.monotonic()) < deadline:
        if now > renew_at:
            crew.renew()
            renew_at = now + _RENEW_SECONDS
        was_held, held = held, is_held(crew.shared.store.home)
        if held and not was_held:
            log.warning("waiting: %s", HELD)
        crew.dispatch()
        jobs = crew.shared.store.queue.find(waiting).values()
        for job in jobs:
            estimate.note(job, now)
        waiting = [job.key for job in jobs if job.state.is_open]
        running = running_jobs(crew)
        done = len(keys) - len(waiting) + sum(running.values())
        ended = [job for job in jobs if not job.state.is_open]
        show(Progress(done, list(running), ended, estimate.seconds_left(waiting, now)))
        time.sleep(_TICK_SECONDS if waiting else 0)


def running_jobs(crew: Crew) -> dict[str, float]:
    """Each job that is running here, with the part of it that is done."""
    running = {}
    for supervisor in crew.supervisors:
        most = trials_for(supervisor.device.target, crew.shared.settings)
        for job in supervisor.describe()["jobs"]:
            running[job["job"]] = _SEARCH_SHARE * min(job["trials"] / most, 1)
    return running
