"""The queue's order and states, on both databases."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from db.rows import CLAIMABLE, claimed, job_of, key, let_pass, tuned

from tuner.core.snapshot import key_id
from tuner.db.queue import State


def drain(store, claim_filter=CLAIMABLE):
    return [job.key for job in iter(lambda: store.queue.claim("host:1:0", claim_filter), None)]


def test_requests_come_in_their_order_and_then_the_most_used(store):
    store.queue.report({key(1): 5, key(2): 2**53, key(3): 50}, {})
    asked = [key(n) for n in (17, 11, 15, 12, 19, 13)]
    store.queue.request([*asked, asked[0]], anew=False)
    assert drain(store) == [*asked, key(2), key(3), key(1)]


def test_a_key_has_one_row_whose_uses_only_grow(store):
    for uses in (4, 9, 2):
        store.queue.report({key(): uses}, {})
    assert job_of(store, key()).uses == 9
    assert store.queue.counts() == dict.fromkeys(State, 0) | {State.QUEUED: 1}


def test_a_claimer_gets_only_its_own_targets_build_and_kernels(store):
    others = [key(target="sm_90:132"), key(build="triton-3.9.0"), key(source="edited")]
    store.queue.report(dict.fromkeys([*others, key(1), key(2)], 1), {})
    assert store.queue.open_count(CLAIMABLE) == 2
    assert not store.queue.has_claimable(CLAIMABLE._replace(only=[]))
    assert not store.queue.has_claimable(CLAIMABLE._replace(sources=[]))
    more_than_a_query_has_parameters = [key_id(key(2)), *map(str, range(70_000))]
    assert drain(store, CLAIMABLE._replace(only=more_than_a_query_has_parameters)) == [key(2)]
    assert drain(store, CLAIMABLE._replace(but=[key_id(key(1)), key_id(key(3))])) == []
    assert drain(store, CLAIMABLE._replace(but=[key_id(key(3))])) == [key(1)]
    assert not store.queue.has_claimable(CLAIMABLE)
    assert drain(store, CLAIMABLE._replace(targets=["cpu", "sm_90:132"])) == others[:1]


def test_a_miss_leaves_running_and_finished_jobs_alone(store):
    tuned(store, key(1))
    claimed(store, key(2))
    store.queue.report({key(1): 9, key(2): 9}, {key(2): "not here"})
    store.queue.request([key(1), key(2)], anew=False)
    assert [job_of(store, key(n)).state for n in (1, 2)] == [State.DONE, State.RUNNING]
    store.queue.request([key(1), key(2)], anew=True)
    assert [job_of(store, key(n)).round for n in (1, 2)] == [2, 1]
    assert drain(store) == [key(1)]


def test_what_one_node_cannot_serve_another_may(store):
    store.queue.report({key(1): 1, key(2): 1}, dict.fromkeys([key(1), key(2)], "no such card"))
    assert drain(store) == []
    assert job_of(store, key(1)).reason == "no such card"
    store.queue.report({key(1): 2}, {})
    store.queue.judge({key(2): None})
    assert job_of(store, key(1)).reason is None
    assert drain(store) == [key(1), key(2)]
    store.queue.judge({key(1): "too late"})
    assert job_of(store, key(1)).state is State.RUNNING


def test_a_failing_job_backs_off_gives_up_and_much_later_gets_one_more_attempt(store):
    store.queue.report({key(): 1}, {})
    for _ in range(3):
        let_pass(store, 5)
        store.queue.fail(store.queue.claim("host:1:0", CLAIMABLE), "no config works")
    (job,) = store.queue.troubled(10)
    assert (job.state, job.attempts, job.reason) == (State.FAILED, 3, "no config works")
    store.queue.report({key(): 2}, {})
    assert drain(store) == []
    let_pass(store, 3600)
    store.queue.report({key(): 3}, {})
    assert drain(store) == [key()]


def test_a_job_that_is_put_back_waits_and_keeps_its_round(store):
    store.queue.put_back(claimed(store, key()), "the GPU is full", 600)
    assert drain(store) == []
    let_pass(store, 600)
    job = store.queue.claim("host:1:0", CLAIMABLE)
    assert (job.round, job.attempts, job.reason) == (1, 0, None)


def test_pruning_forgets_only_the_oldest_jobs_that_came_to_nothing(store):
    tuned(store, key(1))
    store.queue.report({key(2): 1}, {})
    for n in (3, 4, 5):
        store.queue.report({key(n): 1}, {key(n): "no such card"})
    store.queue.prune(1)
    assert set(store.queue.find(map(key, range(1200)))) == {key(1), key(2), key(5)}


def test_any_text_is_stored(store):
    junk = key(target="".join(map(chr, range(0x20000, 0x20400))), shape="'; DROP TABLE jobs; %s :x")
    store.queue.report({junk: 1}, {junk: "a\0b\udc80"})
    assert job_of(store, junk).reason == r"a\x00b\udc80"


def test_no_job_is_claimed_twice(store, open_store):
    keys = [key(n) for n in range(150)]
    store.queue.request(keys, anew=False)
    with ThreadPoolExecutor(8) as threads:
        shares = list(threads.map(drain, [open_store() for _ in range(8)]))
    assert sorted(each for share in shares for each in share) == sorted(keys)


@pytest.mark.usefixtures("shared_url")
def test_a_claimer_passes_over_a_row_that_another_has_locked(open_store):
    store = open_store()
    store.queue.request([key(1), key(2)], anew=False)
    with store.database.write() as connection:
        store.queue.reopen(connection, key(1), anew=False, priority=1)
        assert drain(open_store()) == [key(2)]
    assert drain(store) == [key(1)]


def test_nodes_that_name_the_same_keys_in_any_order_do_not_deadlock(store, open_store):
    keys = [key(n) for n in range(60)]
    store.queue.request(keys, anew=False)
    held = [store.queue.claim("host:1:0", CLAIMABLE) for _ in range(20)]
    changes = [
        lambda queue: queue.request(keys, anew=True),
        lambda queue: queue.request(keys[::-1], anew=True),
        lambda queue: queue.report(dict.fromkeys(keys, 7), {}),
        lambda queue: queue.judge(dict.fromkeys(keys[::-1])),
        lambda queue: queue.renew(held),
    ]

    def repeat(change, node):
        for _ in range(5):
            change(node.queue)

    with ThreadPoolExecutor(len(changes)) as threads:
        list(threads.map(repeat, changes, [open_store() for _ in changes]))
    assert {job.uses for job in store.queue.find(keys).values()} == {7}
    assert store.queue.counts()[State.RUNNING] == 20
