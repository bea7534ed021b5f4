"""Times contenders against each other on one GPU.

Each is captured as one CUDA graph over all input sets, which together should overflow L2. They
take turns, so that drifting clocks treat them alike, and each keeps its median.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tuner.worker.stopwatch import GraphStopwatch

_ROUNDS = 7
_ROUND_SECONDS = 0.01


def compare(
    contenders: Mapping[str, Callable[..., Any]], input_sets: Sequence[Sequence[Any]]
) -> dict[str, float]:
    """Microseconds for one call of each contender."""
    watches = {
        name: GraphStopwatch(lambda inputs, call=call: call(*inputs), input_sets)
        for name, call in contenders.items()
    }
    times: dict[str, list[float]] = {name: [] for name in watches}
    for turn in range(_ROUNDS):
        for name in sorted(watches, reverse=turn % 2 == 1):
            times[name].append(watches[name].microseconds(_ROUND_SECONDS))
    return {name: statistics.median(values) for name, values in times.items()}
