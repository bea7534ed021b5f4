"""Each broken installation is a folder put ahead of the real packages."""

import json

import pytest
from support import kfd

from tuner.core.home import Home
from tuner.devices import amd
from tuner.devices.detection import survey
from tuner.diagnosis import doctor, software

ROCM_TORCH_WITHOUT_THE_ARCH = """
class cuda:
    get_arch_list = staticmethod(lambda: ["gfx942", "gfx1100"])
def ones(*_, **__):
    raise RuntimeError("HIP error: invalid device function\\nFor debugging consider ...")
"""
VISIBLE = dict.fromkeys(("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "0")


def examine(site, status, ahead=None, **variables):
    if ahead:
        variables["PYTHONPATH"] = f"{ahead}:{site.environment['PYTHONPATH']}"
    printed = site.run("doctor --json", status=status, **variables).stdout
    findings = {finding["check"]: finding for finding in json.loads(printed)["findings"]}
    assert all(finding["remedy"] for finding in findings.values() if finding["level"] != "ok")
    return findings, printed


def package(folder, name, code="", *distributions):
    (folder / name).mkdir(parents=True)
    (folder / name / "__init__.py").write_text(code)
    for distribution in distributions:
        (folder / f"{distribution}.dist-info").mkdir()
    return folder


@pytest.mark.slow
def test_a_sound_machine_really_launches(site):
    findings, _ = examine(site, 0)
    assert findings["launch"]["level"] == "ok"
    assert findings["devices"]["found"] == "no GPU was found"


def test_a_torch_without_the_card_s_architecture(site, tmp_path):
    packages = package(tmp_path / "packages", "torch", ROCM_TORCH_WITHOUT_THE_ARCH)
    (packages / "torch" / "version.py").write_text("hip = '7.0'\n")
    package(packages, "amdsmi", "raise AttributeError('undefined symbol: amdsmi_get_x')")
    sysfs = kfd.build(tmp_path / "sys", [kfd.Gpu("gfx1103", 12)])
    findings, _ = examine(site, 1, packages, TUNER_SYSFS=str(sysfs), **VISIBLE)
    assert "no code for gfx1103, only for gfx942, gfx1100" in findings["launch"]["found"]
    assert findings["torch"]["level"] == "ok"
    assert (findings["amdsmi"]["level"], "amdsmi_get_x" in findings["amdsmi"]["found"]) == (
        "problem",
        True,
    )


@pytest.mark.parametrize(("version", "platform"), [("", "the CPU only"), ("cuda = '13'", "CUDA")])
def test_a_torch_for_no_gpu_or_another_vendor_s(site, tmp_path, version, platform):
    packages = package(tmp_path / "packages", "torch")
    (packages / "torch" / "version.py").write_text(version)
    sysfs = kfd.build(tmp_path / "sys", [kfd.GFX1100])
    override = {"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}
    findings, _ = examine(site, 1, packages, TUNER_SYSFS=str(sysfs), **VISIBLE, **override)
    assert f"built for {platform}, but the GPU is AMD's" in findings["torch"]["found"]
    assert "11.0.0" in findings["override"]["found"]


@pytest.mark.slow
def test_two_tritons_a_daemon_on_another_and_no_password(site, tmp_path):
    site.run("daemon start")
    packages = package(
        tmp_path / "packages", "triton", "", "triton-3.6.0", "triton_rocm-3.6.0+git1"
    )
    package(packages, "torch")
    url = f"postgresql://me:s3cret@/tuner?host={tmp_path}"
    findings, printed = examine(site, 1, packages, TUNER_DATABASE_URL=url)
    assert findings["triton"]["remedy"].startswith("pip uninstall triton triton_rocm,")
    assert [findings[name]["level"] for name in ("daemon", "database")] == ["problem"] * 2
    assert "s3cret" not in printed


def test_amd_s_triton_over_torch_s(monkeypatch):
    monkeypatch.setattr(software, "triton_build", lambda: "amd_triton-3.7.0+git1+triton-3.6.0 (1)")
    assert next(software.check_triton()).remedy.startswith("pip uninstall amd_triton triton,")


def test_no_access_to_kfd(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_SYSFS", str(kfd.build(tmp_path / "sys", [kfd.GFX942])))
    monkeypatch.setattr(amd, "DEV", tmp_path / "dev")
    finding = next(software.check_devices(survey()))
    assert (finding.check, finding.level, "render" in finding.remedy) == ("kfd", "problem", True)


def test_a_home_on_nfs(tmp_path, monkeypatch):
    for folder in ("my files", "my files/local"):
        (tmp_path / folder).mkdir()
    mounts = f"/dev/a / ext4 rw\nfiler:/x {tmp_path}/my\\040files nfs4 rw\n"
    (tmp_path / "mounts").write_text(f"{mounts}tmpfs {tmp_path}/my\\040files/local tmpfs rw\n")
    monkeypatch.setattr(doctor, "MOUNTS", tmp_path / "mounts")
    assert next(doctor.check_home(Home(tmp_path / "my files/tuner"))).level == "problem"
    assert next(doctor.check_home(Home(tmp_path / "my files/local/tuner"))).level == "ok"
