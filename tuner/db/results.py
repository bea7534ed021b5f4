"""What tuning has found: trials, winners, and configs that are banned for a key."""

import json
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, func, insert, select, update

from tuner.client.neighbours import Candidate
from tuner.client.shipped import candidates
from tuner.core.build import version_of
from tuner.core.fields import Shape
from tuner.core.key import Key, digest
from tuner.core.snapshot import Place, key_id
from tuner.core.space import Config, Overrides, config_at, read_overrides
from tuner.core.target import Target
from tuner.core.trial import BROKEN, Outcome, Phase, Trial, Winner
from tuner.core.tunable import Tunable
from tuner.db.engine import Database
from tuner.db.lineage import renamed
from tuner.db.neighbours import StoredWinners
from tuner.db.queue import RECHECKS, Job, Queue
from tuner.db.tables import bans, hints, jobs, key_of, origin, rows_of, trials, winners

RECHECKED = "rechecked: "  # starts the reason of a winner that no search has found under its key
CARRIED = "under another version, "  # starts the reason of a ban under `Key.unversioned`

_REVOKED = "revoked"
REVOCATIONS = (_REVOKED, CARRIED + _REVOKED)
_ROWS_PER_READ = 1000
_DETAILS = ("config", "time_us", "default_us", "error", "reason", "stock_us", "overrides")
_WINNER_COLUMNS = [winners.c[name] for name in (*Key._fields, *_DETAILS)]


class Summary(NamedTuple):
    key: Key
    time_us: float
    default_us: float | None
    tuned_at: float
    is_rechecked: bool


