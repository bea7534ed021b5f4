"""GPU admission: whether tuning may use a device now, and whether a job fits its free memory."""

import threading
from datetime import datetime
from time import monotonic, sleep

from tuner.client.hold import is_held, is_reserved
from tuner.core import server_records
from tuner.core.errors import TunerError
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.target import CPU, Device
from tuner.core.tunable import Cost
from tuner.daemon.process import Postponed
from tuner.devices.activity import STICKS_AT_100, Activity, Monitor
from tuner.settings import Settings

HELD = "a server is starting, and needs the GPU's memory to stay as it is"

_OWN_WORK_SECONDS = 1.5  # for so long, a utilization reading still shows our own last trial
_STUCK_SECONDS = 30.0
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 1.0, 30.0
_READING_SECONDS, _POLL_SECONDS = 0.25, 0.02

# ROCm frees a dead process's memory at about 10 ms a GB. The maximum is within a hold's patience.
_MIN_FREEING_SECONDS, _FREEING_SECONDS_PER_GIB, _MAX_FREEING_SECONDS = 0.5, 0.02, 15.0
_MIN_FREED_BYTES = 64 * 2**20  # less is noise, as from the CPU's share of an APU's memory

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
        self._is_amd = device.target.vendor == "amd"
        self._can_stick = not self._is_amd or device.target.arch.startswith(STICKS_AT_100)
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
        if is_reserved(self._home):
            return "a server is tuning its model as it starts"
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

    def is_contended(self) -> bool:
        """Whether another process ran beside the timing that has just ended. Our worker is idle.

        AMD GPUs run processes concurrently, so the worker's probe finds no stalls there. Instead,
        utilization must fall now. It is an average, so that may take a while.
        """
        if not (self._is_amd and self.waits_for_idle):
            return False
        deadline = monotonic() + _OWN_WORK_SECONDS
        while True:
            activity = self._activity(is_fresh=True)
            # Counted, since PIDs may be another namespace's. One of them is our worker.
            is_alone = activity.processes is not None and len(activity.processes) < 2
            may_be_stuck = self._can_stick and activity.utilization == 1
            if is_alone or may_be_stuck or not self._is_over_idle(activity):
                return False
            if monotonic() >= deadline:
                return True
            sleep(_POLL_SECONDS)

    def await_freed_memory(self) -> None:
        """After a worker has ended. NVIDIA's driver has its memory back by then, and ROCm not.

        The release may show in steps or all at its end, so free memory must stay level for as long
        as freeing all that is in use would take.
        """
        if not self._is_amd:
            return
        deadline, before = monotonic() + _MAX_FREEING_SECONDS, self._activity(is_fresh=True)
        while (left := deadline - monotonic()) > 0:
            used = 0 if before.free_bytes is None else (before.total_bytes or 0) - before.free_bytes
            sleep(min(max(_FREEING_SECONDS_PER_GIB * used / 2**30, _MIN_FREEING_SECONDS), left))
            after = self._activity(is_fresh=True)
            if (after.free_bytes or 0) < (before.free_bytes or 0) + _MIN_FREED_BYTES:
                return
            before = after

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
        free = activity.free_bytes
        if needed > free and not self._background:  # it gets no second attempt
            self.await_freed_memory()
            free = self._activity(is_fresh=True).free_bytes or 0
        if needed <= free:
            return
        reason = f"it needs {_gib(needed)} of GPU memory, and {_gib(free)} is free"
        raise Postponed(reason, _MEMORY_RETRY_SECONDS) if self._background else TunerError(reason)

    def postpone_if_crowded(self, key: Key, *, of_candidate: bool) -> None:
        """For a key that ran out of GPU memory, once its worker is gone."""
        self.await_freed_memory()
        activity = self._activity(is_fresh=True)  # an older one counts that worker's memory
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
        activity = self._activity()
        if activity.utilization != 1 or not self._can_stick:
            self._pegged_since = None
            return self._is_over_idle(activity)
        # Some chips read 100% while idle. After a while, a reference timing gets to decide.
        self._pegged_since = self._pegged_since or monotonic()
        return monotonic() < self._pegged_since + _STUCK_SECONDS

    def _is_over_idle(self, activity: Activity) -> bool:
        return 100 * (activity.utilization or 0) > self._settings.idle_percent

    def _activity(self, *, is_fresh: bool = False) -> Activity:
        with self._lock:
            reading = None if is_fresh else self._reading
            if reading is None or monotonic() > reading[0] + _READING_SECONDS:
                reading = self._reading = monotonic(), self._monitor.read()
            return reading[1]


def _wait_for_memory(activity: Activity) -> Postponed:
    free = activity.free_bytes
    beside = "beside a running server" if free is None else f"with {_gib(free)} free"
    reason = f"it ran out of GPU memory {beside}, and waits for more"
    return Postponed(reason, _MEMORY_RETRY_SECONDS)


def _gib(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
