"""What runs on each GPU of the cluster: an ordinary scheduler, whose store is on the driver."""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import ray

import tuner
from tuner.core import registry
from tuner.core.errors import TunerError, summary
from tuner.core.fields import Shape
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.target import Device
from tuner.daemon.compilers import Compilers
from tuner.daemon.scheduler import Scheduler, card_of
from tuner.db.engine import DatabaseError
from tuner.devices import detect
from tuner.fleet.relay import Call, RemoteJobStore
from tuner.settings import Settings

_TICK_SECONDS = 0.5


class ActorSpec(NamedTuple):
    """What every actor is started with."""

    release: str
    settings: Settings
    shapes: Sequence[tuple[str, Shape]]  # each with its kernel's name
    actors_by_node: Mapping[str, int]


class ActorInfo(NamedTuple):
    """The actor makes the keys: its Triton build need not be the driver's."""

    card: str
    keys: list[Key]  # one for each shape
    problems: dict[Key, str]


class Report(NamedTuple):
    calls: list[Call]
    running: dict[str, float]  # each job, with the part of it that is done


class TunerActor:
    """Ray ends it with its driver, and its workers end with it."""

    def start(self, spec: ActorSpec) -> ActorInfo | TunerError:
        """An error is returned, since Ray would wrap one that is raised in a traceback."""
        try:
            return self._prepare(spec)
        except (TunerError, OSError) as error:
            return TunerError(f"on {ray.util.get_node_ip_address()}: {summary(error)}")

    def exchange(self, answers: Mapping[int, Any]) -> Report:
        if self._dispatcher.ident is None:
            self._dispatcher.start()
        elif not self._dispatcher.is_alive():
            raise TunerError("it has stopped taking jobs; Ray's log of the actor says why")
        return Report(self._store.exchange(answers, _TICK_SECONDS), self._scheduler.progress())

    def __ray_shutdown__(self) -> None:
        """Ray's graceful end, which may outrun a `ray.kill`.

        Python would join the jobs' threads, which wait for a driver that no longer answers. By
        then Ray has forgotten the process, and its timing worker would hold the GPU for good.
        """
        os._exit(0)

    def _prepare(self, spec: ActorSpec) -> ActorInfo:
        if spec.release != tuner.__version__:
            raise TunerError(f"tuner is {tuner.__version__}, and {spec.release} on the driver")
        home, device = Home.from_environment(), _own_device()
        keys = [Key.of(registry.find(name), shape, device.target) for name, shape in spec.shapes]
        # The actors of a node share its cores.
        actors = spec.actors_by_node.get(ray.get_runtime_context().get_node_id(), 1)
        compilers = Compilers(spec.settings, home.folder("cache")).size
        settings = replace(spec.settings, compile_workers=max(compilers // actors, 1))
        self._store = RemoteJobStore()
        # The driver knows which jobs are wanted, and fills in `only`.
        self._scheduler = Scheduler(self._store, home, settings, [device], only=[])
        self._dispatcher = threading.Thread(target=self._dispatch, daemon=True)
        problems = {key: why for key in keys if (why := self._scheduler.capabilities.problem(key))}
        return ActorInfo(card_of(device), keys, problems)

    def _dispatch(self) -> None:
        while True:
            with suppress(DatabaseError):  # if it lasts, the driver ends the run
                self._scheduler.dispatch()
            self._scheduler.stop_idle_workers()
            time.sleep(_TICK_SECONDS)


def _own_device() -> Device:
    """Ray hides the other GPUs, unless the cluster has been told not to."""
    devices = detect()
    if len(devices) == 1:
        return devices[0]
    (given,) = map(str, ray.get_gpu_ids())
    for device in devices:
        if given in (str(device.index), device.identity):
            return device
    raise TunerError(f"Ray gave GPU {given}, which `tuner devices` does not list")
