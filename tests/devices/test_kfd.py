import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import kfd
from support.kfd import GFX90A, GFX942, GFX942_CPX, GFX1100, GFX1151, GFX1201

from tuner.core.target import Target
from tuner.devices import blind_environment, detect
from tuner.devices.detection import survey

RECORDED = Path(__file__).resolve().parents[3] / "shared/devices/kfd"
A, B, C = "gfx1100:70", "gfx1201:64", "gfx90a:104"

pytestmark = pytest.mark.usefixtures("nvidia_host")


def targets():
    return [str(device.target) for device in detect()]


def test_each_card_of_a_mixed_host_has_its_own_target(amd_host):
    amd_host(GFX1100, GFX1201, GFX90A, GFX942, GFX1151)
    assert targets() == [A, B, C, "gfx942:304", "gfx1151:40"]
    assert detect()[2].to_json() == {
        "index": 2, "target": C, "arch": "gfx90a", "units": 104, "wave": 64, "name": GFX90A.name,
    }  # fmt: skip
    assert detect()[0].name == "AMD gfx1100"


def test_partitions_are_devices_and_nodes_sort_as_numbers(amd_host):
    amd_host(GFX942_CPX, GFX942, GFX90A)
    assert targets() == ["gfx942:38"] * 8 + ["gfx942:304", C]
    assert len({device.identity for device in detect()}) == 10


def test_partitions_with_one_address_still_differ(amd_host):
    sysfs = amd_host(GFX942_CPX)
    for index in range(8):
        with (kfd.node(sysfs, index) / "properties").open("a") as file:
            file.write("location_id 1280\n")
    assert len({device.identity for device in detect()}) == 8


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ({"HIP": "2,0"}, [C, A]),
        ({"CUDA": "1"}, [B]),
        ({"HIP": "0", "CUDA": "1"}, [A]),
        ({"ROCR": "2,1"}, [C, B]),
        ({"ROCR": "2,1", "HIP": "1"}, [B]),
        ({"ROCR": "2,1", "CUDA": "0"}, [C]),
        ({"ROCR": "1", "HIP": "1"}, ["cpu"]),
        ({"ROCR": f"{kfd.uuid(2)},0"}, [C, A]),
        ({"ROCR": kfd.uuid(1)[:8].upper()}, [B]),
        ({"ROCR": "GPU-0a"}, ["cpu"]),
        ({"HIP": "1, 1 ,0"}, [B, A]),
        ({"HIP": "1,7,0"}, [B]),
        ({"HIP": "-1"}, ["cpu"]),
        ({"HIP": "", "CUDA": "0"}, ["cpu"]),
        ({"ROCR": ""}, ["cpu"]),
    ],
)
def test_masks(amd_host, monkeypatch, masks, expected):
    amd_host(GFX1100, GFX1201, GFX90A)
    for name, mask in masks.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", mask)
    assert targets() == expected


def test_select_leaves_that_card_alone_under_any_masks(amd_host):
    amd_host(GFX1100, replace(GFX942_CPX, partitions=2), GFX1201)
    entry = st.sampled_from([*"0011223349", "-1", "", "x", "²", kfd.uuid(0), kfd.uuid(1)])
    masks = st.lists(entry, max_size=4).map(",".join)

    @given(st.dictionaries(st.sampled_from(sorted(blind_environment())), masks))
    def check(variables):
        with mock.patch.dict(os.environ, variables):
            devices = detect()
            assert [device.index for device in devices] == list(range(len(devices)))
            for device in devices:
                with mock.patch.dict(os.environ, device.select):
                    assert detect() == [replace(device, index=0)]

    check()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"": "11.0.0"}, ["gfx1100:12", "gfx1100:64"]),
        ({"": "9.0.10"}, ["gfx90a:12", "gfx90a:64"]),
        ({"_2": "11.0.2"}, ["gfx1102:12", B]),
        ({"": "11.0.0", "_3": "12.0.1"}, ["gfx1100:12", B]),
        ({"": "gfx1100"}, ["gfx1103:12", B]),
        ({"": "11.0.99"}, ["gfx1103:12", B]),
    ],
)
def test_architecture_override(amd_host, monkeypatch, variables, expected):
    amd_host(kfd.Gpu("gfx1103", 12), GFX1201)
    for suffix, version in variables.items():
        monkeypatch.setenv(f"HSA_OVERRIDE_GFX_VERSION{suffix}", version)
    assert targets() == expected


def test_an_old_kernel_is_read_by_pci_id(amd_host):
    amd_host(kfd.Gpu("", 120, device_id=0x738C))
    assert targets() == ["gfx908:120"]


def test_a_card_that_cannot_be_described_keeps_its_index(amd_host):
    amd_host(kfd.Gpu("", 36), GFX1201)
    found = survey()
    assert [(device.index, str(device.target)) for device in found.devices] == [(1, B)]
    assert found.problems == ["the architecture of the AMD GPU at 0000:e3:00.0 is unknown"]


def test_a_container_counts_only_the_cards_it_can_open(amd_host, default_sysfs, tmp_path):
    sysfs = amd_host(GFX1100, GFX1201, GFX90A)
    identity = detect()[2].identity
    (kfd.node(sysfs, 0) / "properties").unlink()
    (tmp_path / "dev/dri/renderD129").unlink()
    (device,) = detect()
    assert (device.identity, device.select["ROCR_VISIBLE_DEVICES"]) == (identity, "0")
    (tmp_path / "dev/kfd").unlink()
    assert targets() == ["cpu"]
    assert "no access" in survey().problems[0]


def test_any_properties_file_gives_valid_targets(amd_host):
    path = kfd.node(amd_host(GFX1100, GFX1201), 0) / "properties"
    names = st.sampled_from(["simd_count", "simd_per_cu", "gfx_target_version", "location_id"])
    values = st.integers(-1, 200_000).map(str) | st.text(max_size=4)

    @example(["simd_count 200000", "simd_per_cu 1", "gfx_target_version 90402"], b"")
    @given(st.lists(st.tuples(names, values).map(" ".join)), st.binary(max_size=20))
    def check(lines, junk):
        path.write_bytes("\n".join(lines).encode() + b"\n" + junk)
        devices = detect()
        assert str(devices[-1].target) == B
        assert all(Target.parse(str(device.target)) == device.target for device in devices)

    check()


@pytest.mark.skipif(not RECORDED.is_dir(), reason="needs the recorded topologies")
@pytest.mark.parametrize(
    ("host", "count", "target"),
    [
        ("mi210_x8", 8, C),
        ("mi300x_cpx", 63, "gfx942:38"),
        ("mi308x_cpx", 32, "gfx942:20"),
        ("vega10_old_kernel", 1, "gfx900:64"),
    ],
)
def test_recorded_hosts(tmp_path, host, count, target):
    (tmp_path / "sys/class/kfd/kfd").mkdir(parents=True)
    (tmp_path / "sys/class/kfd/kfd/topology").symlink_to(RECORDED / host)
    assert targets() == [target] * count
    assert len({device.identity for device in detect()}) == count
