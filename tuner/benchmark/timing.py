"""Times contenders against each other.

On a GPU each is one CUDA graph over all input sets, which together should overflow L2. They take
turns, so that drifting clocks treat them alike, and each keeps its median.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tuner.worker.stopwatch import GraphStopwatch, WallStopwatch

Stopwatch = GraphStopwatch | WallStopwatch

_ROUNDS, _ROUND_SECONDS = 7, 0.01


def medians(watches: Mapping[str, Stopwatch], rounds: int = _ROUNDS) -> dict[str, float]:
    """Microseconds for one call of each."""
    times: dict[str, list[float]] = {name: [] for name in watches}
    for turn in range(rounds):
        for name in sorted(watches, reverse=turn % 2 == 1):
            times[name].append(watches[name].microseconds(_ROUND_SECONDS))
    return {name: statistics.median(values) for name, values in times.items()}


def compare(
    contenders: Mapping[str, Callable[..., Any]], input_sets: Sequence[Sequence[Any]]
) -> dict[str, float]:
    """`medians` of functions that each take an input set as their arguments, on a GPU."""

    def watch(call: Callable[..., Any]) -> Stopwatch:
        return GraphStopwatch(lambda inputs: call(*inputs), input_sets)

    return medians({name: watch(call) for name, call in contenders.items()})
