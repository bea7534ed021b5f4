"""`store` and `open_store` run a test on SQLite and on PostgreSQL; `shared_url` on the latter."""

from contextlib import ExitStack

import pytest
from support import postgres

from tuner.core.home import Home
from tuner.db import Store


@pytest.fixture(scope="session")
def server():
    if not postgres.is_available():
        pytest.skip("TUNER_TEST_POSTGRES does not name PostgreSQL's bin folder")
    with postgres.Postgres() as running:
        yield running


@pytest.fixture
def shared_url(server, monkeypatch):
    monkeypatch.setenv("TUNER_DATABASE_URL", url := server.new_schema())
    return url


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path, monkeypatch):
    if request.param == "postgresql":
        return request.getfixturevalue("shared_url")
    monkeypatch.setenv("TUNER_DATABASE_URL", url := f"sqlite:///{tmp_path}/tuner.db")
    return url


@pytest.fixture
def open_store(tmp_path):
    """Opens the database that the environment names, from the home of that name."""
    with ExitStack() as stack:
        yield lambda home="home", **how: stack.enter_context(Store(Home(tmp_path / home), **how))


@pytest.fixture
def store(url, open_store):
    return open_store()
