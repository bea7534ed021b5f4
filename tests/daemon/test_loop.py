"""The main job: a miss is served at once, tuned in the background, and picked up."""

import json
import shutil
import signal

import pytest
from support.installation import PLUGINS, finish, is_alive, until

LINEAR = "linear m=16 n=1024 k=32 dtype=bf16"  # whose default has more programs than it needs

APPLICATION = """
import sys, time, torch, tuner
from tuner import kernels
from tuner.kernels.gemm.tunable import TUNABLE

x, w = torch.randn(13, 32).bfloat16(), torch.randn(1024, 32).bfloat16()
def call():
    expected = x.float() @ w.float().T
    assert (kernels.linear(x, w) - expected).norm() < 5e-3 * expected.norm()
    (binding,) = set(TUNABLE.operator.bindings.values())
    print(binding.config.text, flush=True)
call()
for line in sys.stdin:
    time.sleep(1)
    call()
"""


def config_after_a_pause(application):
    print(file=application.stdin, flush=True)
    return json.loads(application.stdout.readline())


@pytest.mark.slow
def test_a_running_process_moves_to_the_winner_and_off_a_revoked_one(site, counting_clock):
    site.configure(trials=4)
    assert "interpreter" in site.run("daemon start", **counting_clock(site)).stdout
    default = site.json(f"lookup {LINEAR}")
    application = site.spawn("-c", APPLICATION)
    assert json.loads(application.stdout.readline()) == default["config"]

    site.run("wait --timeout 200")
    (winner,) = site.json("list")
    assert winner["config"] != default["config"]
    assert winner["time_us"] < winner["default_us"]
    assert site.json(f"lookup {LINEAR}") == {
        **default,
        "config": winner["config"],
        "source": "tuned",
    }
    assert config_after_a_pause(application) == winner["config"]

    shown = site.json(f"show {LINEAR}")
    assert {trial["phase"] for trial in shown["trials"]} == {"search", "final", "audit"}
    assert "as fast as the incumbent" in shown["reason"]
    until(lambda: not site.workers())

    site.run("daemon stop")
    site.run(f"revoke {LINEAR.replace('m=16', 'm=13')}")
    assert config_after_a_pause(application) == default["config"]
    finish(application)
    assert "revoked" in site.run(f"show {LINEAR}").stdout


def test_misses_wait_for_a_daemon_and_the_most_used_goes_first(site):
    site.python("""
        import time, tuner
        for n in (1, 2, 3):
            tuner.lookup("toy", m=5, n=n)
        for _ in range(50):
            tuner.lookup("toy", m=5, n=2)
        time.sleep(0.5)
        tuner.lookup("toy", m=5, n=2)
    """)
    assert "no daemon is running" in site.refusal("wait", status=1)
    assert site.json("daemon status")["spooled"] == 3
    site.run("daemon start")
    site.run("wait --timeout 200")
    order = site.sql("SELECT shape, config FROM winners ORDER BY revision")
    assert [config for _, config in order] == ['{"step":2}'] * 3
    assert json.loads(order[0][0])["n"] == 2
    assert site.miss("toy", m=8, n=1) == "tuned"
    assert site.miss("toy", m=8, n=4) == "nearest"


@pytest.mark.slow
def test_tune_needs_no_daemon_and_repeats_nothing_unless_forced(site):
    (winner,) = site.json("tune toy M=3 n=7")
    assert (winner["shape"]["m"], winner["config"]) == (4, {"step": 2})
    assert site.json("lookup toy m=4 n=7")["source"] == "tuned"
    trials = site.sql("SELECT count(*) FROM trials")
    site.run("tune toy m=4 n=7")
    assert site.sql("SELECT count(*) FROM trials") == trials

    site.run("tune toy m=4 n=7 --force")
    assert "it was the incumbent" in site.json("show toy m=4 n=7")["reason"]
    site.run("revoke toy m=4 n=7")
    assert site.json("tune toy m=4 n=7")[0]["config"] == {"step": 1}
    assert "lifted the ban on step=2" in site.run("revoke toy m=4 n=7 --undo").stdout
    assert site.json("show toy m=4 n=7")["state"] == "queued"
    assert "nothing is revoked" in site.refusal("revoke toy m=4 n=7 --undo", status=1)
    assert "goes with --undo" in site.refusal("revoke toy m=4 n=7 --all")


