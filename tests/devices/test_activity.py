import shutil
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
from support import kfd
from support.kfd import GFX942_CPX, GFX1100, GFX1151, GFX1201, GIB

from tuner.devices import detect
from tuner.devices.activity import Activity, Monitor
from tuner.devices.detection import CPU_DEVICE


def test_each_card_reports_its_own_work(amd_host, monkeypatch):
    sysfs = amd_host(GFX1100, GFX1201)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1,0")
    second, first = map(Monitor, detect())
    assert second.read() == Activity(0.0, 32 * GIB, 32 * GIB, {})
    kfd.set_activity(sysfs, 1, busy=42, processes={7: GIB, 8: 2 * GIB})
    assert second.read() == Activity(0.42, 29 * GIB, 32 * GIB, {7: GIB, 8: 2 * GIB})
    assert first.read() == Activity(0.0, 24 * GIB, 24 * GIB, {})
    kfd.set_activity(sysfs, 1)
    assert second.read() == Activity(0.0, 32 * GIB, 32 * GIB, {})


def test_a_stuck_gfx1201_is_unknown_and_a_busy_one_is_busy(amd_host):
    sysfs = amd_host(GFX1100, GFX1201)
    monitors = [Monitor(device) for device in detect()]
    for card in (0, 1):
        (kfd.pci(sysfs, card) / "gpu_busy_percent").write_text("100\n")
    assert [monitor.read().utilization for monitor in monitors] == [1.0, None]
    kfd.set_activity(sysfs, 1, busy=100)
    assert monitors[1].read().utilization == 1.0


@pytest.mark.parametrize(
    ("carved_out", "available", "free", "total"),
    [(1, 100, 64, 64), (1, 3, 3, 64), (96, 3, 96, 96)],
)
def test_an_integrated_gpu_counts_the_system_memory_that_the_cpu_leaves(
    amd_host, monkeypatch, carved_out, available, free, total
):
    memory = SimpleNamespace(available=available * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    kfd.set_activity(amd_host(replace(GFX1151, memory=carved_out * GIB)), 0, busy=None)
    assert Monitor(detect()[0]).read() == Activity(None, free * GIB, total * GIB, {})


def test_a_partition_is_not_charged_for_its_siblings(amd_host):
    sysfs = amd_host(GFX942_CPX)
    kfd.set_activity(sysfs, 3, busy=90, processes={7: GIB}, card=0)
    devices = detect()
    assert Monitor(devices[3]).read() == Activity(None, 23 * GIB, 24 * GIB, {7: GIB})
    assert Monitor(devices[0]).read() == Activity(None, 24 * GIB, 24 * GIB, {})


def test_junk_and_a_card_that_comes_and_goes(amd_host):
    sysfs = amd_host(GFX1100)
    (device,) = detect()
    monitor = Monitor(device)
    (kfd.pci(sysfs, 0) / "gpu_busy_percent").write_text("65535\n")
    (kfd.pci(sysfs, 0) / "mem_info_vram_used").write_bytes(b"\xff")
    assert monitor.read() == Activity(None, None, 24 * GIB, {})
    shutil.rmtree(sysfs)
    late = Monitor(device)
    assert monitor.read() == late.read() == Activity()
    amd_host(GFX1100)
    assert monitor.read() == late.read() == Activity(0.0, 24 * GIB, 24 * GIB, {})


def test_the_cpu_is_unknown():
    assert Monitor(CPU_DEVICE).read() == Activity(None, None, None, None)
