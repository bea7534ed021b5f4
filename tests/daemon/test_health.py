"""The heartbeat stops when the daemon is stuck, and only then."""

import os

import pytest

from tuner.core.home import Home
from tuner.daemon import control, health


@pytest.mark.slow
def test_the_probe_tells_a_live_daemon_from_a_frozen_one_and_from_none(site):
    assert "no daemon is running" in site.refusal("health", status=1)
    site.run("daemon start")
    site.run("daemon pause")
    site.run("health --timeout 60")
    site.daemon().suspend()
    try:
        assert "no sign of life" in site.refusal("health --timeout 2", status=1)
    finally:
        site.daemon().resume()
    site.run("health --timeout 60")


def test_an_overdue_task_or_stalled_jobs_stop_the_heartbeat(tmp_path, monkeypatch, caplog):
    now, stall, file = [0.0], [None], control.lock_file(Home(tmp_path))
    monkeypatch.setattr(health, "monotonic", lambda: now[0])
    file.touch()
    heartbeat = health.Heartbeat(Home(tmp_path), lambda: stall[0])

    def beats_after(seconds):
        now[0] += seconds
        os.utime(file, (0, 0))
        heartbeat.beat()
        return file.stat().st_mtime > 0

    with heartbeat.watching("dispatch"):
        assert [beats_after(seconds) for seconds in (60, 61, 5)] == [True, False, False]
    assert caplog.text.count("dispatch has not returned") == 1
    assert beats_after(1000)
    stall[0] = "its jobs have made no progress"
    assert not beats_after(5)
