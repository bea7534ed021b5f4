"""A winner holds for its whole bucket, or the bucket is split."""

import json

import pytest
from support.installation import Installation

pytestmark = pytest.mark.slow


def served(site, *sizes, kernel="splittable"):
    code = f"""
        import json, tuner
        print(json.dumps([tuner.lookup("{kernel}", m=m) for m in {sizes}]))
    """
    return [(c["tile"], source) for c, source in json.loads(site.python(code).stdout)]


def test_a_config_that_wins_only_at_the_top_does_not_replace_the_default(site):
    (winner,) = site.json("tune stepped m=64")
    assert winner["config"] == {"tile": "even"}
    shown = site.json("show stepped m=64")
    assert [sample["at"] for sample in shown["samples"]] == ["m=33", "m=48", "m=64"]
    assert "across the bucket" in shown["reason"]


def test_a_config_that_is_wrong_once_within_the_bucket_is_banned(site):
    site.run("tune slipping m=64")
    shown = site.json("show slipping m=64")
    assert [ban["config"] for ban in shown["banned"]] == [{"tile": "top"}]
    assert site.sql("SELECT round FROM jobs") == [(1,)]


def test_a_reported_size_gets_a_config_that_is_slow_at_the_top(site):
    assert served(site, 40, kernel="modelled") == [("even", "default")]
    site.run("tune --queued")
    assert served(site, 40, 64, kernel="modelled") == [("low", "tuned"), ("top", "tuned")]


def test_a_reported_sizes_best_is_raced_there_though_it_fell_behind_at_the_top(site):
    served(site, 40, kernel="throttled")
    site.run("tune --queued")
    assert served(site, 40, 64, kernel="throttled") == [("low", "tuned"), ("top", "tuned")]


def test_so_is_the_low_ends_best_though_no_size_was_reported(site):
    site.run("tune throttled m=64")
    raced = site.sql("SELECT config FROM trials WHERE phase = 'sample' AND detail = 'm=33'")
    assert {json.loads(config)["tile"] for (config,) in raced} == {"even", "top", "low"}


def test_a_bucket_is_split_at_a_reported_size_and_stays_so_in_an_export(site, tmp_path):
    assert served(site, 52) == [("even", "default")]
    site.run("daemon start")
    site.run("wait")
    expected = [(tile, "tuned") for tile in ("even", "even", "top", "top")]
    assert served(site, 33, 51, 52, 64) == expected
    assert "from 33 to 51: tile=even" in site.run("show splittable m=40").stdout
    site.run("daemon stop")

    site.run("export", tmp_path / "winners.json")
    with Installation(tmp_path / "other") as other:
        other.run("import", tmp_path / "winners.json")
        assert served(other, 33, 51, 52, 64) == expected

    assert "revoked tile=even" in site.run("revoke splittable m=40").stdout
    assert site.json("list") == []
