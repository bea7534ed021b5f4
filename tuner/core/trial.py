"""What tuning finds out: one trial for each measurement, and one winner for each key."""

from dataclasses import dataclass
from enum import StrEnum

from tuner.core.key import Key
from tuner.core.space import Config, Overrides

HURRIED = "hurried: "  # starts the reason of a winner whose search a server's time limit cut short
BROKEN = "the search broke down: "  # likewise, of one whose search raised. The error follows


class Outcome(StrEnum):
    OK = "ok"
    WRONG = "wrong"  # it ran, and missed the reference
    UNFIT = "unfit"  # it did not compile or launch
    NO_MEMORY = "out of memory"
    CRASHED = "crashed"
    HUNG = "hung"

    @property
    def is_dangerous(self) -> bool:
        """Whether an application must never be handed this config for this key."""
        return self in (Outcome.WRONG, Outcome.CRASHED, Outcome.HUNG)


class Phase(StrEnum):
    SEARCH = "search"  # one check and one short timing
    FINAL = "final"  # timed in turns with the other finalists
    SAMPLE = "sample"  # likewise, at a size within the bucket, which `detail` names
    AUDIT = "audit"  # checked on fresh data, repeatedly, at both ends of the bucket


@dataclass(frozen=True)
class Trial:
    config: Config
    phase: Phase
    outcome: Outcome
    time_us: float | None = None
    error: float | None = None  # relative to the reference; None if it was not finite
    detail: str = ""

    @property
    def ok(self) -> bool:
        return self.outcome is Outcome.OK


@dataclass(frozen=True)
class Winner:
    key: Key
    config: Config
    time_us: float
    default_us: float | None  # None if the default did not run, or was wrong
    error: float
    reason: str
    stock_us: float | None = None  # of the fastest library, or the engine's kernel, if it raced
    overrides: Overrides = ()  # the times above are those of `config`, at the top of the bucket

    @property
    def is_hurried(self) -> bool:
        return self.reason.startswith(HURRIED)

    @property
    def is_broken(self) -> bool:
        return self.reason.startswith(BROKEN)

    @property
    def is_partial(self) -> bool:
        """Whether a new search may find a better one."""
        return self.is_hurried or self.is_broken

    @property
    def configs(self) -> list[Config]:
        return list(dict.fromkeys([self.config, *(each.config for each in self.overrides)]))
