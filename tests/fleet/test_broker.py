"""What becomes of a lost actor's job when no actor returns to its card."""

import pytest
from db.rows import CLAIMABLE, job_of, key, sql, trial

from tuner.core.home import Home
from tuner.core.snapshot import key_id
from tuner.db import Store
from tuner.db.engine import DatabaseError
from tuner.db.queue import State
from tuner.fleet import broker as brokers
from tuner.fleet.broker import BrokeredJobStore, LeaseBroker
from tuner.fleet.relay import Call, answer


@pytest.fixture
def store(tmp_path):
    with Store(Home(tmp_path)) as opened:
        opened.queue.request([key(1), key(2)], anew=False)
        yield opened


def test_it_waits_for_its_card_and_is_then_timed_again_on_another(store, monkeypatch):
    broker, only = LeaseBroker(store), {key_id(key(2))}
    lost, successor, other = (BrokeredJobStore(broker, card, only) for card in "aab")
    job = lost.claim(CLAIMABLE, "a")
    assert job.key == key(2) and lost.record(job, trial(time_us=1.0))
    broker.orphan(lost)
    broker.renew()
    assert not other.has_claimable(CLAIMABLE) and other.claim(CLAIMABLE, "b") is None
    assert successor.has_claimable(CLAIMABLE) and successor.claim(CLAIMABLE, "a") == job

    broker.orphan(successor)
    monkeypatch.setattr(brokers, "monotonic", lambda: float("inf"))
    broker.renew()
    assert store.results.resumable_trials(other.claim(CLAIMABLE, "b")) == []
    broker.close()
    assert job_of(store, key(2)).state is State.QUEUED


def test_a_job_that_could_not_be_given_back_is_left_to_lapse(store):
    broker = LeaseBroker(store)
    actor = BrokeredJobStore(broker, "a", {key_id(key(1))})
    job = actor.claim(CLAIMABLE, "a")
    sql(store, "ALTER TABLE jobs RENAME TO away")
    assert isinstance(answer(actor, Call(0, "put_back", (job,))), DatabaseError)
    sql(store, "ALTER TABLE away RENAME TO jobs")
    sql(store, "UPDATE jobs SET lease_until = 0")
    broker.renew()
    assert job_of(store, key(1)).state is State.QUEUED
