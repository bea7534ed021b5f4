"""After an upgrade, old winners are checked again, and searches follow for the most used."""

import json
import tarfile
from dataclasses import replace

import pytest
from support.installation import ROOT, until

from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.space import Config, Override
from tuner.core.trial import Winner
from tuner.daemon.metrics import count_winners
from tuner.db import Store

pytestmark = pytest.mark.slow

FAST, STOCK = {"tile": "fast"}, {"tile": "stock"}


def plant(site, tile, *, n, uses=0, overrides=(), target="cpu", build="triton-3.0.0", **others):
    """A winner of an earlier kernel and Triton. With `n=None`, from before the kernel had `n`."""
    shape = json.dumps({"m": 64} | ({"n": n} if n else {}), separators=(",", ":"))
    key = Key(target, "stocked", shape, "earlier", build)._replace(**others)
    ranges = tuple(Override(first, last, Config(tile=its)) for first, last, its in overrides)
    with Store(Home(site.home)) as store:
        store.queue.report({key: uses}, {})
        with store.database.write() as connection:
            winner = Winner(key, Config(tile=tile), 1.0, 2.0, 0.0, "it won", None, ranges)
            store.results.put(connection, [(winner, ["m"])])
        store.publisher.publish()
    site.sql("UPDATE jobs SET state = 'done' WHERE source = 'earlier'")


def current(site):
    """By `n`: the config, the overrides, and whether it has only been rechecked."""
    rows = site.sql(
        "SELECT shape, config, overrides, reason FROM winners WHERE source != 'earlier'"
    )
    return {
        json.loads(shape)["n"]: (json.loads(config), json.loads(ranges or "[]"), "rechecked" in why)
        for shape, config, ranges, why in rows
    }


def test_old_winners_are_kept_only_where_they_are_right_and_hold_against_stock(site):
    plant(site, "fast", n=None, overrides=[(33, 40, "also_fast")])
    plant(site, "slow", n=2)
    plant(site, "top", n=3)
    plant(site, "wrong", n=4, build="triton-3.0.0")
    plant(site, "fast", n=4, build="triton-3.1.0")
    plant(site, "fast", n=5, overrides=[(40, 44, "slow")])
    plant(site, "wrong_below", n=6)
    plant(site, "fast", n=7, overrides=[(50, 50, "wrong")])
    plant(site, "crash", n=8)
    plant(site, "gone", n=9)
    plant(site, "fast", n=10, kernel="uninstalled")
    plant(site, "fast", n=11, target="gfx942:304")

    done = site.run("tune --outdated --no-search", status=1)
    assert current(site) == {
        1: (FAST, [[33, 40, {"tile": "also_fast"}]], True),
        2: (STOCK, [], True),
        3: ({"tile": "top"}, [[33, 63, STOCK]], True),
        4: (FAST, [], True),
        5: (FAST, [[34, 47, STOCK]], True),
    }
    for said in ("5 of 9 outdated shapes are current", "4 shapes need a search", "not installed"):
        assert said in done.stderr
    bans = {json.loads(config)["tile"] for (config,) in site.sql("SELECT config FROM bans")}
    assert bans == {"wrong_below", "wrong", "crash"}
    assert site.json("lookup stocked m=40 n=6")["config"] != {"tile": "wrong_below"}

    site.configure(outdated_searches=0)
    assert "all 4 outdated shapes are current again" in site.run("tune --outdated").stderr
    assert [current(site)[n] for n in (6, 7, 8, 9)] == [(FAST, [], False)] * 4


def test_searches_follow_once_for_the_most_used(site):
    site.configure(outdated_searches=2)
    for n, uses in enumerate((5, 900, 70), 1):
        plant(site, "stock", n=n, uses=uses)
    done = site.run("tune --outdated --json")
    rows = json.loads(done.stdout)
    assert [(row["shape"]["n"], row["source"]) for row in rows] == [(n, "tuned") for n in (2, 3, 1)]
    assert done.stderr.index("all 3 outdated shapes are current") < done.stderr.index("searching")
    assert current(site) == {1: (STOCK, [], True), 2: (FAST, [], False), 3: (FAST, [], False)}
    assert site.json("tune --outdated") == []
    assert sum(row["superseded"] for row in site.json("list")) == 3
    assert site.run("list").stdout.count("(superseded)") == 3


def test_a_revocation_outlasts_an_upgrade_until_it_is_undone(site):
    plant(site, "fast", n=1)
    with Store(Home(site.home)) as store:
        (first,) = store.results.winners()
        store.results.revoke(replace(first, key=first.key._replace(build="triton-3.1.0")))
        store.publisher.publish()
    assert site.json("lookup stocked m=64")["config"] == STOCK
    assert [row["config"] for row in site.json("tune --outdated")] == [STOCK]
    assert "lifted the ban on tile=fast" in site.run("revoke stocked m=64 --undo").stdout
    assert [row["config"] for row in site.json("tune stocked m=64 --force")] == [FAST]


