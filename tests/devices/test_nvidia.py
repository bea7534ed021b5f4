"""The real pynvml and ctypes calls over stand-in libraries."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
from support import kfd
from support.kernels import ROOT

from tuner.devices import blind_environment, child, detect, installed
from tuner.devices.detection import survey

H100 = "g 9 0 132 16896 0 NVIDIA H100 80GB HBM3"
BUSY_A100 = "g 8 0 108 6912 93 NVIDIA A100"
L4 = "g 8 9 58 7424 0 NVIDIA L4"
MIG = "m 9 0 16 16896 0 NVIDIA H100"
FORBIDDEN = "x 9 0 132 16896 0 NVIDIA H100"
GIB = 1 << 30

_READ_ACTIVITY = """
import dataclasses, json
from tuner.devices import detect
from tuner.devices.activity import Monitor
print(json.dumps([dataclasses.astuple(Monitor(device).read()) for device in detect()]))
"""


def uuid(prefix, byte):
    return "-".join([prefix, *(byte * length for length in (4, 2, 2, 2, 6))])


def targets():
    return [str(device.target) for device in detect()]


def activities():
    command = [sys.executable, "-c", _READ_ACTIVITY]
    return json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)


def test_cards_come_in_cudas_order_with_their_sm_counts(nvidia_host):
    nvidia_host(L4, FORBIDDEN, H100)
    found = survey()
    assert (found.source, found.problems) == ("nvml", [])
    assert [(d.index, str(d.target), d.name, d.identity) for d in found.devices] == [
        (0, "sm_90:132", "NVIDIA H100 80GB HBM3", uuid("GPU", "a2")),
        (1, "sm_89:58", "NVIDIA L4", uuid("GPU", "a0")),
    ]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, ["sm_89:58", "sm_90:132", "sm_80:108"]),
        ({"CUDA_VISIBLE_DEVICES": "2,0"}, ["sm_89:58", "sm_90:132"]),
        ({"CUDA_VISIBLE_DEVICES": uuid("GPU", "a2")}, ["sm_80:108"]),
        ({"CUDA_VISIBLE_DEVICES": "5"}, ["cpu"]),
        ({"HIP_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": "1"}, ["sm_80:108"]),
        (blind_environment(), ["cpu"]),
    ],
)
def test_masks_and_select(nvidia_host, variables, expected):
    nvidia_host(L4, H100, BUSY_A100)
    with mock.patch.dict(os.environ, variables):
        devices = detect()
        assert [str(device.target) for device in devices] == expected
        with mock.patch.dict(os.environ, devices[-1].select):
            assert detect() == [replace(devices[-1], index=0)]


@pytest.mark.parametrize("broken", [None, "STANDIN_NVML_STATUS", "STANDIN_CUDA_STATUS"])
def test_either_library_alone_gives_the_same_cards(nvidia_host, monkeypatch, broken):
    nvidia_host(H100, BUSY_A100, L4, MIG)
    if broken:
        monkeypatch.setenv(broken, "999")
    found = survey()
    assert [(str(device.target), device.identity) for device in found.devices] == [
        ("sm_90:132", uuid("GPU", "a0")),
        ("sm_80:108", uuid("GPU", "a1")),
        ("sm_89:58", uuid("GPU", "a2")),
        ("sm_90:16", uuid("MIG", "b3")),
    ]
    assert found.devices[3].select == {"CUDA_VISIBLE_DEVICES": uuid("MIG", "b3")}
    assert len(found.problems) == bool(broken)


def test_nvml_alone_obeys_the_mask(nvidia_host, monkeypatch):
    nvidia_host(H100, BUSY_A100, L4)
    monkeypatch.setenv("STANDIN_CUDA_STATUS", "999")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a2,0")
    assert targets() == ["sm_89:58", "sm_90:132"]


def test_a_hung_driver_costs_its_time_limit(nvidia_host, monkeypatch):
    nvidia_host(H100)
    monkeypatch.setenv("STANDIN_CUDA_STATUS", "-1")
    monkeypatch.setitem(child.SECONDS, "nvidia", 1)
    found = survey()
    assert found.problems == ["the nvidia probe gave no answer in 1 s"]
    assert found.devices[0].identity == "cpu"


@pytest.mark.parametrize(
    ("vendor", "expected"), [("nvidia", "sm_89:58"), ("amd", "gfx1036:2"), ("cpu", "gfx1036:2")]
)
def test_torchs_vendor_decides_on_a_host_with_both(
    nvidia_host, amd_host, default_sysfs, monkeypatch, vendor, expected
):
    nvidia_host(L4)
    amd_host(kfd.Gpu("gfx1036", 2))
    monkeypatch.setattr(installed, "torch_vendor", lambda: vendor)
    assert targets() == [expected]


def test_an_explicit_sysfs_wins_even_if_its_cards_are_hidden(nvidia_host, amd_host, monkeypatch):
    nvidia_host(L4)
    amd_host(kfd.GFX1201)
    monkeypatch.setattr(installed, "torch_vendor", lambda: "nvidia")
    assert targets() == ["gfx1201:64"]
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    assert targets() == ["cpu"]


def test_activity(nvidia_host):
    nvidia_host(MIG, H100, FORBIDDEN, BUSY_A100)
    assert activities() == [
        [0.0, 80 * GIB, 80 * GIB, {}],
        [0.93, 75 * GIB, 80 * GIB, {"4242": 5 * GIB, "77": 0}],
        [None, 80 * GIB, 80 * GIB, {}],
    ]


def test_activity_without_nvml_is_unknown(nvidia_host, monkeypatch):
    nvidia_host(H100)
    monkeypatch.setenv("STANDIN_NVML_STATUS", "9")
    assert activities() == [[None] * 4]
