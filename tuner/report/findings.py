"""What the report says, gathered from the database."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any, NamedTuple

from sqlalchemy import Connection, func, select

from tuner.core.fields import shape_text
from tuner.core.key import Key
from tuner.core.snapshot import bucketed_fields, key_id
from tuner.core.trial import Outcome, Winner
from tuner.db import Store, tables
from tuner.db.queue import State
from tuner.exchange.keys import Versions, installed
from tuner.models.layers import layer_text
from tuner.report.limits import Peaks

MAX_LAYERS, MAX_REJECTIONS = 300, 200

_TOKEN_FIELDS = ("m", "q_tokens")


class Point(NamedTuple):
    winner: Winner
    batch: str  # the bucketed fields
    tokens: int | None
    roofline_us: float | None

    @property
    def gain(self) -> float | None:
        return self.winner.default_us and self.winner.default_us / self.winner.time_us

    @property
    def stock_gain(self) -> float | None:
        return self.winner.stock_us and self.winner.stock_us / self.winner.time_us

    @property
    def roofline_share(self) -> float | None:
        return self.roofline_us and self.roofline_us / self.winner.time_us


@dataclass
class Layer:
    target: str
    kernel: str
    sizes: str
    outdated: bool  # measured on another version of the kernel or of Triton
    name: str = ""  # in the model
    points: list[Point] = field(default_factory=list)


class Rejection(NamedTuple):
    key: Key
    outcome: str
    config: str
    detail: str


@dataclass
class Findings:
    layers: list[Layer] = field(default_factory=list)
    coverage: dict[tuple[str, str], Counter[str]] = field(default_factory=dict)
    outcomes: Counter[str] = field(default_factory=Counter)  # of trials
    rejections: list[Rejection] = field(default_factory=list)
    failed_jobs: list[tuple[Key, str]] = field(default_factory=list)  # with their causes
    peaks: dict[str, Peaks | None] = field(default_factory=dict)

    @property
    def points(self) -> list[Point]:
        return [point for layer in self.layers for point in layer.points]


def mean_of(points: Iterable[Point], quantity: str) -> float | None:
    values = [value for point in points if (value := getattr(point, quantity))]
    return geometric_mean(values) if values else None


def gather(
    store: Store | None,
    target: str | None,
    planned: Mapping[Key, str] | None,
    peaks_of: Callable[[str], Peaks | None],
) -> Findings:
    """`planned` maps a model's keys to its layers' names, and limits the report to them."""
    found = Findings()

    def wanted(key: Key) -> bool:
        return target in (None, key.target) if planned is None else key in planned

    winners = [w for w in store.results.winners(target=target) if wanted(w.key)] if store else []
    jobs = [job for job in store.queue.in_state(*State) if wanted(job.key)] if store else []
    found.peaks = {each: peaks_of(each) for each in sorted({w.key.target for w in winners})}
    found.layers = _layers(winners, found.peaks, planned or {})
    states = dict.fromkeys(planned or (), "missing")
    states |= {job.key: "waiting" if job.state.is_open else "failed" for job in jobs}
    states |= {w.key: "tuned" if Versions().is_current(w.key) else "outdated" for w in winners}
    coverage: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for key, state in states.items():
        coverage[key.target, planned[key] if planned else key.kernel][state] += 1
    found.coverage = dict(coverage if planned else sorted(coverage.items()))
    found.failed_jobs = [(job.key, job.reason or "") for job in jobs if states[job.key] == "failed"]
    if store:
        with store.database.read() as connection:
            _add_trials(connection, {key_id(key): key for key in states}, found)
    return found


def _layers(
    winners: Sequence[Winner], peaks: Mapping[str, Peaks | None], names: Mapping[Key, str]
) -> list[Layer]:
    """In a model's own order, or else those with the most winners first."""
    layers: dict[tuple[str, ...], Layer] = {}
    by_key = {winner.key: winner for winner in winners}
    for key in [key for key in names if key in by_key] or by_key:
        sizes, point = _point(by_key[key], peaks[key.target])
        name = names.get(key, "")
        layer = Layer(key.target, key.kernel, sizes, not Versions().is_current(key), name)
        identity = key.target, key.kernel, sizes, key.source, key.build, name
        layers.setdefault(identity, layer).points.append(point)
    for layer in layers.values():
        layer.points.sort(key=lambda point: point.tokens or 0)
    if names:
        return list(layers.values())
    return sorted(layers.values(), key=lambda layer: (layer.outdated, -len(layer.points)))


def _point(winner: Winner, peaks: Peaks | None) -> tuple[str, Point]:
    """The layer's sizes, and the point. The kernel may be uninstalled, or have new fields."""
    bucket = winner.key.bucket
    if (tunable := installed(winner.key.kernel)) is None:
        counts = [name for name in _TOKEN_FIELDS if name in bucket]
        sizes, roofline_us = shape_text({n: v for n, v in bucket.items() if n not in counts}), None
    else:
        counts = [name for name in bucketed_fields(tunable) if name in bucket]
        sizes, roofline_us = layer_text(tunable, bucket), None
        with suppress(Exception):
            roofline_us = peaks.roofline_us(tunable.cost(bucket), bucket) if peaks else None
    values = (bucket[name] for name in (*_TOKEN_FIELDS, *counts) if name in counts)
    tokens = next((value for value in values if type(value) is int and value > 0), None)
    return sizes, Point(winner, shape_text({n: bucket[n] for n in counts}), tokens, roofline_us)


def _add_trials(connection: Connection, keys: Mapping[str, Key], found: Findings) -> None:
    trials, bans = tables.trials, tables.bans
    groups = trials.c.id, trials.c.outcome
    for trial_id, outcome, count in connection.execute(
        select(*groups, func.count()).group_by(*groups)
    ):
        if trial_id in keys:
            found.outcomes[outcome] += count
    revoked = select(bans).where(bans.c.reason == "revoked").order_by(bans.c.revision.desc())
    for row in connection.execute(revoked):
        if row.id in keys:
            found.outcomes["revoked"] += 1
            found.rejections.append(_rejection(keys, row, "revoked", "by `tuner revoke`"))
    # Wrong results, crashes and hangs sort before configs that did not fit.
    did_not_fit = trials.c.outcome.in_([Outcome.UNFIT, Outcome.NO_MEMORY])
    failed = select(trials).where(trials.c.outcome != Outcome.OK)
    with connection.execute(failed.order_by(did_not_fit, trials.c.number.desc())) as rows:
        for row in rows:
            if len(found.rejections) >= MAX_REJECTIONS:
                break
            if row.id in keys:
                found.rejections.append(_rejection(keys, row, row.outcome, row.detail))
    del found.rejections[MAX_REJECTIONS:]


def _rejection(keys: Mapping[str, Key], row: Any, outcome: str, detail: str) -> Rejection:
    return Rejection(keys[row.id], outcome, shape_text(json.loads(row.config)), detail)
