"""An autotuned kernel as a Tunable. Its space is its own configs, and its inputs a recording."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuner.core.errors import BadInput, TunerError, quoted
from tuner.core.fields import Field, Shape
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.miss import recording_folder
from tuner.core.space import Config, Space
from tuner.core.target import Target
from tuner.core.tunable import Binary, Cost, Tunable
from tuner.integrations.autotune import recordings
from tuner.integrations.autotune.declaration import Declaration, declarations_of
from tuner.integrations.autotune.recordings import Recording

_MAX_EXHAUSTIVE_CONFIGS, _MAX_STARTS = 40, 16
# Nobody knows a foreign kernel's arithmetic. The interpreter's time goes by the program.
_FLOPS_PER_PROGRAM = 2**16
_HELD_FOR_CHECKS = 1.6  # the checked inputs are kept twice more: as they start, and as they end
# Configs sum in different orders, and float32 products may be rounded to tf32.
_TOLERANCES = {"torch.bfloat16": 2e-2, "torch.float16": 5e-3}
_MIN_TOLERANCE = 2e-3


def named(name: str) -> "Recorded":
    """The version that an application on this node has launched last."""
    home = Home.from_environment()
    for path in recordings.versions(declarations_of(home, name))[:1]:
        return Recorded(home, _declaration(path), None, path)
    raise BadInput(f"unknown kernel {quoted(name)}: no application on this node has launched it")


def of(key: Key) -> "Recorded":
    home = Home.from_environment()
    path = declarations_of(home, key.kernel) / f"{Path(key.source).name}.json"
    try:
        return Recorded(home, _declaration(path), key, path)
    except FileNotFoundError:
        raise TunerError("no application on this node has launched this version of it") from None


def _declaration(path: Path) -> Declaration:
    try:
        return Declaration.decode(recordings.read(path))
    except (KeyError, TypeError, ValueError):
        raise TunerError(f"{path} is damaged") from None


@dataclass(frozen=True)
class Recorded(Tunable):
    """Without a `key`, or once its recording is deleted, it can make keys but not be tuned."""

    home: Home
    declaration: Declaration
    key: Key | None
    file: Path | None = None  # the declaration's. An application has it in memory

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.declaration.name

    @property
    def fields(self) -> Sequence[Field]:  # type: ignore[override]
        return self.declaration.shape_fields()

    @property
    def has_reference(self) -> bool:
        return self.declaration.has_reference

    def sources(self) -> Sequence[Path]:
        return [self.file] if self.file else []

    def default(self, shape: Shape, target: Target) -> Config:
        return self.declaration.first if self.key is None else self._configs()[0]

    def space(self, shape: Shape, target: Target) -> Space:
        if self.key is None:
            return Space({})
        configs = self._configs()
        shared = [name for name in configs[0] if all(name in config for config in configs)]
        alike = all(len(config) == len(shared) for config in configs)
        if len(configs) <= _MAX_EXHAUSTIVE_CONFIGS or not alike:
            return Space({}, starts=configs)
        axes = {name: _in_order({config[name] for config in configs}) for name in shared}
        return Space(axes, starts=configs[:_MAX_STARTS])

    def fallbacks(self, shape: Shape, target: Target) -> Sequence[Config]:
        return () if self.key is None else self._configs()

    def problem(self, config: Config, shape: Shape, target: Target) -> str | None:
        if self.key is None or config in self._configs():
            return None
        return "it is not among the kernel's configs for this call"

    def low_end(self, bucket: Shape) -> Shape:
        return bucket  # there is only the one call to replay

    def cost(self, shape: Shape) -> Cost:
        recording = self._recording()
        programs = math.prod(recording["launches"][0]["grid"])
        size = sum(storage["bytes"] for storage in recording["storages"])
        return Cost(programs * _FLOPS_PER_PROGRAM, size, size * _HELD_FOR_CHECKS)

    def tolerance(self, shape: Shape) -> float:
        dtypes = [tensor["dtype"] for tensor in self._recording()["tensors"]]
        return max([_MIN_TOLERANCE, *(_TOLERANCES.get(dtype, 0) for dtype in dtypes)])

    def inputs(self, shape: Shape, device: str) -> Any:
        return self._checker(shape, device).inputs()

    def reference(self, inputs: Any) -> Any:
        return self._checker({}, inputs.device).expectation(inputs)

    def run(self, inputs: Any, config: Config) -> Any:
        return inputs.outputs(config)

    def launch(self, inputs: Any, config: Config) -> None:
        inputs.launch_again(config)

    def compile(self, shape: Shape, config: Config, target: Target, call: Any) -> list[Binary]:
        """A `call` is a recording of its own, without contents: that of the key may be gone."""
        from tuner.integrations.autotune.offline import compile_call

        if call is not None:
            recordings.require_own(self.home.spool)
        elif self.key is None or recordings.is_needed(self.home, self.key):
            return []
        return compile_call(call or self._recording(), config, target)

    def _recording(self) -> Recording:
        if self.key is None:
            raise TunerError(f"{self.name} is tuned only on the calls that applications record")
        return recordings.load(self.home, self.key)

    def _configs(self) -> list[Config]:
        return [Config(launch["config"]) for launch in self._recording()["launches"]]

    def _checker(self, shape: Shape, device: str) -> Any:
        from tuner.integrations.autotune.checker import checker_for

        recording = self._recording()
        assert self.key is not None
        folder = recording_folder(self.home, self.key)
        return checker_for(folder, recording, device, self.tolerance(shape))


def _in_order(values: set[Any]) -> list[Any]:
    numeric = all(isinstance(value, int | float) for value in values)
    return sorted(values) if numeric else sorted(values, key=str)
