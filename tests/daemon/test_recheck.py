"""Which sizes of a bucket go to stock when an outdated winner loses to it."""

from hypothesis import given
from hypothesis import strategies as st

from tuner.core.space import Config, Override, config_at
from tuner.daemon.recheck import Verdict, yield_to_stock

OLD, OTHER, STOCK = (Config(tile=name) for name in ("old", "other", "stock"))
LOW, TOP = 33, 64
SIZES = st.integers(LOW, TOP - 1)


@given(st.dictionaries(SIZES, st.booleans()), st.booleans(), st.booleans(), SIZES, SIZES)
def test_a_size_keeps_its_config_only_between_races_that_it_won(inner, at_low, at_top, a, b):
    old, has_lost = (
        Verdict(OLD, (Override(*sorted((a, b)), OTHER),)),
        {**inner, LOW: at_low, TOP: at_top},
    )
    new = yield_to_stock(old, STOCK, has_lost)
    for size in range(LOW, TOP + 1):
        below, above = max(s for s in has_lost if s <= size), min(s for s in has_lost if s >= size)
        expected = STOCK if has_lost[below] or has_lost[above] else config_at(size, *old)
        assert config_at(size, *new) == expected
    assert all(LOW <= first <= last < TOP for first, last, _ in new.overrides)
