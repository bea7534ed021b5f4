"""Finds Tunables by name: among the built-in kernels, then among installed entry points.

A name is only ever looked up here, so nothing read from a spool or a database can cause the
import of code that this installation has not registered. A name with a colon is that of a
`@triton.autotune` kernel: its code is named only by what an application has left in this home.
"""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from tuner.core.errors import BadInput, TunerError, quoted, summary
from tuner.core.key import Key
from tuner.core.tunable import Tunable

ENTRY_POINT_GROUP = "tuner.tunables"

_RECORDED = "tuner.integrations.autotune.tunable"
_OF_VLLM, _VLLM_PREFIX = "tuner.integrations.vllm.tunables", "vllm-"
_found: dict[str, Tunable] = {}


def find(name: str) -> Tunable:
    spelled = str(name).strip().lower()
    if spelled not in _found:
        if is_recorded(spelled):
            newest: Tunable = import_module(_RECORDED).named(spelled)
            return newest
        _found[spelled] = _built_in().get(spelled) or _of_vllm(spelled) or _load(spelled)
    return _found[spelled]


def of(key: Key) -> Tunable:
    """The Tunable that can tune `key`. A recorded kernel has one for each of its keys."""
    if not is_recorded(key.kernel):
        return find(key.kernel)
    recorded: Tunable = import_module(_RECORDED).of(key)
    return recorded


def is_recorded(name: str) -> bool:
    return ":" in name


def names() -> list[str]:
    """vLLM's kernels are left out where it is not installed, though their winners can be read."""
    from importlib.util import find_spec

    of_vllm = import_module(_OF_VLLM).TUNABLES if find_spec("vllm") else ()
    return sorted({*_built_in(), *of_vllm, *_entry_points()})


@cache
def _built_in() -> dict[str, Tunable]:
    folders = sorted((Path(__file__).parent.parent / "kernels").glob("*/tunable.py"))
    modules = (import_module(f"tuner.kernels.{path.parent.name}.tunable") for path in folders)
    return {module.TUNABLE.name: module.TUNABLE for module in modules}


def _of_vllm(name: str) -> Tunable | None:
    return import_module(_OF_VLLM).TUNABLES.get(name) if name.startswith(_VLLM_PREFIX) else None


def _entry_points() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {point.name.lower(): point for point in entry_points(group=ENTRY_POINT_GROUP)}


def _load(name: str) -> Tunable:
    point = _entry_points().get(name)
    if point is None:
        raise BadInput(f"unknown kernel {quoted(name)}; known: {', '.join(names())}")
    try:
        tunable = point.load()
    except Exception as error:
        raise TunerError(
            f"kernel {name} ({point.value}) failed to load: {summary(error)}"
        ) from None
    if not isinstance(tunable, Tunable) or tunable.name.lower() != name:
        raise TunerError(f"{point.value} is not an instance of Tunable named {name!r}")
    return tunable
