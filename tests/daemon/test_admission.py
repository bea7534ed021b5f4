"""The daemon on AMD hosts that exist only in sysfs: what it starts, and when it holds back."""

import socket
import urllib.request
from contextlib import suppress
from datetime import time

import psutil
import pytest
from support import kfd
from support.installation import Installation, until

from tuner.settings import Settings

MASKS = dict.fromkeys(("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "0,1")


@pytest.fixture
def sysfs(tmp_path):
    return kfd.build(tmp_path / "sys", [kfd.GFX1100, kfd.GFX1201])


@pytest.fixture
def host(tmp_path, sysfs):
    with Installation(tmp_path / "home", TUNER_SYSFS=str(sysfs), **MASKS) as site:
        yield site


def reason_of(site, index=0):
    return site.report()["devices"][index]["reason"] or ""


@pytest.mark.slow
def test_each_job_goes_to_its_own_card(host):
    assert [row["target"] for row in host.json("devices")] == ["gfx1100:70", "gfx1201:64"]
    for index in (0, 1):
        host.miss("toy", m=1, n=10 + index, device=index)
    host.run("daemon start")
    cards, jobs = {}, {}

    def both_seen():
        for worker in host.workers():
            with suppress(psutil.Error, IndexError, KeyError):
                if "tuner.worker.timer" in worker.cmdline()[3]:
                    cards[worker.cmdline()[4]] = worker.environ()["ROCR_VISIBLE_DEVICES"]
        for device in host.report()["devices"]:
            jobs.update({job["job"].split()[2]: device["target"] for job in device["jobs"]})
        return len(cards) == len(jobs) == 2

    until(both_seen)
    assert cards == {"gfx1100:70": "0", "gfx1201:64": "1"}
    assert jobs == {"n=10": "gfx1100:70", "n=11": "gfx1201:64"}


@pytest.mark.slow
def test_a_busy_or_paused_card_is_left_alone(host, sysfs):
    kfd.set_activity(sysfs, 0, busy=60)
    host.miss("toy", m=1, n=1)
    host.run("daemon start")
    until(lambda: "another process" in reason_of(host))
    host.run("daemon pause")
    kfd.set_activity(sysfs, 0, busy=0)
    until(lambda: "paused" in reason_of(host))
    assert "timed out" in host.refusal("wait --timeout 1", status=1)
    assert not host.workers()
    host.run("daemon resume")
    until(host.workers)


@pytest.mark.slow
def test_a_job_waits_for_room_and_fails_past_the_cap(host, sysfs):
    total = int((kfd.pci(sysfs, 0) / "mem_info_vram_total").read_text())
    (kfd.pci(sysfs, 0) / "mem_info_vram_used").write_text(str(total - 2**29))
    host.miss("toy", m=1, n=1)
    host.miss("linear", m=1, n=2**20, k=2**20, dtype="bf16")
    host.run("daemon start")
    until(lambda: len(host.sql("SELECT 1 FROM jobs WHERE reason IS NOT NULL")) == 2)
    status = host.run("daemon status").stdout
    assert "0.5 GiB is free" in status
    assert "tuning may use" in status
    assert not host.workers()


@pytest.mark.slow
def test_only_the_chosen_devices_are_used(host):
    host.configure(devices=[1])
    host.miss("toy", m=1, n=1, device=0)
    host.run("daemon start")
    assert "the devices here are gfx1201:64" in host.run("wait --timeout 60").stderr


def test_hours_may_span_midnight():
    settings = Settings(hours=("22:00-06:00", "12:00-12:30"))
    allowed = [hour for hour in range(24) if settings.allows_time(time(hour, 15))]
    assert allowed == [0, 1, 2, 3, 4, 5, 12, 22, 23]


@pytest.mark.slow
def test_metrics_are_served_on_loopback_by_default_and_only_if_asked_for(site):
    site.run("daemon start")
    assert not site.daemon().net_connections()
    site.run("daemon stop")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    site.configure(metrics_port=port)
    site.miss("toy", m=1, n=1, trouble="raise")
    site.run("daemon start")
    site.run("wait --timeout 100")
    assert [each.laddr for each in site.daemon().net_connections()] == [("127.0.0.1", port)]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    lines = direct.open(f"http://127.0.0.1:{port}/metrics").read().decode().splitlines()
    values = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    assert values['tuner_jobs{state="done"}'] == values["tuner_misses_total"] == "1.0"
    assert values['tuner_trials_total{outcome="unfit"}'] == "1.0"
    assert float(values['tuner_gain_ratio{kernel="toy"}']) > 1
    counts = (values[f'tuner_{name}{{kernel="toy"}}'] for name in ("winners", "outdated_winners"))
    assert list(counts) == ["1.0", "0.0"]
    site.run("daemon stop")
    site.configure(metrics_port=port, metrics_address="127.0.0.2")
    site.run("daemon start")
    assert [each.laddr for each in site.daemon().net_connections()] == [("127.0.0.2", port)]
