"""The one policy for choosing a config at a call site, reporting misses and switching to winners.

Built-in kernels, autotuned kernels, engines' kernels and `tuner.lookup` all follow it. They differ
only in what it takes to load a config, and in how they tell that loading would not stall.
"""

import math
from collections.abc import Iterator
from time import monotonic
from typing import TypeVar

from tuner.client import session
from tuner.client.session import RECHECK_SECONDS, Choice, Site
from tuner.core.errors import BadInput, TunerError, summary
from tuner.core.key import Key
from tuner.core.space import TRITON, Config
from tuner.core.target import Target
from tuner.core.tunable import Tunable

K = TypeVar("K")
V = TypeVar("V")


class Selector:
    """A caller counts its calls in `uses`, and calls `review` once the clock is past `expires`.

    That is left to the caller, since a method call is too dear for a warm launch. Threads may share
    a selector: at worst, two of them do the same work.
    """

    launches = True  # False if the application launches `choice` itself, out of our sight
    choice: Choice  # as of the last review

    def __init__(self, tunable: Tunable, key: Key, target: Target, size: int | None = None) -> None:
        self.tunable, self.key, self.target = tunable, key, target
        self.size = size  # of the kernel's `split_field`
        self.config: Config | None = None
        self.rejected: dict[Config, str] = {}  # what cannot serve this call site, and why
        self._is_unusual = False  # a config has turned down this call, say its strides
        self.uses, self.expires = 0, math.inf

    def load(self, config: Config) -> None:
        """Make `config` the one that calls run on. Raise, and change nothing, if it cannot be."""

    def is_ready(self, config: Config) -> bool:
        """Whether `load` and the next call would compile nothing. It may raise as `load` does."""
        return True

    def may_switch(self) -> bool:
        """False during a graph capture, say."""
        return True

    def may_load(self, config: Config) -> bool:
        """False passes it over for now, without rejecting it."""
        return True

    def fallbacks(self, site: Site) -> Iterator[Config]:
        """What to try, in order, if the chosen config cannot be loaded."""
        yield Config(self.tunable.default(site.bucket, self.target))
        yield from map(Config, self.tunable.fallbacks(site.bucket, self.target))

    def report(self, site: Site, uses: int, awaited: Config | None) -> None:
        """Tell the daemon of a miss, or of an `awaited` winner that is not ready here."""
        site.report(uses)

    def site(self) -> Site:
        return session.current().site_of(self.tunable, self.key, self.target)

    def review(self) -> None:
        """Ask what is best now, and switch to it if that costs the application nothing."""
        if self.config is not None and not self.may_switch():
            return
        site = self.site()
        self.choice = site.choice(self.size)
        awaited = self._follow(site) if self.launches else None
        if self.choice.source != "tuned" or awaited is not None:
            if self.size is not None:
                site.count_size(self.size, self.uses)
            self.report(site, self.uses, awaited)
        self.uses, self.expires = 0, monotonic() + RECHECK_SECONDS

    def reject(self, config: Config, error: Exception) -> None:
        self.rejected[config] = summary(error)
        self._is_unusual |= isinstance(error, BadInput)

    def load_first(self, site: Site) -> None:
        """Load the first candidate that works, even if that takes a compile."""
        if not any(map(self._try, self.candidates(site))):
            last = next(reversed(self.rejected.values()), "none can be loaded now")
            raise TunerError(f"no config of {self.tunable.name} launches here: {last}")

    def _follow(self, site: Site) -> Config | None:
        """Returns the winner, if it is still to be compiled."""
        if self.config is None or site.is_banned(self.config):
            self.load_first(site)
        winner, source = self.choice
        is_due = winner != self.config and (source == "tuned" or winner.backend != TRITON)
        is_awaited = is_due and not self._try(winner, only_if_ready=True)
        if self.config == winner or not self._is_unusual:  # or the whole bucket would fall back
            site.running = self.config
        return winner if is_awaited and winner not in self.rejected else None

    def candidates(self, site: Site) -> Iterator[Config]:
        """What a first call tries, in order."""
        chosen, running = site.choice(self.size).config, site.running
        # While a bucket awaits its winner's binary, another size must not be first to compile it.
        if (
            running is not None
            and running != chosen
            and not site.is_banned(running)
            and (not site.is_chosen(running) or self._is_awaited(site, chosen))
        ):
            yield running
        if not site.is_banned(chosen):
            yield chosen
        yield from sorted(self.fallbacks(site), key=site.is_banned)  # a banned one beats none

    def _is_awaited(self, site: Site, config: Config) -> bool:
        """Whether it has come since the first launch, and is still to be compiled."""
        try:
            return site.is_new(config) and not self.is_ready(config)
        except Exception:  # `_try` rejects it
            return False

    def _try(self, config: Config, only_if_ready: bool = False) -> bool:
        if config in self.rejected or not self.may_load(config):
            return False
        try:
            if only_if_ready and not self.is_ready(config):
                return False
            self.load(config)
        except Exception as error:
            self.reject(config, error)
            return False
        self.config = config
        return True


class SelectorTable(dict[K, V]):
    """Selectors by call signature. It starts afresh when full, so a read is a plain dict's."""

    capacity = 16384

    def __setitem__(self, signature: K, selector: V) -> None:
        if len(self) >= self.capacity:
            self.clear()
        super().__setitem__(signature, selector)
