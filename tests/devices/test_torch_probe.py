import importlib.machinery
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support import kfd
from support.kernels import ROOT

from tuner.core.home import Home
from tuner.devices import blind_environment, cached_devices, detect, installed, torch_probe
from tuner.devices.activity import Monitor
from tuner.devices.detection import survey

_TORCH_UNDER_WSL = """
import os, types
from . import version
cards = [("gfx1100", 42, 3), ("gfx1201", 32, 4)]
if mask := os.environ.get("HIP_VISIBLE_DEVICES"):
    cards = [cards[int(entry)] for entry in mask.split(",")]
cuda = types.SimpleNamespace(
    is_available=lambda: True,
    device_count=lambda: len(cards),
    get_device_properties=lambda index: types.SimpleNamespace(
        name="Radeon", gcnArchName=cards[index][0], multi_processor_count=cards[index][1],
        pci_domain_id=0, pci_bus_id=cards[index][2], pci_device_id=0,
    ),
)
"""
_WHAT_TORCH_SEES = """
import json, torch
from tuner.devices.torch_probe import identity_of, target_of
print(json.dumps([[str(target_of(i)), identity_of(i)] for i in range(torch.cuda.device_count())]))
"""


@pytest.fixture
def rocm_torch(monkeypatch):
    def show(arch, count, bus=0):
        properties = SimpleNamespace(
            gcnArchName=arch,
            multi_processor_count=count,
            pci_domain_id=0,
            pci_bus_id=bus,
            pci_device_id=0,
        )
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)

    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    return show


@pytest.fixture
def other_torch(real_installation, tmp_path, monkeypatch):
    """Puts a torch of the test's making first on the path, for child processes."""
    folder = tmp_path / "packages/torch"
    folder.mkdir(parents=True)
    (folder / "__init__.py").write_text(_TORCH_UNDER_WSL)
    (folder / "version.py").write_text("cuda = None\nhip = '7.0.0'\n")
    monkeypatch.syspath_prepend(folder.parent)
    monkeypatch.setattr(installed, "find_spec", importlib.machinery.PathFinder.find_spec)
    monkeypatch.setattr(installed, "has_amdsmi", lambda: False)
    return folder


@pytest.mark.parametrize(
    ("gpu", "arch", "count", "variables"),
    [
        (kfd.GFX90A, "gfx90a:sramecc+:xnack-", 104, {}),
        (kfd.GFX942_CPX, "gfx942:sramecc+:xnack-", 38, {}),
        (kfd.GFX1100, "gfx1100", 35, {}),
        (kfd.GFX1201, "gfx1201", 32, {"GPU_ENABLE_WGP_MODE": "1"}),
        (kfd.GFX1201, "gfx1201", 64, {"GPU_ENABLE_WGP_MODE": "0"}),
        (kfd.Gpu("gfx1103", 12), "gfx1100", 6, {"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}),
    ],
)
def test_torch_agrees_with_detection(
    amd_host, rocm_torch, monkeypatch, gpu, arch, count, variables
):
    sysfs = amd_host(kfd.GFX942, gpu)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    rocm_torch(arch, count, kfd.bus(1))
    device = detect()[1]
    expected = (device.target, device.identity)
    assert (torch_probe.target_of(0), torch_probe.identity_of(0)) == expected
    shutil.rmtree(sysfs)
    assert (torch_probe.target_of(0), torch_probe.identity_of(0)) == expected


def test_the_kernels_count_stands_whichever_way_torch_counts(amd_host, rocm_torch):
    amd_host(kfd.GFX1100)
    rocm_torch("gfx1100", 70, kfd.bus(0))
    assert torch_probe.target_of(0) == detect()[0].target


@pytest.mark.parametrize(
    ("version", "vendor"),
    [
        ("cuda: Optional[str] = '13.0'\nhip: Optional[str] = None", "nvidia"),
        ("cuda: Optional[str] = None\nhip: Optional[str] = '7.0.51831'", "amd"),
        ("__all__ = ['cuda', 'hip']\ncuda = None\ngit_version = 'abc'\nhip = None", "cpu"),
    ],
)
def test_torchs_vendor_is_read_from_its_files(other_torch, version, vendor):
    (other_torch / "version.py").write_text(version)
    assert installed.torch_vendor() == vendor


def test_torch_is_asked_under_wsl_only(other_torch, nvidia_host, tmp_path, monkeypatch):
    assert survey().source == "none"
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/dxg").touch()
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1,0")
    found = survey()
    assert found.source == "torch"
    assert [str(device.target) for device in found.devices] == ["gfx1201:64", "gfx1100:84"]
    for name, value in found.devices[1].select.items():
        monkeypatch.setenv(name, value)
    assert [device.identity for device in detect()] == [found.devices[1].identity]
    (other_torch / "__init__.py").write_text("raise OSError('no libamdhip64')")
    assert survey().problems == ["the torch probe failed: OSError: no libamdhip64"]


def test_torch_describes_a_card_that_the_kernel_cannot(other_torch, amd_host, default_sysfs):
    amd_host(kfd.Gpu("", 84), kfd.GFX1201)
    assert [str(device.target) for device in detect()] == ["gfx1100:84", "gfx1201:64"]


def seen_by_torch(variables):
    done = subprocess.run(
        [sys.executable, "-c", _WHAT_TORCH_SEES],
        env={**os.environ, **variables}, cwd=ROOT, text=True, capture_output=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.gpu
def test_detection_and_torch_agree_on_the_real_cards(tmp_path):
    found = survey()
    assert torch.version.hip or (found.source, found.problems) == ("nvml", [])
    assert [device.target for device in found.devices] == [
        torch_probe.target_of(index) for index in range(torch.cuda.device_count())
    ]
    assert found.devices[0].identity == torch_probe.identity_of(0)
    assert cached_devices(Home(tmp_path)) == found.devices


@pytest.mark.gpu
def test_a_child_sees_the_selected_card_or_none():
    device = detect()[0]
    assert seen_by_torch(device.select) == [[str(device.target), device.identity]]
    assert seen_by_torch(blind_environment()) == []


@pytest.mark.gpu
def test_the_monitor_sees_real_memory():
    held = torch.ones(1 << 28, dtype=torch.uint8, device="cuda:0")
    activity = Monitor(detect()[0]).read()
    assert activity.total_bytes == pytest.approx(torch.cuda.mem_get_info(0)[1], rel=0.1)
    assert activity.total_bytes - activity.free_bytes >= held.numel()
    assert activity.utilization is None or 0 <= activity.utilization <= 1
