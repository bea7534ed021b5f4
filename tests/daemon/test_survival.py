"""What goes wrong with a candidate, a process or a file costs no more than that."""

import json
import os
import random
import shutil
import socket
import time
from contextlib import suppress

import psutil
import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from support.installation import Installation, finish, is_alive, until

from tuner import BadInput
from tuner.core.key import Key, digest
from tuner.core.miss import Miss
from tuner.daemon.cleanup import trim_cache

OUTCOMES = {
    "crash": "crashed",
    "hang": "hung",
    "raise": "unfit",
    "memory": "out of memory",
    "small_wrong": "wrong",
    "killed": "out of memory",
}


@pytest.mark.slow
def test_a_bad_candidate_costs_itself_alone_and_a_bad_job_backs_off(site):
    site.configure(trial_seconds=3)
    troubles = ["always_wrong", "no_inputs", "slow", *OUTCOMES]
    site.python(f"import tuner\nfor t in {troubles}: tuner.lookup('toy', m=8, n=1, trouble=t)")
    site.run("daemon start")
    assert "2 failed" in site.refusal("wait --timeout 300", status=1)
    for trouble, outcome in OUTCOMES.items():
        shown = site.json(f"show toy m=8 n=1 trouble={trouble}")
        assert shown["winner"]["config"] == {"step": 1}
        assert [t["outcome"] for t in shown["trials"] if t["outcome"] != "ok"] == [outcome]
    assert (
        r"[bold]no such[/bold] \x1b[31mlaunch" in site.run("show toy m=8 n=1 trouble=raise").stdout
    )

    assert site.json("show toy m=8 n=1 trouble=slow")["banned"] == []
    assert site.run("wait").stderr.count("not tuned") == 2

    status = site.json("daemon status")
    wrong = {key["job"].split("=")[-1]: len(key["configs"]) for key in status["wrong"]}
    assert wrong == {"always_wrong": 3, "small_wrong": 1}
    assert {key["judged_by"] for key in status["wrong"]} == {"reference"}
    failures = status["failures"]
    assert [(job["state"], job["attempts"]) for job in failures] == [("failed", 3)] * 2
    assert "these inputs cannot be made" in site.run("daemon status").stdout

    site.run("daemon stop")
    site.run("tune toy m=8 n=1 trouble=crash --force")
    assert site.sql("SELECT count(*) FROM trials WHERE outcome = 'crashed'") == [(1,)]


STREAM = """
import itertools, select, sys, tuner
for n in itertools.count(1):
    tuner.lookup("toy", m=1, n=n)
    if select.select([sys.stdin], [], [], 2.0)[0]:
        print(n)
        break
"""


@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing(site):
    """Moments are drawn by what is happening, so that slow start-ups do not take all of them."""
    draw, seen, trials = random.Random(0), set(), set()
    stream, daemon = site.spawn("-c", STREAM), None
    for chance in [draw.random() for _ in range(int(os.environ.get("TUNER_TEST_KILLS", 40)))]:
        if daemon is None:
            daemon = site.spawn("-m", "tuner", "daemon", "start", "--foreground")
        if chance < 0.85:  # else while it starts
            until(lambda: (site.home / "daemon.json").exists() and site.report().get("devices"))
        if chance < 0.6:
            until(lambda d=daemon: psutil.Process(d.pid).children())
        if chance < 0.12:
            count = site.sql("SELECT count(*) FROM trials")
            until(lambda count=count: site.sql("SELECT count(*) FROM trials") > count)
        time.sleep(0.25 * draw.random() ** 2)
        if chance < 0.12:
            trials.update(site.sql("SELECT number, config FROM trials"))
        workers = psutil.Process(daemon.pid).children()
        seen.update(workers)
        if workers and draw.random() < 0.7:
            with suppress(psutil.NoSuchProcess):
                workers[0].kill()
                until(lambda worker=workers[0]: not is_alive(worker))
        else:
            daemon.kill()
            daemon = finish(daemon, None) and None
            (site.home / "daemon.json").unlink(missing_ok=True)
    reported = int(finish(stream).stdout)
    if daemon is not None:
        daemon.kill()
        finish(daemon, None)
    until(lambda: not any(map(is_alive, seen)))

    site.run("daemon start")
    site.run("wait --timeout 400")
    assert sorted(row["shape"]["n"] for row in site.json("list")) == list(range(1, reported + 1))
    assert trials and trials <= set(site.sql("SELECT number, config FROM trials"))
    assert site.sql("PRAGMA integrity_check") == [("ok",)]
    assert site.sql("SELECT count(*) FROM bans") == [(0,)]


