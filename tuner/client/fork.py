"""Keeps `fork` from copying the process while a thread is halfway through an import or a launch.

The child has only the forking thread, so it would wait for ever for the locks that others held.
"""

import os
import threading
from threading import get_ident

from tuner.client.log import warn_once

_MAX_FORK_WAIT_SECONDS = 30.0  # a holder may be waiting for the thread that forks
_MAX_ENTRY_WAIT_SECONDS = 1.0  # a later fork hook may be waiting for the thread that enters


class _Guard:
    """A reader-preferring lock whose only writer is `fork`."""

    def __init__(self) -> None:
        self._depths: dict[int, int] = {}  # by thread
        self._reset()

    def __enter__(self) -> None:
        thread = get_ident()
        with self._lock:
            if self._forking and thread not in self._forking and self._is_drained():
                # The fork is under way, and holds the GIL for most of this wait anyway.
                self._changed.wait_for(lambda: not self._forking, _MAX_ENTRY_WAIT_SECONDS)
            self._depths[thread] = self._depths.get(thread, 0) + 1

    def __exit__(self, *_: object) -> None:
        thread = get_ident()
        with self._lock:
            if depth := self._depths.pop(thread) - 1:
                self._depths[thread] = depth
            elif self._forking:
                self._changed.notify_all()

    def before_fork(self) -> None:
        with self._lock:
            self._forking.add(get_ident())
            self._changed.notify_all()
            is_drained = self._changed.wait_for(self._is_drained, _MAX_FORK_WAIT_SECONDS)
        if not is_drained:
            warn_once("forking while another thread is inside tuner; the child may hang in it")

    def after_fork_in_parent(self) -> None:
        with self._lock:
            self._forking.discard(get_ident())
            self._changed.notify_all()

    def after_fork_in_child(self) -> None:
        self._depths = {thread: n for thread, n in self._depths.items() if thread == get_ident()}
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._forking: set[int] = set()

    def _is_drained(self) -> bool:
        """Holders that are themselves forking do not count, or two would wait for each other."""
        return self._depths.keys() <= self._forking


_guard = _Guard()
# Hooks run newest first. `logging` is imported by now, so we wait before its hook takes the lock
# that a holder needs in order to import torch.
os.register_at_fork(
    before=_guard.before_fork,
    after_in_parent=_guard.after_fork_in_parent,
    after_in_child=_guard.after_fork_in_child,
)


def fork_guard() -> _Guard:
    """A fork waits while another thread holds this. It is shared and re-entrant."""
    return _guard
