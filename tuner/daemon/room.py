"""Whether a shape fits into the GPU memory that others have left."""

from collections.abc import Callable

from tuner.core import server_records
from tuner.core.errors import TunerError
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.settings import Settings
from tuner.core.tunable import Cost
from tuner.daemon.process import Postponed
from tuner.devices.activity import Activity

_CONTEXT_BYTES = 2**30
_INPUTS_FACTOR = 2.5  # two sets of inputs, and the reference's working memory
_RETRY_SECONDS = 5.0
_EMPTY_SHARE = 0.9  # with this much free, nobody else is to blame
# A candidate that fails with this much free is greedy, and must not keep its job waiting for ever.
_AMPLE_SHARE = 0.5


class Room:
    """`read` gives the device's memory now. Without `patient`, nothing waits for more."""

    def __init__(
        self, read: Callable[[], Activity], home: Home, settings: Settings, patient: bool
    ) -> None:
        self._read, self._home, self._settings, self._patient = read, home, settings, patient
        self._too_little: dict[Key, int] = {}  # what was free when it ran out of memory

    def require(self, key: Key, cost: Cost, held_bytes: int | None) -> None:
        """`held_bytes` is what the timing worker has and can reuse; None if there is no worker."""
        activity = self._read()
        if key in self._too_little:
            # Each attempt takes all that is left from the server, so none is made in vain.
            grown = (activity.free_bytes or 0) > self._too_little[key] + _CONTEXT_BYTES
            if not grown and self._is_crowded(activity, _EMPTY_SHARE):
                raise _wait_for_more(activity)
            del self._too_little[key]
        if activity.free_bytes is None or activity.total_bytes is None:
            return
        inputs = int(_INPUTS_FACTOR * max(cost.bytes, cost.memory))
        if inputs > (cap := self._settings.memory_fraction * activity.total_bytes):
            raise TunerError(f"it needs {_gib(inputs)}, and tuning may use {_gib(cap)}")
        needed = inputs + (_CONTEXT_BYTES if held_bytes is None else -held_bytes)
        if needed <= activity.free_bytes:
            return
        reason = f"it needs {_gib(needed)} of GPU memory, and {_gib(activity.free_bytes)} is free"
        raise Postponed(reason, _RETRY_SECONDS) if self._patient else TunerError(reason)

    def excuse(self, key: Key, *, of_candidate: bool) -> None:
        """Raises Postponed if others are why `key` ran out of memory. Its worker must be gone."""
        activity = self._read()
        share = _AMPLE_SHARE if of_candidate else _EMPTY_SHARE
        if self._patient and self._is_crowded(activity, share):
            self._too_little[key] = activity.free_bytes or 0
            raise _wait_for_more(activity)

    def _is_crowded(self, activity: Activity, share: float) -> bool:
        if activity.free_bytes is None or activity.total_bytes is None:
            return server_records.any_running(self._home)
        share = min(share, self._settings.memory_fraction)
        return activity.free_bytes < share * activity.total_bytes


def _wait_for_more(activity: Activity) -> Postponed:
    free = activity.free_bytes
    beside = "beside a running server" if free is None else f"with {_gib(free)} free"
    return Postponed(f"it ran out of GPU memory {beside}, and waits for more", _RETRY_SECONDS)


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
