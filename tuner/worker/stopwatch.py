"""Times one call of an operation, averaged over rotating inputs."""

import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import torch

Run = Callable[[Any], torch.Tensor]


class GraphStopwatch:
    """Replays one CUDA graph over all input sets, as a server would: host time does not count."""

    def __init__(self, run: Run, input_sets: Sequence[Any]) -> None:
        self._calls = len(input_sets)
        self._graph = torch.cuda.CUDAGraph()
        self._replay_seconds = 0.0
        stream = _capture_stream()
        stream.wait_stream(torch.cuda.current_stream())
        # torch.cuda.graph would collect garbage and empty the allocator's cache each time.
        with torch.cuda.stream(stream):
            run(input_sets[0])
            stream.synchronize()
            self._graph.capture_begin()
            try:
                self._first_output = run(input_sets[0])
                for inputs in input_sets[1:]:
                    run(inputs)
            finally:
                self._graph.capture_end()

    def output(self) -> torch.Tensor:
        """What a replay makes of the first input set."""
        if self._first_output.is_floating_point():
            self._first_output.fill_(math.nan)
        self._graph.replay()
        return self._first_output

    def microseconds(self, seconds: float) -> float:
        """Replay for about `seconds`."""
        self._replay_seconds = self._replay_seconds or self._time(1)
        replays = math.ceil(seconds / self._replay_seconds)
        return 1e6 * self._time(replays) / self._calls

    def _time(self, replays: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()  # the GPU is busy when the clock starts, and the host is ahead of it
        start.record()
        for _ in range(replays):
            self._graph.replay()
        end.record()
        end.synchronize()
        return max(float(start.elapsed_time(end)) / 1e3 / replays, 1e-7)


class WallStopwatch:
    """For the interpreter."""

    def __init__(self, run: Run, input_sets: Sequence[Any]) -> None:
        self._run, self._inputs = run, input_sets[0]

    def output(self) -> torch.Tensor:
        return self._run(self._inputs)

    def microseconds(self, seconds: float) -> float:
        calls, start = 0, perf_counter()
        while not calls or perf_counter() - start < seconds:
            self.output()
            calls += 1
        return 1e6 * (perf_counter() - start) / calls


_streams: list[torch.cuda.Stream] = []


def _capture_stream() -> torch.cuda.Stream:
    """Always the same one: libraries keep a workspace for every stream that they have seen."""
    if not _streams:
        _streams.append(torch.cuda.Stream())
    return _streams[0]
