"""What the first release stored opens whole, and its winners are served. See README.md."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from support.installation import until

import tuner
from tuner.client.snapshot import Snapshot
from tuner.core import registry, server_records
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.miss import Miss
from tuner.core.snapshot import Place, newest_snapshot
from tuner.db import Store
from tuner.settings import Settings

HERE = Path(__file__).parent
WINNERS = json.loads((HERE / "export.json").read_text())["winners"]
TABLES = ("jobs", "winners", "trials", "bans")


def key_of(entry, **sizes):
    shape = json.dumps({**entry["shape"], **sizes}, separators=(",", ":"))
    return Key(entry["target"], entry["kernel"], shape, entry["source"], entry["build"])


LINEAR = next(entry for entry in WINNERS if entry["kernel"] == "linear")
REVOKED, PENDING, SPOOLED = key_of(LINEAR, n=48, k=64), key_of(LINEAR, n=64), key_of(LINEAR, n=80)


@pytest.fixture
def home(site):
    with tarfile.open(HERE / "home.tar.gz") as archive:
        archive.extractall(site.home, filter="data")
    for record in site.home.glob("servers/*"):
        record.touch()  # a daemon deletes those of servers that stopped a month ago
    return Home(site.home)


@pytest.fixture
def assert_served(site, monkeypatch):
    monkeypatch.setenv("TUNER_HOME", str(site.home))

    def check():
        monkeypatch.setattr("tuner.client.session._sessions", {})
        for entry in WINNERS:
            tunable = registry.find(entry["kernel"])
            shape, target = tunable.shape(entry["shape"]), tuner.Target.parse("cpu")
            its_site = tuner.client.current().site(tunable, shape, target)
            assert its_site.choice() == (entry["config"], "nearest")
            assert its_site.own_winner() == entry["config"]

    return check


def rows(home, columns=None):
    """Each table's rows, by column name. With `columns`, only those of an earlier reading."""
    with closing(sqlite3.connect(home.database)) as database:
        database.row_factory = sqlite3.Row
        tables = {name: database.execute(f"SELECT * FROM {name}").fetchall() for name in TABLES}
    return {
        name: [{c: row[c] for c in (columns[name][0] if columns else dict(row))} for row in table]
        for name, table in tables.items()
    }


def test_its_snapshot_is_read_whole_without_the_database(home, assert_served):
    home.database.unlink()
    snapshot = Snapshot(newest_snapshot(home))
    assert [snapshot.winner(key_of(each)) for each in WINNERS] == [w["config"] for w in WINNERS]
    assert snapshot.bans(REVOKED) == {tuner.Config(LINEAR["config"])}
    assert_served()
    near = tuner.lookup("linear", m=8, n=40, k=32, dtype="fp32", device="cpu")
    assert near == (LINEAR["config"], "nearest")


def test_its_database_opens_whole_and_is_published_again(home, assert_served):
    before, old_snapshot = rows(home), newest_snapshot(home)
    with Store(home) as store:
        assert {each.key for each in store.results.winners()} == set(map(key_of, WINNERS))
        assert store.results.bans(REVOKED) == {tuner.Config(LINEAR["config"]): "revoked"}
        assert all(store.results.trials(key_of(entry)) for entry in WINNERS)
        jobs = store.queue.find([REVOKED, PENDING])
        assert [job.state for job in jobs.values()] == ["queued"] * 2
        store.publisher.publish()
    assert rows(home, before) == before
    assert newest_snapshot(home) != old_snapshot
    assert Snapshot(newest_snapshot(home)).bans(REVOKED) == {tuner.Config(LINEAR["config"])}
    assert_served()


def test_its_winners_are_indexed_as_ours_are(home):
    stored = {row["kernel"]: row for row in rows(home)["winners"]}
    for entry in WINNERS:
        its_place = tuple(stored[entry["kernel"]][name] for name in Place._fields)
        assert Place.of(key_of(entry), entry["bucketed"]) == its_place


def test_its_other_files_are_read(home):
    (spooled,), (pending,) = home.spool.glob("*.json"), home.root.glob("pending/*/*.json")
    assert Miss.decode(spooled.read_bytes()) == Miss(SPOOLED, 1)
    assert Miss.decode(pending.read_bytes()) == Miss(PENDING, 3, None, "/nonexistent/triton-cache")
    configs = {key: {tuner.Config(LINEAR["config"])} for key in (key_of(LINEAR), PENDING)}
    assert server_records.servers_in(home) == [("released-server", False, 1, configs, [])]
    assert Settings.load(home).trials == 3


@pytest.mark.slow
def test_a_daemon_takes_the_home_over(site, home, assert_served):
    before = rows(home)
    site.run("daemon pause")  # or it would make the winners current
    site.run("daemon start")
    until(lambda: not list(home.spool.glob("*.json")))
    assert_served()
    assert "released-server" in site.run("daemon status --json").stdout
    listed = {(each["kernel"], each["source"]) for each in site.json("list")}
    assert listed == {(entry["kernel"], "nearest") for entry in WINNERS}
    site.run("daemon stop")
    after = rows(home, before)
    for table in ("winners", "trials", "bans"):
        assert all(row in after[table] for row in before[table])
    assert {REVOKED.shape, PENDING.shape, SPOOLED.shape} <= {job["shape"] for job in after["jobs"]}


@pytest.mark.slow
def test_its_export_is_imported_whole(site, tmp_path, assert_served):
    site.run("import", HERE / "export.json")
    assert_served()
    site.run("export", tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text())["winners"] == WINNERS
