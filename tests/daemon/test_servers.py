"""A server beside the daemon: it holds the GPU while it starts, and learns what a restart gains."""

import json
import os
import signal
import time

import psutil
import pytest
from filelock import FileLock
from support import kfd
from support.installation import Installation, finish, is_alive, until

from tuner.client.hold import Hold, admit_worker, is_held
from tuner.core import server_records
from tuner.core.home import Home
from tuner.core.key import digest
from tuner.daemon.admission import Admission
from tuner.devices import detect
from tuner.devices.kfd import cards
from tuner.settings import Settings

RANK = """
import os, sys, time, tuner
from tuner import client
from tuner.client.hold import Hold
from tuner.client.servers import announce
from tuner.core import registry

hold, toy = Hold(client.current().home), registry.find("toy")

def meet(config=None, **fields):
    site = client.current().site(toy, toy.shape({"m": 1, **fields}), tuner.Target.parse("cpu"))
    site.running = tuner.Config(config) if config else site.choice().config
    site.report(1)

def fork(action=lambda: None):
    if not (child := os.fork()):
        action()
        sys.stdin.read()
        os._exit(0)
    return child

for line in sys.stdin:
    print(repr(eval(line)), flush=True)
"""


class Rank:
    """A server's process, which evaluates what it is told."""

    def __init__(self, site):
        self.process = site.spawn("-c", RANK, TUNER_MODE="frozen")

    def __call__(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, self.process.stderr.read()
        return answer.strip()

    def stop(self):
        return finish(self.process)


def reason_of(site):
    return site.report()["devices"][0]["reason"] or ""


def jobs_of(site):
    return site.sql("SELECT state, attempts, round FROM jobs")


@pytest.mark.slow
def test_a_hold_ends_a_trial_at_no_cost_and_lasts_until_the_last_holder_goes(site):
    site.configure(trial_seconds=600)
    site.miss("toy", m=1, n=1, trouble="hang")
    site.run("daemon start")
    until(lambda: site.sql("SELECT 1 FROM trials"))
    (worker,) = site.workers()
    first, second = Rank(site), Rank(site)
    assert first("hold.acquire()") == "True"
    assert not psutil.pid_exists(worker.pid)
    assert second("hold.acquire()") == "True"
    until(lambda: "a server is starting" in reason_of(site) and jobs_of(site) == [("queued", 0, 1)])
    assert site.sql("SELECT DISTINCT outcome FROM trials") == [("ok",)]
    assert site.sql("SELECT * FROM bans") == []

    first("hold.release(), hold.release()")
    status = site.run("daemon status").stdout
    assert "held off the GPUs" in status and "waiting (a server is starting" in status
    assert not site.workers()
    second.process.kill()
    until(site.workers)
    first.stop()
    finish(second.process, None)


def test_a_forked_child_neither_keeps_nor_releases_a_hold(site):
    rank, home = Rank(site), Home(site.home)
    assert rank("hold.acquire()") == "True"
    child = psutil.Process(int(rank("fork(lambda: (hold.release(), time.sleep(600)))")))
    try:
        until(lambda: child.status() == psutil.STATUS_SLEEPING)
        assert is_held(home)
        rank.process.kill()
        rank.process.wait()
        assert is_alive(child) and not is_held(home)
        assert not list((site.home / "holds").iterdir())
    finally:
        child.kill()


def test_a_server_that_tunes_admits_its_own_workers_and_not_the_daemons(tmp_path):
    hold = Hold(home := Home(tmp_path))
    daemon, foreground = (Admission(detect()[0], home, Settings(), each) for each in (True, False))
    assert hold.acquire()
    hold.admit_foreground()
    assert "tuning its model" in daemon.problem() and not foreground.problem()
    os.close(admit_worker(home))
    assert hold.acquire() and foreground.problem()
    hold.release()
    assert not daemon.problem()


def test_a_worker_that_was_admitted_first_is_waited_for(tmp_path, caplog):
    hold = Hold(home := Home(tmp_path))
    admission = admit_worker(home)
    assert not hold.acquire(0.05)
    assert "still on the GPU" in caplog.text
    assert admit_worker(home) is None
    os.close(admission)
    assert hold.acquire(0)
    hold.release()
    os.close(admit_worker(home))


def test_a_broken_home_costs_one_warning(site):
    site.home.write_text("not a folder")
    rank = Rank(site)
    assert rank("hold.acquire(), hold.release(), announce('a'), meet(n=1)").startswith("(False")
    assert len(rank.stop().stderr.splitlines()) == 1


@pytest.mark.slow
def test_tune_waits_for_a_hold_and_says_why(site):
    hold = Hold(Home(site.home))
    assert hold.acquire()
    tune = site.spawn("-m", "tuner", "tune", "toy", "m=1", "n=1", "--json")
    assert any("waiting: a server is starting" in line for line in tune.stderr)
    assert jobs_of(site) == [("queued", 0, 1)]
    hold.release()
    assert json.loads(finish(tune).stdout)[0]["config"] == {"step": 2}


@pytest.mark.slow
def test_status_says_what_a_restart_would_gain(site):
    ranks = [Rank(site), Rank(site)]
    for rank in ranks:
        rank("meet(n=1), meet({'step': 2}, n=2), announce('model')")
    ranks[0]("meet(n=3), meet(n=4, trouble='memory'), meet(m=16384, n=5)")
    record = until(lambda: [s for s in site.json("daemon status")["servers"] if s["shapes"] == 5])
    assert [(s["name"], s["running"], s["ranks"], s["waiting"]) for s in record] == [
        ("model", True, 2, 5)
    ]

    site.run("daemon start")
    short = "SELECT 1 FROM jobs WHERE reason LIKE '%ran out of GPU memory%' AND attempts = 0"
    until(lambda: len(site.sql("SELECT 1 FROM winners")) == 4 and site.sql(short))
    site.sql("DELETE FROM trials WHERE id IN (SELECT id FROM jobs WHERE shape LIKE '%\"n\":3%')")
    (server,) = site.json("daemon status")["servers"]
    counts = [server[name] for name in ("current", "improved", "untimed", "waiting", "banned")]
    assert counts == [1, 3, 1, 1, 0]
    raced = "SELECT default_us / time_us FROM winners WHERE shape LIKE ?"
    gains = [site.sql(raced, f'%"n":{n}%')[0][0] for n in (1, 5)]
    assert server["best_gain"] == pytest.approx(max(gains))
    assert server["mean_gain"] == pytest.approx((gains[0] * gains[1]) ** 0.5)
    assert site.sql("SELECT DISTINCT outcome FROM trials") == [("ok",)]

    for rank in ranks:
        rank.process.send_signal(signal.SIGKILL)
        finish(rank.process, None)
    site.sql("UPDATE jobs SET not_before = 0")
    site.run("wait --timeout 100")
    assert set(jobs_of(site)) == {("done", 0, 1)}
    status = site.run("daemon status").stdout
    assert "server model (stopped, 2 ranks): 5 shapes, 1 on their winner, 4 with a new" in status
    assert "a restart would make 3 shapes" in status and "never timed" in status

    again = Rank(site)
    again("meet(n=1), announce('model')")
    again.stop()
    status = site.run("daemon status").stdout
    assert "(stopped, 1 rank): 1 shape, 1 on their winner" in status and "gain nothing" in status
    site.run("daemon stop")
    site.run("revoke toy m=1 n=1")
    assert "now banned" in site.run("daemon status").stdout


@pytest.mark.slow
def test_a_worker_that_finds_no_room_for_its_context_waits_for_more(tmp_path):
    sysfs, crowded = kfd.build(tmp_path / "sys", [kfd.GFX1100]), tmp_path / "crowded"
    total = int((kfd.pci(sysfs, 0) / "mem_info_vram_total").read_text())
    kfd.set_activity(sysfs, 0, processes={1: total - 2**31})
    (crowded / "torch").mkdir(parents=True)
    (crowded / "torch" / "__init__.py").write_text(
        f"open({str(tmp_path / 'starts')!r}, 'a').write('x')\n"
        "raise RuntimeError('HIP error: out of memory' + '\\nSome advice.' * 40)"
    )
    masks = dict.fromkeys(("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "0")
    with Installation(tmp_path / "home", TUNER_SYSFS=str(sysfs), **masks) as site:
        site.miss("toy", m=1, n=1)
        identity = cards(sysfs)[0].identity
        # The job waits for the device, so its worker is gone before it is asked for anything.
        with FileLock(Home(site.home).folder("locks") / f"device-{digest(identity)}"):
            site.run("daemon start", PYTHONPATH=f"{crowded}:{site.environment['PYTHONPATH']}")
            until(lambda: (tmp_path / "starts").exists() and not site.workers())
        for _ in range(2):
            until(lambda: site.sql("SELECT 1 FROM jobs WHERE reason LIKE '%2.0 GiB free%'"))
            assert (jobs_of(site), (tmp_path / "starts").read_text()) == ([("queued", 0, 1)], "x")
            assert not site.workers()
            site.sql("UPDATE jobs SET not_before = 0, reason = NULL")
        kfd.set_activity(sysfs, 0)
        until(lambda: site.sql("SELECT 1 FROM jobs WHERE attempts > 0"))  # nobody else is to blame


def test_a_child_of_multiprocessing_loses_no_miss_by_announcing(site):
    code = """
        import multiprocessing, tuner
        from tuner.client import reporter
        from tuner.client.servers import announce

        def rank():
            for n in (1, 2, 3):
                reporter.submit(lambda n=n: tuner.lookup("toy", m=1, n=n))
            announce("model")

        multiprocessing.get_context("fork").Process(target=rank).start()
    """
    site.python(code)
    assert len(list(Home(site.home).spool.iterdir())) == 3


def test_old_records_are_pruned_and_unreadable_ones_passed_over(tmp_path):
    folder = (home := Home(tmp_path)).folder(server_records.FOLDER)
    contents = {
        "old": server_records.encode("old", {}),
        "recent": server_records.encode("recent", {}),
        "later": '{"format": 2, "name": "later", "configs": []}',
        "cut": '{"format": 1, "name": "cut", "con',
        "junk": '{"format": 1, "name": "junk", "configs": [[1], 2]}',
    }
    for name, content in contents.items():
        (folder / f"{name}.json").write_text(content)
    os.utime(folder / "old.json", (0, time.time() - 40 * 86_400))
    server_records.prune(home, restarted="later")
    assert {path.stem for path in folder.iterdir()} == contents.keys() - {"old"}
    assert [server.name for server in server_records.servers_in(home)] == ["recent"]
