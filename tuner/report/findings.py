"""What the report says, gathered from the database."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from statistics import geometric_mean
from typing import Any, NamedTuple

from sqlalchemy import Double, exists, func, select

from tuner.core.errors import TunerError
from tuner.core.fields import shape_text
from tuner.core.key import Key
from tuner.core.snapshot import bucketed_fields, key_id
from tuner.core.trial import Outcome, Winner
from tuner.core.tunable import Tunable
from tuner.db import Store, tables
from tuner.db.queue import IDLE, Job, State
from tuner.exchange.keys import Standing, Versions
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


_Gains = dict[str, float | None]  # over the default, by shape


class _Group(NamedTuple):
    """A layer whose winners have been counted, but not read."""

    version: Key  # without a shape
    name: str  # the kernel's, or the layer's in the model
    is_outdated: bool
    gains: _Gains

    @property
    def keys(self) -> list[Key]:
        return [self.version._replace(shape=shape) for shape in self.gains]


class Rejection(NamedTuple):
    key: Key
    outcome: str
    config: str
    detail: str


@dataclass
class Findings:
    """A winner that is superseded counts nowhere."""

    winners: Counter[str] = field(default_factory=Counter)  # by standing
    mean_gain: float | None = None  # of the current ones
    layer_count: int = 0  # that have a current winner
    layers: list[Layer] = field(default_factory=list)  # those that are drawn
    layers_left_out: int = 0
    coverage: dict[tuple[str, str], Counter[str]] = field(default_factory=dict)
    outcomes: Counter[str] = field(default_factory=Counter)  # of trials
    rejections: list[Rejection] = field(default_factory=list)
    failed_jobs: list[tuple[Key, str]] = field(default_factory=list)  # with their causes
    peaks: dict[str, Peaks | None] = field(default_factory=dict)

    @property
    def current_points(self) -> list[Point]:
        return [point for layer in self.layers if not layer.outdated for point in layer.points]


def mean_of(points: Iterable[Point], quantity: str) -> float | None:
    return _mean(getattr(point, quantity) for point in points)


def gather(
    store: Store | None,
    target: str | None,
    planned: Mapping[Key, str] | None,
    peaks_of: Callable[[str], Peaks | None],
) -> Findings:
    """`planned` maps a model's keys to its layers' names, and limits the report to them.

    Every winner is counted, but only those that are drawn are read whole.
    """
    found, versions = Findings(), Versions(store.results if store else None)
    jobs = _jobs_without_winner(store, target, planned) if store else []
    found.failed_jobs = [(job.key, job.reason or "") for job in jobs if not job.state.is_open]
    untuned = dict.fromkeys(planned or (), "missing")
    untuned |= {job.key: "waiting" if job.state.is_open else "failed" for job in jobs}
    groups = list(_groups(_stored(store, target), versions, planned, untuned)) if store else []

    coverage: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for group in groups:
        standing = Standing.OUTDATED if group.is_outdated else Standing.TUNED
        coverage[group.version.target, group.name][standing] += len(group.gains)
        found.winners[standing] += len(group.gains)
    for key, state in untuned.items():
        coverage[key.target, planned[key] if planned else key.kernel][state] += 1
    # In a model's own order, or else those with the most winners first.
    order = {name: place for place, name in enumerate(dict.fromkeys((planned or {}).values()))}
    found.coverage = dict(sorted(coverage.items(), key=lambda row: (order.get(row[0][1]), row[0])))
    groups.sort(key=lambda group: (order.get(group.name), group.is_outdated, -len(group.gains)))

    current = [group.gains.values() for group in groups if not group.is_outdated]
    found.mean_gain, found.layer_count = _mean(chain.from_iterable(current)), len(current)
    found.peaks = {each: peaks_of(each) for each in sorted({g.version.target for g in groups})}
    if store:
        drawn, found.layers_left_out = groups[:MAX_LAYERS], len(groups[MAX_LAYERS:])
        winners = store.results.winners_of(key for group in drawn for key in group.keys)
        for group in drawn:
            version, name = group.version, group.name if planned else ""
            tunable, peaks = versions.installed(version.kernel), found.peaks[version.target]
            if its := [_point(winners[k], tunable, peaks) for k in group.keys if k in winners]:
                points = sorted((point for _, point in its), key=_left_to_right)
                found.layers.append(Layer(*version[:2], its[0][0], group.is_outdated, name, points))
        _add_trials(store, target, planned, found)
    return found


def _stored(store: Store, target: str | None) -> list[tuple[Key, _Gains]]:
    """The winners of each layer and version, under their key without its shape."""
    winners, layers = tables.winners, defaultdict[tuple[Any, ...], _Gains](dict)
    names = ("target", "kernel", "layer", "source", "build", "shape")
    gain = winners.c.default_us / func.nullif(winners.c.time_us, 0, type_=Double)
    query = select(*(winners.c[name] for name in names), gain)
    with store.database.read() as connection:
        rows = connection.execute(query.where(winners.c.target == target) if target else query)
        for row in chain.from_iterable(rows.partitions(1000)):
            layers[row[:5]][row[5]] = row[6]
    return [(Key._make((*each[:2], "", *each[3:])), layers[each]) for each in sorted(layers)]


def _groups(
    stored: Iterable[tuple[Key, _Gains]],
    versions: Versions,
    planned: Mapping[Key, str] | None,
    untuned: dict[Key, str],
) -> Iterator[_Group]:
    """Leaves out what is superseded or not planned, and takes the others out of `untuned`."""
    awaited = {key[:2] for key in untuned}
    for version, gains in stored:
        is_outdated = not versions.is_current(version)
        is_mixed = is_outdated and (version[:2] in awaited or versions.has_current(version))
        if planned is None and not is_mixed:
            yield _Group(version, version.kernel, is_outdated, gains)
            continue
        by_name: dict[str, _Gains] = defaultdict(dict)
        for shape, gain in gains.items() if planned is None or version[:2] in awaited else ():
            key = version._replace(shape=shape)
            if is_outdated and versions.standing(key) is Standing.SUPERSEDED:
                continue
            today = _today(key, versions) if is_outdated and version[:2] in awaited else key
            if name := key.kernel if planned is None else planned.get(today):
                by_name[name][shape] = gain
                untuned.pop(today, None)
        yield from (_Group(version, name, is_outdated, its) for name, its in by_name.items())


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return geometric_mean(known) if known else None


def _today(key: Key, versions: Versions) -> Key:
    try:
        return versions.successor(key)
    except TunerError:
        return key


def _left_to_right(point: Point) -> tuple[int, int, str]:
    return point.tokens or 0, len(point.batch), point.batch


def _in_scope(store: Store, target: str | None, planned: Mapping[Key, str] | None) -> list[Any]:
    """As rules on the jobs table."""
    if planned is not None:
        return [store.database.among(tables.jobs.c.id, list(map(key_id, planned)))]
    return [] if target is None else [tables.jobs.c.target == target]


def _jobs_without_winner(
    store: Store, target: str | None, planned: Mapping[Key, str] | None
) -> list[Job]:
    """Those that changed last come first. An idle job's shape is counted as outdated."""
    jobs, winners = tables.jobs, tables.winners
    query = select(*(jobs.c[name] for name in Key._fields)).order_by(jobs.c.changed_at.desc())
    query = query.where(~exists().where(winners.c.id == jobs.c.id), jobs.c.state != State.DONE)
    is_awaited = jobs.c.priority.not_in(list(map(int, IDLE))) | (jobs.c.state == State.FAILED)
    with store.database.read() as connection:
        rows = connection.execute(query.where(is_awaited, *_in_scope(store, target, planned)))
        keys = list(map(Key._make, rows))
    found = store.queue.find(keys)
    return [found[key] for key in keys if key in found]


