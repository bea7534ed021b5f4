"""The job store, as an actor sees it. Only the driver opens the database, or knows its password.

An actor cannot call its driver. So its calls wait here until the driver polls for them, and the
next poll brings the answers.
"""

import itertools
import queue
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar, cast

from tuner.core.errors import TunerError
from tuner.core.trial import Trial, Winner
from tuner.daemon.jobstore import History, JobStore, Predecessor
from tuner.db.queue import ClaimFilter, Job

T = TypeVar("T")


class Call(NamedTuple):
    number: int
    method: str  # of JobStore
    arguments: tuple[Any, ...]


class RemoteJobStore:
    is_shared = True

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._awaited: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()

    def has_claimable(self, claim_filter: ClaimFilter) -> bool:
        return self._call(JobStore.has_claimable, claim_filter)

    def claim(self, claim_filter: ClaimFilter, card: str) -> Job | None:
        return self._call(JobStore.claim, claim_filter, card)

    def history(self, job: Job) -> History:
        return self._call(JobStore.history, job)

    def predecessor(self, job: Job) -> Predecessor:
        return self._call(JobStore.predecessor, job)

    def record(self, job: Job, trial: Trial) -> bool:
        return self._call(JobStore.record, job, trial)

    def promote(self, job: Job, winner: Winner) -> bool:
        return self._call(JobStore.promote, job, winner)

    def put_back(self, job: Job, reason: str | None = None, seconds: float = 0) -> None:
        self._call(JobStore.put_back, job, reason, seconds)

    def turn_to_search(self, job: Job, reason: str) -> None:
        self._call(JobStore.turn_to_search, job, reason)

    def mark_unservable(self, job: Job, problem: str) -> None:
        self._call(JobStore.mark_unservable, job, problem)

    def fail(self, job: Job, reason: str) -> None:
        self._call(JobStore.fail, job, reason)

    def waiting_out_outages(self, goes_on: Callable[[], bool]) -> AbstractContextManager[None]:
        """The driver does the waiting."""
        return nullcontext()

    def exchange(self, answers: Mapping[int, Any], seconds: float) -> list[Call]:
        """Hand out answers, by their calls' numbers, and wait that long for new calls."""
        for number, answer in answers.items():
            self._awaited.pop(number).set_result(answer)
        calls = []
        with suppress(queue.Empty):
            calls.append(self._calls.get(timeout=seconds))
            while True:
                calls.append(self._calls.get_nowait())
        return calls

    def _call(self, method: Callable[..., T], *arguments: Any) -> T:
        number = next(self._numbers)
        awaited = self._awaited[number] = Future()
        self._calls.put(Call(number, method.__name__, arguments))
        if isinstance(answer := awaited.result(), TunerError):
            raise answer
        return cast(T, answer)


def answer(store: JobStore, call: Call) -> Any:
    """The driver's side. An error travels back as the answer."""
    try:
        return getattr(store, call.method)(*call.arguments)
    except TunerError as error:
        return error
