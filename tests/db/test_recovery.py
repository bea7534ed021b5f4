"""A SQLite file that is lost comes back from the snapshots."""

import dataclasses
import json
import os
import shutil
import sqlite3
import tarfile
from contextlib import closing

import pytest
from db.rows import A, B, C, job_of, key, published, sql, tuned, winner
from sqlalchemy import event
from support.installation import ROOT

from tuner.client.snapshot import Snapshot, served_snapshot
from tuner.core import incidents
from tuner.core.home import Home
from tuner.core.snapshot import Place, newest_snapshot
from tuner.core.space import Override
from tuner.db import Store
from tuner.db.engine import Damaged, DatabaseError
from tuner.db.neighbours import StoredWinners
from tuner.exchange import importing, winners_file

SPLIT = dataclasses.replace(winner(key(2), B), stock_us=3.0, overrides=(Override(9, 12, C),))
STORED = {winner(key(1)), SPLIT}, {C: "revoked"}


@pytest.fixture
def home(tmp_path):
    with Store(home := Home(tmp_path / "home")) as store:
        tuned(store, key(1))
        store.results.revoke(winner(key(1), C))
        store.publisher.publish()
        with store.database.write() as connection:
            store.results.put(connection, [(SPLIT, ["m"])])
        store.publisher.publish()
    return home


def contents(store):
    return set(store.results.winners()), store.results.bans(key(1))


def spoil(file, table):
    with closing(sqlite3.connect(file)) as database:
        query = "SELECT rootpage FROM sqlite_master WHERE name = ?"
        (page,) = database.execute(query, (table,)).fetchone()
    with file.open("r+b") as opened:
        opened.seek((page - 1) * 4096)
        opened.write(b"\xff" * 4096)


@pytest.mark.parametrize(
    "harm", [os.unlink, lambda file: os.truncate(file, 5000), lambda file: file.write_text("junk")]
)
def test_any_command_rebuilds_it_and_says_so(home, harm, caplog):
    harm(home.database)
    with Store.existing(home) as store:
        assert contents(store) == STORED and store.publisher.is_current()
    (loss,) = incidents.take_losses(home)
    assert "2 winners and 1 bans" in loss and str(home.database) in caplog.text
    assert incidents.take_losses(home) == [] and len(incidents.recent(home)) == 1


def test_what_only_the_damaged_file_has_is_salvaged(home):
    with Store(home) as store:
        tuned(store, key(3))
        store.queue.report({key(4): 1}, {})
        with store.database.write() as connection:
            store.results.add_hints(connection, [(key(4), B, "a file")])
    spoil(home.database, "trials")
    with Store(home, verify=True) as store:
        assert published(store).winner(key(3)) == A and store.results.hints(key(4)) == [B]
        assert job_of(store, key(4)).state == "queued"


@pytest.mark.parametrize("junk", ["config = '{'", "reason = CAST(x'ff' AS TEXT)"])
def test_junk_in_a_sound_page_is_damage_too(home, junk):
    with Store(home) as store:
        sql(store, f"UPDATE winners SET {junk}")
    with Store(home, verify=True) as store:
        assert contents(store) == STORED


def test_an_older_snapshot_stands_in_for_a_damaged_one(home):
    spoil(damaged := newest_snapshot(home), "winners")
    home.database.unlink()
    with Store(home) as store:
        assert contents(store) == ({winner(key(1))}, STORED[1])
    assert f"{damaged} is damaged too" in incidents.take_losses(home)[0]


@pytest.mark.parametrize("since", ["nothing", "a rebuild", "a lifted ban"])
def test_a_database_that_has_lost_its_last_changes_gets_them_back(home, tmp_path, since):
    shutil.copy(home.database, tmp_path / "backup")
    if since == "a rebuild":
        home.database.unlink()
    with Store(home) as store:
        if since == "a lifted ban":
            store.results.lift_bans(key(1), only_revoked=True)
        store.results.revoke(SPLIT, 10)
        tuned(store, key(3))
        store.publisher.publish()
    shutil.copy(tmp_path / "backup", home.database)
    with Store(home) as store:
        assert set(store.results.winners()) == {winner(key(1)), winner(key(3))}
        assert store.results.bans(key(2)) == {C: "revoked"} and store.results.trials(key(1))


def test_a_lifted_ban_does_not_come_back(home):
    with Store(home) as store:
        store.results.lift_bans(key(1), only_revoked=True)
    with Store(home, verify=True) as store:
        assert published(store).bans(key(1)) == set()
    assert incidents.recent(home) == []


