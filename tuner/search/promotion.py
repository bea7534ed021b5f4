"""The promotion rule: a rival replaces the incumbent only if it is faster beyond noise."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import median
from typing import NamedTuple

import numpy as np

from tuner.core.space import TRITON, Config
from tuner.core.tunable import CostModel

_FINALISTS = 4
_CONTENDING = 1.08  # one short timing can be this far off
_MIN_GAIN = 0.005
_MIN_SHARE_OF_ROUNDS = 0.7


class Verdict(NamedTuple):
    config: Config
    reason: str


def contenders(times: Mapping[Config, float]) -> list[Config]:
    """The few fastest, fastest first."""
    ranking = sorted(times, key=times.__getitem__)
    return [c for c in ranking[:_FINALISTS] if times[c] <= _CONTENDING * times[ranking[0]]]


def finalists(times: Mapping[Config, float], required: Sequence[Config]) -> list[Config]:
    """The contenders, the fastest of each backend, and those of `required` that have a time."""
    ranking = sorted(times, key=times.__getitem__)
    by_backend = {config.backend: config for config in reversed(ranking)}
    chosen = [
        *contenders(times),
        *by_backend.values(),
        *(config for config in required if config in times),
    ]
    return list(dict.fromkeys(chosen))


def specialist(
    model: CostModel, candidates: Sequence[Config], racers: Sequence[Config]
) -> Config | None:
    """The candidate that the model of one size puts well ahead of all Triton `racers` there."""
    times = {}
    for config in dict.fromkeys([*racers, *candidates]):
        if config.backend == TRITON:
            with suppress(Exception):  # a model need not take a config that is off the axes
                times[config] = np.exp(np.log(model.estimate([config])).mean())
    if not (ours := [times[config] for config in racers if config in times]):
        return None
    best = min(times, key=times.__getitem__)
    return best if _CONTENDING * times[best] < min(ours) else None


def judge(rounds: Mapping[Config, Sequence[float]], incumbent: Config) -> Verdict:
    """`rounds` holds times taken in turns, so that those of one round can be compared."""
    fastest = min(rounds, key=lambda config: median(rounds[config]))
    if incumbent not in rounds:
        return Verdict(fastest, "it was the fastest finalist, and the incumbent failed")
    if fastest == incumbent:
        return Verdict(incumbent, "it was the incumbent, and no rival was faster")
    ratios = [old / new for old, new in zip(rounds[incumbent], rounds[fastest], strict=True)]
    wins = sum(ratio > 1 for ratio in ratios)
    if median(ratios) < 1 + _MIN_GAIN or wins < _MIN_SHARE_OF_ROUNDS * len(ratios):
        return Verdict(incumbent, "it was the incumbent, and no rival was faster beyond noise")
    return Verdict(
        fastest,
        f"it was {median(ratios):.2f} times as fast as the incumbent, "
        f"and won {wins} of {len(ratios)} rounds",
    )
