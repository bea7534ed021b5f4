import math
import random
from itertools import product

from tuner import Config, Space
from tuner.search import Explorer, finalists, judge

AXES = dict.fromkeys("abcde", (16, 32, 64, 128, 256))
FIRST = Config(dict.fromkeys(AXES, 16))


def bowl(best):
    def time_of(config):
        offsets = [math.log2(config[name] / best[name]) for name in AXES]
        return 10 * math.exp(0.04 * sum(d * d for d in offsets) + 0.03 * offsets[0] * offsets[1])

    return time_of


def explore(space, time_of, seeds=(FIRST,), allowed=lambda _: True, trials=40, at_once=4):
    explorer, asked = Explorer(space, seeds, allowed, trials), []
    while batch := list(filter(None, (explorer.ask() for _ in range(at_once)))):
        asked += batch
        for config in batch:
            explorer.tell(config, time_of(config))
    return explorer, asked


def test_40_trials_come_close_to_the_best_of_3125():
    draw, results = random.Random(0), []
    for _ in range(8):
        time_of = bowl({name: draw.choice(values) for name, values in AXES.items()})
        explorer, asked = explore(Space(AXES), time_of)
        assert len(asked) == len(set(asked)) == 40
        results.append(time_of(explorer.ranking()[0]) / 10)
    assert sum(results) / len(results) < 1.03


def test_seeds_go_first_and_rules_bind_them():
    blas, banned = Config(backend="blas"), FIRST.but(a=256)
    space = Space(AXES, keep=lambda config: config["b"] <= 64, starts=[FIRST.but(c=32), blas])
    _, asked = explore(space, lambda _: 1.0, [FIRST, banned], lambda c: c.get("a") != 256)
    assert asked[:3] == [FIRST, blas, FIRST.but(c=32)]
    assert all(config["a"] != 256 and config["b"] <= 64 for config in asked[2:])


def test_a_small_space_is_exhausted_though_most_of_it_fails():
    axes = {"a": (1, 2, 3), "b": (1, 2, 3)}
    explorer, asked = explore(Space(axes), lambda c: 1.0 if c == {"a": 3, "b": 3} else None, ())
    assert sorted(tuple(config.values()) for config in asked) == list(product(*axes.values()))
    assert explorer.ranking() == [{"a": 3, "b": 3}]


def test_a_search_has_stalled_once_its_seeds_are_out_and_8_results_gain_nothing():
    explorer, stalled = Explorer(Space(AXES), [FIRST], lambda _: True, 40), []
    for time_us in [10, *[9.95] * 8, 9, 9]:
        explorer.tell(explorer.ask(), time_us)
        stalled.append(explorer.has_stalled)
    assert stalled == [False] * 8 + [True, False, False]


def test_a_stalled_search_stops_only_if_its_trials_promise_less_than_they_cost():
    def lateness(axes, time_of):
        explorer = Explorer(Space(axes), [], lambda _: True, 40)
        explorer.tell(Config({name: values[0] for name, values in axes.items()}), 10.0)
        for _ in range(9):
            explorer.tell(config := explorer.ask(), time_of(config))
        assert explorer.has_stalled
        return [explorer.is_late(share) for share in (0.2, 0.3, 1.1)]

    draw = random.Random(0)
    assert lateness(AXES, lambda _: draw.choice((10.1, 16))) == [False, False, True]
    assert lateness({"a": range(1, 41)}, lambda c: 10 + c["a"] / 8) == [False, True, True]


OLD, NEW, BLAS = Config(a=1), Config(a=2), Config(backend="blas")


def test_finalists_hold_the_incumbent_and_every_backend():
    times = {OLD: 30.0, NEW: 10.0, Config(a=3): 10.2, Config(a=4): 20.0, BLAS: 15.0}
    assert set(finalists(times, [OLD, Config(a=9)])) == {OLD, NEW, Config(a=3), BLAS}


def test_a_rival_must_win_beyond_noise():
    steady = [10.0] * 7
    assert judge({OLD: steady, NEW: [9.5] * 7}, OLD).config == NEW
    assert judge({OLD: steady, NEW: [9.98] * 7}, OLD).config == OLD
    assert judge({OLD: steady, NEW: [9, 9, 9, 9, 11, 11, 11]}, OLD).config == OLD
    assert judge({NEW: [12.0] * 7}, OLD).config == NEW


def test_a_failed_config_does_not_hide_the_times_of_those_at_its_point():
    configs = [Config(tile=tile) for tile in range(4)]
    explorer = Explorer(Space({}, starts=configs), [], configs.__contains__, 8)
    for time_us in (2.0, 1.0, 3.0, None):
        explorer.tell(explorer.ask(), time_us)
    assert explorer.ask() is None and explorer.ranking()[0] == configs[1]
