import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import kfd

from tuner.devices import amd, cache, detection, installed

_PREFIXES = ("ROCR_", "HIP_", "HSA_", "ROCM_", "CUDA_VISIBLE", "CUDA_DEVICE", "GPU_ENABLE")


@pytest.fixture(autouse=True)
def _plain_host(request, monkeypatch, tmp_path):
    """No masks, no AMD card and no GPU build of torch, whatever this machine has."""
    if request.node.get_closest_marker("gpu"):
        return
    for name in [name for name in os.environ if name.startswith(_PREFIXES)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TUNER_SYSFS", str(tmp_path / "sys"))
    monkeypatch.setattr(amd, "DEV", tmp_path / "dev")
    monkeypatch.setattr(detection, "WSL_GPU", tmp_path / "dev/dxg")
    monkeypatch.setattr(cache, "_known", {})
    if "real_installation" not in request.fixturenames:
        monkeypatch.setattr(installed, "has_amdsmi", lambda: False)
        monkeypatch.setattr(installed, "torch_vendor", lambda: "cpu")


@pytest.fixture
def real_installation():
    """Asking for this leaves `tuner.devices.installed` as it is."""


@pytest.fixture
def amd_host(tmp_path):
    """Builds the tree that TUNER_SYSFS names, and the device files of its GPUs."""

    def build(*gpus):
        (tmp_path / "dev/dri").mkdir(parents=True, exist_ok=True)
        (tmp_path / "dev/kfd").touch()
        for index in range(sum(gpu.partitions for gpu in gpus)):
            (tmp_path / f"dev/dri/renderD{128 + index}").touch()
        return kfd.build(tmp_path / "sys", gpus)

    return build


@pytest.fixture
def default_sysfs(monkeypatch):
    """Makes the fake tree count as /sys does, which wins over no other probe."""
    monkeypatch.setattr("tuner.devices.environment.sysfs_is_explicit", lambda: False)


@pytest.fixture(scope="session")
def nvidia_libraries(tmp_path_factory):
    headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    if not shutil.which("cc") or not (headers / "cuda.h").exists():
        pytest.skip("needs a C compiler and Triton's cuda.h")
    folder = tmp_path_factory.mktemp("nvidia")
    source, library = Path(__file__).with_name("nvidia_standin.c"), folder / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-I", headers, source, "-o", library], check=True)
    shutil.copy(library, folder / "libnvidia-ml.so.1")
    return folder


@pytest.fixture
def nvidia_host(nvidia_libraries, monkeypatch, tmp_path):
    """Shows child processes these cards: "kind major minor SMs cores busy name", in PCI order."""

    def show(*cards):
        (tmp_path / "cards").write_text("".join(f"{card}\n" for card in cards))

    show()
    monkeypatch.setenv("STANDIN_CARDS", str(tmp_path / "cards"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvidia_libraries), prepend=os.pathsep)
    return show
