"""Reports a launch's miss a moment later, on a thread of its own, so that it waits for no file."""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable

from tuner.client.log import warn_once
from tuner.core.errors import summary

_DELAY_SECONDS = 0.02  # the caller's launch is over by then, so the two do not vie for the GIL


class _Reporter:
    def __init__(self) -> None:
        self.tasks: deque[Callable[[], object]] = deque()
        self.wake, self.working = threading.Event(), threading.Lock()
        self.started = False

    def run(self) -> None:
        while self.wake.wait():
            time.sleep(_DELAY_SECONDS)
            self.wake.clear()
            self.flush()

    def flush(self) -> None:
        with self.working:
            while self.tasks:
                try:
                    self.tasks.popleft()()
                except Exception as error:
                    warn_once(f"a miss could not be reported: {summary(error)}", "home")


_reporter = _Reporter()


def submit(task: Callable[[], object]) -> None:
    """At the latest when the process exits in the ordinary way."""
    reporter = _reporter
    reporter.tasks.append(task)
    if not reporter.started:
        # The first is done at once, so that even a process that is killed leaves a trace.
        reporter.flush()
        try:
            threading.Thread(target=reporter.run, name="tuner-misses", daemon=True).start()
        except RuntimeError:  # the interpreter is shutting down
            return
        reporter.started = True
    elif not reporter.wake.is_set():
        reporter.wake.set()


def flush() -> None:
    """Do now what is waiting. A child of multiprocessing needs this: it exits without atexit."""
    _reporter.flush()


def _renew() -> None:
    global _reporter
    _reporter = _Reporter()


atexit.register(flush)
os.register_at_fork(after_in_child=_renew)
