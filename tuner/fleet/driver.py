"""Keeps one actor on each GPU, replaces those that are lost, and watches the jobs."""

import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import monotonic, sleep
from typing import Any, Self

import ray
from ray.exceptions import GetTimeoutError, RayError

from tuner.core.errors import TunerError, summary
from tuner.core.key import Key
from tuner.core.snapshot import key_id
from tuner.daemon.foreground import Estimate, Progress
from tuner.db import Store
from tuner.fleet.actor import Greeting, Order, TunerActor
from tuner.fleet.desk import Desk, Seat

_START_SECONDS, _SILENT_SECONDS = 120.0, 60.0
_TICK_SECONDS, _RENEW_SECONDS = 0.25, 2.0
_MOST_LOSSES = 3  # in a row, with no job ended between them


class _Dismissed(Exception):
    """The run is over."""


class _Post:
    """One GPU's worth of the cluster, and the actors that hold it one after another."""

    def __init__(self, order: Order, over: threading.Event, tell: Callable[[str], None]) -> None:
        self._order, self._over, self._tell = order, over, tell
        self._actor: Any = None
        self.greeting: Greeting | None = None
        self.seat = Seat("", ())
        self.trouble: str | None = None  # why it has been given up

    def fill(self) -> None:
        """A timing worker takes one core, but Ray's count of them must not keep a GPU idle."""
        try:
            self._actor = ray.remote(num_gpus=1, num_cpus=0)(TunerActor).remote()
            greeting = self._await(self._actor.greet.remote(self._order), _START_SECONDS)
        except (RayError, ConnectionError) as error:
            greeting = TunerError(_cause(error))
        if isinstance(greeting, TunerError):
            self._give_up(f"an actor did not start: {greeting}")
        else:
            self.greeting = greeting

    def serve(self, store: Store, desk: Desk, wanted: Collection[Key]) -> None:
        losses = 0
        while self.greeting is not None:
            card, keys, obstacles = self.greeting
            only = {key_id(key) for key in keys if key in wanted and key not in obstacles}
            self.seat = Seat(card, only)
            try:
                with store.database.waiting_out_outages(lambda: not self._over.is_set()):
                    self._answer(desk)
            except (RayError, ConnectionError) as error:
                lost = f"the actor on {card} was lost: {_cause(error)}"
            self.vacate()
            desk.vacate(self.seat)
            losses = 1 if self.seat.ended else losses + 1
            if losses < _MOST_LOSSES:
                self._tell(f"{lost}; starting another")
                self.fill()
            else:
                self._give_up(lost)

    def vacate(self) -> None:
        actor, self._actor, self.seat.running = self._actor, None, {}
        if actor is not None:
            ray.kill(actor)

    def _answer(self, desk: Desk) -> None:
        answers: dict[int, Any] = {}
        while True:
            report = self._await(self._actor.exchange.remote(answers), _SILENT_SECONDS)
            self.seat.running = report.running
            answers = {call.number: desk.answer(self.seat, call) for call in report.calls}

    def _await(self, reply: Any, seconds: float) -> Any:
        deadline = monotonic() + seconds
        while not self._over.is_set():
            try:
                return ray.get(reply, timeout=_TICK_SECONDS)
            except GetTimeoutError:
                if monotonic() > deadline:
                    raise GetTimeoutError(f"no answer within {seconds:g} s") from None
        raise _Dismissed

    def _give_up(self, trouble: str) -> None:
        self.vacate()
        self.greeting, self.trouble = None, trouble
        self._tell(trouble)


class Driver:
    """`start` says what the actors can do, and `tune` has them do it. `tell` hears of losses."""

    def __init__(self, store: Store, order: Order, gpus: int, tell: Callable[[str], None]) -> None:
        self._store, self._desk, self._over = store, Desk(store), threading.Event()
        self._tell, self._has_started = tell, False
        self._posts = [_Post(order, self._over, self._note) for _ in range(gpus)]
        self._threads = ThreadPoolExecutor(gpus, thread_name_prefix="post")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._threads.shutdown()
        for post in self._posts:
            post.vacate()
        self._desk.close()
        self._store.publisher.publish()

    def start(self) -> list[Greeting]:
        list(self._threads.map(_Post.fill, self._posts))
        troubles = dict.fromkeys(post.trouble for post in self._posts if post.trouble)
        if not (greetings := [post.greeting for post in self._posts if post.greeting]):
            raise TunerError(next(iter(troubles)))
        self._has_started = True
        for trouble in troubles:
            self._tell(trouble)
        return greetings

    def tune(self, keys: Sequence[Key], show: Callable[[Progress], None], seconds: float) -> None:
        """Start `keys` in order, and return once all have ended or `seconds` have passed."""
        store, wanted = self._store, frozenset(keys)
        store.queue.request(keys, anew=True)
        serving = [self._threads.submit(p.serve, store, self._desk, wanted) for p in self._posts]
        waiting, renew_at, estimate = list(keys), 0.0, Estimate(monotonic())
        deadline = monotonic() + seconds
        with store.database.waiting_out_outages():
            while waiting and (now := monotonic()) < deadline:
                for ended in filter(lambda post: post.done(), serving):
                    ended.result()
                self._require_actors_for(waiting)
                if now > renew_at:
                    self._desk.renew()
                    store.publisher.publish()
                    renew_at = now + _RENEW_SECONDS
                jobs = store.queue.find(waiting).values()
                for job in jobs:
                    estimate.note(job, now)
                waiting = [job.key for job in jobs if job.state.is_open]
                running = dict(each for post in self._posts for each in post.seat.running.items())
                done = len(keys) - len(waiting) + sum(running.values())
                closed = [job for job in jobs if not job.state.is_open]
                show(Progress(done, list(running), closed, estimate.seconds_left(waiting, now)))
                sleep(_TICK_SECONDS if waiting else 0)

    def _require_actors_for(self, waiting: Sequence[Key]) -> None:
        """Other targets' shapes are finished first."""
        left = set(waiting)
        for post in self._posts:
            if (its := post.greeting) and left.intersection(its.keys).difference(its.obstacles):
                return
        targets = ", ".join(sorted({key.target for key in left}))
        raise TunerError(f"no actor is left for {targets}, so {len(left)} shapes stay in the queue")

    def _note(self, line: str) -> None:
        if self._has_started:
            self._tell(line)


def _cause(error: Exception) -> str:
    """Ray's messages run to many lines, with the cause last."""
    if isinstance(cause := getattr(error, "cause", None), Exception):
        return summary(cause, 200)
    last_line = str(error).strip().rpartition("\n")[2].strip()
    return last_line.partition(". ")[0][:200]
