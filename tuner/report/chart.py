"""Lays out one layer's latency against tokens, on logarithmic axes. The template draws it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tuner.report.findings import Point

WIDTH, HEIGHT = 340, 176
LEFT, RIGHT, TOP, BOTTOM = 46, WIDTH - 14, 8, HEIGHT - 34


class Marker(NamedTuple):
    x: float
    y: float
    label: str


class Chart(NamedTuple):
    series: dict[str, list[Marker]]
    joined: bool  # not if the shapes differ in more than their tokens, as attention's may
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


class _Axis(NamedTuple):
    low: float
    high: float
    start: int
    end: int

    def place(self, value: float) -> float:
        span = math.log(self.high / self.low)
        share = math.log(value / self.low) / span if span else 0.5
        return round(self.start + share * (self.end - self.start), 1)


def lay_out(points: Sequence[Point]) -> Chart | None:
    """None if the layer has no size that varies."""
    samples = [
        (name, point.tokens, time_us, point.batch)
        for point in points
        for name, time_us in (
            ("limit", point.roofline_us),
            ("default", point.winner.default_us),
            ("tuned", point.winner.time_us),
        )
        if point.tokens and time_us
    ]
    if not samples:
        return None
    counts, times = sorted({each[1] for each in samples}), [each[2] for each in samples]
    levels = _log_ticks(min(times), max(times))
    x_axis = _Axis(counts[0], counts[-1], LEFT + 6, RIGHT)
    y_axis = _Axis(levels[0], levels[-1], BOTTOM, TOP)
    series: dict[str, list[Marker]] = {"limit": [], "default": [], "tuned": []}
    for name, tokens, time_us, batch in samples:
        label = f"{batch}: {name} {duration(time_us)}"
        series[name].append(Marker(x_axis.place(tokens), y_axis.place(time_us), label))
    x_ticks = _thin_out([(x_axis.place(count), _token_label(count)) for count in counts], 30)
    y_ticks = _thin_out([(y_axis.place(level), duration(level)) for level in levels], 19)
    contexts = {point.winner.key.bucket.get("kv_len") for point in points}
    joined = len(counts) == len(series["tuned"]) and len(contexts) == 1
    return Chart(series, joined, x_ticks, y_ticks)


def duration(us: float) -> str:
    unit, factor = ("s", 1e6) if us >= 999_500 else ("ms", 1e3) if us >= 999.5 else ("µs", 1)
    return f"{us / factor:.3g} {unit}"


def _token_label(tokens: int) -> str:
    return f"{tokens // 1024}k" if tokens % 1024 == 0 else str(tokens)


def _log_ticks(low: float, high: float) -> list[float]:
    """Round values, from the last one below `low` to the first above `high`."""
    first, last = math.floor(math.log10(low)), math.floor(math.log10(high)) + 1
    steps = (1, 2, 5) if high / low < 30 else (1, 3) if high / low < 300 else (1,)
    levels = [step * 10.0**power for power in range(first - 1, last + 1) for step in steps]
    below = max(level for level in levels if level <= low)
    above = min(level for level in levels if level >= high)
    return [level for level in levels if below <= level <= above]


def _thin_out(ticks: Sequence[tuple[float, str]], gap: int) -> list[tuple[float, str]]:
    kept = list(ticks[:1])
    for tick in ticks:
        if abs(tick[0] - kept[-1][0]) >= gap:
            kept.append(tick)
    return kept
