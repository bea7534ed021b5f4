"""Keeps one actor on each GPU, replaces those that are lost, and watches the jobs."""

import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any, Self

import ray
from ray.exceptions import GetTimeoutError, RayError

from tuner.core.errors import TunerError, summary
from tuner.core.key import Key
from tuner.core.snapshot import key_id
from tuner.daemon.foreground import Progress, watch
from tuner.db import Store
from tuner.fleet.actor import ActorInfo, ActorSpec, TunerActor
from tuner.fleet.broker import BrokeredJobStore, LeaseBroker
from tuner.fleet.relay import answer

_START_SECONDS, _SILENT_SECONDS = 120.0, 60.0
_TICK_SECONDS = 0.25
_MAX_LOSSES = 3  # in a row, with no job ended between them


class _RunEnded(Exception):
    """The run is over."""


class _GpuSlot:
    """One GPU's worth of the cluster, and the actors that hold it one after another."""

    def __init__(self, spec: ActorSpec, over: threading.Event, tell: Callable[[str], None]) -> None:
        self._spec, self._over, self._tell = spec, over, tell
        self._actor: Any = None
        self.info: ActorInfo | None = None  # None while an actor starts, on whichever card is free
        self.running: dict[str, float] = {}  # each job, with the part of it that is done
        self.problem: str | None = None  # why it has been given up

    def start_actor(self) -> None:
        """A timing worker takes one core, but Ray's count of them must not keep a GPU idle."""
        self.info = None
        try:
            self._actor = ray.remote(num_gpus=1, num_cpus=0)(TunerActor).remote()
            info = self._await(self._actor.start.remote(self._spec), _START_SECONDS)
        except (RayError, ConnectionError) as error:
            info = TunerError(_cause(error))
        if isinstance(info, TunerError):
            self._give_up(f"an actor did not start: {info}")
        else:
            self.info = info

    def serve(self, broker: LeaseBroker, wanted: Collection[Key]) -> None:
        losses = 0
        while self.info is not None:
            card, keys, problems = self.info
            only = {key_id(key) for key in keys if key in wanted and key not in problems}
            store = BrokeredJobStore(broker, card, only)
            try:
                with store.waiting_out_outages(lambda: not self._over.is_set()):
                    self._answer(store)
            except (RayError, ConnectionError) as error:
                lost = f"the actor on {card} was lost: {_cause(error)}"
            self.kill_actor()
            broker.orphan(store)
            losses = 1 if store.has_ended_a_job else losses + 1
            if losses < _MAX_LOSSES:
                self._tell(f"{lost}; starting another")
                self.start_actor()
            else:
                self._give_up(lost)

    def kill_actor(self) -> None:
        actor, self._actor, self.running = self._actor, None, {}
        if actor is not None:
            ray.kill(actor)

    def _answer(self, store: BrokeredJobStore) -> None:
        answers: dict[int, Any] = {}
        while True:
            report = self._await(self._actor.exchange.remote(answers), _SILENT_SECONDS)
            self.running = report.running
            answers = {call.number: answer(store, call) for call in report.calls}

    def _await(self, reply: Any, seconds: float) -> Any:
        deadline = monotonic() + seconds
        while not self._over.is_set():
            try:
                return ray.get(reply, timeout=_TICK_SECONDS)
            except GetTimeoutError:
                if monotonic() > deadline:
                    raise GetTimeoutError(f"no answer within {seconds:g} s") from None
        raise _RunEnded

    def _give_up(self, problem: str) -> None:
        self.kill_actor()
        self.info, self.problem = None, problem
        self._tell(problem)


class Driver:
    """`start` says what the actors can do, and `tune` has them do it. `tell` hears of losses."""

    def __init__(
        self, store: Store, spec: ActorSpec, gpus: int, tell: Callable[[str], None]
    ) -> None:
        self._store, self._broker, self._over = store, LeaseBroker(store), threading.Event()
        self._tell, self._has_started = tell, False
        self._slots = [_GpuSlot(spec, self._over, self._note) for _ in range(gpus)]
        self._threads = ThreadPoolExecutor(gpus, thread_name_prefix="slot")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._threads.shutdown()
        for slot in self._slots:
            slot.kill_actor()
        self._broker.close()
        self._store.publisher.publish()

    def start(self) -> list[ActorInfo]:
        list(self._threads.map(_GpuSlot.start_actor, self._slots))
        problems = dict.fromkeys(slot.problem for slot in self._slots if slot.problem)
        if not (infos := [slot.info for slot in self._slots if slot.info]):
            raise TunerError(next(iter(problems)))
        self._has_started = True
        for problem in problems:
            self._tell(problem)
        return infos

    def tune(self, keys: Sequence[Key], show: Callable[[Progress], None], seconds: float) -> None:
        """Start `keys` in order, and return once all have ended or `seconds` have passed."""
        store, wanted = self._store, frozenset(keys)
        store.queue.request(keys, anew=True)
        serving = [self._threads.submit(slot.serve, self._broker, wanted) for slot in self._slots]

        def progress() -> dict[str, float]:
            return {job: done for slot in self._slots for job, done in slot.running.items()}

        ticks = watch(store, keys, seconds, self._broker.renew, progress, show, _TICK_SECONDS)
        with store.database.waiting_out_outages():
            for waiting in ticks:
                for ended in filter(lambda slot: slot.done(), serving):
                    ended.result()
                self._require_actors_for(waiting)

    def _require_actors_for(self, waiting: Sequence[Key]) -> None:
        """Other targets' shapes are finished first."""
        left = set(waiting)
        for slot in self._slots:
            if (its := slot.info) is None and slot.problem is None:
                return  # its next actor may be on any card
            if its and left.intersection(its.keys).difference(its.problems):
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
