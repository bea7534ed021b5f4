"""Which keys this node can tune, and why not the others."""

import logging
from collections.abc import Collection, Iterable, Sequence

from tuner.core import registry
from tuner.core.build import NO_TRITON, triton_build
from tuner.core.errors import BadInput, TunerError, summary
from tuner.core.key import Key, source_digest
from tuner.core.target import CPU, Device, Target
from tuner.core.tunable import Tunable
from tuner.db.queue import ClaimFilter
from tuner.settings import Settings

log = logging.getLogger(__name__)

# One call of this size takes the interpreter about a second.
_INTERPRETER_FLOPS, _INTERPRETER_BYTES = 2**29, 2**23


def chosen_devices(found: Sequence[Device], settings: Settings) -> list[Device]:
    if missing := set(settings.devices) - {device.index for device in found}:
        raise BadInput(f"devices names {min(missing)}, which `tuner devices` does not list")
    return [device for device in found if not settings.devices or device.index in settings.devices]


class Capabilities:
    def __init__(self, devices: Sequence[Device]) -> None:
        self.targets = sorted({str(device.target) for device in devices})
        self._sources: frozenset[str] = frozenset()
        for name in registry.names():
            try:
                self._sources |= {source_digest(registry.find(name))}
            except (TunerError, OSError) as error:
                log.warning("%s", summary(error))

    def expect(self, sources: Iterable[str]) -> None:
        """Of recorded kernels, whose jobs may be waiting from before this process."""
        self._sources |= frozenset(sources)

    def claim_filter(
        self, target: Target | None = None, only: Collection[str] | None = None
    ) -> ClaimFilter:
        targets = self.targets if target is None else [str(target)]
        return ClaimFilter(targets, triton_build(), sorted(self._sources), only)

    def problem(self, key: Key) -> str | None:
        """Why `key` cannot be tuned here, if it cannot."""
        if key.target not in self.targets:
            return f"it is for {key.target}, and the devices here are {', '.join(self.targets)}"
        if triton_build() == NO_TRITON:
            return "Triton is not installed: pip install 'triton-tuner[triton]'"
        if key.build != triton_build():
            return f"it is for the Triton build {key.build}, and tuning runs on {triton_build()}"
        try:
            return self._problem_in_kernel(registry.of(key), key)
        except Exception as error:  # the key is data from outside, and the kernel may be anyone's
            return summary(error)

    def _problem_in_kernel(self, tunable: Tunable, key: Key) -> str | None:
        if key.source != source_digest(tunable):
            return (
                f"it is for another version of {key.kernel}; "
                "restart the daemon from the application's installation"
            )
        self._sources |= {key.source}  # it may have been installed since the start
        target = Target.parse(key.target)
        if Key.of(tunable, tunable.shape(key.bucket), target) != key:
            return "its shape is not a bucket"
        cost = tunable.cost(key.bucket)
        too_large = cost.flops > _INTERPRETER_FLOPS or max(cost[1:]) > _INTERPRETER_BYTES
        if target == CPU and too_large:
            return (
                "it is too large for Triton's interpreter, which tunes up to "
                f"{_INTERPRETER_FLOPS // 10**6} MFLOP and {_INTERPRETER_BYTES >> 20} MiB a call"
            )
        return None
