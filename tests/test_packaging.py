"""Installed outside the checkout, the loop still runs: so migrations and configs ship."""

import subprocess
import sys

import pytest
from support.installation import ROOT, Installation

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def test_an_installed_wheel_tunes_a_shape(tmp_path, monkeypatch):
    pytest.importorskip("hatchling")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("triton_tuner-*.whl")
    subprocess.run([*PIP, "install", *OFFLINE, "--target", tmp_path / "lib", wheel], check=True)
    assert not list(tmp_path.glob("lib/*.pth"))
    monkeypatch.chdir(tmp_path)
    with Installation(tmp_path / "home", PYTHONPATH=str(tmp_path / "lib")) as site:
        site.configure(trials=2)
        where = "from tuner.core.resources import shipped; print(shipped('migrations'))"
        assert site.python(where).stdout.startswith(str(tmp_path))
        assert list((tmp_path / "lib").rglob("configs/winners/sm_90-132.json"))
        site.run("daemon start")
        assert site.miss("linear", m=2, n=32, k=32, dtype="fp16") == "default"
        site.run("wait --timeout 200")
        assert site.miss("linear", m=2, n=32, k=32, dtype="fp16") == "tuned"
