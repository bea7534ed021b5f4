"""Tunes a whole model in less time than its searches would take, for a server that is starting."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from time import monotonic
from typing import Any

from tuner.core import registry
from tuner.core.key import Key
from tuner.core.space import TRITON, Config
from tuner.core.target import CPU, Device, Target
from tuner.daemon import foreground
from tuner.daemon.pace import Pace
from tuner.daemon.scheduler import Scheduler
from tuner.daemon.tuning import NEIGHBOURS
from tuner.db import Store
from tuner.db.queue import Priority
from tuner.settings import Settings

Show = Callable[[foreground.Progress], None]


class Timebox:
    """Its two passes share their workers."""

    def __init__(self, store: Store, scheduler: Scheduler) -> None:
        self._store, self._scheduler = store, scheduler

    def cover(
        self,
        keys: Sequence[Key],
        sizes: Mapping[Key, Sequence[int]],
        ahead: Sequence[Key],
        deadline: float,
        show: Show,
    ) -> None:
        """Give each key a winner. Compilers that no job needs take the seeds of `ahead`.

        The first jobs are mostly buckets of one layer, which wait for the same few binaries.
        """
        self._store.queue.request(keys, anew=True)
        self._store.queue.note_sizes(sizes)
        compilers, seeds = self._scheduler.compilers, self._seeds(ahead)
        # Another rank may already have asked for the second pass.
        awaited = [each for each in Priority if each is not Priority.FOLLOW_UP]
        for _ in self._ticks(keys, deadline, show, awaited):
            for key, config in islice(seeds, compilers.idle):
                compilers.submit(key, config)

    def refine(self, keys: Sequence[Key], deadline: float, show: Show) -> None:
        """Search in full. The keys that are not reached stay in the queue, behind any miss."""
        self._store.queue.request(keys, anew=True, priority=Priority.FOLLOW_UP)
        for _ in self._ticks(keys, deadline, show, list(Priority)):
            pass

    def _ticks(
        self, keys: Sequence[Key], deadline: float, show: Show, awaited: Sequence[Priority]
    ) -> Iterator[None]:
        pace = self._scheduler.pace
        pace.end_at(deadline)
        seconds, is_over = deadline - monotonic(), False
        for _ in foreground.dispatching(self._store, self._scheduler, keys, seconds, show, awaited):
            if is_over:  # a tick late, so that the last winners are shown
                return
            is_over = pace.is_closing and not self._scheduler.jobs
            if not pace.is_closing:
                yield

    def _seeds(self, keys: Sequence[Key]) -> Iterator[tuple[Key, Config]]:
        for key in keys:
            tunable, shape, target = registry.of(key), key.bucket, Target.parse(key.target)
            if target == CPU or not tunable.compiles_ahead:
                continue
            borrowed = self._store.results.neighbours(tunable, key, NEIGHBOURS)
            seeds = *borrowed, tunable.default(shape, target), *tunable.space(shape, target).starts
            for config in dict.fromkeys(map(Config, seeds)):
                if config.backend == TRITON and tunable.allows(config, shape, target):
                    yield key, config


@contextmanager
def timebox(
    store: Store,
    settings: Settings,
    devices: Sequence[Device],
    keys: Sequence[Key],
    calls: Mapping[Key, Any],
    seconds: float,
) -> Iterator[Timebox]:
    """`calls` are the server's own, whose layouts the candidates then get."""
    pace = Pace(seeds_first=seconds < len(keys) * settings.job_seconds)
    with foreground.scheduler_for(store, settings, devices, keys, pace=pace, calls=calls) as its:
        yield Timebox(store, its)
    # A search that was cut short has ended its job, and a daemon is to finish it.
    winners = store.results.winners_of(keys)
    hurried = [key for key in keys if key in winners and winners[key].is_hurried]
    store.queue.request(hurried, anew=True, priority=Priority.FOLLOW_UP)
