"""Turns a kernel and its arguments into JSON, in the application. `rebuild` is the way back.

A function is described by its file, its name, a digest of its source and the values of the globals
that it reads. A worker can then make it without importing its module. That matters: a script would
run again, and a library that asks for the GPU at import defines other kernels where it sees none.
"""

import ast
import dataclasses
import dis
import enum
import inspect
import re
import sys
from functools import partial, reduce
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import triton.language as tl

from tuner.compat.autotuner import compiled_source, is_jit, jit_options, kind_of
from tuner.core.key import digest
from tuner.integrations.autotune.declaration import Unreplayable
from tuner.integrations.autotune.files import bytecode_digest, codes_in, source_of, text_digest

_LIBRARIES = {"triton", "torch", "numpy", *sys.stdlib_module_names}  # workers import these
_MAX_ITEMS = 256


class Describer:
    """A scalar stands for itself. Anything else becomes a list that starts with its kind."""

    def __init__(self, base: "Describer | None" = None) -> None:
        """It starts with the functions that `base` has described."""
        self.functions: list[dict[str, Any]] = list(base.functions) if base else []
        # By id. Holding each function keeps its id from passing to another.
        self._numbers: dict[int, tuple[int, Any]] = dict(base._numbers) if base else {}
        self._open_modules: set[str] = set()

    def fingerprint(self, *values: Any) -> str:
        """Of all functions so far, and of described `values`. Where code is does not count."""
        parts = ("name", "source", "options", "globals", "closure", "defaults")
        functions = [[function.get(part) for part in parts] for function in self.functions]
        text = repr([*functions, *values])
        return digest(re.sub(r"\['root', [^\]]*\]", "", text))

    def value(self, value: Any, attributes: frozenset[str] = frozenset()) -> Any:
        """Of a module, only the given `attributes` are wanted."""
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, tuple | list | dict):
            return self._collection(value)
        if isinstance(value, tl.constexpr):
            return ["constexpr", self.value(value.value)]
        if type(value) is tl.dtype:
            return ["dtype", value.name]
        if isinstance(value, ModuleType):
            return self._module(value, attributes)
        if isinstance(value, partial):
            return ["partial", *map(self.value, (value.func, value.args, value.keywords))]
        if is_jit(value) or isinstance(value, FunctionType):
            return self._function(value)
        return self._object(value)

    def _object(self, value: Any) -> Any:
        kind = type(value)
        package = kind.__module__.partition(".")[0]
        if (package, kind.__name__) == ("torch", "dtype"):
            return ["import", "torch", str(value).removeprefix("torch.")]
        if package == "numpy" and getattr(value, "shape", None) == ():
            return self.value(value.item())
        if isinstance(value, enum.Enum):
            return ["member", self.value(kind), value.name]
        if package == "triton" and dataclasses.is_dataclass(kind):
            given = {f.name: getattr(value, f.name) for f in dataclasses.fields(kind) if f.init}
            return ["instance", self.value(kind), self.value(given)]
        if not inspect.ismethod(value) and (reference := _by_name(value)):
            return reference
        raise Unreplayable(f"a {kind.__name__} cannot be recorded")

    def _collection(self, value: tuple[Any, ...] | list[Any] | dict[Any, Any]) -> Any:
        if len(value) > _MAX_ITEMS:
            raise Unreplayable(f"a {type(value).__name__} has more than {_MAX_ITEMS} items")
        if isinstance(value, dict):
            return ["dict", [[self.value(key), self.value(item)] for key, item in value.items()]]
        items = [self.value(item) for item in value]
        if hasattr(value, "_fields"):
            return ["namedtuple", type(value).__name__, list(value._fields), items]
        return ["tuple" if isinstance(value, tuple) else "list", items]

    def _module(self, module: ModuleType, attributes: frozenset[str]) -> Any:
        name = module.__name__
        if _is_library(name):
            return ["import", name, ""]
        if name in self._open_modules:
            return None
        self._open_modules.add(name)
        try:
            used = sorted(attributes & vars(module).keys())
            return ["module", name, {n: self.value(vars(module)[n], attributes) for n in used}]
        finally:
            self._open_modules.remove(name)

    def _function(self, value: Any) -> Any:
        function = value.fn if is_jit(value) else value
        if _is_library(function.__globals__.get("__name__", "")) and (found := _by_name(function)):
            return found
        if id(value) not in self._numbers:
            description: dict[str, Any] = {}
            self._numbers[id(value)] = len(self.functions), value
            self.functions.append(description)
            self._fill(description, value, function)
        return ["function", self._numbers[id(value)][0]]

    def _fill(self, description: dict[str, Any], value: Any, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        source = compiled_source(value) or source_of(code)
        description.update(name=code.co_qualname, source=text_digest(source))
        if not Path(code.co_filename).is_file():
            raise Unreplayable(f"{code.co_name} is not defined in a file")
        names = _names_in_source(source, code) if is_jit(value) else _names_in_bytecode(code)
        attributes = frozenset(name for each in codes_in(code) for name in each.co_names)
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        description.update(
            file=str(Path(code.co_filename).absolute()),
            module=function.__module__,
            bytecode=bytecode_digest(code),
            kind=kind_of(value),
            options=self.value(jit_options(value)),
            defaults=self.value((function.__defaults__, function.__kwdefaults__)),
            annotations=self.value(function.__annotations__ if is_jit(value) else {}),
            closure=[self.value(each, attributes) for each in cells],
            globals={
                name: self._global(scope, name, attributes) for name in sorted(names & scope.keys())
            },
        )

    def _global(self, scope: dict[str, Any], name: str, attributes: frozenset[str]) -> Any:
        known = len(self.functions)
        try:
            return self.value(scope[name], attributes)
        except Unreplayable as error:
            if len(self.functions) > known or not (found := _in_module(scope["__name__"], name)):
                raise Unreplayable(f"it uses {name}: {error}") from None
            return found


def _names_in_source(source: str, code: CodeType) -> set[str]:
    """Triton evaluates annotations and defaults, of which the bytecode knows nothing."""
    tree = ast.parse(source)
    signature = next(node for node in ast.walk(tree) if isinstance(node, ast.arguments))
    body, outside = (
        {node.id for node in ast.walk(part) if isinstance(node, ast.Name)}
        for part in (tree, signature)
    )
    return (body - {*code.co_varnames, *code.co_cellvars, *code.co_freevars}) | outside


def _names_in_bytecode(code: CodeType) -> set[str]:
    steps = (step for each in codes_in(code) for step in dis.get_instructions(each))
    return {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _by_name(value: Any) -> list[Any] | None:
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    return _in_module(module, name) if isinstance(module, str) and isinstance(name, str) else None


def _in_module(module: str, name: str) -> list[Any] | None:
    """The last resort for what is not a library's: a worker then has to import its module."""
    try:
        reduce(getattr, name.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        return None
    if _is_library(module):
        return ["import", module, name]
    file = getattr(sys.modules.get(module.partition(".")[0]), "__file__", None)
    if module in ("__main__", "__mp_main__") or file is None:
        return None
    root = Path(file).absolute().parents[Path(file).stem == "__init__"]
    return ["import", module, name, ["root", str(root)]]
