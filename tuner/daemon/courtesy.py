"""When tuning may use a device. Whoever else wants it comes first."""

import threading
from datetime import datetime
from time import monotonic

from tuner.client.hold import is_held
from tuner.core.home import Home
from tuner.core.settings import Settings
from tuner.core.target import CPU, Device
from tuner.daemon.process import Postponed
from tuner.daemon.room import Room
from tuner.devices.activity import Activity, Monitor

HELD = "a server is starting, and needs the GPU's memory to stay as it is"

_OWN_WORK_SECONDS = 1.5  # for so long, a utilization reading still shows our own last trial
_STUCK_SECONDS = 30.0
_SHORTEST_RETREAT, _LONGEST_RETREAT = 1.0, 30.0
_READING_SECONDS = 0.25


class Courtesy:
    """Without `patient`, someone at a terminal has asked for the work, so it does not wait."""

    def __init__(self, device: Device, home: Home, settings: Settings, patient: bool) -> None:
        self._device, self._home, self._settings, self._patient = device, home, settings, patient
        self.gives_way = patient and settings.wait_for_idle and device.target != CPU
        self._monitor, self._lock = Monitor(device), threading.Lock()
        self._reading: tuple[float, Activity] | None = None
        self._own_work_at, self._retreat_until, self._retreat = -_OWN_WORK_SECONDS, 0.0, 0.0
        self._pegged_since: float | None = None
        self.room = Room(self._activity, home, settings, patient)

    @property
    def has_been_quiet(self) -> bool:
        return monotonic() > self._own_work_at + _OWN_WORK_SECONDS

    def objection(self) -> str | None:
        """Why the device must be left alone now, if it must."""
        if is_held(self._home):  # even from a terminal: the server would fail to start
            return HELD
        if not self._patient:
            return None
        if self._home.paused.exists():
            return "paused; `tuner daemon resume` goes on"
        if not self._settings.allows_time(datetime.now().time()):
            return f"outside the hours {', '.join(self._settings.hours)}"
        if monotonic() < self._retreat_until or (self.gives_way and self._looks_busy()):
            return "another process is using the GPU"
        return None

    def note_worker_gone(self) -> None:
        """The last reading counts its memory as taken."""
        with self._lock:
            self._reading = None

    def note_own_work(self) -> None:
        self._own_work_at = monotonic()

    def note_steady_timing(self) -> None:
        self._retreat = 0.0

    def retreat(self) -> Postponed:
        """A neighbour has disturbed a timing. Stay away for twice as long as the last time."""
        self._retreat = min(max(2 * self._retreat, _SHORTEST_RETREAT), _LONGEST_RETREAT)
        self._retreat_until, self._pegged_since = monotonic() + self._retreat, None
        return Postponed()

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