@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
def test_nothing_is_written_to_a_file_that_has_been_deleted(home, suffix):
    with Store(home) as store:
        (home.root / f"tuner.db{suffix}").unlink()
        with pytest.raises(Damaged, match="has been deleted"):
            tuned(store, key(3))
        store.repair()
        assert contents(store) == STORED


def test_winners_that_another_database_lacks_are_kept_aside(home, url, open_store):
    tuned(open_store("other"), key(7))
    assert published(open_store()).winner(key(1)) is None
    assert "lacks 2 of the winners" in incidents.take_losses(home)[0]
    assert Snapshot(served_snapshot(Home(home.root / "replaced"))).winner(key(2)) == B


def test_bans_and_newer_winners_that_another_database_lacks_are_reported(store):
    tuned(store, key())
    store.results.revoke(winner(key(), C))
    published(store)
    sql(store, "DELETE FROM bans")
    sql(store, "UPDATE winners SET tuned_at = 1")
    sql(store, "UPDATE origin SET database = 'restored'")
    published(store)
    (loss,) = incidents.take_losses(store.home)
    assert "of the bans" in loss and "older winners for 1 of the shapes" in loss


@pytest.mark.parametrize("parts", [("",), ("", "-wal"), ("", "-wal", "-shm")])
def test_a_read_only_store_reads_the_log_and_writes_nothing(home, tmp_path, parts):
    (copy := Home(tmp_path / "copy")).create()
    with Store(home) as store:
        tuned(store, key(3))
        for part in parts:
            shutil.copy(f"{home.database}{part}", copy.root)
    before = {path: path.read_bytes() for path in copy.root.iterdir()}
    with Store(copy, read_only=True) as store:
        assert len(store.results.winners()) == 2 + ("-wal" in parts)
        with pytest.raises(DatabaseError, match="readonly"):
            store.results.revoke(SPLIT)
    assert {path: path.read_bytes() for path in copy.root.iterdir()} == before


def test_a_read_only_store_is_rebuilt_in_a_copy(home):
    home.database.write_text("junk")
    assert contents(Store(home, read_only=True)) == STORED
    assert home.database.read_text() == "junk"


def test_a_snapshot_of_the_first_release_gives_back_all_that_it_serves(tmp_path):
    def served(path):
        with closing(sqlite3.connect(path)) as snapshot:
            columns = "id, target, shape, config, layer, batch, kind, size"
            queries = f"SELECT {columns} FROM winners", "SELECT id, config FROM bans"
            return [set(snapshot.execute(query)) for query in queries]

    home, released = Home(tmp_path / "home"), ROOT / "tests" / "released"
    with tarfile.open(released / "home.tar.gz") as archive:
        archive.extractall(home.root, filter="data")
    before, entries = (
        served(newest_snapshot(home)),
        json.loads((released / "export.json").read_text()),
    )
    home.database.unlink()
    with Store(home) as store:
        assert served(published(store).path) == before
        keys = {each.key.kernel: each.key for each in store.results.winners()}
        (tmp_path / "export.json").write_text(winners_file.dump(store.results.winners(), store))
    assert keys.keys() == {entry["kernel"] for entry in entries["winners"]}
    linear = next(entry for entry in entries["winners"] if entry["kernel"] == "linear")
    assert keys["linear"][3:] == (linear["source"], linear["build"])  # a server's record has them
    (content,) = importing.read_files([tmp_path / "export.json"])
    assert len(content.winners) == len(entries["winners"])


def test_neighbours_are_found_as_in_a_snapshot_and_by_index(store):
    for n in range(1, 30):
        tuned(store, key(n))
    place, snapshot, queries = Place.of(key(9), ["m"]), published(store), []
    with store.database.read() as connection:
        event.listen(connection, "before_cursor_execute", lambda *given: queries.append(given[2:4]))
        rows = (index := StoredWinners(connection)).rows_near(place)
        assert set(rows) == set(snapshot.rows_near(place)) and len(set(rows)) == 12
        assert list(map(tuple, index.winners_at(rows[0]))) == snapshot.winners_at(rows[0])
        for query, values in [] if store.database.is_shared else queries.copy():
            plan = connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {query}", values).all()
            assert "SCAN winners" not in str(plan) and "winners_by_layer" in str(plan)
