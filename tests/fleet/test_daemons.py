"""Real daemons, each with a home of its own, on one PostgreSQL."""

from contextlib import ExitStack

import pytest
from support.installation import ROOT, Installation, until
from support.postgres import PASSWORD

from tuner.client.snapshot import Snapshot
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.db import Store
from tuner.db.publisher import Publisher

MISS_MANY = "import tuner\nfor n in range(1, 60): tuner.lookup('toy', m=4, n=n)"

LIBRARY = """
import torch, triton, triton.language as tl
import tuner

@tuner.autotune(configs=[triton.Config({"BLOCK": size}) for size in (32, 64)], key=["n"])
@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)

def run(n):
    double[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](torch.randn(n), torch.empty(n), n)
"""


@pytest.fixture
def url(server):
    return server.new_database()


@pytest.fixture
def node(url, tmp_path):
    with ExitStack() as stack:
        yield lambda name, **variables: stack.enter_context(
            Installation(tmp_path / name, TUNER_DATABASE_URL=url, **variables)
        )


@pytest.mark.slow
def test_three_daemons_tune_sixty_shapes_once_through_a_kill_and_a_restart(server, url, node):
    def count(rows):
        return server.sql(url, f"SELECT count(*) FROM {rows}")[0][0]

    def is_caught_in_a_job(daemon):
        daemon.suspend()
        its = f"jobs JOIN trials USING (id) WHERE lease LIKE '%:{daemon.pid}:%'"
        if count(its) and not count(f"{its} AND phase = 'audit'"):
            return True
        return daemon.resume()

    first, second, third = nodes = [node(name) for name in ("first", "second", "third")]
    for each in nodes:
        each.run("daemon start")
    first.python(MISS_MANY)
    until(lambda: count("winners") >= 3 and is_caught_in_a_job(third.daemon()))
    (victim := third.daemon()).kill()
    ((orphan,),) = server.sql(url, f"SELECT id FROM jobs WHERE lease LIKE '%:{victim.pid}:%'")
    until(lambda: second.miss("toy", m=4, n=_tuned_size(server, url)) == "tuned")
    served, daemons = _tuned_size(server, url), [first.daemon(), second.daemon()]
    assert count("winners") < 59

    server.stop()
    try:
        assert second.miss("toy", m=4, n=served) == "tuned"
        assert second.miss("toy", m=4, n=60) == "nearest"
        until(lambda: "refused" in Home(second.home).log.read_text())
        assert list(Home(second.home).spool.glob("*.json"))
        said = second.run("daemon status", status=1)
        assert "daemon running" in said.stdout and "device 0" in said.stdout
    finally:
        server.start()
    # The test need not sit out the dead daemon's lease.
    server.sql(url, f"UPDATE jobs SET lease_until = 0 WHERE lease LIKE '%:{victim.pid}:%'")

    for each in (second, first):
        each.run("wait --timeout 300")
    assert [first.daemon(), second.daemon()] == daemons
    assert server.sql(
        url, "SELECT state, round, attempts, count(*) FROM jobs GROUP BY 1, 2, 3"
    ) == [("done", 1, 0, 60)]
    assert server.sql(url, "SELECT revision FROM origin") == [(60,)], "a winner was stored twice"
    assert count("trials WHERE phase = 'search'") == 60 * 3, "a candidate was tried twice"
    assert count(f"winners WHERE id = '{orphan}'") == 1
    logs = [Home(each.home).log.read_text() for each in nodes]
    assert all(" us with " in log for log in logs[:2])
    for each in (first, second):
        every = "import tuner; print({tuner.lookup('toy', m=4, n=n).source for n in range(1, 61)})"
        assert each.python(every).stdout.strip() == "{'tuned'}"

    printed = [said.stdout, said.stderr, first.run("daemon status --json").stdout]
    files = [path for each in nodes for path in each.home.rglob("*") if path.is_file()]
    assert "sesame" in PASSWORD and not any("sesame" in text for text in printed)
    assert [path for path in files if b"sesame" in path.read_bytes()] == []


def _tuned_size(server, url):
    first = "SELECT (shape::json ->> 'n')::int FROM winners ORDER BY revision LIMIT 1"
    return server.sql(url, first)[0][0]


@pytest.mark.slow
def test_a_recording_stays_on_its_node_and_no_row_makes_a_node_import_code(
    server, url, node, tmp_path, monkeypatch
):
    (tmp_path / "library.py").write_text(LIBRARY)
    (tmp_path / "stranger.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()")
    paths = f"{tmp_path}:{ROOT}"
    recorder, other = node("recorder", PYTHONPATH=paths), node("other", PYTHONPATH=paths)
    recorder.run("daemon pause")
    for each, size in ((recorder, 128), (other, 64)):
        each.python(f"import library; library.run({size})")
    recorder.run("daemon start")
    (row,) = until(lambda: server.sql(url, "SELECT target, kernel, shape, source, build FROM jobs"))
    recorded = Key(*row)
    # With a target, a build and a source that the other node has, so that it is offered them.
    forged = [recorded._replace(kernel=name) for name in ("stranger", "stranger:kernel")]
    monkeypatch.setenv("TUNER_DATABASE_URL", url)
    with Store(Home(tmp_path / "elsewhere")) as store:
        store.queue.request(forged, anew=False)
        other.run("daemon start")
        other.run("wait --timeout 120")
        assert len(store.results.winners()) == 1
        left = store.queue.find([recorded, *forged]).values()
        assert {(job.state, job.attempts) for job in left} == {("queued", 0)}

        recorder.run("daemon resume")
        recorder.run("wait --timeout 120")
        other.run("wait --timeout 120")
        served = Snapshot(Publisher(store.feed, Home(other.home)).current())
        assert served.winner(recorded) == store.results.winner(recorded).config
    assert not (tmp_path / "imported").exists()
