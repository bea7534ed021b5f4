"""The jobs table, which is the only queue. A key has one row, however often it is tuned."""

import secrets
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import Connection, case, delete, func, select, update

from tuner.core.key import Key
from tuner.core.snapshot import key_id
from tuner.db.engine import Database
from tuner.db.tables import jobs, key_of, rows_of

LEASE_SECONDS = 30.0
ASKED_FOR = 1  # the priority of what someone is waiting for in a terminal

_RETRY_SECONDS = (1.0, 5.0)
_FAILED_SECONDS = 3600.0  # after that, a new miss earns a failed job one more attempt


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    UNSERVABLE = "unservable"

    @property
    def is_open(self) -> bool:
        return self in (State.QUEUED, State.RUNNING)


@dataclass(frozen=True)
class Job:
    key: Key
    state: State
    uses: int
    round: int
    attempts: int
    lease: str | None
    reason: str | None
    changed_at: float

    @property
    def id(self) -> str:
        return key_id(self.key)


class Abilities(NamedTuple):
    """Which jobs a claimer can do."""

    targets: Collection[str]
    build: str
    sources: Collection[str]
    only: Collection[str] | None = None  # ids


class Queue:
    def __init__(self, database: Database) -> None:
        self._database = database

    def report(self, uses: Mapping[Key, int], unservable: Mapping[Key, str]) -> None:
        """Queue the keys that are new, and raise the use counts of the others."""
        now, insert = time.time(), self._database.insert(jobs)
        rows = [_new_row(key, uses[key], unservable.get(key)) for key in sorted(uses)]
        reopens = (insert.excluded.state == State.QUEUED) & (
            (jobs.c.state == State.UNSERVABLE)
            | ((jobs.c.state == State.FAILED) & (jobs.c.not_before <= now))
        )
        changes = {
            "uses": case(
                (insert.excluded.uses > jobs.c.uses, insert.excluded.uses), else_=jobs.c.uses
            ),
            "state": case((reopens, State.QUEUED.value), else_=jobs.c.state),
            "reason": case((reopens, None), else_=jobs.c.reason),
        }
        if rows:
            with self._database.write() as connection:
                connection.execute(insert.on_conflict_do_update(["id"], set_=changes), rows)

    def request(self, keys: Iterable[Key], *, anew: bool, priority: int = ASKED_FOR) -> None:
        """Queue keys, to be started in this order. Those that are done only if `anew`."""
        with self._database.write() as connection:
            for key in keys:
                self.reopen(connection, key, anew=anew, priority=priority)

    def reopen(self, connection: Connection, key: Key, *, anew: bool, priority: int = 0) -> None:
        row = {**_new_row(key, 0, None), "priority": priority}
        connection.execute(self._database.insert(jobs).on_conflict_do_nothing(), row)
        this = update(jobs).where(jobs.c.id == row["id"])
        connection.execute(this.values(priority=priority, not_before=0))
        closed = [State.FAILED, State.UNSERVABLE, *[State.DONE] * anew]
        fresh = {name: row[name] for name in ("state", "attempts", "reason", "queued_at")}
        connection.execute(
            this.where(jobs.c.state.in_(closed)).values(**fresh, round=jobs.c.round + 1)
        )

    def has_claimable(self, abilities: Abilities) -> bool:
        """Unlike `claim`, this takes no lock."""
        with self._database.read() as connection:
            return connection.scalar(_claimable(abilities).limit(1)) is not None

    def claim(self, owner: str, abilities: Abilities) -> Job | None:
        """Lease the most used job that this claimer can do."""
        now = time.time()
        first = (
            _claimable(abilities)
            .order_by(jobs.c.priority.desc(), jobs.c.uses.desc(), jobs.c.queued_at)
            .limit(1)
            .with_for_update(skip_locked=True)
        )
        with self._database.write() as connection:
            if (found := connection.scalar(first)) is None:
                return None
            taken = update(jobs).where(jobs.c.id == found).values(
                state=State.RUNNING, lease=f"{owner}/{secrets.token_hex(4)}",
                lease_until=now + LEASE_SECONDS, reason=None, changed_at=now,
            )  # fmt: skip
            return _job(connection.execute(taken.returning(jobs)).one())

    def renew(self, held: Collection[Job]) -> None:
        """Extend these leases, and put back every job whose holder has stopped doing so."""
        now, running = time.time(), update(jobs).where(jobs.c.state == State.RUNNING)
        with self._database.write() as connection:
            ours = running.where(jobs.c.lease.in_([job.lease for job in held]))
            connection.execute(ours.values(lease_until=now + LEASE_SECONDS))
            lapsed = running.where(jobs.c.lease_until < now)
            connection.execute(lapsed.values(state=State.QUEUED, lease=None))

    def put_back(self, job: Job, reason: str | None = None, seconds: float = 0) -> None:
        """Give up the lease through no fault of the job's. Its trials stay, and count."""
        with self._database.write() as connection:
            self.close(connection, job, State.QUEUED, reason, not_before=time.time() + seconds)

    def fail(self, job: Job, reason: str) -> None:
        """Back off, and after a few attempts give up."""
        retries = job.attempts < len(_RETRY_SECONDS)
        wait = _RETRY_SECONDS[job.attempts] if retries else _FAILED_SECONDS
        with self._database.write() as connection:
            self.close(
                connection, job, State.QUEUED if retries else State.FAILED, reason,
                attempts=job.attempts + 1, round=job.round + 1, not_before=time.time() + wait,
            )  # fmt: skip

    def close(
        self, connection: Connection, job: Job, state: State, reason: str | None, **others: Any
    ) -> bool:
        """End the lease. False, with nothing changed, if it has passed to someone else."""
        leased = update(jobs).where(jobs.c.id == job.id, jobs.c.lease == job.lease)
        values = {"state": state, "lease": None, "reason": reason, "changed_at": time.time()}
        return connection.execute(leased.values(**values, **others)).rowcount == 1

    def judge(self, reasons: Mapping[Key, str | None]) -> None:
        """Move waiting jobs between queued (no reason) and unservable."""
        waiting = update(jobs).where(jobs.c.state.in_([State.QUEUED, State.UNSERVABLE]))
        with self._database.write() as connection:
            for key, reason in sorted(reasons.items()):
                state = State.UNSERVABLE if reason else State.QUEUED
                this = waiting.where(jobs.c.id == key_id(key))
                connection.execute(this.values(state=state, reason=reason))

    def find(self, keys: Iterable[Key]) -> dict[Key, Job]:
        with self._database.read() as connection:
            return {key_of(row): _job(row) for row in rows_of(connection, jobs, keys)}

    def in_state(self, *states: State, limit: int | None = None) -> list[Job]:
        """Those that changed last come first."""
        query = select(jobs).where(jobs.c.state.in_(states)).order_by(jobs.c.changed_at.desc())
        with self._database.read() as connection:
            return [_job(row) for row in connection.execute(query.limit(limit))]

    def troubled(self, limit: int) -> list[Job]:
        """Jobs that have failed, or are queued again for a reason."""
        query = select(jobs).where(jobs.c.state.in_([State.FAILED, State.QUEUED]))
        query = query.where(jobs.c.reason.is_not(None)).order_by(jobs.c.changed_at.desc())
        with self._database.read() as connection:
            return [_job(row) for row in connection.execute(query.limit(limit))]

    def counts(self) -> dict[State, int]:
        with self._database.read() as connection:
            rows = connection.execute(select(jobs.c.state, func.count()).group_by(jobs.c.state))
            return dict.fromkeys(State, 0) | {State(state): count for state, count in rows}

    def open_count(self, abilities: Abilities) -> int:
        is_open = jobs.c.state.in_([State.QUEUED, State.RUNNING])
        with self._database.read() as connection:
            return connection.scalar(select(func.count()).where(is_open, *_within(abilities))) or 0

    def prune(self, kept: int) -> None:
        """Forget all but the newest jobs that came to nothing."""
        dead = jobs.c.state.in_([State.FAILED, State.UNSERVABLE])
        old = select(jobs.c.id).where(dead).order_by(jobs.c.changed_at.desc()).offset(kept)
        with self._database.write() as connection:
            connection.execute(delete(jobs).where(jobs.c.id.in_(old)))


def _claimable(abilities: Abilities) -> Any:
    is_due = jobs.c.not_before <= time.time()
    return select(jobs.c.id).where(jobs.c.state == State.QUEUED, is_due, *_within(abilities))


def _within(abilities: Abilities) -> list[Any]:
    rules = [
        jobs.c.target.in_(abilities.targets),
        jobs.c.build == abilities.build,
        jobs.c.source.in_(abilities.sources),
    ]
    return rules if abilities.only is None else [*rules, jobs.c.id.in_(abilities.only)]


def _new_row(key: Key, uses: int, unservable: str | None) -> dict[str, Any]:
    now = time.time()
    return {
        "id": key_id(key), **key._asdict(),
        "state": (State.UNSERVABLE if unservable else State.QUEUED).value, "reason": unservable,
        "priority": 0, "uses": uses, "round": 1, "attempts": 0, "not_before": 0.0,
        "queued_at": now, "changed_at": now,
    }  # fmt: skip


def _job(row: Any) -> Job:
    return Job(
        key_of(row), State(row.state), row.uses, row.round, row.attempts, row.lease, row.reason,
        row.changed_at,
    )  # fmt: skip
