"""What becomes of a lost actor's job when no actor returns to its card."""

import pytest
from db.rows import ABLE, job_of, key, sql, trial

from tuner.core.home import Home
from tuner.core.snapshot import key_id
from tuner.db import Store
from tuner.db.engine import DatabaseError
from tuner.db.queue import State
from tuner.fleet import desk as desks
from tuner.fleet.desk import Desk, Seat
from tuner.fleet.relay import Call


@pytest.fixture
def store(tmp_path):
    with Store(Home(tmp_path)) as opened:
        opened.queue.request([key(1), key(2)], anew=False)
        yield opened


def ask(desk, seat, name, *arguments):
    return desk.answer(seat, Call(0, *name.split("."), arguments, {}))


def test_it_waits_for_its_card_and_is_then_timed_again_on_another(store, monkeypatch):
    desk, (lost, other) = Desk(store), (Seat(card, {key_id(key(2))}) for card in "ab")
    job = ask(desk, lost, "queue.claim", "node:1:0", ABLE, "a")
    assert job.key == key(2) and ask(desk, lost, "results.record", job, trial(time_us=1.0))
    desk.vacate(lost)
    desk.renew()
    assert not ask(desk, other, "queue.has_claimable", ABLE)
    assert ask(desk, other, "queue.claim", "node:2:0", ABLE, "b") is None
    assert ask(desk, Seat("a", lost.only), "queue.has_claimable", ABLE)

    monkeypatch.setattr(desks, "monotonic", lambda: float("inf"))
    desk.renew()
    job = ask(desk, other, "queue.claim", "node:2:0", ABLE, "b")
    assert ask(desk, other, "results.resumable_trials", job) == []
    desk.close()
    assert job_of(store, key(2)).state is State.QUEUED


def test_a_job_that_could_not_be_given_back_is_left_to_lapse(store):
    desk, seat = Desk(store), Seat("a", {key_id(key(1))})
    job = ask(desk, seat, "queue.claim", "node:1:0", ABLE, "a")
    sql(store, "ALTER TABLE jobs RENAME TO away")
    assert isinstance(ask(desk, seat, "queue.put_back", job), DatabaseError)
    sql(store, "ALTER TABLE away RENAME TO jobs")
    sql(store, "UPDATE jobs SET lease_until = 0")
    desk.renew()
    assert job_of(store, key(1)).state is State.QUEUED
