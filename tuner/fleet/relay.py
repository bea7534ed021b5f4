"""The store, as an actor sees it. Only the driver opens the database, or knows its password.

An actor cannot call its driver. So its calls wait here until the driver comes for them, and the
driver brings the answers when it comes again.
"""

import itertools
import queue
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from tuner.core.errors import TunerError
from tuner.core.home import Home
from tuner.db.publisher import Publisher


class Call(NamedTuple):
    number: int
    part: str  # of the store
    method: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Relay:
    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._awaited: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()

    def call(self, part: str, method: str, /, *arguments: Any, **keywords: Any) -> Any:
        number = next(self._numbers)
        awaited = self._awaited[number] = Future()
        self._calls.put(Call(number, part, method, arguments, keywords))
        if isinstance(answer := awaited.result(), TunerError):
            raise answer
        return answer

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


class RemoteStore:
    """As much of a Store as a Crew uses."""

    def __init__(self, relay: Relay, home: Home) -> None:
        self.home, self.database = home, _RemoteDatabase()
        self.queue, self.results = _Part(relay, "queue"), _Part(relay, "results")
        feed: Any = _Part(relay, "feed")
        # The node's own snapshots may be those of another database.
        self.publisher = Publisher(feed, Home(home.folder("fleet")))


class _Part:
    def __init__(self, relay: Relay, name: str) -> None:
        self._relay, self._name = relay, name

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._relay.call, self._name, method)


class _RemoteDatabase:
    is_shared = True

    def waiting_out_outages(self, goes_on: Callable[[], bool]) -> AbstractContextManager[None]:
        """The driver does the waiting."""
        return nullcontext()
