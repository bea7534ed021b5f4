"""What a scheduler needs of the database, as a protocol: a Ray actor's store is on its driver."""

import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import NamedTuple, Protocol

from tuner.core import registry
from tuner.core.errors import TunerError
from tuner.core.fields import Shape
from tuner.core.key import Key
from tuner.core.server_records import servers_in
from tuner.core.snapshot import bucketed_fields
from tuner.core.space import Config, Overrides
from tuner.core.trial import Trial, Winner
from tuner.db import Store
from tuner.db.queue import ClaimFilter, Job
from tuner.db.results import Results
from tuner.exchange.keys import Versions
from tuner.exchange.warm_start import warm_starts_for

_MAX_NEIGHBOURS, _MAX_OTHER_SHAPES = 8, 16


class History(NamedTuple):
    """What is known of a job's key when a run of it starts."""

    winner: Config | None
    overrides: Overrides  # what applications run in parts of the bucket
    neighbours: list[Config]  # in the order in which an application would borrow them
    trusted: list[Config]  # the one that it would borrow in place of the kernel's `stock`, if any
    hints: list[Config]
    bans: frozenset[Config]
    trials: list[Trial]  # of interrupted runs of this job; no time is from another card
    sizes: Sequence[int]  # within the bucket, as applications report them
    other_shapes: list[tuple[Shape, dict[Config, float]]]  # of the kernel, with their times


class Predecessor(NamedTuple):
    """What a recheck starts from."""

    winner: Winner | None  # the newest outdated one of the job's shape
    bans: frozenset[Config]  # of the shape, under any version


class JobStore(Protocol):
    """`record` and `promote` return False, and store nothing, if the lease has passed on."""

    is_shared: bool  # whether other nodes take jobs from the same queue

    def has_claimable(self, claim_filter: ClaimFilter) -> bool: ...
    def claim(self, claim_filter: ClaimFilter, card: str) -> Job | None: ...
    def history(self, job: Job) -> History: ...
    def predecessor(self, job: Job) -> Predecessor: ...
    def record(self, job: Job, trial: Trial) -> bool: ...
    def promote(self, job: Job, winner: Winner) -> bool: ...
    def put_back(self, job: Job, reason: str | None = None, seconds: float = 0) -> None: ...
    def turn_to_search(self, job: Job, reason: str) -> None: ...
    def mark_unservable(self, job: Job, problem: str) -> None: ...
    def fail(self, job: Job, reason: str) -> None: ...
    def waiting_out_outages(self, goes_on: Callable[[], bool]) -> AbstractContextManager[None]: ...


class LocalJobStore:
    def __init__(self, store: Store) -> None:
        self._store, self._queue, self._results = store, store.queue, store.results
        self.is_shared = store.database.is_shared
        self._successor = cache(Versions().successor)

    def has_claimable(self, claim_filter: ClaimFilter) -> bool:
        return self._queue.has_claimable(claim_filter)

    def claim(self, claim_filter: ClaimFilter, card: str) -> Job | None:
        owner = f"{socket.gethostname()}:{os.getpid()}:{threading.get_native_id()}"
        return self._queue.claim(owner, claim_filter, card)

    def history(self, job: Job) -> History:
        key, results = job.key, self._results
        winner, tunable = results.winner(key), registry.of(key)
        # What servers run on is the first hint: without its time, a restart's gain is unknown.
        in_use = {c for server in servers_in(self._store.home) for c in server.configs.get(key, ())}
        return History(
            winner.config if winner else None,
            results.served_overrides(tunable, key) if tunable.split_field else (),
            results.neighbours(tunable, key, _MAX_NEIGHBOURS),
            results.neighbours(tunable, key, 1, only_trusted=True),
            [*sorted(in_use, key=lambda config: config.text), *warm_starts_for(results, key)],
            frozenset(results.bans(key)),
            results.resumable_trials(job),
            self._queue.find([key]).get(key, job).sizes,  # which may have come since the claim
            results.other_shapes(job, _MAX_OTHER_SHAPES),
        )

    def predecessor(self, job: Job) -> Predecessor:
        bans = self._results.bans(job.key, unchecked=True)
        winner = next(predecessors(self._results, job.key, self._successor), None)
        if winner is not None:  # its shape may have been spelled otherwise
            bans |= self._results.bans(winner.key, unchecked=True)
        return Predecessor(winner, frozenset(bans))

    def record(self, job: Job, trial: Trial) -> bool:
        return self._results.record(job, trial)

    def promote(self, job: Job, winner: Winner) -> bool:
        if promoted := self._results.promote(job, winner, bucketed_fields(registry.of(job.key))):
            self._store.publisher.publish()
        return promoted

    def put_back(self, job: Job, reason: str | None = None, seconds: float = 0) -> None:
        self._queue.put_back(job, reason, seconds)

    def turn_to_search(self, job: Job, reason: str) -> None:
        self._queue.turn_to_search(job, reason)
        self._store.publisher.publish()  # it may have banned what applications run

    def mark_unservable(self, job: Job, problem: str) -> None:
        self.put_back(job)
        self._queue.judge({job.key: problem})

    def fail(self, job: Job, reason: str) -> None:
        self._queue.fail(job, reason)

    def waiting_out_outages(self, goes_on: Callable[[], bool]) -> AbstractContextManager[None]:
        return self._store.database.waiting_out_outages(goes_on)


def predecessors(results: Results, key: Key, successor: Callable[[Key], Key]) -> Iterator[Winner]:
    """Its outdated winners, and then those from before the kernel changed its fields or buckets."""
    yield from results.outdated_winners(key)
    for winner in results.outdated_winners(key, of_any_shape=True):
        with suppress(TunerError):
            if winner.key.shape != key.shape and successor(winner.key) == key:
                yield winner
