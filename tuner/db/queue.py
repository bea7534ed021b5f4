"""The jobs table, which is the only queue. A key has one row, however often it is tuned.

A transaction that waits for several rows takes them in the order of their ids, so none deadlocks.
Leases and back-offs go by the database's clock. A lease is a random token, and goes stale only
when it is not renewed: host names and process ids repeat across containers.
"""

import json
import secrets
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, case, delete, func, or_, select, update

from tuner.core import registry
from tuner.core.key import Key
from tuner.core.miss import MAX_REPORTED_SIZES
from tuner.core.snapshot import key_id
from tuner.db.engine import Database
from tuner.db.tables import IS_QUEUED, jobs, key_of, rows_of, winners

RENEW_SECONDS = 3.0
# SQLite has no network to wait out, so the jobs of a killed process resume sooner.
_SHARED_LEASE_SECONDS, _LOCAL_LEASE_SECONDS = 30.0, 15.0

_SETTLE_SECONDS = _SHARED_LEASE_SECONDS / 2  # in that time, every live holder renews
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


class Priority(IntEnum):
    """Higher ones are claimed first. It also says whether a job is a recheck or a search.

    A recheck takes a moment, and makes an outdated winner current or else becomes a search.
    """

    IDLE_SEARCH = -3
    IDLE_RECHECK = -2
    FOLLOW_UP = -1  # the search for a miss that a recheck has served
    MISS = 0
    ASKED_FOR = 1  # someone is waiting for it in a terminal
    MISS_RECHECK = 2
    ASKED_RECHECK = 3


RECHECKS = (Priority.IDLE_RECHECK, Priority.MISS_RECHECK, Priority.ASKED_RECHECK)
IDLE = (Priority.IDLE_SEARCH, Priority.IDLE_RECHECK)  # nobody is waiting for these

_ONLY_RECHECKS = (Priority.IDLE_RECHECK, Priority.ASKED_RECHECK)
_SEARCH_IN_PLACE_OF: dict[int, int] = {
    Priority.IDLE_RECHECK: Priority.IDLE_SEARCH,
    Priority.MISS_RECHECK: Priority.MISS,
    Priority.ASKED_RECHECK: Priority.ASKED_FOR,
}
_ONCE_MISSED = {Priority.IDLE_RECHECK: Priority.MISS_RECHECK, Priority.IDLE_SEARCH: Priority.MISS}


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
    card: str = ""  # on which its claimer times it
    sizes: tuple[int, ...] = ()
    priority: int = Priority.MISS

    @property
    def id(self) -> str:
        return key_id(self.key)


class ClaimFilter(NamedTuple):
    """Which jobs a claimer can do."""

    targets: Collection[str]
    build: str
    sources: Collection[str]
    only: Collection[str] | None = None  # ids
    but: Collection[str] = ()  # ids
    priorities: Collection[int] | None = None


