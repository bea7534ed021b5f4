"""Times one call of an operation, averaged over rotating inputs."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from time import perf_counter
from typing import Any

import torch

Run = Callable[[Any], torch.Tensor]


class GraphStopwatch:
    """Replays one CUDA graph over all input sets, as a server would: host time does not count."""

    def __init__(self, run: Run, input_sets: Sequence[Any]) -> None:
        self._calls = len(input_sets)
        self._replay_seconds = 0.0

        def run_all() -> torch.Tensor:
            first = run(input_sets[0])
            for inputs in input_sets[1:]:
                run(inputs)
            return first

        self._first_output: torch.Tensor
        self._graph, self._first_output = capture(run_all, warm_up=lambda: run(input_sets[0]))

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


def capture(
    work: Callable[[], Any], warm_up: Callable[[], Any] = lambda: None
) -> tuple[torch.cuda.CUDAGraph, Any]:
    """A graph of `work`, and its result. That is good only until another graph is replayed."""
    stream, anchor = _shared()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    # torch.cuda.graph would collect garbage and empty the allocator's cache each time.
    with torch.cuda.stream(stream):
        warm_up()
        stream.synchronize()
        graph.capture_begin(pool=anchor.pool())
        try:
            return graph, work()
        finally:
            graph.capture_end()


@cache
def _shared() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """One stream, because libraries keep a workspace for each; and a graph that holds one pool.

    With a pool of its own, every candidate would leave its memory behind.
    """
    stream, anchor = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(anchor, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, anchor
