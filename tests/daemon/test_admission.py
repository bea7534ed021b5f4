"""The daemon on AMD hosts that exist only in sysfs: what it starts, and when it holds back."""

import socket
import urllib.request
from contextlib import closing, suppress
from datetime import time
from functools import partial

import psutil
import pytest
from support import kfd
from support.installation import Installation, until

from tuner.client.hold import Hold
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.core.target import Device, Target
from tuner.core.tunable import Cost
from tuner.daemon import admission, control, timing
from tuner.daemon.process import Postponed
from tuner.devices import kfd as driver
from tuner.devices.activity import Activity, Monitor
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
    until(lambda: "paused" in reason_of(host))
    kfd.set_activity(sysfs, 0, busy=0)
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
    assert not host.workers()
    control.stop(Home(host.home))  # a job has no reason while it is tried again
    status = host.run("daemon status").stdout
    assert "0.5 GiB is free" in status
    assert "tuning may use" in status


@pytest.mark.slow
def test_only_the_chosen_devices_are_used(host):
    host.configure(devices=[1])
    host.miss("toy", m=1, n=1, device=0)
    host.run("daemon start")
    assert "the devices here are gfx1201:64" in host.run("wait --timeout 60").stderr


class Card:
    """One card's Admission, on a clock that only sleeping moves. `changes` are activity by time."""

    def __init__(self, gpu, folder, monkeypatch, **settings):
        self.now, self.changes, self.sysfs = 100.0, {}, kfd.build(folder / "sys", [gpu])
        monkeypatch.setenv("TUNER_SYSFS", str(self.sysfs))
        monkeypatch.setattr(admission, "monotonic", lambda: self.now)
        monkeypatch.setattr(admission, "sleep", self.sleep)
        target, (card,) = Target.parse(f"{gpu.arch}:{gpu.units}"), driver.cards(self.sysfs)
        self.device = Device(0, target, gpu.name, card.identity, {})
        self.admission = admission.Admission(self.device, Home(folder), Settings(**settings), True)

    def set(self, **activity):
        kfd.set_activity(self.sysfs, 0, **activity)

    def sleep(self, seconds):
        self.now += seconds
        for moment in sorted(moment for moment in self.changes if moment <= self.now):
            self.set(**self.changes.pop(moment))


@pytest.fixture
def card(tmp_path, monkeypatch):
    return lambda gpu=kfd.GFX942, **settings: Card(gpu, tmp_path, monkeypatch, **settings)


KEY = Key(*"abcde")
SHARED = {1: 170 * kfd.GIB, 2: kfd.GIB}


@pytest.mark.parametrize(("gpu", "is_busy"), [(kfd.GFX942, True), (kfd.GFX1201, False)])
def test_only_gfx12_is_doubted_for_staying_at_100(card, gpu, is_busy):
    card = card(gpu)
    card.set(busy=100, processes={1: 20 * kfd.GIB})
    assert "another process" in card.admission.problem()
    card.sleep(31)
    assert bool(card.admission.problem()) == is_busy


def test_work_beside_a_timing_shows_as_utilization_that_does_not_fall(card):
    card = card()
    card.set(busy=100, processes=SHARED)
    assert card.admission.is_contended()
    card.changes[card.now + 1] = {"busy": 0, "processes": SHARED}  # it was our own trial
    assert not card.admission.is_contended()


@pytest.mark.parametrize(
    ("gpu", "processes", "settings"),
    [
        (kfd.GFX942, {2: kfd.GIB}, {}),
        (kfd.GFX942, SHARED, {"wait_for_idle": False}),
        (kfd.GFX1201, {1: kfd.GIB, 2: kfd.GIB}, {}),
    ],
)
def test_no_time_is_spent_on_a_reading_that_decides_nothing(card, gpu, processes, settings):
    card = card(gpu, **settings)
    card.set(busy=100, processes=processes)
    assert not card.admission.is_contended() and card.now == 100


@pytest.mark.parametrize("left", [{1.7: 0}, {0.5: 120, 3: 60, 4: 30, 5: 0}])
def test_lazily_freed_memory_is_not_taken_for_another_processes(card, left):
    card = card()
    card.set(processes={2: 170 * kfd.GIB})
    card.changes = {100 + t: {"processes": {2: size * kfd.GIB}} for t, size in left.items()}
    card.admission.postpone_if_crowded(KEY, of_candidate=False)
    assert not card.changes


def test_the_wait_for_freed_memory_ends(card):
    card = card()
    card.set(processes={2: 100 * kfd.GIB})
    card.changes = {100 + t: {"processes": {2: (100 - t) * kfd.GIB}} for t in range(1, 60)}
    card.admission.await_freed_memory()
    assert card.now == pytest.approx(115)


def test_a_foreground_job_does_not_fail_for_memory_that_is_being_freed(card, tmp_path):
    card = card()
    card.set(processes={2: 190 * kfd.GIB})
    card.changes[card.now + 2] = {}
    foreground = admission.Admission(card.device, Home(tmp_path), Settings(), False)
    foreground.require_memory(KEY, Cost(1, 8 * kfd.GIB), None)
    assert not card.changes


class StandinWorker:
    """Its probe finds no stalls, as on AMD, and it ends when it is stopped."""

    def __init__(self, *_, **__):
        self.is_alive, self.has_ended, self.is_spent = True, False, False

    def call(self, method, seconds, **arguments):
        times = {"trial": {"time_us": 1.0}, "race": {"rounds": [[1.0]]}}.get(method, {})
        return {"outcome": "ok", "held_bytes": 0, **times}

    def stop(self):
        self.is_alive, self.has_ended, self.is_spent = False, True, True


@pytest.fixture
def timed(card, tmp_path, monkeypatch):
    """A card, and the daemon's client of a worker on it."""
    card = card()
    monkeypatch.setattr(timing, "Worker", StandinWorker)
    client = timing.TimingClient(card.device, Home(tmp_path), Settings(), card.admission, tmp_path)
    with closing(client), client.holding(KEY, print):
        yield card, client
    # This waits for the thread that watches the worker. It would move the next test's clock.
    hold = Hold(Home(tmp_path))
    assert hold.acquire()
    hold.release()


@pytest.mark.parametrize("request_", ["trial", "race"])
def test_a_timing_beside_another_process_is_thrown_away(timed, request_):
    card, client = timed
    ask = partial(
        getattr(client, request_), KEY, Config() if request_ == "trial" else [Config()], 1
    )
    ask()
    card.set(busy=100, processes=SHARED)
    assert client.audit(KEY, Config(), 1).ok
    with pytest.raises(Postponed):
        ask()
    assert "another process" in card.admission.problem()


def test_a_hold_is_granted_only_once_the_workers_memory_is_back(timed, tmp_path):
    card, _ = timed
    card.set(processes={2: 170 * kfd.GIB})
    card.changes[card.now + 1.7] = {}
    hold = Hold(Home(tmp_path))
    try:
        assert hold.acquire() and not card.changes
    finally:
        hold.release()


def test_nvidia_takes_turns_frees_at_once_and_may_stick(card, tmp_path, monkeypatch):
    clock, device = card(), Device(0, Target.parse("sm_90:132"), "H100", "GPU-0", {})
    monkeypatch.setattr(Monitor, "read", lambda _: Activity(1.0, 0, 171 * kfd.GIB, SHARED))
    nvidia = admission.Admission(device, Home(tmp_path), Settings(), True)
    nvidia.await_freed_memory()
    assert nvidia.problem() and not nvidia.is_contended() and clock.now == 100
    clock.sleep(31)
    assert not nvidia.problem()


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
