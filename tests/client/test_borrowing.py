"""Which stored winner a key without one of its own gets."""

import random
import sqlite3
from contextlib import closing

import pytest

from tuner import Config, Count, Size, Space, Target, Tunable
from tuner.client.session import Session
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.trial import Winner
from tuner.db import Store

CARD = Target.parse("gfx942:304")


class RowSum(Tunable):
    name, fields = "row_sum", (Count("m"), Size("width"))
    inputs = run = reference = cost = None

    def default(self, shape, target):
        return Config(block=4096)

    def problem(self, config, shape, target):
        return "it is forbidden" if "forbidden" in config else None

    def space(self, shape, target):
        starts = (Config(step=step) for step in (1, 2))
        return Space({"block": (64, 256)}, lambda config: config["block"] >= shape["width"], starts)


ROW_SUM = RowSum()


@pytest.fixture
def store(tmp_path):
    with Store(Home(tmp_path)) as opened:
        yield opened


def put(store, width, config, **parts):
    key = Key.of(ROW_SUM, {"m": 1, "width": width}, CARD)._replace(**parts)
    winner = Winner(key, Config(config), 1.0, 2.0, 0.0, "")
    with store.database.write() as connection:
        store.results.put(connection, [(winner, ["m"])])
    return winner


def site_of(store, width):
    store.publisher.publish()
    return Session(store.home, "live").site(ROW_SUM, {"m": 1, "width": width}, CARD)


@pytest.mark.parametrize(
    ("config", "is_lent"),
    [
        ({"block": 256}, True),
        ({"block": 300}, True),
        ({"block": 64}, False),
        ({"backend": "blas"}, True),
        ({"step": 2}, True),
        ({"step": 3}, False),
    ],
)
def test_a_neighbour_s_config_must_be_kept_by_this_shape(store, config, is_lent):
    put(store, 190, config)
    put(store, 1000, {"block": 1024})
    site = site_of(store, 200)
    assert site.choice() == (config if is_lent else {"block": 1024}, "nearest")
    assert site.own_winner() is None


@pytest.mark.parametrize(("parts", "source"), [({}, "tuned"), ({"source": "older"}, "nearest")])
def test_a_shape_s_own_winner_is_exempt(store, parts, source):
    put(store, 200, {"block": 64}, **parts)
    site = site_of(store, 200)
    assert site.choice() == ({"block": 64}, source)
    assert site.own_winner() == {"block": 64}


def test_another_card_s_winner_is_not_a_shape_s_own(store):
    put(store, 200, {"block": 64}, target="gfx942:80")
    site = site_of(store, 200)
    assert (site.choice().source, site.own_winner()) == ("default", None)


@pytest.mark.parametrize("seed", range(3))
def test_the_newest_of_many_outdated_winners_is_served(store, seed):
    for minor in random.Random(seed).sample(range(20), 20):
        put(store, 200, {"block": 300 + minor}, build=f"triton-2.{minor}.0")
    assert site_of(store, 200).own_winner() == {"block": 319}
    for width in (190, 200, 210):
        assert site_of(store, width).choice() == ({"block": 319}, "nearest")


def test_the_order_within_one_version_of_triton(store):
    build = "triton-2.0.0"
    put(store, 200, {"block": 302}, build=build, source="b")
    put(store, 200, {"block": 301}, build=build, source="a")
    assert site_of(store, 200).own_winner() == {"block": 301}, "the one that was stored last"
    put(store, 200, {"block": 300}, build=build)
    put(store, 200, {"block": 303}, build=build, source="c")
    assert site_of(store, 200).own_winner() == {"block": 300}, "the one of this kernel source"


def test_a_neighbour_lends_its_current_winner_before_a_later_triton_s(store):
    put(store, 200, {"block": 300})
    put(store, 200, {"block": 301}, build="triton-99.0.0")
    assert site_of(store, 190).choice().config == {"block": 300}


def test_an_own_winner_that_is_banned_or_forbidden_is_passed_over(store):
    put(store, 200, {"block": 301}, build="triton-2.1.0")
    put(store, 200, {"block": 302}, build="triton-2.2.0")
    put(store, 200, {"block": 303, "forbidden": True}, build="triton-2.3.0")
    store.results.revoke(put(store, 200, {"block": 302}))
    site = site_of(store, 200)
    assert site.own_winner() == site.choice().config == {"block": 301}


def test_the_first_release_reads_our_snapshots_and_does_not_build_on_them(store):
    put(store, 200, {"block": 300})
    store.publisher.publish()
    with closing(sqlite3.connect(store.publisher.current())) as snapshot:
        assert snapshot.execute("PRAGMA user_version").fetchone() == (1,)
        query = "SELECT config, id, target, shape, layer, batch, kind, size FROM winners"
        assert snapshot.execute(query).fetchone()[0] == '{"block":300}'
        with pytest.raises(sqlite3.OperationalError, match="no such table"):
            snapshot.execute("SELECT * FROM origin")


def test_starts_are_worked_out_only_when_they_are_needed():
    def starts():
        asked.append(True)
        yield Config(block=1)

    asked = []
    space = Space({}, lambda config: config["block"] > 1, starts())
    assert space.admits(Config(block=2)) and not asked
    assert space.admits(Config(block=1)) and list(space.starts) == space.starts[:] == [{"block": 1}]
