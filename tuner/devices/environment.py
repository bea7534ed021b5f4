"""The variables that decide which GPUs a process sees, read as the vendors' runtimes read them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

ROCR_MASK = "ROCR_VISIBLE_DEVICES"
HIP_MASK = "HIP_VISIBLE_DEVICES"
CUDA_MASK = "CUDA_VISIBLE_DEVICES"
CUDA_ORDER = "CUDA_DEVICE_ORDER"
ARCH_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
SYSFS = "TUNER_SYSFS"


def blind_environment() -> dict[str, str]:
    """Variables that hide every GPU from a child process."""
    return {ROCR_MASK: "", HIP_MASK: "", CUDA_MASK: ""}


def sysfs() -> Path:
    return Path(os.environ.get(SYSFS) or "/sys")


def sysfs_is_explicit() -> bool:
    return sysfs() != Path("/sys")


def hip_mask() -> str | None:
    return os.environ.get(HIP_MASK, os.environ.get(CUDA_MASK))


def hides_all(mask: str | None) -> bool:
    return mask is not None and mask.strip() in ("", "-1")


def visible(mask: str | None, uuids: Sequence[str]) -> list[int]:
    """The positions that `mask` leaves, in its order. It ends at its first invalid entry."""
    if mask is None:
        return list(range(len(uuids)))
    positions: list[int] = []
    for entry in mask.split(","):
        position = _position(entry.strip().lower(), uuids)
        if position is None:
            break
        if position not in positions:
            positions.append(position)
    return positions


def mask_entry(mask: str | None, index: int) -> str:
    """What a mask must say to leave only the device that has `index` under `mask`."""
    entries = list(dict.fromkeys(entry.strip() for entry in (mask or "").split(",")))
    return entries[index] if mask and index < len(entries) else str(index)


def _position(entry: str, uuids: Sequence[str]) -> int | None:
    if re.fullmatch(r"[0-9]{1,6}", entry):
        return int(entry) if int(entry) < len(uuids) else None
    if not re.match(r"(gpu|mig)-.", entry):
        return None
    # A UUID may be cut short, as long as it fits one card only. Partitions may share theirs.
    matches = {uuid for uuid in uuids if uuid.lower().startswith(entry)}
    return uuids.index(matches.pop()) if len(matches) == 1 else None
