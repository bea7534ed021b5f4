"""The search's regression test, on times that a GPU has measured."""

from statistics import fmean

import pytest
from search.replay import at_random, recordings, searches


def everything(with_starts):
    return [*recordings(False, with_starts), *recordings(True, with_starts)]


def losses(recording, repeats, **options):
    runs = searches(recording, repeats, **options)
    assert max(map(len, runs)) <= 40
    return [recording.loss(recording.promote(tried)) for tried in runs]


def test_the_sweeps_are_many_and_large():
    seen, held_out = recordings(False), recordings(True)
    assert len(seen) + len(held_out) >= 12
    assert 2 * len(held_out) >= len(seen)
    assert min(len(each.quick) for each in [*seen, *held_out]) >= 100


@pytest.mark.slow
@pytest.mark.parametrize("held_out", [False, True])
@pytest.mark.parametrize(
    ("with_starts", "with_others"), [(True, False), (False, False), (False, True)]
)
def test_40_trials_end_within_1_5_percent_on_average_and_5_at_worst(
    held_out, with_starts, with_others
):
    others = everything(with_starts) if with_others else ()
    found = {
        each.name: losses(each, 1, others=others) for each in recordings(held_out, with_starts)
    }
    assert fmean(map(fmean, found.values())) <= 0.015, found
    assert max(map(max, found.values())) <= 0.05, found


@pytest.mark.slow
def test_without_starts_or_a_model_the_steps_beat_blind_draws():
    guided, blind = [], []
    for each in everything(with_starts=False):
        guided.append(fmean(losses(each, 2, with_model=False)))
        blind.append(fmean(each.loss(each.promote(at_random(each, seed))) for seed in range(20)))
    assert fmean(guided) < fmean(blind)
    assert sum(loss <= 0.005 for loss in guided) >= 10, guided
