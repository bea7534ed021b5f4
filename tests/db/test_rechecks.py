"""How a recheck moves through the queue."""

import pytest
from db.rows import CLAIMABLE, A, B, job_of, key, tuned, winner

from tuner.db.queue import IDLE, Priority, State

OLD = key(build="triton-3.0.0")


def state_of(store, of=None):
    job = job_of(store, of or key())
    return job.state, job.priority


def test_a_miss_with_an_outdated_winner_is_rechecked_first_and_searched_last(store):
    tuned(store, OLD)
    store.queue.report({key(): 1, key(2): 50}, {})
    job = store.queue.claim("me", CLAIMABLE)
    assert (job.key, job.priority) == (key(), Priority.MISS_RECHECK)
    assert store.results.promote(job, winner(key()), ["m"])
    assert [store.queue.claim("me", CLAIMABLE).key for _ in range(2)] == [key(2), key()]
    assert job_of(store, key()).round == job.round + 1


def test_idle_work_keeps_nobody_waiting_until_its_key_is_missed(store):
    store.queue.offer([key(), key(2)], Priority.IDLE_RECHECK)
    store.queue.note_uses({key(2): 7})
    assert store.queue.open_count() == store.queue.open_count(CLAIMABLE) == 0
    assert store.queue.open_count(CLAIMABLE._replace(priorities=IDLE)) == 2
    job = store.queue.claim("me", CLAIMABLE)
    store.queue.report({job.key: 1}, {})
    store.queue.turn_to_search(job, "it was wrong")
    assert state_of(store, key(2)) == (State.QUEUED, Priority.MISS)
    store.queue.offer([key(2)], Priority.IDLE_SEARCH)
    assert store.queue.open_count() == 1


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_a_recheck_ends_its_job_unless_a_search_is_asked_for_meanwhile(store, is_asked_for):
    store.queue.request([key()], anew=True, priority=Priority.ASKED_RECHECK)
    job = store.queue.claim("me", CLAIMABLE)
    store.queue.request([key()] * is_asked_for, anew=True)
    assert store.results.promote(job, winner(key()), ["m"])
    assert state_of(store) == ((State.QUEUED, Priority.ASKED_FOR) if is_asked_for else ("done", 0))


def test_a_recheck_does_not_replace_a_current_winner(store):
    tuned(store, key(), A)
    store.queue.request([key()], anew=True, priority=Priority.ASKED_RECHECK)
    store.results.promote(store.queue.claim("me", CLAIMABLE), winner(key(), B), ["m"])
    assert [each.config for each in store.results.stream()] == [A]
    assert [each.is_rechecked for each in store.results.summaries()] == [False]


def test_the_newest_tritons_winner_is_the_one_to_recheck(store):
    builds = [key(build=f"triton-3.{minor}.0") for minor in (2, 10, 4)]
    for each in (*builds, key(), key(2, build="triton-4.0.0")):
        tuned(store, each)
    found = [each.key for each in store.results.outdated_winners(key())]
    assert found == [builds[1], builds[2], builds[0]]
    assert store.results.versions()[key()._replace(shape="")] == 1
