"""One device's timing worker, which the jobs on that device take turns to use."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from filelock import FileLock, Timeout

from tuner.client.hold import admit_worker, is_held
from tuner.core.errors import TunerError
from tuner.core.home import Home
from tuner.core.key import Key, digest
from tuner.core.settings import Settings
from tuner.core.space import Config
from tuner.core.target import CPU, Device
from tuner.core.trial import Outcome, Phase, Trial
from tuner.daemon.courtesy import Courtesy
from tuner.daemon.process import OUT_OF_MEMORY, Postponed, Worker, WorkerLost

Reply = dict[str, Any]

_LINGER_SECONDS, _LOCK_SECONDS = 2.0, 10.0
_PREPARE_SECONDS = 120.0
_WATCH_SECONDS = 0.05
_ATTEMPTS = 3  # one disturbed timing may be a hiccup of the host; three are a neighbour


class Bench:
    def __init__(
        self, device: Device, home: Home, settings: Settings, courtesy: Courtesy, cache: Path
    ) -> None:
        self._device, self._settings, self._courtesy = device, settings, courtesy
        self._home = home
        self._environment = {
            **device.select,
            "TRITON_CACHE_DIR": str(cache),
            "TRITON_INTERPRET": "1" if device.target == CPU else "0",
        }
        self._turn = threading.Lock()
        # `tuner tune` may be timing on the same device as the daemon.
        self._device_lock = FileLock(home.folder("locks") / f"device-{digest(device.identity)}")
        self._worker: Worker | None = None
        self._wanted: set[Key] = set()
        self._held_bytes, self._last_use, self._closed = 0, 0.0, False

    @property
    def held_bytes(self) -> int | None:
        """None while there is no worker, and so no GPU context."""
        worker = self._worker
        return self._held_bytes if worker is not None and worker.is_alive else None

    @contextmanager
    def holding(self, key: Key) -> Iterator[None]:
        """Keep the key's inputs on the device. The worker starts while configs compile."""
        self._wanted.add(key)
        try:
            if self._turn.acquire(blocking=False):
                try:
                    self._live_worker()
                finally:
                    self._turn.release()
            yield
        finally:
            self._wanted.discard(key)
            self._last_use = monotonic()

    def incumbent(self, key: Key, seconds: float) -> Config:
        if "config" not in (reply := self._ask("incumbent", key, seconds)):
            raise TunerError(f"its incumbent could not be found: {reply.get('detail')}")
        return Config(reply["config"])

    def trial(self, key: Key, config: Config, seconds: float) -> Trial:
        return _trial(config, Phase.SEARCH, self._ask("trial", key, seconds, config=config))

    def audit(self, key: Key, config: Config, seconds: float) -> Trial:
        return _trial(config, Phase.AUDIT, self._ask("audit", key, seconds, config=config))

    def race(
        self, key: Key, configs: Sequence[Config], seconds: float
    ) -> dict[Config, list[float]] | None:
        """Each config's time in each round. None if one of them failed."""
        reply = self._ask("race", key, seconds, configs=configs, patient=self._courtesy.gives_way)
        return dict(zip(configs, reply["rounds"], strict=True)) if "rounds" in reply else None

    def rest(self) -> bool:
        """Give the device's memory back once there is no work. True if none is held now."""
        if not self._wanted and self._turn.acquire(blocking=False):
            try:
                if monotonic() > self._last_use + _LINGER_SECONDS:
                    self._stop_worker()
            finally:
                self._turn.release()
        return self._worker is None

    def close(self) -> None:
        self._closed = True
        self._stop_worker()

    def _ask(self, method: str, key: Key, seconds: float, **arguments: Any) -> Reply:
        with self._turn, self._device_to_ourselves():
            if key not in self._wanted or self._courtesy.objection():
                raise Postponed
            try:
                for _ in range(_ATTEMPTS):
                    reply = self._attempt_if_room(method, key, seconds, arguments)
                    if not reply.get("disturbed"):
                        self._courtesy.note_steady_timing()
                        return reply
                if self._courtesy.gives_way:
                    raise self._courtesy.retreat()
                return reply
            finally:
                self._courtesy.note_own_work()

    @contextmanager
    def _device_to_ourselves(self) -> Iterator[None]:
        """The other process may be suspended, so the wait has a limit."""
        try:
            held = self._device_lock.acquire(_LOCK_SECONDS, poll_interval=0.005)
        except Timeout:
            raise Postponed("another tuner process is timing on this device", 1) from None
        with held:
            yield

    def _attempt_if_room(self, method: str, key: Key, seconds: float, arguments: Reply) -> Reply:
        """Memory that others have taken is the fault of neither the job nor the candidate."""
        try:
            reply = self._attempt(method, key, seconds, arguments)
        except TunerError as error:
            if OUT_OF_MEMORY.search(str(error)):
                self._blame_others(key, of_candidate=False)
            raise
        if reply.get("outcome") == Outcome.NO_MEMORY or (
            reply.get("outcome") in (Outcome.UNFIT, Outcome.CRASHED)
            and OUT_OF_MEMORY.search(reply["detail"])
        ):
            self._blame_others(key, of_candidate=method == "trial")
            return {**reply, "outcome": Outcome.NO_MEMORY}
        return reply

    def _blame_others(self, key: Key, *, of_candidate: bool) -> None:
        self._stop_worker()
        self._courtesy.note_worker_gone()
        self._courtesy.room.excuse(key, of_candidate=of_candidate)

    def _attempt(self, method: str, key: Key, seconds: float, arguments: Reply) -> Reply:
        worker = self._live_worker()
        try:
            if self._courtesy.gives_way and self._courtesy.has_been_quiet:
                probed = worker.call("probe", self._settings.trial_seconds)
                if probed.get("disturbed"):
                    return probed
            prepared = worker.call("prepare", _PREPARE_SECONDS, key=key, wanted=list(self._wanted))
        except WorkerLost as lost:
            prepared = {"failure": f"the worker {lost.outcome}: {lost}"}
        if "failure" in prepared:
            self._stop_worker()
            raise TunerError(f"its inputs could not be made: {prepared['failure']}")
        self._held_bytes = prepared["held_bytes"]
        try:
            reply = worker.call(method, seconds, key=key, **arguments)
        except WorkerLost as lost:
            reply = {"outcome": lost.outcome, "detail": str(lost)}
        if "failure" in reply or reply.get("outcome") in (Outcome.CRASHED, Outcome.HUNG):
            self._stop_worker()
        if "failure" in reply:
            raise TunerError(reply["failure"])
        return reply

    def _live_worker(self) -> Worker:
        worker = self._worker
        if not self._closed and (worker is None or not worker.is_alive):
            worker = self._start_worker()
            self._worker, self._held_bytes = worker, 0
        if self._closed or worker is None:
            self._stop_worker()
            raise Postponed
        return worker

    def _start_worker(self) -> Worker:
        if (admission := admit_worker(self._home)) is None:
            raise Postponed
        try:
            # The worker has the descriptor too, in case this process is killed.
            worker = Worker(
                "tuner.worker.timer", str(self._device.target), str(self._settings.memory_fraction),
                environment=self._environment, descriptors=[admission],
            )  # fmt: skip
        except BaseException:
            os.close(admission)
            raise
        threading.Thread(target=self._watch, args=(worker, admission), daemon=True).start()
        return worker

    def _watch(self, worker: Worker, admission: int) -> None:
        """On a thread of its own: a hold must not wait for a trial, or for the database."""
        while not worker.has_ended:
            if is_held(self._home):
                self._wanted.clear()  # so every job goes back, and asks for room anew
                worker.stop()
            sleep(_WATCH_SECONDS)
        os.close(admission)

    def _stop_worker(self) -> None:
        if (worker := self._worker) is not None:
            worker.stop()
            self._worker = None


def _trial(config: Config, phase: Phase, reply: Reply) -> Trial:
    measured = reply.get("time_us"), reply.get("error"), reply.get("detail", "")
    return Trial(config, phase, Outcome(reply["outcome"]), *measured)
