"""Trials, winners, bans and hints, on both databases."""

import pytest
from db.rows import CLAIMABLE, A, B, C, claimed, job_of, key, published, trial, tuned, winner
from support.installation import PLUGINS

from tuner.client.shipped import candidates
from tuner.core.space import Config
from tuner.core.trial import Outcome, Phase, Trial, Winner
from tuner.db.queue import State


def test_a_winner_comes_back_exactly_and_finishes_its_job(store):
    config = Config(tile=128, scale=0.1, split=None, swap=True, backend="trïton")
    best = Winner(key(), config, 0.1 + 0.2, None, 1e-300, "it was fastest")
    assert store.results.promote(claimed(store, key()), best, ["m"])
    assert store.results.winners_of([key(), key(2)]) == {key(): best}
    assert job_of(store, key()).state is State.DONE


def test_a_lifted_ban_leaves_the_snapshots_of_every_node(store, open_store):
    other = open_store("other")
    tuned(store, key(2))
    tuned(store, key(), A)
    store.results.revoke(winner(key(), A))
    job = claimed(store, key())
    store.results.record(job, trial(B, Outcome.CRASHED))
    store.results.promote(job, winner(key(), C), ["m"])
    assert published(other).bans(key()) == {A, B}
    assert store.results.bans_of([key(), key(2)]) == {key(): {A, B}}

    assert store.results.lift_bans(key(), only_revoked=True) == [A]
    assert job_of(store, key()).state is State.QUEUED
    assert (published(other).bans(key()), published(other).winner(key(2))) == ({B}, A)
    assert store.results.lift_bans(key(), only_revoked=False) == [B]
    assert (published(other).bans(key()), published(other).winner(key())) == (set(), C)
    assert store.results.lift_bans(key(2), only_revoked=False) == []
    assert job_of(store, key(2)).state is State.DONE


def test_only_times_of_one_card_and_phase_are_grouped(store):
    job = claimed(store, key(), "first")
    store.results.record(job, Trial(A, Phase.FINAL, Outcome.OK, 1.0))
    store.results.record(job, trial(A, time_us=2.0))
    store.results.record(job, trial(B, time_us=3.0))
    store.results.record(job, trial(C, Outcome.UNFIT))
    store.queue.put_back(job)
    store.results.record(claimed(store, key(), "second"), trial(C, time_us=4.0))
    groups = [{A: 1.0}, {C: 4.0}, {A: 2.0, B: 3.0}]
    assert store.results.timings_of([key(), key(2)]) == {key(): groups}


def test_winners_are_listed_by_the_parts_of_their_keys(store):
    keys = [key(1), key(2, kernel="moe"), key(3, target="sm_90:132")]
    for each in keys:
        tuned(store, each)
    assert [each.key for each in store.results.winners()] == [keys[1], keys[0], keys[2]]
    assert store.results.winners(kernel="toy", target="sm_90:132") == [winner(keys[2])]
    assert store.results.winners(kernel="%", target=None) == []


def test_trials_are_kept_by_round_and_the_oldest_are_pruned(store):
    tuned(store, key(), A)
    job = claimed(store, key())
    assert store.results.trials(key()) == [trial(A, time_us=1.0)]
    second = [trial(C, time_us=2.0, error=0.5), trial(B, Outcome.UNFIT, detail="no room")]
    for each in second:
        store.results.record(job, each)
    assert store.results.trials(key()) == second
    assert len(store.results.trials(key(), 1)) == 1
    store.results.prune_trials(2)
    assert (store.results.trials(key(), 1), store.results.trials(key())) == ([], second)


@pytest.mark.parametrize("outcome", [Outcome.WRONG, Outcome.CRASHED, Outcome.HUNG])
def test_a_dangerous_config_is_banned_for_its_key_even_if_it_was_the_winner(store, outcome):
    tuned(store, key(1), A)
    tuned(store, key(2), A)
    job = claimed(store, key(1))
    store.results.record(job, trial(B, Outcome.NO_MEMORY))
    for _ in range(2):
        store.results.record(job, trial(A, outcome, detail="last\0words"))
    assert store.results.bans(key(1)) == {A: f"{outcome}: last\\x00words"}
    assert set(store.results.winners_of([key(1), key(2)])) == {key(2)}


def test_a_revoked_config_cannot_return_through_a_job_that_was_running(store):
    tuned(store, key(), A)
    running = claimed(store, key())
    store.results.revoke(winner(key(), A))
    assert not store.results.promote(running, winner(key(), A), ["m"])
    assert (store.results.winner(key()), store.results.bans(key())) == (None, {A: "revoked"})
    assert store.results.promote(store.queue.claim("host:1:0", CLAIMABLE), winner(key(), B), ["m"])


def test_hints_outlive_upgrades_and_serve_cards_of_any_size(store):
    with store.database.write() as connection:
        store.results.add_hints(connection, [])
        store.results.add_hints(connection, [(key(), B, "vllm"), (key(), A, "\udcff.json")] * 2)
    assert store.results.hints(key(target="gfx942:38", source="new", build="new")) == [A, B]
    assert store.results.hints(key(target="gfx950:304")) == store.results.hints(key(2)) == []


def test_a_transaction_that_fails_stores_nothing(store):
    with pytest.raises(KeyboardInterrupt), store.database.write() as connection:
        store.results.put(connection, [(winner(key()), ["m"])])
        raise KeyboardInterrupt
    assert store.results.winners() == [] and store.feed.stamp()[1] == 0


def test_a_job_s_neighbours_are_those_that_an_application_would_borrow(store, monkeypatch):
    monkeypatch.syspath_prepend(PLUGINS)
    from toy_tunable import TOY

    wanted = key(64)
    tuned(store, key(8), A)
    tuned(store, key(32), B)
    tuned(store, wanted._replace(build="triton-3.5.0"), C)
    assert store.results.neighbours(TOY, wanted, 8) == [C, B, A]
    assert [each.config for each in candidates(published(store), TOY, wanted)] == [C, B, A]
    store.results.record(claimed(store, wanted), trial(B, Outcome.WRONG, detail="far off"))
    assert store.results.neighbours(TOY, wanted, 8) == [C, A]
    assert store.results.wrong_configs() == {wanted: {B: "far off"}}


def test_an_outdated_winner_that_has_failed_stays_out_until_it_has_won_again(store):
    old, failed, new = (key(source=source) for source in ("old", "failed", "new"))
    tuned(store, old)
    job = claimed(store, failed)
    for config in (A, B):
        store.results.record(job, trial(config, Outcome.WRONG))
    assert store.results.bans(new, unchecked=True).keys() == {A}
    assert published(store).bans(new.unversioned) == {A} and store.results.winner(old)
    tuned(store, new)
    assert published(store).bans(new.unversioned) == set()
    assert store.results.bans(failed).keys() == {A, B}
