"""Reports a launch's miss a moment later, on a thread of its own, so that it waits for no file."""

import atexit
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

from tuner.client.log import warn_once
from tuner.core.errors import summary

_DELAY_SECONDS = 0.02  # the caller's launch is over by then, so the two do not vie for the GIL

Task = Callable[[], object]


class _Reporter:
    def __init__(self) -> None:
        self._tasks: deque[Task] = deque()
        self._wake = threading.Event()
        self._flushing = threading.RLock()  # `submit` never waits for it
        self._started = threading.Lock()  # taken for good by the first `submit`
        self._is_synchronous = False

    def submit(self, task: Task) -> None:
        if self._started.acquire(blocking=False):
            _run(task)  # at once, so that even a process that is killed leaves a trace
            self._start()
            return
        self._tasks.append(task)
        if self._is_synchronous:
            self._drain()
        elif not self._wake.is_set():
            self._wake.set()

    def flush(self) -> None:
        with self._flushing:
            self._drain()

    def close(self) -> None:
        """From now on, a task runs in the thread that submits it."""
        self._is_synchronous = True
        self.flush()

    def _start(self) -> None:
        process = sys.modules.get("multiprocessing.process")
        if process and process.parent_process():
            if "PoolWorker-" in process.current_process().name:
                # A pool ends with SIGTERM, and a handler would keep a stuck worker alive.
                self._is_synchronous = True
            from multiprocessing.util import Finalize

            Finalize(None, self.close, exitpriority=0)  # a forked child exits without atexit
        try:
            threading.Thread(target=self._serve, name="tuner-misses", daemon=True).start()
        except RuntimeError:  # the interpreter is shutting down, or has no thread to spare
            self._is_synchronous = True
            self._drain()

    def _serve(self) -> None:
        while self._wake.wait():
            time.sleep(_DELAY_SECONDS)
            self._wake.clear()
            self.flush()

    def _drain(self) -> None:
        while True:
            try:
                task = self._tasks.popleft()
            except IndexError:
                return
            _run(task)


_reporter = _Reporter()


def submit(task: Task) -> None:
    """It runs at the latest when the process exits, unless by a signal or `os._exit`."""
    _reporter.submit(task)


def flush() -> None:
    """Run what is waiting, and wait for what is running."""
    _reporter.flush()


def _run(task: Task) -> None:
    try:
        task()
    except Exception as error:
        warn_once(f"a miss could not be reported: {summary(error)}", "home")


def _renew() -> None:
    global _reporter
    _reporter = _Reporter()


atexit.register(lambda: _reporter.close())
os.register_at_fork(after_in_child=_renew)
