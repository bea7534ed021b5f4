"""Finds Tunables by name: among the built-in kernels, then among installed entry points.

A name is only ever looked up here, so nothing read from a spool or a database can cause the
import of code that this installation has not registered. A name with a colon is that of a
`@triton.autotune` kernel: its code is named only by what an application has left in this home.
"""

import logging
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from tuner.core.errors import BadInput, TunerError, quoted, summary
from tuner.core.key import Key
from tuner.core.tunable import Tunable

_TUNABLES, _ENGINES, _RECORDED = "tuner.tunables", "tuner.engines", "tuner.recorded"
_PACKAGE = Path(__file__).parent.parent
_REINSTALL = "tuner's entry points are missing or out of date, so install triton-tuner again"

_found: dict[str, Tunable] = {}


class Engine(Protocol):
    """An entry of `tuner.engines`, which is named as the engine's top-level package."""

    @property
    def variable(self) -> str: ...

    def setting(self, kernels: bool) -> str:
        """The value of `variable` under `tuner run`."""

    def tunables(self) -> Sequence[Tunable]:
        """The engine's own kernels. Their names start with the entry's and a hyphen."""


class RecordedKernels(Protocol):
    """The entry of `tuner.recorded`: the kernels that applications have recorded in this home."""

    def named(self, name: str) -> Tunable: ...

    def of(self, key: Key) -> Tunable: ...


def find(name: str) -> Tunable:
    spelled = str(name).strip().lower()
    if spelled not in _found:
        if is_recorded(spelled):
            return _recorded().named(spelled)
        _found[spelled] = _built_in().get(spelled) or _registered(spelled)
    return _found[spelled]


def of(key: Key) -> Tunable:
    """The Tunable that can tune `key`. A recorded kernel has one for each of its keys."""
    return _recorded().of(key) if is_recorded(key.kernel) else find(key.kernel)


def plugin_fault(error: Exception) -> str | None:
    """One line for an error that passed through a third party's Tunable, with where it did."""
    from traceback import walk_tb

    plugins = [each for each in _found.values() if _package_of(type(each).__module__) != "tuner"]
    frames = list(walk_tb(error.__traceback__))[::-1]
    for plugin in plugins:
        package = _package_of(type(plugin).__module__)
        own = [each for each in frames if _package_of(each[0].f_globals.get("__name__")) == package]
        inherited = [each for each in frames if each[0].f_locals.get("self") is plugin]
        if innermost := next(iter(own or inherited), None):
            frame, line = innermost
            place = f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{line})"
            return f"kernel {plugin.name} failed in {place}: {summary(error)}"
    return None


def _package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def is_recorded(name: str) -> bool:
    return ":" in name


def names() -> list[str]:
    """An engine's kernels are left out where it is not installed, though `find` has them."""
    from importlib.util import find_spec

    found = {*_built_in(), *_entry_points(_TUNABLES)}
    for package in filter(find_spec, _entry_points(_ENGINES)):
        try:
            found.update(_tunables_of(package))
        except TunerError as error:
            _warn(str(error))
    return sorted(found)


def engines() -> list[Engine]:
    """One that fails to load costs a warning."""
    if not (points := _entry_points(_ENGINES)):
        _warn(f"no serving engine is known: {_REINSTALL}")
    loaded = []
    for point in points.values():
        try:
            loaded.append(_load("engine", point))
        except TunerError as error:
            _warn(str(error))
    return loaded


def engine_table() -> str:
    """Words of the form `package=module:attribute`, for a program that is about to start."""
    return " ".join(f"{name}={point.value}" for name, point in _entry_points(_ENGINES).items())


@cache
def _built_in() -> dict[str, Tunable]:
    folders = sorted((_PACKAGE / "kernels").glob("*/tunable.py"))
    modules = (import_module(f"tuner.kernels.{path.parent.name}.tunable") for path in folders)
    return {module.TUNABLE.name: module.TUNABLE for module in modules}


@cache
def _recorded() -> RecordedKernels:
    if (point := _entry_points(_RECORDED).get("autotune")) is None:
        raise TunerError(f"autotuned kernels cannot be found: {_REINSTALL}")
    kernels: RecordedKernels = _load("the support for", point)
    return kernels


def _registered(name: str) -> Tunable:
    packages, prefix = _entry_points(_ENGINES), name.partition("-")[0]
    if prefix in packages and (of_engine := _tunables_of(prefix).get(name)):
        return of_engine
    if (point := _entry_points(_TUNABLES).get(name)) is None:
        hint = "" if packages else f"; {_REINSTALL}"
        raise BadInput(f"unknown kernel {quoted(name)}; known: {', '.join(names())}{hint}")
    tunable = _load("kernel", point)
    if not isinstance(tunable, Tunable) or tunable.name.lower() != name:
        raise TunerError(f"{point.value} is not an instance of Tunable named {name!r}")
    return tunable


def _tunables_of(package: str) -> dict[str, Tunable]:
    engine: Engine = _load("engine", _entry_points(_ENGINES)[package])
    try:
        return {tunable.name: tunable for tunable in engine.tunables()}
    except Exception as error:
        raise TunerError(f"the kernels of {package} failed to load: {summary(error)}") from None


def _entry_points(group: str) -> dict[str, Any]:
    from importlib.metadata import EntryPoint, entry_points

    declared = (EntryPoint(*entry, group) for entry in _of_checkout().get(group, {}).items())
    return {point.name.lower(): point for point in (*entry_points(group=group), *declared)}


@cache
def _of_checkout() -> dict[str, dict[str, str]]:
    """A source checkout may not be installed at all, or have moved on since it was."""
    import tomllib

    try:
        project = tomllib.loads((_PACKAGE.parent / "pyproject.toml").read_text())["project"]
        return dict(project["entry-points"]) if project["name"] == "triton-tuner" else {}
    except (OSError, ValueError, KeyError):
        return {}


def _load(kind: str, point: Any) -> Any:
    try:
        return point.load()
    except Exception as error:
        what = f"{kind} {point.name} ({point.value})"
        raise TunerError(f"{what} failed to load: {summary(error)}") from None


def _warn(message: str) -> None:
    logging.getLogger("tuner").warning("tuner: %s", message)