def _point(winner: Winner, tunable: Tunable | None, peaks: Peaks | None) -> tuple[str, Point]:
    """The layer's sizes, and the point. The kernel may be uninstalled, or have new fields."""
    bucket = winner.key.bucket
    if tunable is None:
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


def _add_trials(
    store: Store, target: str | None, planned: Mapping[Key, str] | None, found: Findings
) -> None:
    trials, bans, jobs = tables.trials, tables.bans, tables.jobs
    scope, key = _in_scope(store, target, planned), [jobs.c[name] for name in Key._fields]
    ours = [trials.c.id.in_(select(jobs.c.id).where(*scope))] if scope else []
    total = select(func.count()).select_from(trials).where(*ours)
    counted = select(trials.c.outcome, func.count()).where(trials.c.outcome != Outcome.OK, *ours)
    revoked = select(*key, bans.c.config).join_from(bans, jobs, bans.c.id == jobs.c.id)
    revoked = revoked.where(bans.c.reason == "revoked", *scope).order_by(bans.c.revision.desc())
    # Wrong results, crashes and hangs sort before configs that did not fit.
    did_not_fit = trials.c.outcome.in_([Outcome.UNFIT, Outcome.NO_MEMORY])
    failed = select(*key, trials.c.config, trials.c.outcome, trials.c.detail)
    failed = failed.join_from(trials, jobs, trials.c.id == jobs.c.id)
    failed = failed.where(trials.c.outcome != Outcome.OK, *scope)
    failed = failed.order_by(did_not_fit, trials.c.number.desc()).limit(MAX_REJECTIONS)
    with store.database.read() as connection:
        for outcome, count in connection.execute(counted.group_by(trials.c.outcome)):
            found.outcomes[outcome] = count
        found.outcomes[Outcome.OK] = (connection.scalar(total) or 0) - found.outcomes.total()
        for row in connection.execute(revoked):
            found.outcomes["revoked"] += 1
            found.rejections.append(_rejection(row, "revoked", "by `tuner revoke`"))
        found.rejections += [_rejection(r, r.outcome, r.detail) for r in connection.execute(failed)]
    del found.rejections[MAX_REJECTIONS:]


def _rejection(row: Any, outcome: str, detail: str) -> Rejection:
    return Rejection(tables.key_of(row), outcome, shape_text(json.loads(row.config)), detail)
