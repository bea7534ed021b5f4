"""Which GPUs there are. Importing this loads only the standard library, and little of that."""

from tuner.core.target import Device
from tuner.devices.cache import cached_devices
from tuner.devices.environment import blind_environment

__all__ = ["blind_environment", "cached_devices", "detect"]


def detect() -> list[Device]:
    """The GPUs visible in this environment, in torch's order; without any, the CPU alone."""
    from tuner.devices.detection import survey

    return survey().devices
