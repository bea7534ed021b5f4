"""Finds the winners of an earlier kernel or Triton, and queues their rechecks and searches."""

import logging
from collections import defaultdict
from time import monotonic
from typing import NamedTuple

from tuner.core import registry
from tuner.core.errors import TunerError
from tuner.core.key import Key
from tuner.daemon.capabilities import Capabilities
from tuner.db import Store
from tuner.db.queue import RECHECKS, Job, Priority, State
from tuner.exchange.keys import Standing, Versions

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 5.0  # the misses of a server that starts with the daemon come first


class Survey(NamedTuple):
    """Keys are today's, and the most used come first."""

    outdated: list[Key]  # without a current winner
    unsearched: list[Key]  # those of the most used whose current winner has only been rechecked
    problems: dict[Key, str]  # outdated shapes that cannot be made current here and now
    uses: dict[Key, int]
    sizes: dict[Key, list[int]]
    jobs: dict[Key, Job]

    def carry_over_use(self, store: Store) -> None:
        """What applications reported under the old keys, for the new keys' jobs."""
        store.queue.note_uses({key: self.uses[key] for key in self.outdated})
        store.queue.note_sizes({key: self.sizes[key] for key in self.outdated})


def survey(store: Store, capabilities: Capabilities, max_searches: int) -> Survey:
    """Of the shapes, on this node's targets, that have an outdated winner."""
    versions, kernels = Versions(store.results), set(registry.names())
    is_rechecked: dict[Key, bool] = {}  # by the keys of current winners
    old_keys: dict[Key, list[Key]] = defaultdict(list)
    problems: dict[Key, str] = {}
    for target in capabilities.targets:
        # Where use was never reported, the order of tuning holds: a model's costly shapes first.
        for each in sorted(store.results.summaries(target), key=lambda each: each.tuned_at):
            if versions.is_current(each.key):
                is_rechecked[each.key] = each.is_rechecked
                continue
            try:
                old_keys[_successor(each.key, versions, kernels)].append(each.key)
            except TunerError as error:
                if versions.standing(each.key) is Standing.OUTDATED:
                    problems[each.key] = str(error)
    jobs = store.queue.find(key for new, old in old_keys.items() for key in (new, *old))
    its_jobs = {new: [jobs[k] for k in (new, *old) if k in jobs] for new, old in old_keys.items()}
    uses = {key: max((job.uses for job in its), default=0) for key, its in its_jobs.items()}
    sizes = {key: [size for job in its for size in job.sizes] for key, its in its_jobs.items()}
    for key in old_keys:
        if key not in is_rechecked and (problem := capabilities.problem(key)):
            problems[key] = problem
    ranked = sorted((key for key in uses if key not in problems), key=lambda key: -uses[key])
    outdated = [key for key in ranked if key not in is_rechecked]
    unsearched = [key for key in ranked[:max_searches] if is_rechecked.get(key)]
    return Survey(outdated, unsearched, problems, uses, sizes, jobs)


def _successor(key: Key, versions: Versions, kernels: set[str]) -> Key:
    if registry.is_recorded(key.kernel):
        raise TunerError("it is tuned on a recorded call, so an application must launch it first")
    if key.kernel not in kernels:
        raise TunerError(f"{key.kernel} is not installed here")
    return versions.successor(key)


class IdleQueuer:
    """Does for a daemon what `tuner tune --outdated` does, at priorities below every miss."""

    def __init__(self, store: Store, capabilities: Capabilities, max_searches: int) -> None:
        self._store, self._capabilities, self._max_searches = store, capabilities, max_searches
        self._not_before = monotonic() + _SETTLE_SECONDS
        self._stamp: object = None
        self._surveyed: dict[Key, int] = {}  # the outdated versions that nothing is left to do for

    def run(self) -> None:
        """A survey reads every winner, so it is made only when there may be something new."""
        store, queue = self._store, self._store.queue
        if monotonic() < self._not_before or (stamp := store.feed.stamp()) == self._stamp:
            return
        if queue.open_count(self._capabilities.claim_filter()._replace(priorities=RECHECKS)):
            return
        is_current = Versions().is_current
        old = {key: n for key, n in store.results.versions().items() if not is_current(key)}
        if old != self._surveyed:
            found = survey(store, self._capabilities, self._max_searches)
            # A key that has a job is a miss's, or has failed, which no repeat would mend.
            if fresh := [key for key in found.outdated if key not in found.jobs]:
                log.info("%d shapes have outdated winners, to be rechecked when idle", len(fresh))
                queue.offer(fresh, Priority.IDLE_RECHECK)
                found.carry_over_use(store)
                return
            jobs = found.jobs
            due = (k for k in found.unsearched if k not in jobs or jobs[k].state is State.DONE)
            queue.offer(due, Priority.IDLE_SEARCH)
        self._stamp, self._surveyed = stamp, old
