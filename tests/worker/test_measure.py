"""The order of a race, and the number of input sets."""

from types import SimpleNamespace

import pytest
import torch

from tuner.worker import measure


def timers(calls, **times):
    def timer(name):
        return SimpleNamespace(microseconds=lambda _: calls.append(name) or times[name].pop(0))

    return {name: timer(name) for name in times}


def test_turns_alternate_and_each_keeps_its_median():
    calls = []
    assert measure.medians(timers(calls, a=[1, 9, 2], b=[5, 4, 6]), rounds=3) == {"a": 2, "b": 5}
    assert "".join(calls) == "abbaab"


def test_contention_ends_a_race_after_the_round():
    calls = []
    with pytest.raises(measure.Contended):
        measure.race(list(timers(calls, a=[1], b=[1]).values()), lambda: True)
    assert calls == ["a", "b"]


@pytest.mark.parametrize(
    ("hip", "l2", "touched", "count"),
    [
        (None, 50e6, 10e6, 20),
        (None, 100e6, 10e6, 30),
        ("6.4", 4e6, 10e6, 54),
        (None, 50e6, 1e9, 2),
        (None, 50e6, 0, 64),
    ],
)
def test_input_sets_overflow_the_last_level_cache(monkeypatch, hip, l2, touched, count):
    properties = SimpleNamespace(L2_cache_size=l2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert measure.cold_set_count(touched, "cuda") == count
    assert measure.cold_set_count(touched, "cpu") == 1
