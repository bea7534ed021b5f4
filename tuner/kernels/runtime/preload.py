"""Loads the binaries of calls that are yet to be made, so that none of them waits for one."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from tuner import client
from tuner.client.selector import Selector
from tuner.core.errors import summary
from tuner.core.key import Key
from tuner.core.space import TRITON, Config
from tuner.kernels.runtime.binaries import ready_marker
from tuner.kernels.runtime.binding import StandIns
from tuner.kernels.runtime.launcher import Launcher
from tuner.kernels.runtime.plan import Call, Unfit
from tuner.kernels.runtime.planned import PlannedTunable
from tuner.kernels.runtime.tensors import target_of


class _Forecast(Selector):
    """Goes through the configs that a binding of this call would try, in the same order."""

    tunable: PlannedTunable
    launcher: Launcher | None

    def __init__(self, tunable: PlannedTunable, call: Call, device: torch.device) -> None:
        self._shape, target = tunable.shape_of(call), target_of(device)
        key = Key.of(tunable, self._shape, target)
        super().__init__(tunable, key, target, tunable.split_field_value(self._shape))
        self.call, self._device = tunable.with_outputs(call), device
        self._untried = self.candidates(self.site())
        self.advance()

    def advance(self) -> None:
        """To the next config that can serve the call. A library, or none, has no launcher."""
        for config in self._untried:
            with suppress(Unfit):
                self.launcher, self.config = self._launcher_of(config), config
                return
        self.launcher = self.config = None

    def _launcher_of(self, config: Config) -> Launcher | None:
        tunable, call, target = self.tunable, self.call, self.target
        if problem := self.rejected.get(config):
            raise Unfit(problem)
        tunable.require_fit(call, self._shape, config, target)
        if config.backend != TRITON:
            return None
        plan = tunable.plan(call, config, target)
        return Launcher(plan, call, tunable.Tensors._fields, target, self._device)


class Preload:
    """Something else compiles what is `missing`. Then `load`, and again until it `is_done`."""

    def __init__(self, calls: Iterable[tuple[PlannedTunable, Call]], device: torch.device) -> None:
        self._forecasts = [_Forecast(tunable, call, device) for tunable, call in calls]
        self._waiting = self._forecasts
        self.loaded: set[str] = set()  # signatures

    @property
    def is_done(self) -> bool:
        return not self._waiting

    def missing(self) -> list[dict[str, Any]]:
        """Requests for a compile worker, as JSON. Each has a binary that none before it has."""
        requests, seen = [], set(self.loaded)
        for each in self._waiting:
            new = set(each.launcher.signatures) - seen if each.launcher else set()
            seen |= new
            if markers := [str(path) for path in map(ready_marker, new) if not path.exists()]:
                request = {"key": each.key, "config": each.config, "call": each.call.to_json()}
                requests.append(request | {"markers": markers})
        return requests

    def load(self) -> None:
        """A call whose binaries are still missing, or do not fit, moves on to its next config."""
        self._waiting = [each for each in self._waiting if not self._load(each)]
        for each in self._waiting:
            each.advance()

    def stand_ins(self) -> StandIns:
        found: StandIns = {}
        for each in self._forecasts:
            if each.config is not None:
                found.setdefault(each.tunable.name, {})[each.key] = each.config
        return found

    def _load(self, forecast: _Forecast) -> bool:
        launcher, config = forecast.launcher, forecast.config
        if launcher is None or config is None:
            return True
        try:
            if not launcher.is_ready():
                raise Unfit("it did not compile")
            launcher.load()
        except Exception as error:
            forecast.reject(config, error)
            client.warn_once(f"a config of {forecast.tunable.name} failed: {summary(error)}")
            return False
        self.loaded.update(launcher.signatures)
        return True