@pytest.mark.slow
def test_32_processes_start_together_on_a_new_home(site):
    code = """
import sys, tuner
from tuner.core.home import Home
from tuner.db import Store
print(flush=True), sys.stdin.readline()
tuner.lookup("toy", m=1, n=int(sys.argv[1]))
Store(Home.from_environment()).publisher.publish()
"""
    processes = [site.spawn("-c", code, number) for number in range(32)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [finish(process).stderr for process in processes] == [""] * 32
    assert site.json("daemon status")["spooled"] == 32


@pytest.mark.slow
def test_junk_in_the_spool_is_removed_and_a_later_format_left(site):
    site.miss("toy", m=1, n=1, device="gfx942:304")
    spool = site.home / "spool"
    report = json.loads(next(spool.iterdir()).read_text())
    (spool / "later.json").write_text(json.dumps({**report, "format": 2}))
    (spool / "binary.json").write_bytes(bytes(range(256)))
    (spool / "huge.json").write_bytes(b"[" * 10**6)
    (spool / "folder.json").mkdir()
    (spool / "link.json").symlink_to(site.home / "tuner.db")
    os.mkfifo(spool / "pipe.json")
    for name, part in (("kernel", "os.system"), ("shape", "[1]"), ("shape", '{"m":3,"n":1}')):
        key = {**report["key"], "target": "cpu", name: part}
        (spool / f"{len(part)}.json").write_text(json.dumps({**report, "key": key}))
    site.run("daemon start")
    until(lambda: [path.name for path in spool.iterdir()] == ["later.json"])
    site.run("wait --timeout 60")
    assert len(site.json("daemon status")["unservable"]) == 4


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)


@given(
    st.sampled_from(["format", "key", "uses", "call", "cache"]), json_values, st.integers(0, 400)
)
def test_a_spoiled_report_is_refused_or_read_whole(field, value, cut):
    sound = Miss(Key("cpu", "toy", "{}", "abc", "triton-3.6.0"), 3, {"a": 1}, "/cache")
    assert Miss.decode(sound.encode().encode()) == sound
    content = json.dumps({**json.loads(sound.encode()), field: value}).encode()[:cut]
    with suppress(BadInput):
        miss = Miss.decode(content)
        assert (miss.key, type(miss.uses)) == (sound.key, int)
        assert isinstance(miss.call, dict | None) and isinstance(miss.cache, str | None)


@pytest.mark.slow
def test_a_damaged_snapshot_is_written_anew_and_a_damaged_database_rebuilt(site):
    site.run("tune toy m=1 n=1")
    for snapshot in site.home.glob("snapshots/*.sqlite"):
        snapshot.write_bytes(b"junk")
    site.run("daemon start")
    site.run("wait --timeout 60")
    assert site.miss("toy", m=1, n=1) == "tuned"
    site.run("daemon stop")

    for log in site.home.glob("tuner.db-*"):
        log.unlink()
    (site.home / "tuner.db").write_bytes(b"junk" * 4096)
    assert "tuner.db is damaged" in site.run("daemon start").stderr
    assert b"junk" * 4096 in [path.read_bytes() for path in site.home.glob("tuner.db.damaged-*")]
    assert len(site.json("list")) == 1


@pytest.mark.slow
def test_a_suspended_process_that_holds_the_device_shows_in_status(site):
    site.configure(kept_trials=2)
    site.run("tune toy m=1 n=1")
    assert site.sql("SELECT count(*) FROM trials") == [(2,)]
    site.miss("toy", m=1, n=2)
    with FileLock(site.home / "locks" / f"device-{digest('cpu')}"):
        impatient = {"tuner.daemon.timing._LOCK_SECONDS": 0.1}
        daemon = site.spawn_patched("daemon start --foreground", impatient)
        until(lambda: site.sql("SELECT 1 FROM jobs WHERE reason LIKE 'another tuner process%'"))
    site.run("wait --timeout 100")
    daemon.terminate()
    finish(daemon)


@pytest.mark.slow
def test_the_daemon_ends_when_its_home_is_deleted(site):
    site.run("daemon start")
    daemon = site.daemon()
    shutil.rmtree(site.home, ignore_errors=True)
    until(lambda: not is_alive(daemon))


def test_a_home_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    assert "file" in Installation(tmp_path / "file" / "home").refusal("daemon start", status=1)


def test_the_oldest_binaries_leave_the_cache_first(tmp_path):
    for age in range(5):
        (tmp_path / str(age)).mkdir()
        (tmp_path / str(age) / "kernel.cubin").write_bytes(bytes(1000))
        os.utime(tmp_path / str(age), (0, 1000 - age))
    trim_cache(tmp_path, 2500)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


@pytest.mark.slow
def test_a_lease_of_another_pid_namespace_is_kept_while_renewed_and_no_longer(site):
    """Its holders have this host's name, and a process id that is unknown here or the daemon's."""
    site.run("daemon pause")
    site.python("import tuner\nfor n in (1, 2): tuner.lookup('toy', m=1, n=n)")
    site.run("daemon start")
    ids = until(lambda: len(rows := site.sql("SELECT id FROM jobs ORDER BY id")) == 2 and rows)
    pids, renewed_until = (2**22 + 1, site.daemon().pid), time.time() + 3600
    leases = [(f"{socket.gethostname()}:{pid}:0/{pid}", renewed_until) for pid in pids]
    for lease, (job,) in zip(leases, ids, strict=True):
        held = "UPDATE jobs SET state = 'running', lease = ?, lease_until = ? WHERE id = ?"
        site.sql(held, *lease, job)
    site.miss("toy", m=1, n=3)
    until(lambda: site.sql("SELECT 1 FROM jobs WHERE state = 'queued'"))
    site.sql("UPDATE jobs SET state = 'running', lease_until = 0 WHERE state = 'queued'")
    until(lambda: site.sql("SELECT 1 FROM jobs WHERE state = 'queued'"))  # leases were reviewed
    assert site.sql("SELECT lease, lease_until FROM jobs WHERE lease > '' ORDER BY id") == leases