class Results:
    """A transaction that changes both takes the job's row before `origin`, so none deadlocks."""

    def __init__(self, database: Database, queue: Queue) -> None:
        self._database, self._queue = database, queue

    def record(self, job: Job, trial: Trial) -> bool:
        """A config that is wrong, crashes or hangs is banned with it, even if it is the winner.

        False, with nothing stored, if the lease has lapsed: to a node that was frozen for that
        long, the best config looks as if it hung.
        """
        row = {**vars(trial), "config": trial.config.text, "card": job.card, "at": time.time()}
        with self._database.write() as connection:
            if not self._queue.holds(connection, job):
                return False
            connection.execute(insert(trials), {**row, "id": job.id, "round": job.round})
            if trial.outcome.is_dangerous:
                self._ban(connection, job.key, trial.config, f"{trial.outcome}: {trial.detail}")
            return True

    def promote(self, job: Job, winner: Winner, bucketed: Collection[str]) -> bool:
        """Finish the job. False, with nothing stored, if its lease has lapsed or it was revoked."""
        with self._database.write() as connection:
            if not self._queue.finish(connection, job):
                return False
            if self._bans(connection, job.key).keys() & winner.configs:
                self._queue.reopen(connection, job.key, anew=True)
                return False
            # A recheck gives way to a winner that was searched for or imported meanwhile.
            if job.priority not in RECHECKS or not list(rows_of(connection, winners, [job.key])):
                self.put(connection, [(winner, bucketed)])
                passed = bans.c.config.in_([config.text for config in winner.configs])
                _delete_bans(connection, bans.c.id == key_id(job.key.unversioned), passed)
            return True

    def put(self, connection: Connection, new: Iterable[tuple[Winner, Collection[str]]]) -> None:
        """Store winners, each with the names of its kernel's bucketed fields."""
        stamp = {"revision": next_revision(connection), "tuned_at": time.time()}
        rows = [
            {
                "id": key_id(winner.key), **winner.key._asdict(), "config": winner.config.text,
                "time_us": winner.time_us, "default_us": winner.default_us, "error": winner.error,
                "overrides": json.dumps(winner.overrides) if winner.overrides else None,
                "stock_us": winner.stock_us,
                "reason": winner.reason, **Place.of(winner.key, bucketed)._asdict(), **stamp,
            }
            for winner, bucketed in new
        ]  # fmt: skip
        upsert = self._database.insert(winners)
        if rows:
            replacing = upsert.on_conflict_do_update(
                index_elements=["id"], set_=dict(upsert.excluded)
            )
            connection.execute(replacing, rows)

    def revoke(self, winner: Winner, size: int | None = None) -> None:
        """Ban its config at `size`, withdraw the whole winner, and queue its key again."""
        with self._database.write() as connection:
            self._queue.reopen(connection, winner.key, anew=True)
            config = config_at(size, winner.config, winner.overrides)
            self._ban(connection, winner.key, config, _REVOKED)

    def lift_bans(self, key: Key, *, only_revoked: bool) -> list[Config]:
        """The configs that may be tried again. If there are any, the key is queued for that."""
        ours = [_of_shape(key), *[bans.c.reason.in_(REVOCATIONS)] * only_revoked]
        with self._database.write() as connection:
            if lifted := list(map(_config, connection.execute(select(bans).where(*ours)))):
                self._queue.reopen(connection, key, anew=True)
                _delete_bans(connection, *ours)
            return list(dict.fromkeys(lifted))

    def winner(self, key: Key) -> Winner | None:
        return self.winners_of([key]).get(key)

    def winners_of(self, keys: Iterable[Key]) -> dict[Key, Winner]:
        with self._database.read() as connection:
            return {key_of(row): _winner(row) for row in rows_of(connection, winners, keys)}

    def winners(self, **key_parts: str | None) -> list[Winner]:
        return list(self.stream(**key_parts))

    def stream(self, **key_parts: str | None) -> Iterator[Winner]:
        """Those whose keys have the given parts; layer by layer, small batches first.

        They are read as they are taken, and no transaction stays open for a slow reader.
        """
        order = (winners.c[name] for name in ("target", "kernel", "layer", "size", "id"))
        query = select(winners.c.id).where(*_having(key_parts)).order_by(*order)
        with self._database.read() as connection:
            ids = connection.scalars(query).all()
        for start in range(0, len(ids), _ROWS_PER_READ):
            some = ids[start : start + _ROWS_PER_READ]
            wanted = self._database.among(winners.c.id, some)
            with self._database.read() as connection:
                rows = connection.execute(select(winners.c.id, *_WINNER_COLUMNS).where(wanted))
                found = {row[0]: row[1:] for row in rows.all()}
            yield from (_parsed_winner(found[each]) for each in some if each in found)

    def summaries(self, target: str | None = None) -> list[Summary]:
        """Of every winner, in no order. They cost a fraction of the winners themselves."""
        names = (*Key._fields, "time_us", "default_us", "tuned_at")
        query = select(*(winners.c[name] for name in names), winners.c.reason.like(f"{RECHECKED}%"))
        with self._database.read() as connection:
            rows = connection.execute(query.where(*_having({"target": target})))
            return [Summary._make((Key._make(row[:5]), *row[5:])) for row in rows.all()]

    def broken_searches(self) -> list[Winner]:
        """The winners whose search raised, latest first."""
        query = select(*_WINNER_COLUMNS).where(winners.c.reason.like(f"{BROKEN}%"))
        with self._database.read() as connection:
            rows = connection.execute(query.order_by(winners.c.revision.desc()))
            return [_parsed_winner(row) for row in rows]

    def shapes(self, **key_parts: str | None) -> set[str]:
        with self._database.read() as connection:
            return set(connection.scalars(select(winners.c.shape).where(*_having(key_parts))))

    def versions(self) -> dict[Key, int]:
        """How many winners there are under each key, taken without its shape."""
        parts = winners.c.target, winners.c.kernel, winners.c.source, winners.c.build
        with self._database.read() as connection:
            rows = connection.execute(select(*parts, func.count()).group_by(*parts))
            return {Key(target, kernel, "", *version): n for target, kernel, *version, n in rows}

    def outdated_winners(self, key: Key, *, of_any_shape: bool = False) -> Iterator[Winner]:
        """Of its target and kernel under other versions, in the order that a lookup prefers."""
        parts = {"target": key.target, "kernel": key.kernel, "shape": key.shape}
        other = (winners.c.source != key.source) | (winners.c.build != key.build)
        query = select(*_WINNER_COLUMNS, winners.c.tuned_at).where(other)
        query = query.where(*_having(parts | {"shape": None} if of_any_shape else parts))
        with self._database.read() as connection:
            rows = connection.execute(query).all()

        def recency(row: Any) -> tuple[Any, ...]:
            same = row.source == key.source, row.build == key.build
            return version_of(row.build), same, row.tuned_at

        return (_parsed_winner(row[:-1]) for row in sorted(rows, key=recency, reverse=True))

    def neighbours(
        self, tunable: Tunable, key: Key, limit: int, only_trusted: bool = False
    ) -> list[Config]:
        """The allowed configs that an application would borrow for `key`, best first."""
        return [each.config for each in self._borrowed(tunable, key, limit, only_trusted)]

    def served_overrides(self, tunable: Tunable, key: Key) -> Overrides:
        """Those of the winner that applications run: its own, an outdated or a shipped one."""
        if (winner := self.winner(key)) is not None:
            return winner.overrides
        return next((each.overrides for each in self._borrowed(tunable, key, 1)), ())

    def trials(self, key: Key, round: int | None = None) -> list[Trial]:
        """Oldest first. By default, those of the last round that has any."""
        ours = trials.c.id == key_id(key)
        last = select(func.max(trials.c.round)).where(ours).scalar_subquery()
        query = select(trials).where(ours, trials.c.round == (last if round is None else round))
        with self._database.read() as connection:
            return [_trial(row) for row in connection.execute(query.order_by(trials.c.number))]

    def timings_of(self, keys: Collection[Key]) -> dict[Key, list[dict[Config, float]]]:
        """Groups of times that may be compared: of one round, card and phase.

        Races come before searches, which are less exact, and then the newest first.
        """
        by_id = {key_id(key): key for key in keys}
        timed = trials.c.outcome == Outcome.OK, trials.c.time_us > 0, trials.c.phase != Phase.SAMPLE
        query = select(trials).where(self._database.among(trials.c.id, by_id), *timed)
        query = query.order_by(trials.c.phase != Phase.FINAL, trials.c.number.desc())
        groups: dict[Key, dict[Any, dict[Config, float]]] = defaultdict(lambda: defaultdict(dict))
        with self._database.read() as connection:
            for row in connection.execute(query):
                group = groups[by_id[row.id]][row.round, row.card, row.phase]
                group.setdefault(_config(row), row.time_us)
        return {key: list(its.values()) for key, its in groups.items()}

    def resumable_trials(self, job: Job) -> list[Trial]:
        """What interrupted runs of this job found out, as far as it holds on the job's card."""
        of_any_card = trials.c.outcome.not_in([Outcome.OK, Outcome.NO_MEMORY])
        query = select(trials).filter_by(id=job.id, round=job.round).order_by(trials.c.number)
        with self._database.read() as connection:
            rows = connection.execute(query.where((trials.c.card == job.card) | of_any_card))
            return [_trial(row) for row in rows]

    def other_shapes(self, job: Job, limit: int) -> list[tuple[Shape, dict[Config, float]]]:
        """The search's times on the job's card, for the kernel's latest tuned shapes."""
        alike = {name: value for name, value in job.key._asdict().items() if name != "shape"}
        latest = select(winners.c.id, winners.c.shape).filter_by(**alike)
        latest = latest.where(winners.c.id != job.id).order_by(winners.c.revision.desc())
        timed = select(trials.c.id, trials.c.config, trials.c.time_us).order_by(trials.c.number)
        timed = timed.filter_by(card=job.card, phase=Phase.SEARCH, outcome=Outcome.OK)
        times: dict[str, dict[Config, float]] = defaultdict(dict)
        with self._database.read() as connection:
            shapes = {row.id: row.shape for row in connection.execute(latest.limit(limit))}
            timed = timed.where(trials.c.id.in_(shapes), trials.c.time_us > 0)
            for row in connection.execute(timed):
                times[row.id][Config(json.loads(row.config))] = row.time_us
        return [(json.loads(shapes[id]), its_times) for id, its_times in times.items()]

    def bans(self, key: Key, *, unchecked: bool = False) -> dict[Config, str]:
        """Its own, and its shape's revocations under any version.

        What is served `unchecked`, without a search, must also not have failed under another.
        """
        with self._database.read() as connection:
            return self._bans(connection, key, unchecked)

    def bans_of(self, keys: Iterable[Key]) -> dict[Key, set[Config]]:
        by_id, found = {key_id(key): key for key in keys}, defaultdict(set)
        with self._database.read() as connection:
            for row in rows_of(connection, bans, by_id.values()):
                found[by_id[row.id]].add(_config(row))
        return dict(found)

    def wrong_configs(self, key: Key | None = None) -> dict[Key, dict[Config, str]]:
        """The configs that are banned for a wrong result, with the details. Newest first."""
        prefix, found = f"{Outcome.WRONG}: ", defaultdict[Key, dict[Config, str]](dict)
        query = select(*(jobs.c[name] for name in Key._fields), bans.c.config, bans.c.reason)
        query = query.join_from(bans, jobs, bans.c.id == jobs.c.id).order_by(bans.c.revision.desc())
        rules = [bans.c.reason.startswith(prefix), *([bans.c.id == key_id(key)] if key else [])]
        with self._database.read() as connection:
            for row in connection.execute(query.where(*rules)):
                found[key_of(row)][_config(row)] = row.reason.removeprefix(prefix)
        return dict(found)

    def add_hints(self, connection: Connection, new: Iterable[tuple[Key, Config, str]]) -> None:
        """Store starting points for the search, each with where it came from."""
        rows = [
            {"family": _family(key), "config": config.text, "origin": origin_text}
            for key, config, origin_text in new
        ]
        if rows:
            rows.sort(key=lambda row: (row["family"], row["config"]))  # one order: no deadlock
            connection.execute(self._database.insert(hints).on_conflict_do_nothing(), rows)

    def hints(self, key: Key) -> list[Config]:
        query = select(hints).where(hints.c.family == _family(key)).order_by(hints.c.config)
        with self._database.read() as connection:
            return [_config(row) for row in connection.execute(query)]

    def prune_trials(self, kept: int) -> None:
        newest = select(func.max(trials.c.number)).scalar_subquery()
        with self._database.write() as connection:
            connection.execute(delete(trials).where(trials.c.number <= newest - kept))

    def _borrowed(
        self, tunable: Tunable, key: Key, limit: int, only_trusted: bool = False
    ) -> list[Candidate]:
        shape, target = key.bucket, Target.parse(key.target)
        with self._database.read() as connection:
            banned = self._bans(connection, key, unchecked=True)
            allowed = (
                each
                for each in candidates(StoredWinners(connection), tunable, key, only_trusted)
                if each.config not in banned and tunable.allows(each.config, shape, target)
            )
            return list(islice(allowed, limit))

    def _bans(self, connection: Connection, key: Key, unchecked: bool = False) -> dict[Config, str]:
        rows = connection.execute(select(bans).where(_of_shape(key)))
        return {
            _config(row): row.reason
            for row in sorted(rows, key=lambda row: row.id == key_id(key))  # its own reasons last
            if unchecked or row.id == key_id(key) or row.reason in REVOCATIONS
        }

    def _ban(self, connection: Connection, key: Key, config: Config, reason: str) -> None:
        """A revocation outlasts an upgrade. So does the failure of an outdated winner."""
        row = {"id": key_id(key), "config": config.text}
        ban = {**row, "reason": reason, "revision": next_revision(connection)}
        connection.execute(self._database.insert(bans).on_conflict_do_nothing(), ban)
        place = {"target": key.target, "kernel": key.kernel, "shape": key.shape}
        stored = connection.execute(select(winners).filter_by(**place))
        holders = {each.id for each in stored if config in _winner(each).configs}
        if row["id"] in holders:
            connection.execute(delete(winners).where(winners.c.id == row["id"]))
        if reason == _REVOKED or holders - {row["id"]}:
            carried = ban | {"id": key_id(key.unversioned), "reason": CARRIED + reason}
            upsert = self._database.insert(bans).on_conflict_do_update(
                index_elements=["id", "config"],
                set_={"reason": carried["reason"]},
                where=bans.c.reason.not_in(REVOCATIONS),
            )
            connection.execute(upsert, carried)


