"""Lets a test's Tunable say how long a call takes, so that a busy host cannot reorder its configs.

A trial lasts 4 ms, which is less than a process may wait for a core.
"""

import sys
from time import perf_counter

_READERS = ("tuner.worker.measure", "tuner.worker.harness")
_CALL_SECONDS = 1e-4


class _Clock:
    """Between two readings it moves by what was charged, or else as the real clock does."""

    def __init__(self):
        self.now = self.read_at = self.charged = 0.0

    def __call__(self):
        real = perf_counter()
        self.now += self.charged or real - self.read_at
        self.read_at, self.charged = real, 0.0
        return self.now


_clock = _Clock()


def charge(seconds):
    """The timing worker finds that the current call took this long, plus a call's overhead."""
    for module in filter(None, map(sys.modules.get, _READERS)):
        if module.perf_counter is not _clock:
            module.perf_counter = _clock
            _clock.now = _clock.read_at = perf_counter()
            _clock.charged = 0.0
    _clock.charged += seconds + _CALL_SECONDS
