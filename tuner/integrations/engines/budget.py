"""How long the starts of one workload have tuned it, so that the next start need not wait."""

import json
from collections.abc import Iterable
from contextlib import suppress

from tuner.core.home import Home, write_atomically
from tuner.core.key import Key, digest

MORE_TIME = "a longer time goes on with the rest"

_FOLDER = "budgets"


class Budget:
    """`seconds` are for all starts together."""

    def __init__(self, home: Home, keys: Iterable[Key], seconds: float) -> None:
        self._home, self._name, self._seconds = home, digest(sorted(keys)), seconds
        self._spent, self.unfinished = 0.0, 0  # as the last start left them
        self.is_stuck = False  # shapes were left, and none of them for want of time
        with suppress(OSError, ValueError, TypeError):
            spent, unfinished, *stuck = json.loads((home.root / _FOLDER / self._name).read_bytes())
            self._spent, self.unfinished, self.is_stuck = float(spent), int(unfinished), any(stuck)

    def seconds_left(self, unfinished: int) -> float:
        """What earlier starts have spent does not count once winners have been lost."""
        return self._seconds - (self._spent if unfinished <= self.unfinished else 0)

    def begin(self, unfinished: int) -> None:
        """A start that is killed spends nothing, and the next must know that work is left."""
        self._write(self._seconds - self.seconds_left(unfinished), unfinished)

    def spend(self, unfinished: int, is_stuck: bool = False) -> None:
        self._write(max(self._seconds, self._spent), unfinished, is_stuck)

    def _write(self, spent: float, unfinished: int, is_stuck: bool = False) -> None:
        record = json.dumps([spent, unfinished, is_stuck])
        write_atomically(self._home.folder(_FOLDER) / self._name, record)
