"""The driver's side of the relay. It answers actors' calls, and holds their leases for them.

So a job outlives its actor: it waits for the actor that takes that card next, and its times count.
"""

import os
import socket
import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from tuner.daemon.crew import renew_leases
from tuner.db import Store
from tuner.db.engine import DatabaseError
from tuner.db.queue import Abilities, Job
from tuner.fleet.relay import Call

_STRANDED_SECONDS = 30.0  # after that, any card may start the job again
_ENDINGS = ("promote", "put_back", "fail")


@dataclass(eq=False)
class Seat:
    """One actor, for as long as it lives."""

    card: str
    only: Collection[str]  # the ids of the jobs that are wanted of it
    ended: int = 0  # jobs
    running: dict[str, float] = field(default_factory=dict)


class Desk:
    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._owner = f"{socket.gethostname()}:{os.getpid()}:ray"
        self._held: dict[Job, Seat] = {}
        self._stranded: dict[Job, float] = {}  # until when

    def answer(self, seat: Seat, call: Call) -> Any:
        try:
            if call.method == "has_claimable":
                return self._has_claimable(seat, *call.arguments)
            if call.method == "claim":
                return self._claim(seat, call.arguments[1])
            method = getattr(getattr(self._store, call.part), call.method)
            try:
                return method(*call.arguments, **call.keywords)
            finally:
                if call.method in _ENDINGS:
                    seat.ended += 1
                    with self._lock:
                        self._held.pop(call.arguments[0], None)
        except DatabaseError as error:
            return error

    def vacate(self, seat: Seat) -> None:
        with self._lock:
            for job in [job for job, holder in self._held.items() if holder is seat]:
                del self._held[job]
                self._stranded[job] = monotonic() + _STRANDED_SECONDS

    def renew(self) -> None:
        with self._lock:
            expired = [job for job, until in self._stranded.items() if until < monotonic()]
            for job in expired:
                del self._stranded[job]
            kept = [*self._held, *self._stranded]
        for job in expired:
            self._store.queue.put_back(job)
        renew_leases(self._store, kept)

    def close(self) -> None:
        """Unfinished jobs go back to the queue. If it is out of reach, their leases lapse."""
        with suppress(DatabaseError):
            for job in [*self._held, *self._stranded]:
                self._store.queue.put_back(job)

    def _has_claimable(self, seat: Seat, abilities: Abilities) -> bool:
        with self._lock:
            if self._inheritance(seat):
                return True
        return self._store.queue.has_claimable(abilities._replace(only=seat.only))

    def _claim(self, seat: Seat, abilities: Abilities) -> Job | None:
        with self._lock:
            if job := self._inheritance(seat):
                del self._stranded[job]
                self._held[job] = seat
                return job
        if job := self._store.queue.claim(
            self._owner, abilities._replace(only=seat.only), seat.card
        ):
            with self._lock:
                self._held[job] = seat
        return job

    def _inheritance(self, seat: Seat) -> Job | None:
        ours = (job for job in self._stranded if job.card == seat.card and job.id in seat.only)
        return next(ours, None)
