"""URLs, passwords, and a server that goes away."""

import sys
import threading
import traceback

import pytest
from db.rows import key, sql, tuned
from support.postgres import PASSWORD, free_port

from tuner.core.errors import BadInput, TunerError
from tuner.db.engine import DatabaseError


def refusal(open_store, monkeypatch, url, kind):
    """All that a log could show of the error."""
    monkeypatch.setenv("TUNER_DATABASE_URL", url)
    with pytest.raises(kind) as raised:
        open_store()
    assert "\n" not in str(raised.value)
    return "".join(traceback.format_exception(raised.value, limit=0))


@pytest.mark.parametrize(
    "url",
    [
        "sesame",
        "mysql://tuner:sesame@127.0.0.1/tuner",
        "host=127.0.0.1 password=sesame",
        "postgresql://tuner:sesame",
        "postgresql://tuner:open@sesame@127.0.0.1/tuner",
        "postgresql://tuner:open@127.0.0.1/sesame@127.0.0.1/tuner",
        "postgresql://tuner:sesame\udcff@127.0.0.1/tuner",
        "sqlite://",
        "sqlite:///:memory:",
        "sqlite://folder/sesame.db",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(open_store, monkeypatch, url):
    told = refusal(open_store, monkeypatch, url, BadInput)
    assert "TUNER_DATABASE_URL must be" in told and "sesame" not in told


def test_no_error_shows_the_password(server, open_store, monkeypatch):
    here, closed = f"127.0.0.1:{server.port}", f"127.0.0.1:{free_port()}"
    causes = {
        f"postgresql://tuner:sesame@{here}/postgres": "authentication failed",
        f"postgres://tuner@{here}/postgres?password=sesame": "authentication failed",
        f"postgresql://tuner:sesame@{closed}/postgres": "refused",
        f"postgresql://tuner:sesame@{here}/postgres?sslmode=sesame": "sslmode",
        f"postgresql://tuner:sesame@{here}/postgres?colour=red": "colour",
        "postgresql://tuner:sesame@/postgres?host=127.0.0.1&port=x": "TUNER_DATABASE_URL",
        server.url("missing"): "does not exist",
    }
    for url, cause in causes.items():
        told = refusal(open_store, monkeypatch, url, TunerError)
        assert cause in told and "sesame" not in told


def test_the_name_hides_the_password(shared_url, open_store):
    assert "sesame" in PASSWORD and "sesame" in shared_url
    assert open_store().database.name.startswith("postgresql://tuner:***@127.0.0.1:")


def test_a_missing_driver_is_named(open_store, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    told = refusal(open_store, monkeypatch, "postgresql://127.0.0.1/tuner", TunerError)
    assert "triton-tuner[postgres]" in told


@pytest.mark.usefixtures("shared_url")
def test_a_store_outlives_a_restart_and_a_running_job_waits_for_it(server, open_store):
    store, attempts = open_store(), threading.Semaphore(0)
    tuned(store, key(1))

    def start_after_two_attempts():
        attempts.acquire()
        attempts.acquire()
        server.start()

    server.stop()
    (starter := threading.Thread(target=start_after_two_attempts)).start()
    try:
        with pytest.raises(DatabaseError, match="refused"):
            store.queue.counts()
        with store.database.waiting_out_outages(lambda: False), pytest.raises(DatabaseError):
            store.queue.counts()
        with store.database.waiting_out_outages(lambda: attempts.release() or True):
            tuned(store, key(2))
    finally:
        attempts.release(2)
        starter.join()
    assert len(store.results.winners()) == 2


@pytest.mark.usefixtures("shared_url")
def test_the_server_ends_a_transaction_whose_node_has_frozen(open_store):
    assert sql(open_store(), "SHOW idle_in_transaction_session_timeout") == [("30s",)]