class Queue:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.lease_seconds = _SHARED_LEASE_SECONDS if database.is_shared else _LOCAL_LEASE_SECONDS
        self._in_touch_since = self._renewed_at = -float("inf")

    def report(self, uses: Mapping[Key, int], unservable: Mapping[Key, str]) -> None:
        """Queue the keys that are new, and raise the use counts of the others.

        One that has an outdated winner starts as a recheck, and idle work stops being that.
        """
        if not uses:
            return
        now, insert = self._database.clock(), self._database.insert(jobs)
        outdated = self._with_winners_of_any_version(uses)
        rows = [
            _new_row(key, uses[key], unservable.get(key))
            | ({"priority": int(Priority.MISS_RECHECK)} if key in outdated else {})
            for key in sorted(uses, key=key_id)
        ]
        raised = {int(idle): int(missed) for idle, missed in _ONCE_MISSED.items()}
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
            "priority": case(raised, value=jobs.c.priority, else_=jobs.c.priority),
        }
        with self._database.write() as connection:
            connection.execute(
                insert.on_conflict_do_update(index_elements=["id"], set_=changes), rows
            )

    def note_uses(self, uses: Mapping[Key, int]) -> None:
        """Raise the use counts of these keys' jobs."""
        rows = sorted((key_id(key), count) for key, count in uses.items() if count)
        lower = update(jobs).where(jobs.c.id == bindparam("its"), jobs.c.uses < bindparam("count"))
        if rows:
            with self._database.write() as connection:
                values = [{"its": its, "count": count} for its, count in rows]
                connection.execute(lower.values(uses=bindparam("count")), values)

    def note_sizes(self, sizes: Mapping[Key, Sequence[int]]) -> None:
        """Keep, for these keys' jobs, the sizes that are in use. Earlier ones give way."""
        if not (sizes := {key: its for key, its in sizes.items() if its}):
            return
        with self._database.write() as connection:
            for row in sorted(rows_of(connection, jobs, sizes), key=lambda row: row.id):
                merged = dict.fromkeys([*sizes[key_of(row)], *_job(row).sizes])
                kept = json.dumps(list(merged)[:MAX_REPORTED_SIZES])
                connection.execute(update(jobs).where(jobs.c.id == row.id).values(sizes=kept))

    def request(
        self, keys: Iterable[Key], *, anew: bool, priority: int = Priority.ASKED_FOR
    ) -> None:
        """Queue keys, to be started in this order. Those that are done only if `anew`."""
        if rows := _rows_in_order(keys, priority):
            with self._database.write() as connection:
                connection.execute(self._reopening(anew), rows)

    def reopen(self, connection: Connection, key: Key, *, anew: bool, priority: int = 0) -> None:
        connection.execute(self._reopening(anew), {**_new_row(key, 0, None), "priority": priority})

    def offer(self, keys: Iterable[Key], priority: Priority) -> None:
        """Queue idle work, in this order. A job that is not done stays as it is."""
        insert, rows = self._database.insert(jobs), _rows_in_order(keys, priority)
        again = {name: insert.excluded[name] for name in ("state", "priority", "queued_at")}
        upsert = insert.on_conflict_do_update(
            index_elements=["id"],
            set_={**again, "round": jobs.c.round + 1},
            where=jobs.c.state == State.DONE,
        )
        if rows:
            with self._database.write() as connection:
                connection.execute(upsert, rows)

    def has_claimable(self, claim_filter: ClaimFilter) -> bool:
        """Unlike `claim`, this takes no lock."""
        with self._database.read() as connection:
            return connection.scalar(self._claimable(claim_filter).limit(1)) is not None

    def claim(self, owner: str, claim_filter: ClaimFilter, card: str = "") -> Job | None:
        """Lease the most used job that this claimer can do. `owner` is only for people to read."""
        first = (
            self._claimable(claim_filter)
            .order_by(jobs.c.priority.desc(), jobs.c.uses.desc(), jobs.c.queued_at)
            .limit(1)
            .with_for_update(skip_locked=True)
        )
        with self._database.write() as connection:
            taken = update(jobs).where(jobs.c.id == first.scalar_subquery()).values(
                state=State.RUNNING, lease=f"{owner}/{secrets.token_hex(4)}", reason=None,
                lease_until=self._database.clock() + self.lease_seconds, changed_at=time.time(),
            )  # fmt: skip
            row = connection.execute(taken.returning(jobs)).one_or_none()
            return None if row is None else _job(row, card)

    def renew(self, held: Collection[Job]) -> None:
        """Extend these leases, and put back every job whose holder has stopped doing so."""
        if not held and not self.in_state(State.RUNNING, limit=1):
            return  # an idle process takes no write lock
        with self._database.write() as connection:
            now = self._database.clock()
            for job in sorted(held, key=lambda job: job.id):
                ours = update(jobs).where(*_leased(job))
                connection.execute(ours.values(lease_until=now + self.lease_seconds))
            if self._others_could_renew():
                lapsed = _unlocked(jobs.c.state == State.RUNNING, jobs.c.lease_until < now)
                connection.execute(
                    update(jobs).where(lapsed).values(state=State.QUEUED, lease=None)
                )

    def holds(self, connection: Connection, job: Job) -> bool:
        """Whether the lease is still this job's. If so, it stays so until the commit."""
        leased = select(jobs.c.id).where(*_leased(job)).with_for_update()
        return connection.scalar(leased) is not None

    def put_back(self, job: Job, reason: str | None = None, seconds: float = 0) -> None:
        """Give up the lease through no fault of the job's. Its trials stay, and count."""
        with self._database.write() as connection:
            due = self._database.clock() + seconds
            self.close(connection, job, State.QUEUED, reason, not_before=due)

    def fail(self, job: Job, reason: str) -> None:
        """Back off, and after a few attempts give up."""
        retries = job.attempts < len(_RETRY_SECONDS)
        wait = _RETRY_SECONDS[job.attempts] if retries else _FAILED_SECONDS
        with self._database.write() as connection:
            self.close(
                connection, job, State.QUEUED if retries else State.FAILED, reason,
                attempts=job.attempts + 1, round=job.round + 1,
                not_before=self._database.clock() + wait,
            )  # fmt: skip

    def finish(self, connection: Connection, job: Job) -> bool:
        """For a job that has its winner. False if the lease has passed on.

        After a recheck, a search follows if the key was missed or asked for, even meanwhile.
        """
        priority = self._priority(connection, job)
        if job.priority in RECHECKS and priority not in _ONLY_RECHECKS:
            search = Priority.FOLLOW_UP if priority == Priority.MISS_RECHECK else priority
            fresh = {"attempts": 0, "round": job.round + 1, "priority": int(search)}
            return self.close(connection, job, State.QUEUED, None, **fresh)
        return self.close(connection, job, State.DONE, None, attempts=0, priority=0)

    def turn_to_search(self, job: Job, reason: str) -> None:
        """For a recheck that gave no winner. The search resumes from its failed trials."""
        with self._database.write() as connection:
            priority = self._priority(connection, job)
            search = int(_SEARCH_IN_PLACE_OF.get(priority, priority))
            self.close(connection, job, State.QUEUED, reason, priority=search)

    def close(
        self, connection: Connection, job: Job, state: State, reason: str | None, **others: Any
    ) -> bool:
        """End the lease. False, with nothing changed, if it has passed to someone else."""
        leased = update(jobs).where(*_leased(job))
        values = {"state": state, "lease": None, "reason": reason, "changed_at": time.time()}
        return connection.execute(leased.values(**values, **others)).rowcount == 1

    def judge(self, reasons: Mapping[Key, str | None]) -> None:
        """Move waiting jobs between queued (no reason) and unservable."""
        waiting = update(jobs).where(jobs.c.state.in_([State.QUEUED, State.UNSERVABLE]))
        with self._database.write() as connection:
            for key in sorted(reasons, key=key_id):
                state = State.UNSERVABLE if reasons[key] else State.QUEUED
                this = waiting.where(jobs.c.id == key_id(key))
                connection.execute(this.values(state=state, reason=reasons[key]))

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

    def open_count(self, claim_filter: ClaimFilter | None = None) -> int:
        """Idle work counts only if `claim_filter` names its priorities."""
        rules = [] if claim_filter is None else self._within(claim_filter)
        if claim_filter is None or claim_filter.priorities is None:
            rules.append(jobs.c.priority > int(max(IDLE)))
        query = select(func.count()).where(jobs.c.state.in_([State.QUEUED, State.RUNNING]), *rules)
        with self._database.read() as connection:
            return connection.scalar(query) or 0

    def prune(self, kept: int) -> None:
        """Forget all but the newest jobs that came to nothing."""
        dead = jobs.c.state.in_([State.FAILED, State.UNSERVABLE])
        old = select(jobs.c.id).where(dead).order_by(jobs.c.changed_at.desc()).offset(kept)
        with self._database.write() as connection:
            connection.execute(delete(jobs).where(_unlocked(dead, jobs.c.id.in_(old))))

    def _priority(self, connection: Connection, job: Job) -> int:
        """It may have risen since the claim. It then stays as it is until the commit."""
        leased = select(jobs.c.priority).where(*_leased(job)).with_for_update()
        return connection.scalar(leased) or 0

    def _with_winners_of_any_version(self, keys: Collection[Key]) -> set[Key]:
        """A recorded kernel is left out: its recording serves one job, which must be a search."""
        shapes = self._database.among(winners.c.shape, {key.shape for key in keys})
        query = select(winners.c.target, winners.c.kernel, winners.c.shape).where(shapes)
        with self._database.read() as connection:
            known = set(map(tuple, connection.execute(query)))
        return {key for key in keys if key[:3] in known and not registry.is_recorded(key.kernel)}

    def _reopening(self, anew: bool) -> Any:
        insert = self._database.insert(jobs)
        closed = or_(*(jobs.c.state == s for s in (State.FAILED, State.UNSERVABLE)))
        if anew:
            closed |= jobs.c.state == State.DONE
        fresh = {
            name: insert.excluded[name] for name in ("state", "attempts", "reason", "queued_at")
        }
        changes = {
            name: case((closed, value), else_=jobs.c[name])
            for name, value in {**fresh, "round": jobs.c.round + 1}.items()
        }
        always = {"priority": insert.excluded.priority, "not_before": 0}
        return insert.on_conflict_do_update(index_elements=["id"], set_=changes | always)

    def _others_could_renew(self) -> bool:
        """An outage lapses every lease, so the first node back must give the others time."""
        now = time.monotonic()
        if now > self._renewed_at + _SETTLE_SECONDS:
            self._in_touch_since = now
        self._renewed_at = now
        return not self._database.is_shared or now >= self._in_touch_since + _SETTLE_SECONDS

    def _claimable(self, claim_filter: ClaimFilter) -> Any:
        is_due = jobs.c.not_before <= self._database.clock()
        return select(jobs.c.id).where(IS_QUEUED, is_due, *self._within(claim_filter))

    def _within(self, claim_filter: ClaimFilter) -> list[Any]:
        rules = [
            jobs.c.target.in_(claim_filter.targets),
            jobs.c.build == claim_filter.build,
            self._database.among(jobs.c.source, claim_filter.sources),
        ]
        if claim_filter.only is not None:
            rules.append(self._database.among(jobs.c.id, claim_filter.only))
        if claim_filter.but:
            rules.append(~self._database.among(jobs.c.id, claim_filter.but))
        if claim_filter.priorities is not None:
            rules.append(jobs.c.priority.in_(list(map(int, claim_filter.priorities))))
        return rules


