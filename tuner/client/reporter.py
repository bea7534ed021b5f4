"""Reports misses: into the spool, and from a background thread, so a launch waits for no file."""

import atexit
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

from tuner.client.log import warn_once
from tuner.core.errors import summary
from tuner.core.home import Home, write_atomically
from tuner.core.miss import MAX_SPOOL_FILE_BYTES, MAX_SPOOL_FILES, Miss

_DELAY_SECONDS = 0.02  # the caller's launch is over by then, so the two do not vie for the GIL
_WRITES_PER_COUNT = 256  # listing the folder costs more than a write, so it is done this rarely
_PAUSE_SECONDS = 2.0

Task = Callable[[], object]


class SpoolWriter:
    """Leaves misses in the spool, where they wait for a daemon however long that takes."""

    def __init__(self, home: Home) -> None:
        self._home, self._folder = home, str(home.spool)
        self._free_slots = 0
        self._paused_until = 0.0

    def write(self, name: str, miss: Miss) -> bool:
        """Replaces an earlier report of that name. False if the miss must be reported again."""
        if time.monotonic() < self._paused_until:
            return False
        content = miss.encode()
        if len(content) > MAX_SPOOL_FILE_BYTES:
            content = miss._replace(call=None).encode()
        try:
            try:
                written = self._write_unless_full(name, content)
            except FileNotFoundError:  # the home has been deleted
                self._free_slots = 0
                written = self._write_unless_full(name, content)
            if written:
                return True
            warn_once(f"{self._home.spool} is full; `tuner daemon start` works it off")
        except OSError as error:
            warn_once(f"misses cannot be reported, so nothing is tuned: {summary(error)}", "home")
        self._paused_until = time.monotonic() + _PAUSE_SECONDS
        return False

    def _write_unless_full(self, name: str, content: str) -> bool:
        if (free := self._free_slots) <= 0:
            waiting = len(os.listdir(self._home.folder("spool")))
            free = min(MAX_SPOOL_FILES - waiting, _WRITES_PER_COUNT)
        if free <= 0:
            return False
        self._free_slots = free - 1
        write_atomically(f"{self._folder}/{name}.json", content, mode=0o600)
        return True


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
