"""How long the starts of one workload have tuned it, so that the next start need not wait."""

import json
from collections.abc import Iterable
from contextlib import suppress

from tuner.core.home import Home, write_atomically
from tuner.core.key import Key, digest

_FOLDER = "budgets"


class Budget:
    """`seconds` are for all starts together."""

    def __init__(self, home: Home, keys: Iterable[Key], seconds: float) -> None:
        self._home, self._name, self._seconds = home, digest(sorted(keys)), seconds
        self._spent, self.unfinished = 0.0, 0  # as the last start left them
        with suppress(OSError, ValueError, TypeError):
            spent, unfinished = json.loads((home.root / _FOLDER / self._name).read_bytes())
            self._spent, self.unfinished = float(spent), int(unfinished)

    def seconds_left(self, unfinished: int) -> float:
        """What earlier starts have spent does not count once winners have been lost."""
        return self._seconds - (self._spent if unfinished <= self.unfinished else 0)

    def begin(self, unfinished: int) -> None:
        """A start that is killed spends nothing, and the next must know that work is left."""
        self._write(self._seconds - self.seconds_left(unfinished), unfinished)

    def spend(self, unfinished: int) -> None:
        self._write(max(self._seconds, self._spent), unfinished)

    def _write(self, spent: float, unfinished: int) -> None:
        record = json.dumps([spent, unfinished])
        write_atomically(self._home.folder(_FOLDER) / self._name, record)
