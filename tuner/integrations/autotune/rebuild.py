"""Makes a kernel and its arguments from their description, in a worker. No script is run again."""

import sys
from collections import namedtuple
from collections.abc import Callable
from functools import partial, reduce
from importlib import import_module
from types import CellType, FunctionType, ModuleType
from typing import Any

import triton
import triton.language as tl

from tuner.core.space import Config
from tuner.integrations.autotune.declaration import Unreplayable
from tuner.integrations.autotune.files import find_code
from tuner.integrations.autotune.recordings import Recording


class Rebuilder:
    """Each function is made when it is first wanted, so a compile worker loads no hook's torch."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._descriptions = recording, recording["code"]["functions"]
        self._functions: dict[int, Any] = {}
        self.launches = {Config(launch["config"]): launch for launch in recording["launches"]}
        self._imports_foreign_code = False
        self.kernel = self.value(recording["code"]["kernel"])
        # Triton's hash of a kernel depends on what the process has hashed before. This one has
        # the application's source and constants, so under its hash all processes share binaries.
        if (known := recording["code"]["hash"]) and not self._imports_foreign_code:
            self.kernel.hash = known

    def arguments(self, tensor: Callable[[int], Any]) -> dict[str, Any]:
        """Those that all configs share. `tensor` gives the recording's tensor of that number."""
        return {name: self.value(v, tensor) for name, v in self._recording["arguments"].items()}

    def value(self, value: Any, tensor: Callable[[int], Any] | None = None) -> Any:
        inner = partial(self.value, tensor=tensor)
        match value:
            case None | bool() | int() | float() | str():
                return value
            case ["tensor", number] if tensor is not None:
                return tensor(number)
            case ["reinterpreted", base, dtype]:
                return triton.TensorWrapper(inner(base), inner(dtype))
            case ["tuple", items]:
                return tuple(map(inner, items))
            case ["list", items]:
                return list(map(inner, items))
            case ["dict", pairs]:
                return {inner(key): inner(item) for key, item in pairs}
            case ["namedtuple", name, fields, items]:
                return namedtuple(name, fields)(*map(inner, items))  # type: ignore[misc]
            case ["constexpr", constant]:
                return tl.constexpr(inner(constant))
            case ["dtype", name]:
                return next(d for d in vars(tl).values() if type(d) is tl.dtype and d.name == name)
            case ["member", kind, name]:
                return inner(kind)[name]
            case ["instance", kind, fields]:
                return inner(kind)(**inner(fields))
            case ["partial", function, arguments, keywords]:
                return partial(inner(function), *inner(arguments), **inner(keywords))
            case ["module", name, attributes]:
                module = ModuleType(name)
                vars(module).update({n: inner(each) for n, each in attributes.items()})
                return module
            case ["import", module_name, name, *roots]:
                self._imports_foreign_code |= bool(roots)
                sys.path.extend(root for _, root in roots if root not in sys.path)
                return reduce(getattr, filter(None, name.split(".")), import_module(module_name))
            case ["function", number]:
                return self._functions.get(number) or self._function(number)
        raise Unreplayable("its recording is damaged")

    def _function(self, number: int) -> Any:
        description = self._descriptions[number]
        # The interpreter wants to see triton.language from every function.
        scope: dict[str, Any] = {"__name__": description["module"], "__language__": tl}
        cells = tuple(CellType(None) for _ in description["closure"])
        function = FunctionType(find_code(description), scope, closure=cells)
        function.__defaults__, function.__kwdefaults__ = self.value(description["defaults"])
        function.__annotations__ = self.value(description["annotations"])
        made = _decorator(description["kind"])(function, **self.value(description["options"]))
        self._functions[number] = made  # before its globals, through which it may call itself
        scope.update({name: self.value(each) for name, each in description["globals"].items()})
        for cell, each in zip(cells, description["closure"], strict=True):
            cell.cell_contents = self.value(each)
        return made


def _decorator(kind: str) -> Any:
    if kind == "gluon":
        return import_module("triton.experimental.gluon").jit
    plain = {"python": lambda function: function, "constexpr": triton.constexpr_function}
    return plain.get(kind, triton.jit)
