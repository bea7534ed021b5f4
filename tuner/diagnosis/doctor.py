"""The doctor: real launches, checks of the home and the daemon, and the facts for a bug report."""

import os
import platform
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tuner
from tuner.core.build import triton_build
from tuner.core.errors import TunerError
from tuner.core.home import Home
from tuner.core.target import CPU, Device
from tuner.daemon.process import Postponed, Worker, WorkerLost
from tuner.devices.detection import survey
from tuner.diagnosis import software, state
from tuner.diagnosis.software import Finding

MOUNTS = Path("/proc/self/mounts")

_NETWORK_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "ceph", "gpfs", "beegfs", "fuse.sshfs")
_MIN_FREE_BYTES = 2**20
_LAUNCH_SECONDS = 120.0
_SIGNS_OF_A_MISSING_ARCH = ("invalid device function", "no kernel image", "NoBinaryForGpu")
# By name, since other variables with these prefixes may hold passwords and tokens.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES", "GPU_ENABLE_WGP_MODE", "HIP_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION", "ROCM_PATH", "ROCR_VISIBLE_DEVICES", "TRITON_INTERPRET",
    "TUNER_BACKENDS", "TUNER_MODE",
)  # fmt: skip


def examine(home: Home) -> dict[str, Any]:
    found = survey()
    one_of_each = {device.target: device for device in reversed(found.devices)}
    findings = [
        *software.check_all(found),
        *(finding for device in one_of_each.values() for finding in check_launch(device)),
        *check_home(home),
    ]
    return {
        "ok": all(finding.level != "problem" for finding in findings),
        "versions": versions(),
        "devices": [device.to_json() for device in found.devices],
        "environment": variables(),
        "findings": [
            finding._replace(found=_anonymous(finding.found))._asdict() for finding in findings
        ],
    }


def versions() -> dict[str, str | None]:
    return {
        "tuner": tuner.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "torch": software.version_of("torch"),
        "triton": triton_build(),
    }


def variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def _anonymous(text: str) -> str:
    folder = os.path.expanduser("~")  # noqa: PTH111
    return text.replace(f"{folder}/", "~/") if Path(folder).parent != Path(folder) else text


def check_launch(device: Device) -> Iterator[Finding]:
    """In a process of its own, which a launch may crash."""
    on_cpu, where = device.target == CPU, f"device {device.index} ({device.target})"
    environment = {**device.select, "TRITON_INTERPRET": str(int(on_cpu))}
    worker = Worker("tuner.worker.first_launch", environment=environment)
    built_for: list[str] = []
    try:
        for step in ("architectures", "torch", "triton"):
            try:
                reply = worker.call(step, _LAUNCH_SECONDS, device="cpu" if on_cpu else "cuda")
            except (WorkerLost, Postponed, TunerError) as error:
                reply = {"failure": str(error)}
            if "failure" in reply:
                yield _diagnose(device, where, step, reply["failure"], built_for)
                return
            built_for = reply.get("architectures", built_for)
    finally:
        worker.stop()
    yield Finding("launch", "ok", f"torch and Triton both launch on {where}")


def _diagnose(device: Device, where: str, step: str, failure: str, built_for: list[str]) -> Finding:
    arch = device.target.arch
    lacking = any(sign in failure for sign in _SIGNS_OF_A_MISSING_ARCH)
    if step == "torch" and (lacking or (built_for and arch not in built_for)):
        found = f"this torch has no code for {arch}, only for {', '.join(built_for)}: {failure}"
        return Finding("launch", "problem", found, f"install a torch that is built for {arch}")
    if step == "triton":
        remedy = "install the Triton that this torch requires, and no other"
        return Finding("launch", "problem", f"Triton cannot launch on {where}: {failure}", remedy)
    remedy = "mend the other problems first; else install a torch that matches the driver"
    return Finding("launch", "problem", f"torch cannot launch on {where}: {failure}", remedy)


def check_home(home: Home) -> Iterator[Finding]:
    existing = next(path for path in (home.root, *home.root.parents) if os.path.exists(path))  # noqa: PTH110
    elsewhere = "set TUNER_HOME to a folder of your own on a local disk"
    if home.problem:
        yield Finding("home", "problem", home.problem, elsewhere)
        return
    if (system := _file_system(existing.resolve())).startswith(_NETWORK_SYSTEMS):
        found = f"{home.root} is on {system}, where SQLite's write-ahead log is unsafe"
        yield Finding("home", "problem", found, elsewhere)
    elif not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        found = f"{home.root} cannot be written, so misses are not tuned"
        yield Finding("home", "warning", found, elsewhere)
    elif (disk := shutil.disk_usage(existing)).total > 0 and disk.free < _MIN_FREE_BYTES:
        yield Finding("home", "problem", f"the disk of {home.root} is full", "free some of it")
    else:
        yield Finding("home", "ok", str(home.root))
    yield from state.check(home)


def _file_system(path: Path) -> str:
    """Of the deepest mount above `path`; of the latest, if several lie on top of each other."""
    try:
        rows = [line.split() for line in MOUNTS.read_text(errors="replace").splitlines()]
    except OSError:
        return ""
    systems = {Path(row[1].replace("\\040", " ")): row[2] for row in rows if len(row) > 2}
    return next((systems[above] for above in (path, *path.parents) if above in systems), "")
