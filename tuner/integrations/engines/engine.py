"""The declaration of a serving engine, and the patching that follows from it.

A patch waits until the engine imports its module, so no part of the engine is imported early. One
that fails, as after a change in the engine, costs a warning and leaves the others in place.
"""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from tuner import client
from tuner.client.pinning import pin_snapshot
from tuner.core.build import own_cache
from tuner.core.durations import read_seconds
from tuner.core.errors import BadInput, quoted, summary
from tuner.core.tunable import Tunable
from tuner.integrations.startup.hook import when_imported

CONFIGS, KERNELS, OFF = "configs", "kernels", "off"
TUNE, SERVER_PID = "TUNER_TUNE", "TUNER_SERVER_PID"

Patch = Callable[[ModuleType], None]


@dataclass(frozen=True, eq=False)
class Engine:
    """Register one in the entry point group `tuner.engines`, under its `package`.

    Code is named as "module:attribute", so that the declaration loads neither torch nor the engine.
    """

    package: str  # the engine's top-level package. Its variable is TUNER_<PACKAGE>
    startup: str  # a function of the engine that each of its processes calls before it serves
    # By part, then by module of the engine: the function that patches it. The part CONFIGS is on
    # whenever any is. Each other part replaces a kind of kernel.
    patches: Mapping[str, Mapping[str, str]]
    kernels: Sequence[str] = ()  # Tunables for the engine's own kernels, named "<package>-..."

    @property
    def variable(self) -> str:
        return f"TUNER_{self.package.upper()}"

    @property
    def replacements(self) -> list[str]:
        return [part for part in self.patches if part != CONFIGS]

    def tunables(self) -> list[Tunable]:
        return list(map(resolve_name, self.kernels))

    def parts_in(self, text: str) -> frozenset[str]:
        """What a value of the variable asks for."""
        words = _words(text)
        if words == {OFF}:
            return frozenset()
        if not words <= {CONFIGS, KERNELS, *self.replacements}:
            raise BadInput(
                f"{self.variable} must be {OFF}, {CONFIGS}, {KERNELS}, "
                f"or some of {','.join(self.replacements)}, not {quoted(text)}"
            )
        return frozenset({CONFIGS, *(self.replacements if KERNELS in words else words)})

    def forced_in(self, text: str) -> frozenset[str]:
        return self.parts_in(text) & _words(text)

    def setting(self, kernels: bool = False) -> str:
        """The variable for a child process. `kernels` yields to replacements that it names."""
        asked = os.environ.get(self.variable, "").strip()
        replaces = bool(self.parts_in(asked) - {CONFIGS})
        return KERNELS if kernels and not replaces else asked or CONFIGS

    def register(self) -> None:
        """For the engine's own plugin system. Inert without the variable, and never raises."""
        if os.environ.get(self.variable, "").strip():
            self._activate()

    def inject(self) -> None:
        """For a program under injection, which may call the engine's kernels and never serve."""
        if self.parts:
            self._patch({self.startup.partition(":")[0]: self._patch_startup})

    @cached_property
    def parts(self) -> frozenset[str]:
        """Those that are in place. The first read puts them there."""
        if client.current().mode == OFF:
            return frozenset()
        parts = self.parts_in(os.environ.get(self.variable, ""))
        for part in filter(parts.__contains__, self.patches):
            self._patch({name: partial(_call, ours) for name, ours in self.patches[part].items()})
        return parts

    @cached_property
    def forced(self) -> frozenset[str]:
        """The parts that the variable names. Tuner's kernel serves those, faster or not."""
        return self.parts & self.forced_in(os.environ.get(self.variable, ""))

    @cached_property
    def tuning_seconds(self) -> float:
        """How long a start may tune its model for."""
        try:
            return read_seconds(TUNE, os.environ.get(TUNE, "").strip() or "0")
        except BadInput as error:
            client.warn_once(f"{error}; nothing is tuned at the start")
            return 0.0

    @cached_property
    def triton_cache(self) -> str:
        """The user's. It is first read before the engine or Inductor can point it elsewhere."""
        return str(own_cache())

    def _activate(self) -> None:
        """Processes that this one starts inherit its snapshot, so all ranks agree."""
        try:
            if not self.parts:
                return
            os.environ[self.variable] = self.setting()
            self.triton_cache  # noqa: B018
            if self.tuning_seconds:
                os.environ.setdefault(SERVER_PID, str(os.getpid()))
            if not (pinned := os.environ.get("TUNER_SNAPSHOT")) or not Path(pinned).exists():
                if pinned:  # as on another node
                    client.warn_once(f"{pinned} is not here; this rank has this machine's winners")
                os.environ["TUNER_SNAPSHOT"] = pin_snapshot(client.current().home)
            os.environ["TUNER_MODE"] = "frozen"
        except Exception as error:
            client.warn_once(f"not in effect in {self.package}: {summary(error)}")

    def _patch_startup(self, module: ModuleType) -> None:
        name = self.startup.partition(":")[2]
        stock = getattr(module, name)

        @wraps(stock)
        def start_with_tuner(*args: Any, **kwargs: Any) -> Any:
            self._activate()
            return stock(*args, **kwargs)

        setattr(module, name, start_with_tuner)

    def _patch(self, patches: Mapping[str, Patch]) -> None:
        when_imported({name: partial(self._apply, patch) for name, patch in patches.items()})

    def _apply(self, patch: Patch, module: ModuleType) -> None:
        """Also rebinds what it replaces in the engine's modules that have imported it by name."""
        before = dict(vars(module))
        patch(module)
        replaced = {
            name: stock for name, stock in before.items() if vars(module)[name] is not stock
        }
        for user_name, user in list(sys.modules.items()) if replaced else ():
            if user_name.partition(".")[0] == self.package:
                for name, stock in replaced.items():
                    if getattr(user, "__dict__", {}).get(name) is stock:
                        setattr(user, name, vars(module)[name])


def _words(text: str) -> set[str]:
    return set(text.lower().replace(",", " ").split())


def _call(function: str, module: ModuleType) -> None:
    resolve_name(function)(module)