def _of_shape(key: Key) -> Any:
    return bans.c.id.in_([key_id(key), key_id(key.unversioned)])


def _delete_bans(connection: Connection, *rules: Any) -> None:
    if connection.scalar(select(bans.c.id).where(*rules).limit(1)):
        next_revision(connection)
        connection.execute(delete(bans).where(*rules))
        # A snapshot is never told of a ban's end. Under a new name, all are written afresh.
        name = connection.execute(select(origin.c.database)).scalar_one()
        connection.execute(update(origin).values(database=renamed(name)))


def next_revision(connection: Connection) -> int:
    """The row stays locked until the commit, so revisions become visible in order."""
    counted = update(origin).values(revision=origin.c.revision + 1).returning(origin.c.revision)
    return int(connection.execute(counted).scalar_one())


def _family(key: Key) -> str:
    return digest(key.target.partition(":")[0], key.kernel, key.shape)


def _having(key_parts: Mapping[str, str | None]) -> list[Any]:
    return [winners.c[name] == part for name, part in key_parts.items() if part is not None]


def _config(row: Any) -> Config:
    return _parsed_config(row.config)


@lru_cache(4096)  # many winners share a config
def _parsed_config(text: str) -> Config:
    return Config(json.loads(text))


def _winner(row: Any) -> Winner:
    return _parsed_winner([getattr(row, column.name) for column in _WINNER_COLUMNS])


def _parsed_winner(values: Any) -> Winner:
    """From the `_WINNER_COLUMNS`."""
    config, time_us, default_us, error, reason, stock_us, overrides = values[5:]
    return Winner(
        Key._make(values[:5]), _parsed_config(config), time_us, default_us, error, reason,
        stock_us, read_overrides(json.loads(overrides)) if overrides else (),
    )  # fmt: skip


def _trial(row: Any) -> Trial:
    return Trial(
        _config(row), Phase(row.phase), Outcome(row.outcome), row.time_us, row.error, row.detail
    )
