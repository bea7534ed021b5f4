"""What a run found, and its JSON form."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from statistics import geometric_mean
from typing import Any, NamedTuple

from tuner.benchmark.peers import PEERS
from tuner.core.fields import Shape

FORMAT = 1


@dataclass
class Row:
    """One case. With a `failure`, nothing was timed."""

    group: str
    name: str
    size: str
    kernel: str
    shape: Shape
    source: str | None = None
    backend: str | None = None
    config: Mapping[str, Any] | None = None
    floor_us: float | None = None
    time_us: float | None = None
    error: float | None = None
    peers: dict[str, dict[str, float]] = field(default_factory=dict)  # time_us and error
    left_out: dict[str, str] = field(default_factory=dict)
    failure: str | None = None

    def peer_us(self, peer: str | None) -> float | None:
        return self.peers[peer]["time_us"] if peer in self.peers else None

    def ratio(self, peer: str | None) -> float | None:
        """Above 1, tuner is the faster."""
        theirs = self.peer_us(peer)
        return theirs / self.time_us if theirs and self.time_us else None

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=lambda peer: self.peers[peer]["time_us"], default=None)


class Summary(NamedTuple):
    group: str
    peer: str | None
    cases: int  # those that have a ratio
    geometric_mean: float | None
    least: float | None
    # The same against the fastest peer of each case, whichever that is.
    fastest_cases: int
    fastest_geometric_mean: float | None
    fastest_least: float | None


@dataclass
class Results:
    device: str
    target: str
    versions: dict[str, str]
    limits: dict[str, float] | None = None  # tb_per_s, tflops and perhaps fp8_tflops
    tuning: dict[str, float] | None = None  # shapes, tuned and seconds
    seconds: float = 0.0  # of measuring
    absent: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    def summaries(self) -> list[Summary]:
        groups = dict.fromkeys(row.group for row in self.rows)
        return [self._summary(group) for group in groups]

    def to_json(self) -> dict[str, Any]:
        groups = [summary._asdict() for summary in self.summaries()]
        return {"format": FORMAT, **asdict(self), "groups": groups}

    def _summary(self, group: str) -> Summary:
        rows = [row for row in self.rows if row.group == group]
        peer = next((peer for peer in PEERS if any(row.ratio(peer) for row in rows)), None)
        fastest = _statistics(row.ratio(row.fastest_peer) for row in rows)
        return Summary(group, peer, *_statistics(row.ratio(peer) for row in rows), *fastest)


def _statistics(ratios: Iterable[float | None]) -> tuple[int, float | None, float | None]:
    found = list(filter(None, ratios))
    return (len(found), geometric_mean(found), min(found)) if found else (0, None, None)
