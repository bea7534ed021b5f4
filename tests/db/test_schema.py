"""Creating, refusing and setting aside databases."""

import subprocess
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from db.rows import key, sql, tuned
from sqlalchemy import inspect

from tuner.core.errors import TunerError
from tuner.core.home import Home
from tuner.db import Store, schema
from tuner.db.engine import Damaged, Database, DatabaseError, sqlite_url
from tuner.db.tables import metadata


def indexes(store):
    """As the database spells them: Alembic compares neither directions nor conditions."""
    if store.database.is_shared:
        query = "SELECT indexdef FROM pg_indexes WHERE schemaname = current_schema"
        return set(sql(store, query))
    return set(sql(store, "SELECT sql FROM sqlite_master WHERE type = 'index'"))


def test_the_migrations_make_what_tables_describes(store):
    migrated = indexes(store)
    with store.database.write() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        for name, table in metadata.tables.items():
            primary_key = inspect(connection).get_pk_constraint(name)["constrained_columns"]
            assert primary_key == table.primary_key.columns.keys()
        metadata.drop_all(connection)
        metadata.create_all(connection)
    assert indexes(store) == migrated


def test_nodes_that_start_at_once_create_it_once(url, open_store):
    code = (
        "import alembic.command; from tuner.core.home import Home; from tuner.db import Store;"
        "print(flush=True); input(); Store(Home.from_environment())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    nodes = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(3)]
    for node in nodes:
        node.stdout.readline()
    for node in nodes:
        node.stdin.write(b"\n")
        node.stdin.close()
    assert [node.wait() for node in nodes] == [0, 0, 0]
    assert len(sql(open_store(), "SELECT * FROM origin")) == 1


@pytest.mark.parametrize("revision", ["9999", "ae1027a6acf"])
def test_a_database_from_a_newer_release_is_refused_and_left_alone(store, open_store, revision):
    tuned(store, key())
    sql(store, f"UPDATE alembic_version SET version_num = '{revision}'")
    with pytest.raises(TunerError, match=f"schema '{revision}', from a newer release"):
        open_store(verify=True)
    assert sql(store, "SELECT * FROM alembic_version") == [(revision,)]
    assert store.results.winner(key())


def test_another_programs_table_is_named_and_nothing_is_created(store, open_store):
    for name in {*metadata.tables, "alembic_version"} - {"trials"}:
        sql(store, f"DROP TABLE {name}")
    with pytest.raises(DatabaseError, match=r"trials.* already exists"):
        open_store()
    with store.database.read() as connection:
        assert inspect(connection).get_table_names() == ["trials"]


def test_repair_leaves_a_sound_database_alone(store, open_store):
    tuned(store, key())
    assert open_store(verify=True).results.winner(key())


@pytest.mark.parametrize("offset", [0, 3 * 4096])
def test_a_damaged_file_is_set_aside_whole(tmp_path, open_store, offset):
    home = Home(tmp_path / "home")
    with Store(home) as store:
        tuned(store, key())
    with home.database.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 8 * 4096)
    damaged = home.database.read_bytes()
    with pytest.raises(Damaged, match="`tuner daemon start` rebuilds it"):
        schema.verify(Database(sqlite_url(home.database), read_only=True))
    tuned(open_store(verify=True), key(2))
    assert open_store().results.winner(key(2))
    (aside,) = home.root.glob("tuner.db.damaged-*[0-9]")
    assert aside.read_bytes() == damaged


def test_reading_creates_nothing(tmp_path):
    assert Store.existing(Home(tmp_path / "home")) is None
    assert list(tmp_path.iterdir()) == []
