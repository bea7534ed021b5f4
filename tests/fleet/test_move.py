"""`tuner fleet move`, and the merge behind it."""

import sqlite3
from contextlib import closing

import pytest
from db.rows import CLAIMABLE, A, B, C, claimed, job_of, key, published, sql, trial, tuned, winner

from tuner.core.errors import BadInput
from tuner.core.home import Home
from tuner.core.trial import Outcome
from tuner.daemon.control import DaemonLock
from tuner.db import Store
from tuner.db.engine import DatabaseError
from tuner.db.merge import merge
from tuner.db.queue import State
from tuner.db.tables import metadata

RENUMBERED = {"number", "revision", "lease", "state"}


@pytest.fixture
def local(site):
    with Store(Home(site.home)) as store:
        yield store


@pytest.fixture
def url(server):
    return server.new_schema()


@pytest.fixture
def fleet(local, url, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_DATABASE_URL", url)
    with Store(Home(tmp_path / "other")) as store:
        yield store


def contents(store):
    """Every column of every table, so that one added later cannot be forgotten."""
    found = {}
    with store.database.read() as connection:
        for name in metadata.tables.keys() - {"origin"}:
            table = metadata.tables[name]
            kept = [column for column in table.columns if column.name not in RENUMBERED]
            query = table.select().with_only_columns(*kept)
            found[name] = sorted(map(tuple, connection.execute(query)), key=repr)
    return found


def imported(store, of, config):
    with store.database.write() as connection:
        store.results.put(connection, [(winner(of, config), ["m"])])


def fill(store):
    tuned(store, key(1), A)
    tuned(store, key(1), B)
    imported(store, key(2), C)
    running = claimed(store, key(3))
    for config, detail in ((A, "tab\t, \\N and\nnewline"), (C, "ünï"), (B, "")):
        store.results.record(running, trial(config, Outcome.WRONG, error=1e300, detail=detail))
    store.queue.report({key(4): 2**40, key(5): 1}, {key(5): "no such card"})
    store.results.record(claimed(store, key(6)), trial(A, Outcome.UNFIT))
    sql(store, f"DELETE FROM jobs WHERE id = '{job_of(store, key(6)).id}'")  # as pruning does
    with store.database.write() as connection:
        store.results.add_hints(connection, [(key(7), A, "vllm")])


def test_a_home_moves_whole_and_a_second_move_changes_nothing(site, local, fleet, url):
    fill(local)
    published(fleet)
    before = contents(local)
    assert all(before.values())
    tallies = site.json("fleet move", TUNER_DATABASE_URL=url)
    assert {row["table"]: (row["rows"], row["copied"]) for row in tallies} == {
        name: (len(rows), len(rows)) for name, rows in before.items()
    }
    assert contents(fleet) == before == contents(local)
    states = [job_of(fleet, key(n)).state for n in (1, 3, 4, 5)]
    assert states == [State.DONE, State.QUEUED, State.QUEUED, State.UNSERVABLE]
    assert fleet.results.trials(key(3)) == local.results.trials(key(3))
    assert (published(fleet).winner(key(1)), published(fleet).bans(key(3))) == (B, {A, B, C})
    assert local.publisher.current().read_bytes().count(fleet.feed.stamp()[0].encode()) == 1

    again = site.run("fleet move", site.home, TUNER_DATABASE_URL=url).stdout
    assert "the fleet keeps its own rows" in again and contents(fleet) == before
    tuned(fleet, key(8))  # the trials' numbers go on


def test_the_fleet_keeps_its_winners_and_gains_those_it_lacks(local, fleet):
    for n in (1, 2, 3):
        tuned(local, key(n), A)
    imported(local, key(4), A)
    tuned(fleet, key(1), B)
    fleet.results.record(failing := claimed(fleet, key(2)), trial(C, Outcome.UNFIT))
    fleet.queue.fail(failing, "no config works")
    running = claimed(fleet, key(3))
    fleet.queue.report({key(4): 1}, {})

    merge(local.database.file, fleet)

    assert [published(fleet).winner(key(n)) for n in (1, 2, 3, 4)] == [B, A, A, A]
    assert [fleet.results.trials(key(n))[0].config for n in (1, 2)] == [B, A]
    assert fleet.results.trials(key(2), 1) == [trial(C, Outcome.UNFIT)]
    assert fleet.results.promote(running, winner(key(3), C), ["m"])
    assert fleet.queue.counts()[State.DONE] == 4


def test_a_ban_from_either_side_holds_for_both(local, fleet):
    for n, (banning, serving) in enumerate([(local, fleet), (fleet, local), (local, fleet)]):
        tuned(serving, key(n), A)
        banning.results.revoke(winner(key(n), A))
    tuned(local, key(2), B)
    published(fleet)

    merge(local.database.file, fleet)

    assert [published(fleet).winner(key(n)) for n in range(3)] == [None, None, B]
    waiting = iter(lambda: fleet.queue.claim("host:1:0", CLAIMABLE), None)
    assert {job.key for job in waiting} == {key(0), key(1)}


def test_a_move_that_fails_leaves_nothing(local, fleet):
    fill(local)
    sql(fleet, "ALTER TABLE winners ADD CHECK (time_us < 0)")
    with pytest.raises(DatabaseError, match="check constraint"):
        merge(local.database.file, fleet)
    assert not any(contents(fleet).values())


def test_what_cannot_be_moved_is_named_and_left_alone(site, fleet, url, tmp_path):
    assert "set TUNER_DATABASE_URL" in site.refusal("fleet move")
    (tmp_path / "notes.txt").write_text("not a database at all, but long enough to look at" * 9)
    with closing(sqlite3.connect(tmp_path / "other.db")) as other:
        other.execute("CREATE TABLE recipes (name)")
    before = (tmp_path / "other.db").read_bytes()
    causes = {"none.db": "no database at", "notes.txt": "damaged", "other.db": "not a database of"}
    for name, cause in causes.items():
        with pytest.raises(BadInput, match=cause):
            merge(tmp_path / name, fleet)
    assert (tmp_path / "other.db").read_bytes() == before
    DaemonLock(Home(tmp_path))  # as a daemon announces itself
    assert "daemon stop" in site.refusal("fleet move", tmp_path, status=1, TUNER_DATABASE_URL=url)