@pytest.mark.slow
def test_status_says_why_a_miss_cannot_be_served(site, tmp_path):
    other_triton = tmp_path / "other"
    (other_triton / "triton").mkdir(parents=True)
    (other_triton / "triton" / "__init__.py").touch()
    (other_triton / "triton_rocm-3.7.0.dist-info").mkdir()
    site.python(f"""
        import sys; sys.path.insert(0, {str(other_triton)!r})
        import tuner; tuner.lookup("toy", m=1, n=1)
    """)
    site.miss("toy", m=1, n=2, device="gfx942:304")
    site.miss("linear", m=4096, n=4096, k=4096, dtype="bf16")
    site.run("daemon start")
    site.run("wait --timeout 60")
    status = site.run("daemon status").stdout
    for reason in (
        "triton_rocm-3.7.0",
        "it is for gfx942:304",
        "too large for Triton's interpreter",
    ):
        assert reason in status
    assert site.json("list") == []


@pytest.mark.slow
def test_an_edited_kernel_outdates_its_winners_but_a_moved_one_does_not(site, tmp_path):
    site.run("tune toy m=1 n=1")
    source = shutil.copytree(PLUGINS, tmp_path / "plugins") / "toy_tunable.py"
    path = f"{source.parent}:{site.environment['PYTHONPATH']}"
    source.write_text("# a comment\n\n" + source.read_text())
    assert site.json("lookup toy m=1 n=1", PYTHONPATH=path)["source"] == "tuned"
    source.write_text(source.read_text().replace("x + x", "2 * x"))
    choice = site.json("lookup toy m=1 n=1", PYTHONPATH=path)
    assert (choice["source"], choice["config"]) == ("nearest", {"step": 2})
    assert "outdated" in site.run("list", PYTHONPATH=path).stdout


@pytest.mark.slow
def test_status_shows_the_daemon_though_the_database_fails(site, tmp_path):
    site.run("daemon start")
    (tmp_path / "other.db").write_text("not a database" * 100)
    url = f"sqlite:///{tmp_path}/other.db"
    said = site.run("daemon status", status=1, TUNER_DATABASE_URL=url)
    assert "daemon running" in said.stdout and "device 0, cpu" in said.stdout
    assert "other.db" in said.stderr
    said = site.run("daemon status --json", status=1, TUNER_DATABASE_URL=url)
    assert json.loads(said.stdout)["pid"] == site.daemon().pid
    assert (tmp_path / "other.db").read_text() == "not a database" * 100


@pytest.mark.slow
def test_one_daemon_for_each_home(site):
    starts = [site.spawn("-m", "tuner", "daemon", "start") for _ in range(3)]
    said = sorted(finish(start).stdout.split(" (")[0] for start in starts)
    assert said == ["daemon already running", "daemon already running", "daemon started"]
    assert "already running" in site.refusal("daemon start --foreground", status=1)
    daemon = site.daemon()
    assert site.json("daemon status")["pid"] == daemon.pid
    site.run("daemon stop")
    assert not is_alive(daemon)
    assert site.json("daemon status")["running"] is False
    assert "not running" in site.run("daemon stop").stdout


@pytest.mark.slow
def test_the_foreground_daemon_ends_cleanly_on_sigterm(site):
    daemon = site.spawn("-m", "tuner", "daemon", "start", "--foreground", TZ="UTC0")
    assert "daemon started" in daemon.stdout.readline()
    daemon.send_signal(signal.SIGTERM)
    assert "stopped" in finish(daemon).stderr
    assert "stopped" in (site.home / "logs" / "daemon.log").read_text()


@pytest.mark.slow
def test_sigterm_is_safe_whatever_lock_the_main_thread_holds(site):
    site.python("""
        import faulthandler, signal, sys
        from tuner.core.home import Home
        from tuner.daemon import service

        def signal_at_every_call():
            sys.settrace(lambda *_: signal.raise_signal(signal.SIGTERM))

        faulthandler.dump_traceback_later(60, exit=True)
        service.run(Home.from_environment(), signal_at_every_call, echo=False)
        sys.settrace(None)
    """)
