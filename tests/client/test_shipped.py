"""Winners that ship with the package, in the format that `tuner export` writes."""

import json
import shutil
import time
from dataclasses import replace

import pytest
from support.installation import PLUGINS, ROOT, Installation

import tuner
from tuner.benchmark import suite
from tuner.client import lookup, shipped
from tuner.core import registry
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.space import Override
from tuner.core.trial import Winner
from tuner.db import Store
from tuner.exchange import winners_file

LINEAR, H100 = registry.find("linear"), "sm_90:132"


def fields(**changes):
    return {"m": 16, "n": 4096, "k": 4096, "dtype": "bf16", **changes}


def winner(mark, *, outdated=False, **changes):
    """Its config is told from the others by its `split_k`."""
    shape, target = LINEAR.shape(fields(**changes)), tuner.Target.parse(H100)
    key, config = Key.of(LINEAR, shape, target), LINEAR.default(shape, target).but(split_k=mark)
    if outdated:
        key = key._replace(source="older", build="triton-3.0.0")
    return Winner(key, config, 1.0, 2.0, 0.0, "")


def put(site, *winners):
    with Store(Home(site.home)) as store:
        with store.database.write() as connection:
            store.results.put(connection, [(each, ["m"]) for each in winners])
        store.publisher.publish()


@pytest.fixture
def ship(site, tmp_path, monkeypatch):
    monkeypatch.delenv("TUNER_SHIPPED")
    monkeypatch.setenv("TUNER_HOME", str(site.home))
    monkeypatch.setenv("TUNER_BACKENDS", "triton")  # or `linear` would borrow hardly anything
    monkeypatch.setattr(lookup, "_selectors", {})
    monkeypatch.setattr(shipped, "FOLDER", tmp_path)
    path = tmp_path / "sm_90-132.json"
    return lambda *winners, text=None: path.write_text(text or winners_file.dump(winners, None))


def ask(device=H100, **changes):
    config, source = tuner.lookup("linear", **fields(**changes), device=device)
    return source if source == "default" else (config.get("split_k"), source)


@pytest.mark.parametrize("outdated", [False, True])
def test_it_serves_its_shape_and_near_ones_and_the_miss_is_reported(site, ship, outdated):
    ship(winner(7, outdated=outdated), winner(5, m=64, outdated=outdated))
    assert ask() == (7, "nearest")
    assert len(list((site.home / "spool").iterdir())) == 1
    assert ask(m=8) == ask(n=5120) == (7, "nearest")
    assert ask(m=64) == ask(m=128) == (5, "nearest")
    assert ask(m=256) == ask(n=256) == ask(dtype="fp16") == ask("gfx942:304") == "default"


def test_the_nearest_goes_first_and_a_local_one_wins_a_tie(site, ship):
    ship(winner(7), winner(9, m=2), winner(11, m=128))
    put(site, winner(5, m=2, outdated=True), winner(3, m=128), winner(12, m=32, n=4000))
    assert ask(m=128) == (3, "tuned")
    assert ask(m=2) == (5, "nearest")
    assert ask() == (7, "nearest")
    assert ask(m=32) == (12, "nearest")


def test_it_obeys_the_shape(ship):
    tiled = winner(7)
    ship(replace(tiled, config=tiled.config.but(schedule="descriptors")))
    assert ask(k=4000) == (7, "nearest")
    assert ask(k=4001) == "default"


def test_a_revoked_config_does_not_come_back(site, ship):
    ship(winner(7))
    put(site, winner(7))
    site.run(f"revoke linear m=16 n=4096 k=4096 dtype=bf16 --target {H100}")
    assert ask() == "default"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("TUNER_SHIPPED", "1", (None, "nearest")),
        ("TUNER_SHIPPED", "0", "default"),
        ("TUNER_MODE", "off", "default"),
        ("TUNER_BACKENDS", "triton", "default"),
    ],
)
def test_switches(ship, monkeypatch, name, value, expected):
    ship(replace(winner(7), config=tuner.Config(backend="blas")))
    monkeypatch.delenv("TUNER_BACKENDS")
    monkeypatch.setenv(name, value)
    assert ask() == expected


