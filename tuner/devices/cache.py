"""Remembers detection, which starts processes, so that an application's lookup reads one file."""

import json
import os
import sys
import time
import zlib
from contextlib import suppress
from pathlib import Path

from tuner.core.home import Home, write_atomically
from tuner.core.target import Device, Target
from tuner.devices import environment, files

VERSION = 1
MAX_FILES = 64
# An answer reached despite a problem, such as a driver that hung, may not be the lasting one.
PROVISIONAL_SECONDS = 60.0

_FOLDER = "devices"
_VARIABLES = (
    environment.ROCR_MASK,
    environment.HIP_MASK,
    environment.CUDA_MASK,
    environment.CUDA_ORDER,
    environment.ARCH_OVERRIDE,
    environment.SYSFS,
)
_PREFIXES = (
    environment.ARCH_OVERRIDE,
    "NVIDIA_VISIBLE_DEVICES",
    "CUDA_MPS_",
    "ROCM_",
    "LD_LIBRARY",
)

_known: dict[tuple[object, ...], list[Device]] = {}


def cached_devices(home: Home) -> list[Device]:
    """What `detect()` returns. A home that cannot be used costs a detection, and nothing else."""
    environment_key = (home.root, *map(os.environ.get, _VARIABLES))
    if environment_key not in _known:
        _known[environment_key] = _load_or_detect(home)
    return list(_known[environment_key])


def _load_or_detect(home: Home) -> list[Device]:
    key = _key()
    path = home.root / _FOLDER / f"{zlib.crc32(key.encode()):08x}.json"
    if devices := _load(path, key):
        return devices
    from tuner.devices.detection import survey

    found = survey()
    rows = [[d.index, str(d.target), d.name, d.identity, d.select] for d in found.devices]
    record = {"key": key, "made": time.time(), "doubtful": bool(found.problems), "devices": rows}
    with suppress(OSError):
        folder = home.folder(_FOLDER)
        write_atomically(path, json.dumps(record))
        for old in sorted(folder.iterdir(), key=os.path.getmtime)[:-MAX_FILES]:
            old.unlink()
    return found.devices


def _load(path: Path, key: str) -> list[Device]:
    """Empty if the file is missing, damaged or out of date."""
    try:
        record = json.loads(path.read_bytes()) if path.is_file() else {}
        if record["key"] != key:
            return []
        if record["doubtful"] and abs(time.time() - record["made"]) > PROVISIONAL_SECONDS:
            return []
        return [
            Device(int(index), Target.parse(target), str(name), str(identity), dict(select))
            for index, target, name, identity, select in record["devices"]
        ]
    except Exception:
        return []


def _key() -> str:
    """Whatever changes the answer. Containers and hosts may share one home."""
    topology = environment.sysfs() / "class/kfd/kfd/topology"
    mig = Path("/proc/driver/nvidia/capabilities")
    facts = {
        "version": VERSION,
        "boot": files.text(Path("/proc/sys/kernel/random/boot_id")),
        "host": os.uname().nodename,
        "user": [os.getuid(), sorted(os.getgroups())],
        "python": sys.prefix,
        "variables": {
            name: value
            for name, value in os.environ.items()
            if name in _VARIABLES or name.startswith(_PREFIXES)
        },
        "dev": [n for n in files.names(Path("/dev")) if n.startswith(("nvidia", "kfd", "dxg"))],
        "dri": files.names(Path("/dev/dri")),
        # Cards can be partitioned anew without a boot.
        "kfd": [files.text(topology / "generation_id"), files.names(topology / "nodes")],
        "mig": [files.names(mig / gpu / "mig") for gpu in files.names(mig)],
    }
    return json.dumps(facts, sort_keys=True)
