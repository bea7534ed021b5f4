"""The daemon's end of one device's timing worker, which that device's jobs use in turn."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic, sleep
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from tuner.client.hold import admit_worker, is_held
from tuner.core.errors import TunerError
from tuner.core.fields import Shape
from tuner.core.home import Home
from tuner.core.key import Key, digest
from tuner.core.space import Config
from tuner.core.target import CPU, Device
from tuner.core.trial import Outcome, Phase, Trial
from tuner.daemon.admission import Admission
from tuner.daemon.faults import checked_call
from tuner.daemon.process import OUT_OF_MEMORY, Postponed, Worker, WorkerLost
from tuner.settings import Settings

Reply = dict[str, Any]
OnDisagreement = Callable[[Config, str], None]

_LINGER_SECONDS, _LOCK_SECONDS = 2.0, 10.0
_PREPARE_SECONDS = 120.0
_WATCH_SECONDS = 0.05
_ATTEMPTS = 3  # one disturbed timing may be a hiccup of the host; three are another process
_TIMINGS = frozenset({"time_us", "rounds", "times"})  # the fields of a reply that hold any


class Probe(NamedTuple):
    """One shape of a recheck."""

    shape: Shape
    audited: list[Config]
    raced: list[Config]


class Rechecked(NamedTuple):
    errors: dict[Config, float]  # the worst of each config
    times: list[dict[Config, float]]  # of the raced configs, at each probe


class TimingClient:
    def __init__(
        self, device: Device, home: Home, settings: Settings, admission: Admission, cache: Path
    ) -> None:
        self._device, self._settings, self._admission = device, settings, admission
        self._home, self._cache = home, cache
        self._environment = {
            **device.select,
            "TRITON_CACHE_DIR": str(cache),
            "TRITON_INTERPRET": "1" if device.target == CPU else "0",
        }
        self._request_lock = threading.Lock()
        # `tuner tune` may be timing on the same device as the daemon.
        self._device_lock = FileLock(home.folder("locks") / f"device-{digest(device.identity)}")
        self._worker: Worker | None = None
        self._wanted: dict[Key, OnDisagreement] = {}
        self._served: dict[Key, Any] = {}  # the calls whose layouts the inputs get
        self._held_bytes, self._last_use, self._closed = 0, 0.0, False

    @property
    def held_bytes(self) -> int | None:
        """None while there is no worker, and so no GPU context."""
        worker = self._worker
        return self._held_bytes if worker is not None and worker.is_alive else None

    @contextmanager
    def holding(
        self, key: Key, on_disagreement: OnDisagreement, served: Any = None
    ) -> Iterator[None]:
        """Keep the key's inputs on the device. The worker starts while configs compile."""
        self._wanted[key], self._served[key] = on_disagreement, served
        try:
            self.warm_up()
            yield
        finally:
            self._wanted.pop(key, None)
            self._served.pop(key, None)
            self._last_use = monotonic()

    def warm_up(self) -> None:
        """Start the worker without waiting for it."""
        if self._request_lock.acquire(blocking=False):
            try:
                self._ensure_worker()
            finally:
                self._request_lock.release()

    def incumbent(self, key: Key, seconds: float) -> Config:
        if "config" not in (reply := self._ask("incumbent", key, seconds)):
            raise TunerError(f"its incumbent could not be found: {reply.get('detail')}")
        return Config(reply["config"])

    def trial(self, key: Key, config: Config, seconds: float) -> Trial:
        patient = self._admission.waits_for_idle
        reply = self._ask("trial", key, seconds, config=config, patient=patient)
        return _trial(config, Phase.SEARCH, reply)

    def audit(self, key: Key, config: Config, seconds: float) -> Trial:
        return _trial(config, Phase.AUDIT, self._ask("audit", key, seconds, config=config))

    def race(
        self, key: Key, configs: Sequence[Config], seconds: float, sample: Shape | None = None
    ) -> dict[Config, list[float]] | Trial:
        """Each config's time in each round. Or the failure, as `recheck` gives it.

        At a `sample` of the bucket the race is short, and each config is checked there first.
        """
        patient = self._admission.waits_for_idle
        reply = self._ask("race", key, seconds, configs=configs, patient=patient, sample=sample)
        if "rounds" not in reply:
            config = Config(reply.get("config", configs[0]))
            return _trial(config, Phase.SAMPLE if sample else Phase.FINAL, reply)
        return dict(zip(configs, reply["rounds"], strict=True))

    def recheck(self, key: Key, probes: Sequence[Probe], seconds: float) -> Rechecked | Trial:
        """Or the failure. Only a wrong result is known to be that of the trial's config."""
        patient = self._admission.waits_for_idle
        reply = self._ask("recheck", key, seconds, probes=probes, patient=patient)
        if "times" not in reply:
            return _trial(Config(reply.get("config", probes[0].audited[0])), Phase.AUDIT, reply)
        errors = dict(zip(probes[0].audited, reply["errors"], strict=True))
        pairs = zip(probes, reply["times"], strict=True)
        return Rechecked(errors, [dict(zip(p.raced, its, strict=True)) for p, its in pairs])

    def stop_if_idle(self) -> bool:
        """Give the device's memory back once there is no work. True if none is held now."""
        if not self._wanted and self._request_lock.acquire(blocking=False):
            try:
                if monotonic() > self._last_use + _LINGER_SECONDS:
                    self._stop_worker()
            finally:
                self._request_lock.release()
        return self._worker is None

    def close(self) -> None:
        self._closed = True
        self._stop_worker()

    def _ask(self, method: str, key: Key, seconds: float, **arguments: Any) -> Reply:
        with self._request_lock, self._device_locked():
            if key not in self._wanted or self._admission.problem():
                raise Postponed
            try:
                for _ in range(_ATTEMPTS):
                    reply = self._attempt_within_memory(method, key, seconds, arguments)
                    if not self._was_disturbed(reply):
                        self._admission.note_steady_timing()
                        return reply
                if self._admission.waits_for_idle:
                    raise self._admission.back_off()
                return reply
            finally:
                self._admission.note_own_work()

    def _was_disturbed(self, reply: Reply) -> bool:
        is_timing = not _TIMINGS.isdisjoint(reply)
        return bool(reply.get("disturbed")) or (is_timing and self._admission.is_contended())

    @contextmanager
    def _device_locked(self) -> Iterator[None]:
        """The other process may be suspended, so the wait has a limit."""
        try:
            held = self._device_lock.acquire(_LOCK_SECONDS, poll_interval=0.005)
        except Timeout:
            raise Postponed("another tuner process is timing on this device", 1) from None
        with held:
            yield

    def _attempt_within_memory(
        self, method: str, key: Key, seconds: float, arguments: Reply
    ) -> Reply:
        """Memory that others have taken is the fault of neither the job nor the candidate."""
        try:
            reply = self._attempt(method, key, seconds, arguments)
        except TunerError as error:
            if OUT_OF_MEMORY.search(str(error)):
                self._after_out_of_memory(key, of_candidate=False)
            raise
        if reply.get("outcome") == Outcome.NO_MEMORY or (
            reply.get("outcome") in (Outcome.UNFIT, Outcome.CRASHED)
            and OUT_OF_MEMORY.search(reply["detail"])
        ):
            self._after_out_of_memory(key, of_candidate=method == "trial")
            return {**reply, "outcome": Outcome.NO_MEMORY}
        return reply

    def _after_out_of_memory(self, key: Key, *, of_candidate: bool) -> None:
        self._stop_worker()
        self._admission.postpone_if_crowded(key, of_candidate=of_candidate)

    def _attempt(self, method: str, key: Key, seconds: float, arguments: Reply) -> Reply:
        if (prepared := self._prepare(key)).get("disturbed"):
            return prepared
        try:
            reply = self._call(method, seconds, key=key, **arguments)
        except WorkerLost as lost:
            reply = {"outcome": lost.outcome, "detail": str(lost)}
        if "failure" in reply or reply.get("outcome") in (Outcome.CRASHED, Outcome.HUNG):
            self._stop_worker()
        if "failure" in reply:
            raise TunerError(reply["failure"])
        return reply

    def _prepare(self, key: Key) -> Reply:
        """Without a reference this runs configs, and the next worker skips one that crashed it."""
        for _ in range(_ATTEMPTS):
            self._ensure_worker()
            try:
                if self._admission.waits_for_idle and self._admission.has_been_quiet:
                    probed = self._call("probe", self._settings.trial_seconds)
                    if probed.get("disturbed"):
                        return probed
                inputs = {"wanted": list(self._wanted), "served": self._served.get(key)}
                reply = self._call("prepare", _PREPARE_SECONDS, key=key, **inputs)
                break
            except WorkerLost as lost:
                reply = {"failure": f"the worker {lost.outcome}: {lost}"}
        if "failure" in reply:
            self._stop_worker()
            raise TunerError(f"its inputs could not be made: {reply['failure']}")
        self._held_bytes = reply["held_bytes"]
        if (on_disagreement := self._wanted.get(key)) is None:
            raise Postponed
        for each in reply.get("disagreements", ()):
            on_disagreement(Config(each["config"]), each["detail"])
        return reply

    def _call(self, method: str, seconds: float, **arguments: Any) -> Reply:
        if (worker := self._worker) is None:  # another thread has stopped it
            raise Postponed
        return checked_call(worker, self._cache, method, seconds, **arguments)

    def _ensure_worker(self) -> None:
        worker = self._worker
        if not self._closed and (worker is None or worker.is_spent):
            worker = self._start_worker()
            self._worker, self._held_bytes = worker, 0
        if self._closed or worker is None:
            self._stop_worker()
            raise Postponed

    def _start_worker(self) -> Worker:
        if (lock := admit_worker(self._home)) is None:
            raise Postponed
        try:
            # The worker has the descriptor too, in case this process is killed.
            worker = Worker(
                "tuner.worker.timer", str(self._device.target), str(self._settings.memory_fraction),
                environment=self._environment, descriptors=[lock],
            )  # fmt: skip
        except BaseException:
            os.close(lock)
            raise
        threading.Thread(target=self._watch, args=(worker, lock), daemon=True).start()
        return worker

    def _watch(self, worker: Worker, lock: int) -> None:
        """On a thread of its own: a hold must not wait for a trial, or for the database."""
        while not worker.has_ended:
            if is_held(self._home):
                self._wanted.clear()  # so every job goes back, and is admitted anew
                worker.stop()
            sleep(_WATCH_SECONDS)
        try:
            self._admission.await_freed_memory()  # a holder measures it as soon as the lock is free
        finally:
            os.close(lock)

    def _stop_worker(self) -> None:
        if (worker := self._worker) is not None:
            worker.stop()
            self._worker = None


def _trial(config: Config, phase: Phase, reply: Reply) -> Trial:
    measured = reply.get("time_us"), reply.get("error"), reply.get("detail", "")
    return Trial(config, phase, Outcome(reply["outcome"]), *measured)
