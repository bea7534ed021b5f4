"""Winners are compiled into the cache of each application that missed them."""

import json
import sqlite3
from contextlib import closing

import pytest
from support.installation import finish

from tuner.core.home import Home
from tuner.core.key import digest
from tuner.core.miss import Miss
from tuner.db import Store

pytestmark = pytest.mark.slow


def test_tune_compiles_a_winner_for_the_user_while_later_shapes_are_tuned(gpu_site, tmp_path):
    gpu_site.configure(wait_for_idle=False, compile_workers=2)  # so one job runs at a time
    (tmp_path / "triton").mkdir()
    for n in (302, 303, 304):  # the last is not tuned until a binary is there
        gpu_site.miss("fragile", n=n)
    gpu_site.run("tune --queued")
    (binary,) = (tmp_path / "triton").iterdir()
    assert {f"step-{each['config']['step']}" for each in gpu_site.json("list")} == {binary.name}
    with closing(sqlite3.connect(gpu_site.home / "tuner.db")) as database:
        (last,) = database.execute("SELECT max(tuned_at) FROM winners").fetchone()
    assert binary.stat().st_mtime < last


def test_a_plugin_whose_likely_calls_raises_is_tuned_and_compiled_all_the_same(gpu_site, tmp_path):
    (tmp_path / "triton").mkdir()
    said = gpu_site.run("tune fragile n=301").stderr
    assert "compiled for no likely call: LookupError: no forecast" in said
    (winner,), (binary,) = gpu_site.json("list"), (tmp_path / "triton").iterdir()
    assert binary.name == f"step-{winner['config']['step']}"


def test_reports_that_an_earlier_daemon_left_pending_are_served(gpu_site, tmp_path):
    gpu_site.miss("fragile", n=8)
    (spooled,) = (gpu_site.home / "spool").iterdir()
    caches = [tmp_path / name for name in ("left", "spooled", "a file")]
    caches[0].mkdir(), caches[1].mkdir(), caches[2].touch()
    left, fresh, unwritable = ({**json.loads(spooled.read_text()), "cache": str(c)} for c in caches)
    key = Miss.decode(spooled.read_bytes()).key
    with Store(Home(gpu_site.home)) as store:
        store.queue.report({key: 1}, {})
    (folder := gpu_site.home / "pending" / digest(*key)).mkdir(parents=True)
    (folder / "left.json").write_text(json.dumps(left))
    (folder / "unwritable.json").write_text(json.dumps(unwritable))
    spooled.write_text(json.dumps(fresh))

    no_backoff = {"tuner.daemon.precompile._RETRY_SECONDS": 0}
    daemon = gpu_site.spawn_patched("daemon start --foreground", no_backoff)
    assert "daemon started" in daemon.stdout.readline()
    gpu_site.run("wait --timeout 200")
    daemon.terminate()
    finish(daemon)
    binary = f"step-{gpu_site.json('list')[0]['config']['step']}"
    assert [[path.name for path in cache.iterdir()] for cache in caches[:2]] == [[binary]] * 2
    assert not list(gpu_site.home.glob("pending/*/*"))
    assert "did not compile for an application" in (gpu_site.home / "logs/daemon.log").read_text()
