"""How everything is timed: graph replays over cold inputs, in turns, on an uncontended GPU."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from statistics import median
from time import perf_counter
from typing import Any

import torch

from tuner.worker.verify import poison_outputs

Run = Callable[[Any], Any]

ROUNDS, _ROUND_SECONDS = 7, 0.01
_MIN_COLD_BYTES, _MAX_INPUT_SETS = 200e6, 64
_AMD_INFINITY_CACHE_BYTES = 256 * 2**20  # the last level, which torch does not report
_PROBE_KERNELS = 128
_PROBE_REPLAYS = 24  # a few milliseconds, so longer than a time slice
_MAX_STALLED_SHARE = 0.25


class Contended(Exception):
    """Another process used the GPU, so the timing means nothing."""


class GraphTimer:
    """Replays one CUDA graph over all input sets, as a server would: host time does not count."""

    def __init__(self, run: Run, input_sets: Sequence[Any]) -> None:
        self._calls = len(input_sets)
        self._replay_seconds = 0.0
        self._run, self._input_sets = run, input_sets  # a graph does not keep what it reads alive
        # Tiny shapes would need thousands of sets to overflow the Infinity Cache.
        fits_cache = torch.version.hip and len(input_sets) >= _MAX_INPUT_SETS
        self._evict = _cache_evictor() if fits_cache else None

        def run_all() -> Any:
            first = run(input_sets[0])
            for inputs in input_sets[1:]:
                run(inputs)
            return first

        self._graph, self._first_output = capture(run_all, warm_up=lambda: run(input_sets[0]))

    def output(self) -> Any:
        """What a replay makes of the first input set."""
        poison_outputs(self._first_output, self._input_sets[0])
        self._graph.replay()
        return self._first_output

    def microseconds(self, seconds: float) -> float:
        """The time of one call, from replaying for about `seconds`."""
        self._replay_seconds = self._replay_seconds or self._time(1)
        replays = math.ceil(seconds / self._replay_seconds)
        return 1e6 * self._time(replays) / self._calls

    def _time(self, replays: int) -> float:
        self._graph.replay()  # the GPU is busy when the clock starts, and the host is ahead of it
        if self._evict is None:
            spans = [self._replay(replays)]
        else:
            spans = []
            for _ in range(replays):
                self._evict()
                spans.append(self._replay(1))
        spans[-1][1].synchronize()
        milliseconds = sum(float(start.elapsed_time(end)) for start, end in spans)
        return max(milliseconds / 1e3 / replays, 1e-7)

    def _replay(self, count: int) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(count):
            self._graph.replay()
        end.record()
        return start, end


class WallTimer:
    """For the interpreter."""

    def __init__(self, run: Run, input_sets: Sequence[Any]) -> None:
        self._run, self._inputs = run, input_sets[0]

    def output(self) -> Any:
        return self._run(self._inputs)

    def microseconds(self, seconds: float) -> float:
        calls, start = 0, perf_counter()
        while not calls or perf_counter() - start < seconds:
            self.output()
            calls += 1
        return 1e6 * (perf_counter() - start) / calls


Timer = GraphTimer | WallTimer


class ContentionProbe:
    """Detects another process on the GPU, where no utilization counter can.

    Utilization counts our own work too, and on some chips it is missing or stuck. But a GPU is
    time-sliced between processes, so another one shows as stalls in a run of equal, tiny graphs.
    """

    def __init__(self) -> None:
        self._cell = torch.zeros(32, device="cuda")
        self._cell.add_(1)
        self._graph, _ = capture(lambda: [self._cell.add_(1) for _ in range(_PROBE_KERNELS)])

    def is_contended(self) -> bool:
        """Another process stalls both samples; jitter on the host stalls one."""
        return not any(self._stalled_share() < _MAX_STALLED_SHARE for _ in range(2))

    def _stalled_share(self) -> float:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_PROBE_REPLAYS + 1)]
        for mark in marks:
            self._graph.replay()
            mark.record()
        marks[-1].synchronize()
        times = [float(start.elapsed_time(end)) for start, end in pairwise(marks)]
        return 1 - median(times) * len(times) / max(sum(times), 1e-9)


def cold_set_count(touched_bytes: float, device: str) -> int:
    """How many input sets overflow the last-level cache, if a call touches this much of each."""
    if torch.device(device).type != "cuda":
        return 1
    l2 = getattr(torch.cuda.get_device_properties(0), "L2_cache_size", 0)
    cold = max(_MIN_COLD_BYTES, 3 * l2, 2 * _AMD_INFINITY_CACHE_BYTES * bool(torch.version.hip))
    return min(max(math.ceil(cold / max(touched_bytes, 1)), 2), _MAX_INPUT_SETS)


def timer_for(run: Run, input_sets: Sequence[Any], device: str) -> Timer:
    return (WallTimer if device == "cpu" else GraphTimer)(run, input_sets)


def race(
    timers: Sequence[Timer],
    is_contended: Callable[[], bool] = lambda: False,
    rounds: int = ROUNDS,
    seconds: float = _ROUND_SECONDS,
) -> list[list[float]]:
    """Each timer's microseconds in each round. Alternating turns cancel the drift of clocks."""
    times: list[list[float]] = [[] for _ in timers]
    turns = list(zip(timers, times, strict=True))
    for _ in range(rounds):
        for timer, its_times in turns:
            its_times.append(timer.microseconds(seconds))
        if is_contended():
            raise Contended
        turns.reverse()
    return times


def medians(timers: Mapping[str, Timer], rounds: int = ROUNDS) -> dict[str, float]:
    """The median of a race, by name."""
    times = race(list(timers.values()), rounds=rounds)
    return dict(zip(timers, map(median, times), strict=True))


def compare(
    functions: Mapping[str, Callable[..., Any]], input_sets: Sequence[Sequence[Any]]
) -> dict[str, float]:
    """`medians` on a GPU, of functions that each take an input set as their arguments."""

    def timer(function: Callable[..., Any]) -> Timer:
        return GraphTimer(lambda inputs: function(*inputs), input_sets)

    return medians({name: timer(function) for name, function in functions.items()})


def check_device(device: str) -> None:
    """Raises if a failed launch has left this process unable to go on.

    An illegal access or a device assert is sticky in the context. An aborted capture leaves the
    random generator and the allocator in capture mode.
    """
    values = torch.rand(8, device=device)
    float(timer_for(lambda inputs: inputs + 1, [values], device).output().sum())


def capture(
    work: Callable[[], Any], warm_up: Callable[[], Any] = lambda: None
) -> tuple[torch.cuda.CUDAGraph, Any]:
    """A graph of `work`, and its result. That is valid only until another graph is replayed."""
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


def release() -> None:
    """Let go of the memory that timing keeps, in a process that goes on to other work."""
    _cache_evictor.cache_clear()
    _shared.cache_clear()


@cache
def _cache_evictor() -> Callable[[], Any]:
    """It only reads, so that it leaves no dirty lines to be written back while the clock runs."""
    return torch.zeros(2 * _AMD_INFINITY_CACHE_BYTES // 4, dtype=torch.float32, device="cuda").sum


@cache
def _shared() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """One stream, because libraries keep a workspace for each; and a graph that holds one pool.

    With a pool of its own, every candidate would leave its memory behind.
    """
    stream, anchor = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(anchor, stream=stream):
        torch.zeros(1, device="cuda")
    return stream, anchor