def test_an_outdated_winner_can_be_revoked(site):
    plant(site, "fast", n=1, overrides=[(33, 40, "also_fast")])
    for tile in ("also_fast", "fast"):
        assert f"revoked tile={tile} " in site.run("revoke stocked m=40").stdout
    assert site.json("lookup stocked m=40")["config"] == STOCK
    assert "has no winner" in site.refusal("revoke stocked m=40", status=1)


def test_a_search_races_the_configs_of_a_split_bucket_where_they_serve(site):
    site.configure(trials=1)
    plant(site, "stock", n=1, overrides=[(35, 44, "low")])
    for _ in ("after an outdated winner", "after a current one"):
        (winner,) = site.json("tune stocked m=64 --force")
        (override,) = winner["overrides"]
        assert override["config"] == {"tile": "low"}
        assert override["first"] <= 35 and override["last"] == 44


def test_a_spent_budget_loses_nothing(site):
    plant(site, "fast", n=1)
    assert "the budget ran out" in site.run("tune --outdated --budget 0.01", status=1).stderr
    assert [row["config"] for row in site.json("tune --outdated --no-search")] == [FAST]


def test_only_the_winner_and_stock_are_compiled_and_into_the_users_cache(gpu_site, tmp_path):
    for n in range(1, 13):
        plant(gpu_site, "fast", n=n, target="gfx942:304")
    assert len(gpu_site.json("tune --outdated --no-search --target gfx942")) == 12
    assert sorted(path.name for path in tmp_path.rglob("tile-*")) == ["tile-fast", "tile-stock"]
    assert (tmp_path / "triton" / "tile-fast").exists()


def test_neither_a_recheck_nor_a_search_passes_a_config_that_fails_in_a_variant(gpu_site):
    for n in (101, 102):
        plant(gpu_site, "fast", n=n, target="gfx942:304")
    gpu_site.run("tune --outdated --target gfx942")
    assert current(gpu_site) == {101: (STOCK, [], False), 102: (STOCK, [], False)}
    failures = dict(gpu_site.sql("SELECT outcome, detail FROM trials WHERE outcome != 'ok'"))
    assert "flaw=wrong" in failures["wrong"] and "static assertion" in failures["unfit"]


def test_a_daemon_rechecks_a_miss_first_and_the_rest_when_idle(site):
    site.configure(outdated_searches=1)
    for n, uses in enumerate((0, 900, 70), 1):
        plant(site, "stock", n=n, uses=uses)
    assert site.miss("stocked", m=64, n=1) == "nearest"
    site.run("daemon start")
    expected = {1: (FAST, [], False), 2: (FAST, [], False), 3: (STOCK, [], True)}
    until(lambda: current(site) == expected)
    rounds = site.sql(
        "SELECT json_extract(shape, '$.n'), trials.round FROM trials JOIN jobs USING (id)"
        " GROUP BY 1, 2 ORDER BY min(number)"
    )
    assert rounds == [(1, 1), (1, 2), (2, 1), (3, 1), (2, 2)]


def test_the_first_releases_winners_are_current_again(site):
    with tarfile.open(ROOT / "tests" / "released" / "home.tar.gz") as archive:
        archive.extractall(site.home, filter="data")
    old = {row["kernel"]: row["config"] for row in site.json("list")}
    with Store(Home(site.home)) as store:
        assert count_winners(store) == (dict.fromkeys(old, 0), dict.fromkeys(old, 1), {})
        new = site.json("tune --outdated --no-search")
        assert {row["kernel"]: row["config"] for row in new if row["source"] == "tuned"} == old
        assert count_winners(store)[:2] == (dict.fromkeys(old, 1), dict.fromkeys(old, 0))
    assert site.miss("linear", m=4, n=32, k=32, dtype="fp32") == "tuned"


def test_queued_takes_the_misses_in_the_spool_but_no_idle_work(site):
    site.miss("toy", m=8, n=1)
    site.miss("toy", m=8, n=2, device="gfx942:304")
    plant(site, "fast", n=1)
    site.sql("UPDATE jobs SET state = 'queued', priority = -3")
    done = site.run("tune --queued --json")
    assert [row["shape"]["n"] for row in json.loads(done.stdout)] == [1]
    assert "stocked" not in done.stderr and not list(site.home.glob("spool/*.json"))


def test_options_that_do_not_go_together(site):
    assert "--outdated" in site.refusal("tune --queued --no-search")
    assert "--force" in site.refusal("tune --outdated --force")
    assert site.json("tune --outdated") == [] and not (site.home / "tuner.db").exists()
