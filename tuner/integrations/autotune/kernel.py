"""One `Autotuner`, as tuner sees it in an application."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from tuner.client.selector import SelectorTable
from tuner.compat.autotuner import is_jit
from tuner.core.errors import summary
from tuner.core.fields import Shape
from tuner.core.home import Home
from tuner.core.key import Key, digest
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.integrations.autotune.declaration import (
    Declaration,
    Unreplayable,
    field_names,
    field_value,
)
from tuner.integrations.autotune.describe import Describer
from tuner.integrations.autotune.tunable import Recorded

_SHORT_DTYPES = (("torch.", ""), ("bfloat", "bf"), ("float", "fp"), ("int", "i"))


@dataclass(frozen=True, slots=True)
class Option:
    """A `triton.Config`, with the form in which tuner stores it."""

    config: Config
    original: Any  # only this has the pre_hook
    keywords: dict[str, Any]


class Reference(NamedTuple):
    """The `reference` of `@tuner.autotune`, and which of the kernel's arguments it is given."""

    function: Callable[..., Any]
    positional: list[str]
    keywords: list[str]


class Kernel:
    def __init__(self, autotuner: Any) -> None:
        self.reset_to_zero, self.restore_value = autotuner.reset_to_zero, autotuner.restore_value
        self.layers, self.jit = [], autotuner.fn
        while not is_jit(self.jit):
            self.layers.append(self.jit)
            self.jit = self.jit.fn
        parameters = inspect.signature(self.jit.fn).parameters.values()
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.code, self.problem = Describer(), None
        self.reference: dict[str, Any] | None = None  # as a recording holds it
        try:
            self.code.value(self.jit)
            if (reference := getattr(autotuner, "tuner_reference", None)) is not None:
                self.reference = self._describe(reference)
        except Exception as error:
            self.problem = summary(error)
        name, self._arguments = _name_of(self.jit.fn), list(autotuner.arg_names)
        asked = [*getattr(autotuner, "buckets", ()), *_buckets_from_environment(name)]
        self._bucketed = [argument for argument in self._arguments if argument in asked]
        known = (key for key in [*autotuner.keys, *self._bucketed] if key in self._arguments)
        self.keys = list(dict.fromkeys(known))
        self._hooks = list(dict.fromkeys(config.pre_hook for config in autotuner.configs))
        self._known: set[Config] = set()
        declared = [option.config for option in self.options(autotuner.configs)]
        fields = field_names(self.keys)
        bucketed = tuple(fields[self.keys.index(argument)] for argument in self._bucketed)
        fingerprint = self.code.fingerprint(*filter(None, [self.reference]))
        code = digest(fingerprint, sorted(config.text for config in declared))
        self.declaration = Declaration(
            name, fields, bucketed, declared[0], code, self.reference is not None
        )
        self.tunable = _Launched(self.declaration, self._known)
        self.recorded: SelectorTable[Key, float] = SelectorTable()  # when each key last was

    def options(self, originals: Iterable[Any]) -> list[Option]:
        options: dict[Config, Option] = {}
        for original in originals:
            keywords = original.all_kwargs()
            # To tuner, `backend` names an implementation.
            stored = {n + "_" * (n == "backend"): _scalar(v) for n, v in keywords.items()}
            if len(self._hooks) > 1 and original.pre_hook in self._hooks:
                stored["pre_hook"] = self._hooks.index(original.pre_hook)
            options.setdefault(Config(stored), Option(Config(stored), original, keywords))
        self._known.update(options)
        return list(options.values())

    def key(self, named: Mapping[str, Any], target: Target) -> Key:
        """What Triton keys by: the values of the key's arguments, and all dtypes."""
        values: list[Any] = []
        for name in self.keys:
            value = _scalar(named.get(name, self.defaults.get(name)))
            counted = value if type(value) is int else 1
            values.append(counted if name in self._bucketed else field_value(value))
        typed = (getattr(named.get(name), "dtype", None) for name in self._arguments)
        dtypes = ",".join(str(dtype) for dtype in typed if dtype is not None)
        for long, short in _SHORT_DTYPES:
            dtypes = dtypes.replace(long, short)
        shape = dict(
            zip(self.declaration.fields, [*values, field_value(dtypes or None)], strict=True)
        )
        return Key.of(self.tunable, shape, target)._replace(source=self.declaration.source)

    def _describe(self, reference: Reference) -> dict[str, Any]:
        try:
            function = self.code.value(reference.function)
        except Unreplayable as error:
            raise Unreplayable(f"its reference: {error}") from None
        defaults = self.code.value(self.defaults)
        return {**reference._asdict(), "function": function, "defaults": defaults}


class _Launched(Recorded):
    """The Tunable as an application needs it: it knows the configs, and reads no file."""

    _known: set[Config]

    def __init__(self, declaration: Declaration, known: set[Config]) -> None:
        super().__init__(Home.from_environment(), declaration, None)
        self._known = known

    def problem(self, config: Config, shape: Shape, target: Target) -> str | None:
        return None if config in self._known else "it is not among the kernel's configs"


def _name_of(function: Any) -> str:
    module = function.__module__ or ""
    if module in ("__main__", "__mp_main__"):
        spec = getattr(sys.modules.get(module), "__spec__", None)
        module = spec.name if spec else Path(function.__code__.co_filename).stem
    name = f"{module}:{function.__qualname__.replace('.<locals>', '')}"
    return re.sub(r"[^\w.:-]", "_", name)[-256:]


def _buckets_from_environment(kernel: str) -> list[str]:
    """TUNER_BUCKETS lists ARGUMENT or KERNEL=ARGUMENT, where KERNEL may hold wildcards."""
    items = (item.rpartition("=") for item in os.environ.get("TUNER_BUCKETS", "").split(","))
    return [name.strip() for only, _, name in items if fnmatchcase(kernel, only.strip() or "*")]


def _scalar(value: Any) -> Any:
    """A JSON scalar that is the same in every process."""
    if type(value).__name__ == "constexpr":
        value = value.value
    if type(value).__module__ == "numpy" and value.shape == ():
        value = value.item()
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float and abs(value) < float("inf"):
        return value
    if hasattr(value, "data_ptr"):
        return "tensor"
    return re.sub(r" at 0x[0-9a-f]+", "", str(getattr(value, "__name__", value)))