def _leased(job: Job) -> tuple[Any, ...]:
    return jobs.c.id == job.id, jobs.c.lease == (job.lease or "")


def _unlocked(*rules: Any) -> Any:
    """Those of the rows that no other transaction is changing. They will be met next time."""
    return jobs.c.id.in_(select(jobs.c.id).where(*rules).with_for_update(skip_locked=True))


def _new_row(key: Key, uses: int, unservable: str | None) -> dict[str, Any]:
    now = time.time()
    return {
        "id": key_id(key), **key._asdict(),
        "state": (State.UNSERVABLE if unservable else State.QUEUED).value, "reason": unservable,
        "priority": 0, "uses": uses, "round": 1, "attempts": 0, "not_before": 0.0,
        "queued_at": now, "changed_at": now,
    }  # fmt: skip


def _rows_in_order(keys: Iterable[Key], priority: int) -> list[dict[str, Any]]:
    """To be claimed in the order of `keys`, though written in that of their ids."""
    now = time.time()
    rows = [
        {**_new_row(key, 0, None), "priority": int(priority), "queued_at": now + 1e-6 * place}
        for place, key in enumerate(dict.fromkeys(keys))
    ]
    return sorted(rows, key=lambda row: row["id"])


def _job(row: Any, card: str = "") -> Job:
    return Job(
        key_of(row), State(row.state), row.uses, row.round, row.attempts, row.lease, row.reason,
        row.changed_at, card, tuple(json.loads(row.sizes or "[]")), row.priority,
    )  # fmt: skip
