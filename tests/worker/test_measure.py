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


class CachedCard:
    """A read takes 1 us from its last-level cache, which is LRU, and 3 us from memory."""

    def __init__(self, monkeypatch, hip):
        self.now, self.held = 0.0, {}
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: None)
        monkeypatch.setattr(torch.cuda, "Event", self.event)
        monkeypatch.setattr(torch, "zeros", self.zeros)
        monkeypatch.setattr(measure, "_cache_evictor", measure._cache_evictor.__wrapped__)
        monkeypatch.setattr(measure, "capture", lambda work, **_: (SimpleNamespace(replay=work), 0))

    def zeros(self, count, dtype, device):
        return SimpleNamespace(sum=lambda: self.read("other", count * dtype.itemsize))

    def read(self, name, size):
        self.now += 1 if self.held.pop(name, None) else 3
        self.held[name] = size
        while sum(self.held.values()) > 256 * 2**20:
            del self.held[next(iter(self.held))]

    def event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda: setattr(event, "at", self.now)
        event.elapsed_time = lambda end: (end.at - event.at) / 1e3
        return event


@pytest.mark.parametrize(
    ("hip", "size", "time_us"),
    [("7.0", 2**12, 3), ("7.0", 2**22, 3), ("7.0", 2**25, 3), (None, 2**12, 1)],
)
def test_no_shape_is_timed_from_the_infinity_cache(monkeypatch, hip, size, time_us):
    card = CachedCard(monkeypatch, hip)
    sets = range(measure.cold_set_count(size, "cuda"))
    timer = measure.GraphTimer(lambda name: card.read(name, size), sets)
    assert timer.microseconds(1e-3) == pytest.approx(time_us)
