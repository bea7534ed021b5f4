"""The real `amdsmi` package over a stand-in library. docs/devices.md says how to run these."""

import shutil
import sys

import pytest
from support import amdsmi_standin, kfd
from support.amdsmi_standin import Gpu, StandIn

from tuner.devices import child, installed
from tuner.devices.detection import survey

UNSET = pytest.param(None, marks=pytest.mark.skip(reason=f"{amdsmi_standin.VARIABLE} is not set"))

pytestmark = pytest.mark.usefixtures("real_installation", "nvidia_host", "default_sysfs")


@pytest.fixture(scope="module", params=amdsmi_standin.packages() or [UNSET])
def compiled(request, tmp_path_factory):
    return StandIn(request.param, tmp_path_factory.mktemp("rocm")).compile()


@pytest.fixture
def library(compiled, monkeypatch):
    monkeypatch.setattr(installed, "torch_vendor", lambda: "cpu")
    monkeypatch.syspath_prepend(compiled.package)
    monkeypatch.setenv("ROCM_PATH", str(compiled.rocm))
    return compiled


@pytest.fixture
def recent_library(library):
    if library.version < (6, 3):
        pytest.skip("this amdsmi tells no architecture")
    return library


def described():
    return [(str(device.target), device.name) for device in survey().devices]


def test_a_mixed_host_is_listed_in_hips_order(recent_library, monkeypatch, capfd):
    recent_library.show(
        [
            Gpu("gfx1201", 64, "AMD Radeon AI PRO R9700", bus=3, hip_id=1, node=2),
            Gpu("gfx1100", 70, "AMD Radeon PRO W7800", bus=7, hip_id=0, node=1),
        ]
    )
    found = survey()
    assert (found.source, found.problems) == ("amdsmi", [])
    assert [(str(device.target), device.identity) for device in found.devices] == [
        ("gfx1100:70", "amd-0000:07:00.0"),
        ("gfx1201:64", "amd-0000:03:00.0"),
    ]
    for name, value in found.devices[1].select.items():
        monkeypatch.setenv(name, value)
    assert described() == [("gfx1201:64", "AMD Radeon AI PRO R9700")]
    assert "amdsmi" not in sys.modules
    assert capfd.readouterr() == ("", "")


def test_gfx90a_without_a_name(recent_library):
    recent_library.show([Gpu("gfx90a", 104)])
    assert described() == [("gfx90a:104", "AMD gfx90a")]


def test_partitions(recent_library):
    recent_library.show([Gpu("gfx942", 20, "MI308X", node=2 + n, partition=n) for n in (1, 0, 2)])
    assert [device.identity[-4:] for device in survey().devices] == ["00.0", "00.1", "00.2"]


def test_the_kernel_fills_in_what_amdsmi_does_not_know(library, amd_host):
    amd_host(kfd.GFX1100, kfd.GFX1201)
    library.show([Gpu(None, None, "Second", kfd.bus(1)), Gpu(None, None, "First", kfd.bus(0))])
    assert described() == [("gfx1100:70", "First"), ("gfx1201:64", "Second")]


def test_amdsmi_fills_in_what_the_kernel_does_not_know(recent_library, amd_host):
    amd_host(kfd.Gpu("", 72))
    recent_library.show([Gpu("gfx1030", 72, "NAVI21", kfd.bus(0))])
    assert described() == [("gfx1030:72", "NAVI21")]


def test_partitions_that_amdsmi_shows_as_one_card(library, amd_host):
    amd_host(kfd.GFX942_CPX)
    library.show([Gpu("gfx942", 304, "MI300X", kfd.bus(0))])
    assert described() == [("gfx942:38", "MI300X")] * 8


def test_an_unknown_architecture_is_not_made_up(library):
    library.show([Gpu(None, 64)])
    found = survey()
    assert [device.identity for device in found.devices] == ["cpu"]
    assert "architecture" in found.problems[0]


@pytest.mark.parametrize(
    ("fault", "said"),
    [("crash", "signal 6"), ("hang", "no answer in 1 s"), ("refuse", "AmdSmiLibraryException")],
)
def test_a_failing_library_falls_back_to_the_kernel(library, amd_host, monkeypatch, fault, said):
    amd_host(kfd.GFX1100)
    library.show([], fault)
    if fault == "hang":
        monkeypatch.setitem(child.SECONDS, "amdsmi", 1)
    found = survey()
    assert (found.source, str(found.devices[0].target)) == ("kfd", "gfx1100:70")
    assert said in found.problems[0]


@pytest.mark.parametrize("rocm", ["absent", "another release"])
def test_a_package_without_its_library(library, amd_host, monkeypatch, tmp_path, capfd, rocm):
    amd_host(kfd.GFX1100)
    other = StandIn(library.package, tmp_path / "rocm")
    if rocm != "absent":
        other.compile(without=["amdsmi_get_gpu_vram_usage"])
    monkeypatch.setenv("ROCM_PATH", str(other.rocm))
    assert [target for target, _ in described()] == ["gfx1100:70"]
    assert capfd.readouterr() == ("", "")


def test_the_package_inside_rocm_is_found(recent_library, monkeypatch, tmp_path):
    recent_library.show([Gpu("gfx950", 128, "AMD Instinct MI350X")])
    shutil.copytree(recent_library.rocm, tmp_path / "rocm")
    (tmp_path / "rocm/share").mkdir()
    (tmp_path / "rocm/share/amd_smi").symlink_to(recent_library.package)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    sys.path.remove(str(recent_library.package))
    assert described() == [("gfx950:128", "AMD Instinct MI350X")]


def test_an_explicit_sysfs_wins(library, amd_host, monkeypatch):
    monkeypatch.setattr("tuner.devices.environment.sysfs_is_explicit", lambda: True)
    amd_host(kfd.GFX1100)
    library.show([Gpu("gfx942", 304, "MI300X", kfd.bus(0))])
    assert described() == [("gfx1100:70", "AMD gfx1100")]
