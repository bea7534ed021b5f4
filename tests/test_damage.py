"""A home that is damaged, closed or missing: nothing raises, and nothing is lost in silence."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest
from support.installation import ROOT, finish, is_alive, until

from tuner.core import incidents
from tuner.core.errors import TunerError
from tuner.core.home import Home
from tuner.daemon import control

# Root ignores file modes until it gives up that right.
PLAIN = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"] * (os.getuid() == 0)
needs_modes = pytest.mark.skipif(bool(PLAIN) and not shutil.which("setpriv"), reason="no setpriv")
RELEASED = ROOT / "tests" / "released"
LOOKUP = "import tuner; print(tuner.lookup('linear', m=4, n=32, k=32, dtype='fp32').source)"


def plainly(site, *arguments, status=0, cwd=None, **variables):
    """Python, bound by file modes. A variable that is None is unset."""
    environment = {name: v for name, v in (site.environment | variables).items() if v is not None}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    words = [*PLAIN, sys.executable, *map(str, arguments)]
    return finish(subprocess.Popen(words, env=environment, cwd=cwd, **pipes), status)


@pytest.mark.slow
@needs_modes
@pytest.mark.parametrize("daemon", ["down", "up"])
def test_each_file_is_harmed_in_each_way(site, tmp_path, daemon):
    done = plainly(site, "-m", "support.damage", tmp_path, daemon, cwd=ROOT / "tests")
    result = json.loads(done.stdout)
    assert result["failed"] == [], done.stderr
    assert {"tuner.db", "tuner.db-wal", "snapshots", "spool", "daemon.json"} <= {*result["harmed"]}


@needs_modes
@pytest.mark.parametrize(
    ("before", "variables"),
    [
        ("import pwd; pwd.getpwuid = {}.__getitem__", {"HOME": None, "TUNER_HOME": None}),
        ("", {"TUNER_HOME": "~no-such-user/tuner"}),
        ("import os; os.rmdir(os.getcwd())", {"TUNER_HOME": "relative"}),
        ("", {"TUNER_HOME": "../closed/home"}),
        ("", {"TUNER_HOME": "x" * 5000}),
        ("", {"TUNER_HOME": "../piped", "TUNER_MODE": "\udcff"}),
        ("", {"TUNER_SNAPSHOT": "../piped/snapshots/current"}),
        ("import sys; sys.path[:0] = ['../closed', None, 'x' * 5000]", {}),
    ],
)
def test_no_state_of_the_machine_makes_a_lookup_raise(site, tmp_path, before, variables):
    (work := tmp_path / "work").mkdir()
    (tmp_path / "closed").mkdir(mode=0)
    (tmp_path / "piped/snapshots").mkdir(parents=True)
    os.mkfifo(tmp_path / "piped/snapshots/current")
    done = plainly(site, "-c", f"{before}\n{LOOKUP}", cwd=work, XDG_STATE_HOME=None, **variables)
    (tmp_path / "closed").chmod(0o700)
    assert done.stdout == "default\n" and bool(done.stderr) == bool(variables)
    assert list(work.glob("*")) == []


def test_commands_say_that_there_is_no_home(site):
    assert "set TUNER_HOME" in site.refusal("daemon pause", status=1, TUNER_HOME="~no-such-user")


@pytest.mark.slow
@needs_modes
def test_commands_read_a_read_only_home_of_the_first_release(site):
    with tarfile.open(RELEASED / "home.tar.gz") as archive:
        archive.extractall(site.home, filter="data")
    before = {path: path.is_file() and path.read_bytes() for path in site.home.rglob("*")}
    subprocess.run(["chmod", "-R", "a-w", site.home], check=True)
    try:
        exported = plainly(site, "-m", "tuner", "export", "-").stdout
        status = plainly(site, "-m", "tuner", "daemon", "status", "--json").stdout
        refused = plainly(site, "-m", "tuner", "import", RELEASED / "export.json", status=1).stderr
    finally:
        subprocess.run(["chmod", "-R", "u+w", site.home], check=True)
    assert json.loads(exported) == json.loads((RELEASED / "export.json").read_text())
    assert json.loads(status)["queue"]["queued"] == 2
    assert f"{site.home} cannot be written" in refused
    assert {path: path.is_file() and path.read_bytes() for path in site.home.rglob("*")} == before


@pytest.mark.slow
def test_wait_fails_once_for_misses_that_were_lost_with_the_database(site):
    site.run("import", RELEASED / "export.json")
    site.run("daemon pause"), site.run("daemon start")
    site.miss("toy", m=1, n=1)
    until(lambda: site.sql("SELECT 1 FROM jobs") and not list(site.home.glob("spool/*")))
    (site.home / "tuner.db").unlink()
    until(lambda: incidents.recent(Home(site.home)))
    assert "may not have been tuned" in site.run("wait --timeout 60", status=1).stderr
    site.run("wait --timeout 60")
    assert "tuner.db" in site.json("daemon status")["incidents"][0]


@pytest.mark.slow
@needs_modes
def test_a_spool_that_the_daemon_cannot_read_is_named_and_kept(site):
    site.run("daemon pause")
    site.miss("toy", m=1, n=1)
    (report,) = site.home.glob("spool/*")
    report.chmod(0)
    assert f"{report} cannot be read" in plainly(site, "-m", "tuner", "daemon", "start").stderr
    wait = "from tuner.cli import daemon, main; daemon._PROBLEM_SECONDS = 0.2; main()"
    assert f"{report} cannot be read" in plainly(site, "-c", wait, "wait", status=1).stderr
    report.chmod(0o600)
    until(lambda: site.sql("SELECT 1 FROM jobs"))


@pytest.mark.slow
def test_stop_finds_a_daemon_whose_report_cannot_be_written(site):
    site.run("daemon start")
    daemon, report = site.daemon(), site.home / "daemon.json"
    daemon.suspend()
    report.unlink(), report.mkdir()
    daemon.resume()
    assert control.stop(Home(site.home)) and not is_alive(daemon)


def test_stop_leaves_another_holder_of_the_lock_alone(tmp_path):
    with (tmp_path / "daemon.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(TunerError, match=r"daemon\.lock cannot be stopped from here"):
            control.stop(Home(tmp_path))
