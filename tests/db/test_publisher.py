"""Whatever a node has missed, its next snapshot says what the database says."""

import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from db.rows import A, B, C, key, published, sql, tuned, winner

from tuner.core.space import Config


def contents(store):
    with closing(sqlite3.connect(published(store).path)) as snapshot:
        tables = ("winners", "bans")
        return [set(snapshot.execute(f"SELECT id, config FROM {table}")) for table in tables]


def stored(store):
    return [set(sql(store, f"SELECT id, config FROM {table}")) for table in ("winners", "bans")]


def test_a_winner_reaches_every_node(store, open_store):
    other = open_store("other")
    assert published(other).winner(key()) is None
    tuned(store, key(), B)
    assert not other.publisher.is_current()
    assert published(other).winner(key()) == B
    assert other.publisher.is_current() and store.publisher.current() is None


def test_snapshots_are_written_only_for_changes_and_few_are_kept(store):
    for n in range(6):
        tuned(store, key(n))
        newest = published(store).path
    store.publisher.publish(verify=True)
    assert published(store).path == newest
    assert len(list(store.home.snapshots.glob("*.sqlite"))) == 3


def test_a_replaced_winner_goes_even_if_its_successor_is_banned_before_the_next_snapshot(store):
    tuned(store, key(), A)
    assert published(store).winner(key()) == A
    tuned(store, key(), B)
    store.results.revoke(winner(key(), B))
    assert (published(store).winner(key()), published(store).bans(key())) == (None, {B})


def test_a_ban_spares_a_winner_with_another_config(store):
    tuned(store, key(), A)
    published(store)
    store.results.revoke(winner(key(), C))
    assert published(store).winner(key()) == A


def test_nodes_that_publish_at_different_times_all_catch_up(store, open_store):
    chance, nodes = random.Random(0), [open_store(f"node{n}") for n in range(3)]
    for _ in range(80):
        of, config = key(chance.randrange(4)), Config(step=chance.randrange(12))
        if chance.random() < 0.4:
            store.results.revoke(
                chance.choice([store.results.winner(of), None]) or winner(of, config)
            )
        elif config not in store.results.bans(of):
            tuned(store, of, config)
        if chance.random() < 0.5:
            assert contents(chance.choice(nodes)) == stored(store)


def test_no_winner_is_skipped_while_many_nodes_promote(store, open_store):
    def promote_some(first, node):
        for n in range(first, first + 12):
            tuned(node, key(n))

    with ThreadPoolExecutor(4) as threads:
        promoting = [threads.submit(promote_some, 12 * n, open_store()) for n in range(4)]
        while not all(future.done() for future in promoting):
            store.publisher.publish()
    assert [future.result() for future in promoting] == [None] * 4
    assert contents(store) == stored(store) and len(stored(store)[0]) == 48


def test_a_restored_or_replaced_database_is_published_anew(store):
    for change in ("revision = 0", "database = 'another', revision = revision + 5"):
        tuned(store, key())
        assert published(store).winner(key()) == A
        sql(store, "DELETE FROM winners")
        sql(store, f"UPDATE origin SET {change}")
        assert published(store).winner(key()) is None


def test_a_damaged_snapshot_is_written_anew(store):
    tuned(store, key())
    published(store).path.write_bytes(b"junk")
    assert published(store).winner(key()) == A
    with published(store).path.open("r+b") as file:
        file.seek(2 * 4096)  # past the schema and the origin
        file.write(b"\xff" * 4096)
    assert contents(store) == stored(store)
    path = published(store).path
    path.write_bytes(path.read_bytes().replace(A.text.encode(), B.text.encode()))
    assert published(store).winner(key()) == A
