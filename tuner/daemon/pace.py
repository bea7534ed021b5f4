"""How jobs fit a time limit: their searches give way, and their finals never do."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

_FINALS_KEPT, _SAFETY = 8, 2.0
_FIRST_FINAL_SECONDS = 5.0  # assumed until one has ended
_MAX_CLOSING_SHARE = 0.4


class Pace:
    """By default there is no limit. With `seeds_first`, a key without a winner gets no steps."""

    def __init__(self, seeds_first: bool = False) -> None:
        self.seeds_first = seeds_first
        self._finals: deque[float] = deque(maxlen=_FINALS_KEPT)
        self._deadline = self._seconds = math.inf

    def end_at(self, deadline: float) -> None:
        self._deadline, self._seconds = deadline, max(deadline - monotonic(), 0)

    @property
    def is_closing(self) -> bool:
        """No job may start, and searches must stop: the finals need the time that is left."""
        needed = _SAFETY * max(self._finals.copy(), default=_FIRST_FINAL_SECONDS)
        return monotonic() + min(needed, _MAX_CLOSING_SHARE * self._seconds) >= self._deadline

    @contextmanager
    def final(self) -> Iterator[None]:
        began = monotonic()
        yield
        self._finals.append(monotonic() - began)
