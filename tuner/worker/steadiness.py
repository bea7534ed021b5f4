"""Tells whether another process is using the GPU, where no counter can.

Utilization counts our own work too, and on some chips it is missing or stuck. But processes take
turns on a GPU, so a neighbour shows as gaps in a run of equal, tiny workloads.
"""

from itertools import pairwise
from statistics import median

import torch

from tuner.worker.stopwatch import capture

_KERNELS = 128
_REPLAYS = 24  # a few milliseconds, so longer than a turn
_MOST_LOST = 0.25


class Steadiness:
    def __init__(self) -> None:
        self._cell = torch.zeros(32, device="cuda")
        self._cell.add_(1)
        self._graph, _ = capture(lambda: [self._cell.add_(1) for _ in range(_KERNELS)])

    def holds(self) -> bool:
        """A neighbour is still there on the second look; a hiccup of the host is not."""
        return self._share_lost() < _MOST_LOST or self._share_lost() < _MOST_LOST

    def _share_lost(self) -> float:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
        for mark in marks:
            self._graph.replay()
            mark.record()
        marks[-1].synchronize()
        times = [float(start.elapsed_time(end)) for start, end in pairwise(marks)]
        return 1 - median(times) * len(times) / max(sum(times), 1e-9)