def test_hoppers_attention_default_yields_only_to_the_shapes_own_winner(site, ship):
    attention, target = registry.find("attention"), tuner.Target.parse(H100)
    layer = {"seqs": 8, "q_len": 1, "heads": 32, "kv_heads": 8, "head_dim": 128, "dtype": "bf16"}

    def source(kv_len, kv_dtype):
        given = {**layer, "kv_len": kv_len, "kv_dtype": kv_dtype}
        return tuner.lookup("attention", **given, device=H100).source

    def won(kv_len, kv_dtype):
        shape = attention.shape({**layer, "kv_len": kv_len, "kv_dtype": kv_dtype})
        config = attention.default(shape, target).but(num_stages=2)
        return Winner(Key.of(attention, shape, target), config, 1.0, 2.0, 0.0, "")

    ship(won(2048, "bf16"))
    put(site, won(8192, "bf16"), won(8192, "fp8"))
    assert [source(n, "bf16") for n in (2048, 4096, 8192)] == ["nearest", "default", "tuned"]
    assert source(4096, "fp8") == "nearest"  # whose default is the portable kernel's


def test_a_shape_s_own_overrides_are_served_and_not_lent(site, ship):
    own = replace(winner(7, m=64), overrides=(Override(33, 40, winner(3).config),))
    ship(own)
    assert [ask(m=m)[0] for m in (32, 33, 40, 41, 64)] == [7, 3, 3, 7, 7]
    put(site, replace(own, key=winner(7, m=64, n=256, outdated=True).key))
    time.sleep(tuner.client.RECHECK_SECONDS)
    assert [ask(m=m, n=256)[0] for m in (32, 33, 41)] == [7, 3, 7]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-20],
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"config"', '"config": 3, "was"'),
    ],
)
def test_a_damaged_file_costs_one_warning(ship, caplog, damage):
    ship(text=damage(winners_file.dump([winner(7)], None)))
    assert ask() == ask(m=8) == "default"
    assert ["sm_90-132.json" in record.message for record in caplog.records] == [True]


@pytest.mark.slow
def test_the_search_starts_from_it(tmp_path, monkeypatch):
    """With one trial, only the incumbent is tried. Without the file, that is step 0."""
    for folder in ("tuner", "configs", "migrations"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    key = Key("cpu", "toy", '{"m":8,"n":4,"trouble":"none"}', "older", "triton-3.0.0")
    text = winners_file.dump([Winner(key, tuner.Config(step=1), 1.0, 2.0, 0.0, "")], None)
    (tmp_path / "configs/winners/cpu.json").write_text(text)
    monkeypatch.chdir(tmp_path)
    with Installation(tmp_path / "home", PYTHONPATH=str(PLUGINS), TUNER_SHIPPED="1") as site:
        site.configure(trials=1)
        (tuned,) = site.json("tune toy m=8 n=4")
    assert (tuned["config"], tuned["source"]) == ({"step": 1}, "tuned")


@pytest.mark.parametrize("path", sorted(shipped.FOLDER.glob("*.json")), ids=lambda path: path.name)
def test_every_winner_that_ships_is_served(ship, monkeypatch, path):
    monkeypatch.delenv("TUNER_BACKENDS")
    monkeypatch.setattr(shipped, "FOLDER", path.parent)
    for entry in json.loads(path.read_text())["winners"]:
        choice = tuner.lookup(entry["kernel"], **entry["shape"], device=entry["target"])
        assert choice == (entry["config"], "nearest"), entry["shape"]


def test_the_benchmarks_decodes_and_prefills_ship_for_hopper():
    winners = json.loads((shipped.FOLDER / "sm_90-132.json").read_text())["winners"]
    shapes = [(entry["kernel"], entry["shape"]) for entry in winners]
    keys = [case.key(tuner.Target.parse(H100)) for case in suite.shipped_suite()]
    assert [str(key) for key in keys if (key.kernel, key.bucket) not in shapes] == []


def test_only_its_own_shape_is_exempt_from_keep(ship):
    ship(winner(32))
    assert ask() == (32, "nearest")
    assert ask(n=4000) == "default"
