"""Checks an outdated winner under today's key: one round of compiles, and one timing request.

Only the winner's own configs and the kernel's stock library are compiled, so that a hundred
rechecks can be in flight at once. What cannot be settled that way is left to a search.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from tuner.core import registry
from tuner.core.key import Key
from tuner.core.space import TRITON, Config, Override, Overrides, config_at
from tuner.core.target import CPU, Target
from tuner.core.trial import Outcome, Phase, Trial, Winner
from tuner.daemon.compilers import Compilers
from tuner.daemon.process import MachineFault
from tuner.daemon.timing import Probe, TimingClient
from tuner.db.results import RECHECKED
from tuner.settings import Settings

_CLEAR_LOSS, _INTERPRETER_CLEAR_LOSS = 1.03, 1.5  # ratios of two short timings
_CALLS_PER_CONFIG = 32  # about as many as a recheck makes of a slow config


class NeedsSearch(Exception):
    """The outdated winner cannot be kept. The message says why."""


class Verdict(NamedTuple):
    config: Config
    overrides: Overrides


class Recheck:
    def __init__(
        self,
        key: Key,
        timer: TimingClient,
        compilers: Compilers,
        settings: Settings,
        record: Callable[[Trial], None],
    ) -> None:
        self._key, self._timer, self._compilers, self._settings = key, timer, compilers, settings
        self._record = record
        self._tunable, self._target = registry.of(key), Target.parse(key.target)
        self._top = key.bucket
        self._low_end = self._tunable.low_end(self._top)

    def note_disagreement(self, config: Config, detail: str) -> None:
        """A reference that is chosen by vote has run every config anyway."""
        raise NeedsSearch("the kernel's configs disagree")

    def run(self, old: Winner | None, bans: Collection[Config]) -> Winner:
        """Raises NeedsSearch, or Postponed if the job must wait."""
        if old is None:
            raise NeedsSearch("it has no outdated winner")
        kept = Verdict(old.config, self._within_bucket(old.overrides))
        for config in _configs(kept):
            if not self._is_allowed(config) or config in bans:
                raise NeedsSearch("its outdated winner is no longer allowed")
        try:
            return self._check(kept, self._stock(bans), old.time_us)
        except MachineFault as fault:
            if fault.outcome is None:
                raise
            raise NeedsSearch(str(fault)) from None  # which tells the config's from the host's

    def _check(self, old: Verdict, stock: Config | None, old_us: float) -> Winner:
        probes = self._probes(old, stock)
        self._compile(probes)
        configs = probes[0].audited
        variants = len(self._tunable.variants(self._top))
        seconds = len(configs) * (1 + variants) * self._time_limit(old_us)
        if isinstance(found := self._timer.recheck(self._key, probes, seconds), Trial):
            raise self._after_failure(found, configs, seconds)
        for config, error in found.errors.items():
            self._record(Trial(config, Phase.AUDIT, Outcome.OK, error=error))
        at_top = found.times[0]
        for config, time_us in at_top.items():
            self._record(Trial(config, Phase.FINAL, Outcome.OK, time_us))
        new = old if stock is None else self._against_stock(old, stock, probes, found.times)
        reason = "it won before an upgrade, and is still right"
        if new != old:
            reason = "the winner from before an upgrade gave way to stock where it now loses"
        stock_us = at_top.get(stock or Config())
        default = Config(self._tunable.default(self._top, self._target))
        default_us = stock_us if self._tunable.has_own_incumbent else at_top.get(default)
        error = max(found.errors[config] for config in _configs(new))
        return Winner(
            self._key, new.config, at_top[new.config], default_us, error, RECHECKED + reason,
            stock_us, new.overrides,
        )  # fmt: skip

    def _against_stock(
        self,
        old: Verdict,
        stock: Config,
        probes: Sequence[Probe],
        times: Sequence[Mapping[Config, float]],
    ) -> Verdict:
        limit = _INTERPRETER_CLEAR_LOSS if self._target == CPU else _CLEAR_LOSS
        has_lost = [
            (probe.shape, its[probe.raced[0]] > limit * its[stock])
            for probe, its in zip(probes, times, strict=True)
            if its
        ]
        if not any(lost for _, lost in has_lost):
            return old
        if (field := self._tunable.split_field) is None:
            return Verdict(stock, ())
        return yield_to_stock(old, stock, {shape[field]: lost for shape, lost in has_lost})

    def _stock(self, bans: Collection[Config]) -> Config | None:
        """What the user would run without tuner."""
        if self._tunable.has_own_incumbent:
            stock: Config | None = self._timer.incumbent(self._key, self._settings.trial_seconds)
        else:
            stock = self._tunable.stock_library(self._top, self._target)
        return None if stock is None or stock in bans or not self._is_allowed(stock) else stock

    def _probes(self, old: Verdict, stock: Config | None) -> list[Probe]:
        """The top first. All configs are audited at both ends; stock is raced across the bucket."""
        everyone = list(dict.fromkeys([*_configs(old), *([] if stock is None else [stock])]))
        shapes, field = [self._top, self._low_end], self._tunable.split_field
        has_rival = stock is not None and len(everyone) > 1
        if field is not None and has_rival:
            sizes = [self._top[field], self._low_end[field]]
            sizes.append(sum(sizes) // 2)
            for first, _, config in old.overrides:
                if config not in (stock, *(config_at(size, *old) for size in sizes)):
                    sizes.append(first)
            shapes += [{**self._top, field: size} for size in sizes[2:]]
        probes = []
        for shape in (each for place, each in enumerate(shapes) if each not in shapes[:place]):
            raced = [config_at(self._tunable.split_field_value(shape), *old)]
            raced += [] if stock is None or stock in raced else [stock]
            is_timed = has_rival or shape == self._top
            audited = everyone if shape in shapes[:2] else []
            probes.append(Probe(shape, audited, raced if is_timed else []))
        variants = (each for each in self._tunable.shapes_to_audit(self._top) if each not in shapes)
        return probes + [Probe(variant, everyone, []) for variant in variants]

    def _compile(self, probes: Sequence[Probe]) -> None:
        if self._target == CPU or not self._tunable.compiles_ahead:
            return
        compiling = [
            self._compilers.submit(self._key, config, shape=probe.shape)
            for probe in probes
            for config in probe.audited or probe.raced
            if config.backend == TRITON
        ]
        try:
            for each in compiling:
                if problem := each.result().problem:
                    raise NeedsSearch(f"its outdated winner does not compile: {problem}")
        finally:
            for each in compiling:
                each.cancel()

    def _after_failure(self, failure: Trial, configs: list[Config], seconds: float) -> NeedsSearch:
        """A wrong or crashing config is banned at once, so that applications move off it."""
        if failure.outcome is Outcome.WRONG:
            self._record(failure)
        elif failure.outcome is Outcome.CRASHED:  # which does not say whose fault it was
            for config in configs:
                if (alone := self._timer.audit(self._key, config, seconds)).outcome.is_dangerous:
                    self._record(alone)
        return NeedsSearch(f"its recheck failed ({failure.outcome}): {failure.detail}")

    def _within_bucket(self, overrides: Overrides) -> Overrides:
        """The buckets may have changed with the kernel. The top is always the winner's own."""
        if (field := self._tunable.split_field) is None:
            return ()
        low, below_top = self._low_end[field], self._top[field] - 1
        clipped = (Override(max(a, low), min(b, below_top), config) for a, b, config in overrides)
        return tuple(each for each in clipped if each.first <= each.last)

    def _time_limit(self, old_us: float) -> float:
        limit = self._settings.trial_seconds + _CALLS_PER_CONFIG * old_us / 1e6
        compiles_in_timer = self._target != CPU and not self._tunable.compiles_ahead
        return limit + self._settings.compile_seconds * compiles_in_timer

    def _is_allowed(self, config: Config) -> bool:
        if self._target == CPU and config.backend != TRITON:
            return False
        is_wanted = self._settings.allows_backend(config.backend)
        return is_wanted and self._tunable.allows(config, self._top, self._target)


def yield_to_stock(old: Verdict, stock: Config, has_lost: Mapping[int, bool]) -> Verdict:
    """Stock takes each raced size at which `old` has lost, and those up to the next raced ones.

    `has_lost` is by size, and has both ends of the bucket.
    """
    raced = sorted(has_lost)
    lost = [Override(size, size, stock) for size in raced if has_lost[size]]
    lost += [
        Override(a + 1, b - 1, stock) for a, b in pairwise(raced) if has_lost[a] or has_lost[b]
    ]
    ranges, low, top = (*lost, *old.overrides), raced[0], raced[-1]
    edges = sorted({low, top + 1, *(edge for a, b, _ in ranges for edge in (a, b + 1))})
    pieces = (Override(a, b - 1, config_at(a, old.config, ranges)) for a, b in pairwise(edges))
    runs = [list(run) for _, run in groupby(pieces, key=lambda piece: piece.config)]
    merged = [Override(run[0].first, run[-1].last, run[0].config) for run in runs]
    config = merged[-1].config
    return Verdict(config, tuple(each for each in merged if each.config != config))


def _configs(verdict: Verdict) -> list[Config]:
    return list(dict.fromkeys([verdict.config, *(each.config for each in verdict.overrides)]))
