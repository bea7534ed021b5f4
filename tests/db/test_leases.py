"""A job has one holder at a time, and a former holder can change nothing."""

import time
from types import SimpleNamespace

import pytest
from db.rows import CLAIMABLE, A, B, C, claimed, job_of, key, let_pass, trial, winner

from tuner.core.trial import Outcome
from tuner.db import engine, queue
from tuner.db.queue import State


@pytest.fixture
def clock(monkeypatch):
    """This node's clocks, which the test moves. The database server's are not affected."""
    ahead, now = SimpleNamespace(wall=0, steady=0), time.time()
    moved = SimpleNamespace(time=lambda: now + ahead.wall, monotonic=lambda: ahead.steady)
    for module in (engine, queue):
        monkeypatch.setattr(module, "time", moved)
    return ahead


def keep_renewing(store, clock, held=()):
    """As a daemon does, for the length of a lease."""
    for _ in range(6):
        clock.steady += 5
        store.queue.renew(held)


def test_only_a_lease_that_is_not_renewed_lapses(store, clock):
    kept, _ = claimed(store, key(1)), claimed(store, key(2))
    let_pass(store, store.queue.lease_seconds / 2)
    keep_renewing(store, clock, [kept])
    assert store.queue.counts()[State.RUNNING] == 2
    let_pass(store, store.queue.lease_seconds / 2 + 1)
    keep_renewing(store, clock)
    assert [job_of(store, key(n)).state for n in (1, 2)] == [State.RUNNING, State.QUEUED]


@pytest.mark.parametrize("successor_has_finished", [False, True])
def test_a_former_holder_changes_nothing(store, clock, successor_has_finished):
    stale = claimed(store, key())
    let_pass(store, store.queue.lease_seconds + 1)
    keep_renewing(store, clock)
    successor = store.queue.claim("host:1:0", CLAIMABLE)
    if successor_has_finished:
        assert store.results.promote(successor, winner(key(), B), ["m"])
    before = job_of(store, key())

    assert not store.results.promote(stale, winner(key(), A), ["m"])
    assert not store.results.record(stale, trial(B, Outcome.HUNG))
    store.queue.fail(stale, "too late")
    store.queue.put_back(stale)
    store.queue.renew([stale])

    assert job_of(store, key()) == before
    assert store.results.winner(key()) == (winner(key(), B) if successor_has_finished else None)
    assert store.results.trials(key()) == [] and store.results.bans(key()) == {}


def test_a_job_that_was_only_looked_up_holds_no_lease(store):
    store.queue.report({key(): 1}, {})
    assert not store.results.promote(job_of(store, key()), winner(key()), ["m"])


def test_times_carry_over_on_one_card_and_faults_on_any(store):
    job = claimed(store, key(), "first card")
    made = [trial(A, time_us=3.0), trial(B, Outcome.UNFIT), trial(C, Outcome.NO_MEMORY)]
    for each in made:
        store.results.record(job, each)
    for card, carried in (("second card", made[1:2]), ("first card", made)):
        store.queue.put_back(job)
        job = store.queue.claim("host:1:0", CLAIMABLE, card)
        assert store.results.resumable_trials(job) == carried
    store.queue.fail(job, "the finalists failed")
    assert store.results.resumable_trials(claimed(store, key(), "first card")) == []


@pytest.mark.usefixtures("shared_url")
def test_the_first_node_back_after_an_outage_leaves_the_others_their_jobs(open_store, clock):
    first, second = open_store(), open_store()
    keep_renewing(first, clock)
    job = claimed(second, key())
    clock.steady += 60
    let_pass(first, 60)
    first.queue.renew([])
    clock.steady += 5
    first.queue.renew([])
    second.queue.renew([job])
    keep_renewing(first, clock)
    assert second.results.promote(job, winner(key()), ["m"])


@pytest.mark.usefixtures("shared_url")
def test_a_node_whose_clock_is_wrong_neither_loses_nor_takes_leases(open_store, clock):
    store = open_store()
    clock.wall = -3600
    job = claimed(store, key())
    clock.wall = 3600
    keep_renewing(store, clock)
    assert job_of(store, key()).lease == job.lease
