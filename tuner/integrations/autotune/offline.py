"""Compiles a described call for any target, in a process that has no GPU and no tensors."""

import json
from pathlib import Path
from typing import Any

from tuner.compat.triton import build_launcher, compile_for
from tuner.core.build import triton_build
from tuner.core.key import digest
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.core.tunable import Binary
from tuner.integrations.autotune.declaration import Unreplayable
from tuner.integrations.autotune.rebuild import Rebuilder
from tuner.integrations.autotune.recordings import Recording
from tuner.kernels.runtime import binaries, offline


class _Placeholder:
    """As much of a tensor as Triton looks at, and a hook that sizes a descriptor's block."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self._facts, self.dtype, self.shape = facts, facts["dtype"], tuple(facts["shape"])
        self.data = self.device = None

    def data_ptr(self) -> int:
        return 0 if self._facts["aligned"] else 1

    def ptr_range(self) -> int:
        return 2**31 if self._facts["huge"] else 0


def ready_marker(call: Recording) -> Path:
    return binaries.ready_marker(_signature(call))


def _signature(call: Recording) -> str:
    """For a call with one launch. `running` is the hash of the binary that serves it so far.

    Calls that share that binary, and the arguments that the new config adds, share its binary too.
    """
    added = json.dumps(call["launches"][0]["arguments"], sort_keys=True)
    return digest(call["running"], added, triton_build())


def compile_call(call: Recording, config: Config, target: Target) -> list[Binary]:
    compile_for(target)
    rebuilt = Rebuilder(call)
    if (launch := rebuilt.launches.get(config)) is None:
        return []

    def placeholder(number: int) -> _Placeholder:
        return _Placeholder(call["tensors"][number])

    arguments = rebuilt.arguments(placeholder)
    arguments.update({n: rebuilt.value(v, placeholder) for n, v in launch["arguments"].items()})
    if "hook" in launch and any(hasattr(each, "block_shape") for each in arguments.values()):
        try:
            rebuilt.value(launch["hook"])(arguments)
        except (AttributeError, TypeError):
            return []  # it wants real tensors, so the timing worker compiles this one
    compiled = rebuilt.kernel.run(grid=(1,), warmup=True, **arguments)
    build_launcher(compiled, target)
    if "running" in call:
        if rebuilt.kernel.cache_key != call["code"]["hash"]:
            raise Unreplayable("a module that it uses differs from the application's")
        binaries.mark_ready(_signature(call))
    return [offline.binary_of(compiled)]
