"""The search's regression test, on times that a GPU has measured."""

from statistics import fmean

import pytest
from search.replay import at_random, recordings, searches


def test_the_sweeps_are_many_and_large():
    seen, held_out = recordings(False), recordings(True)
    assert len(seen) + len(held_out) >= 12
    assert 2 * len(held_out) >= len(seen)
    assert min(len(each.quick) for each in [*seen, *held_out]) >= 300


@pytest.mark.parametrize("held_out", [False, True])
def test_40_trials_end_within_2_percent_on_average_and_6_at_worst(held_out):
    losses = {}
    for each in recordings(held_out):
        runs = searches(each, repeats=2)
        assert max(map(len, runs)) <= 40
        losses[each.name] = [each.loss(each.promote(tried)) for tried in runs]
    assert fmean(map(fmean, losses.values())) <= 0.02, losses
    assert max(map(max, losses.values())) <= 0.06, losses


def test_without_starts_the_steps_beat_blind_draws():
    """The starts alone would pass the test above, so this is the one that guards the steps."""
    guided, blind = [], []
    for each in [*recordings(False, with_starts=False), *recordings(True, with_starts=False)]:
        guided.append(fmean(each.loss(each.promote(tried)) for tried in searches(each, repeats=2)))
        blind.append(fmean(each.loss(each.promote(at_random(each, seed))) for seed in range(20)))
    assert fmean(guided) < fmean(blind)
    assert sum(loss <= 0.005 for loss in guided) >= 10, guided
