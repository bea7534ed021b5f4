"""GPU admission: whether tuning may use a device now, and whether a job fits its free memory."""

import threading
from datetime import datetime
from time import monotonic

from tuner.client.hold import is_held
from tuner.core import server_records
from tuner.core.errors import TunerError
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.target import CPU, Device
from tuner.core.tunable import Cost
from tuner.daemon.process import Postponed
from tuner.devices.activity import Activity, Monitor
from tuner.settings import Settings

HELD = "a server is starting, and needs the GPU's memory to stay as it is"

_OWN_WORK_SECONDS = 1.5  # for so long, a utilization reading still shows our own last trial
_STUCK_SECONDS = 30.0
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 1.0, 30.0
_READING_SECONDS = 0.25

_CONTEXT_BYTES = 2**30
_INPUTS_FACTOR = 2.5  # two sets of inputs, and the reference's working memory
_MEMORY_RETRY_SECONDS = 5.0
_EMPTY_SHARE = 0.9  # with this much free, no other process is the cause of an out-of-memory error
# A candidate that fails with this much free is too large, and must not keep its job waiting.
_AMPLE_SHARE = 0.5


class Admission:
    """Only `background` work waits for an idle GPU or for memory. `tuner tune` does not."""

    def __init__(self, device: Device, home: Home, settings: Settings, background: bool) -> None:
        self._home, self._settings, self._background = home, settings, background
        self.waits_for_idle = background and settings.wait_for_idle and device.target != CPU
        self._monitor, self._lock = Monitor(device), threading.Lock()
        self._reading: tuple[float, Activity] | None = None
        self._own_work_at, self._backoff_until, self._backoff = -_OWN_WORK_SECONDS, 0.0, 0.0
        self._pegged_since: float | None = None
        self._free_at_failure: dict[Key, int] = {}  # bytes, when the key ran out of memory

    @property
    def has_been_quiet(self) -> bool:
        return monotonic() > self._own_work_at + _OWN_WORK_SECONDS

    def problem(self) -> str | None:
        """Why the device must be left alone now, if it must."""
        if is_held(self._home):  # even in the foreground: the server would fail to start
            return HELD
        if not self._background:
            return None
        if self._home.paused.exists():
            return "paused; `tuner daemon resume` goes on"
        if not self._settings.allows_time(datetime.now().time()):
            return f"outside the hours {', '.join(self._settings.hours)}"
        if monotonic() < self._backoff_until or (self.waits_for_idle and self._looks_busy()):
            return "another process is using the GPU"
        return None

    def note_own_work(self) -> None:
        self._own_work_at = monotonic()

    def note_steady_timing(self) -> None:
        self._backoff = 0.0

    def back_off(self) -> Postponed:
        """Another process has disturbed a timing. The back-off is exponential."""
        self._backoff = min(max(2 * self._backoff, _MIN_BACKOFF_SECONDS), _MAX_BACKOFF_SECONDS)
        self._backoff_until, self._pegged_since = monotonic() + self._backoff, None
        return Postponed()

    def require_memory(self, key: Key, cost: Cost, held_bytes: int | None) -> None:
        """`held_bytes` is what the timing worker has and can reuse; None if there is no worker."""
        activity = self._activity()
        if key in self._free_at_failure:
            # Each attempt takes all that is left from the server, so none is made in vain.
            grown = (activity.free_bytes or 0) > self._free_at_failure[key] + _CONTEXT_BYTES
            if not grown and self._is_crowded(activity, _EMPTY_SHARE):
                raise _wait_for_memory(activity)
            del self._free_at_failure[key]
        if activity.free_bytes is None or activity.total_bytes is None:
            return
        inputs = int(_INPUTS_FACTOR * max(cost.bytes, cost.memory))
        if inputs > (cap := self._settings.memory_fraction * activity.total_bytes):
            raise TunerError(f"it needs {_gib(inputs)}, and tuning may use {_gib(cap)}")
        needed = inputs + (_CONTEXT_BYTES if held_bytes is None else -held_bytes)
        if needed <= activity.free_bytes:
            return
        reason = f"it needs {_gib(needed)} of GPU memory, and {_gib(activity.free_bytes)} is free"
        raise Postponed(reason, _MEMORY_RETRY_SECONDS) if self._background else TunerError(reason)

    def postpone_if_crowded(self, key: Key, *, of_candidate: bool) -> None:
        """For a key that ran out of GPU memory, once its worker is gone."""
        with self._lock:
            self._reading = None  # it counts that worker's memory as taken
        activity = self._activity()
        share = _AMPLE_SHARE if of_candidate else _EMPTY_SHARE
        if self._background and self._is_crowded(activity, share):
            self._free_at_failure[key] = activity.free_bytes or 0
            raise _wait_for_memory(activity)

    def _is_crowded(self, activity: Activity, share: float) -> bool:
        if activity.free_bytes is None or activity.total_bytes is None:
            return server_records.any_running(self._home)
        share = min(share, self._settings.memory_fraction)
        return activity.free_bytes < share * activity.total_bytes

    def _looks_busy(self) -> bool:
        if not self.has_been_quiet:
            return False
        utilization = self._activity().utilization
        if utilization is None or utilization < 1:
            self._pegged_since = None
            return 100 * (utilization or 0) > self._settings.idle_percent
        # Some chips read 100% while idle. After a while, a reference timing gets to decide.
        self._pegged_since = self._pegged_since or monotonic()
        return monotonic() < self._pegged_since + _STUCK_SECONDS

    def _activity(self) -> Activity:
        with self._lock:
            if self._reading is None or monotonic() > self._reading[0] + _READING_SECONDS:
                self._reading = monotonic(), self._monitor.read()
            return self._reading[1]


def _wait_for_memory(activity: Activity) -> Postponed:
    free = activity.free_bytes
    beside = "beside a running server" if free is None else f"with {_gib(free)} free"
    reason = f"it ran out of GPU memory {beside}, and waits for more"
    return Postponed(reason, _MEMORY_RETRY_SECONDS)


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
