"""The selector's policy, with loading that the test controls."""

import pytest

from tuner import Config, Target, TunerError, client
from tuner.client.selector import Selector
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.space import Override
from tuner.core.trial import Winner
from tuner.db import Store
from tuner.integrations.engines.lifecycle import describe_configs
from tuner.kernels.gemm.space import BLAS
from tuner.kernels.gemm.tunable import TUNABLE
from tuner.kernels.runtime.plan import Unfit

TARGET = Target.parse("gfx942:304")
SHAPE = TUNABLE.shape({"m": 64, "n": 512, "k": 512, "dtype": "bf16"})
KEY, DEFAULT = Key.of(TUNABLE, SHAPE, TARGET), Config(TUNABLE.default(SHAPE, TARGET))
WINNER, OTHER = DEFAULT.but(split_k=2), DEFAULT.but(split_k=3)


class Caller(Selector):
    def __init__(self, size=64, *, capturing=False, broken=()):
        super().__init__(TUNABLE, KEY, TARGET, size)
        self.capturing, self.broken, self.compiled, self.awaited = capturing, broken, set(), None
        self.review()

    def load(self, config):
        if config in self.broken:
            raise RuntimeError("it does not fit")

    def is_ready(self, config):
        return config == BLAS or config in self.compiled

    def may_switch(self):
        return not self.capturing

    def may_load(self, config):
        return config != BLAS or not self.capturing

    def report(self, site, uses, awaited):
        self.awaited = awaited


@pytest.fixture
def publish(site, monkeypatch):
    monkeypatch.setenv("TUNER_HOME", str(site.home))

    def publish(*overrides):
        winner = Winner(KEY, WINNER, 1, 1, 0, "", None, overrides)
        with Store(Home(site.home)) as store:
            with store.database.write() as connection:
                store.results.put(connection, [(winner, ["m"])])
            store.publisher.publish()
        client.current()._next_poll = 0.0

    return publish


def test_it_switches_only_to_a_compiled_winner_and_never_in_a_capture(publish):
    caller = Caller()
    publish()
    caller.review()
    assert (caller.config, caller.awaited) == (BLAS, WINNER)
    assert Caller(50).config == BLAS  # nor does a new size compile it
    caller.compiled, caller.capturing = {WINNER}, True
    caller.review()
    assert caller.config == BLAS
    caller.capturing = False
    caller.review()
    assert caller.config == WINNER


def test_a_new_size_compiles_no_part_of_a_split_winner_that_has_come_since(publish):
    first = Caller()
    publish(Override(33, 39, BLAS), Override(40, 44, OTHER))
    assert [(c.config, c.awaited) for c in map(Caller, (50, 40))] == [(BLAS, WINNER), (BLAS, OTHER)]
    first.compiled = {WINNER}
    first.review()
    assert [Caller(size).config for size in (41, 33)] == [WINNER, BLAS]


def test_each_size_of_a_split_bucket_starts_on_its_own_config(publish):
    publish(Override(33, 40, OTHER))
    assert [Caller(size).config for size in (64, 40, 41)] == [WINNER, OTHER, WINNER]


def test_an_engines_log_counts_each_part_of_a_split_bucket_as_stored(publish):
    publish(Override(33, 40, OTHER))
    assert Caller(40).config == OTHER
    assert "linear: 1 shapes on stored configs, 0 without" in describe_configs()


def test_stock_is_passed_over_in_a_capture_and_taken_up_after_it(publish):
    caller = Caller(capturing=True)
    assert caller.config == DEFAULT
    caller.capturing = False
    caller.review()
    assert caller.config == BLAS


def test_a_config_that_does_not_load_gives_way_to_the_next(publish):
    publish()
    assert Caller(broken=[WINNER]).config == DEFAULT
    with pytest.raises(TunerError, match="it does not fit"):
        Caller(broken=[WINNER, DEFAULT, *TUNABLE.fallbacks(SHAPE, TARGET)])


def test_a_call_whose_layout_needs_a_fallback_does_not_pass_it_on_to_its_bucket(publish):
    class Unaligned(Caller):
        def load(self, config):
            if config == WINNER:
                raise Unfit("its rows are not aligned")

    publish()
    assert [kind(size).config for kind, size in ((Caller, 60), (Unaligned, 61), (Caller, 62))] == [
        WINNER, DEFAULT, WINNER,
    ]  # fmt: skip
