"""What this installation knows of a stored key. Its kernel may have changed, or be missing."""

from tuner.core import registry
from tuner.core.build import triton_build
from tuner.core.errors import TunerError
from tuner.core.key import Key, source_digest
from tuner.core.tunable import Tunable


def installed(kernel: str) -> Tunable | None:
    try:
        return registry.find(kernel)
    except (TunerError, OSError):
        return None


def is_current(key: Key) -> bool:
    """Whether it is for the kernel and the Triton that are installed."""
    tunable = installed(key.kernel)
    return tunable is not None and (key.source, key.build) == (
        source_digest(tunable),
        triton_build(),
    )
