"""NVIDIA GPUs: NVML names them, and the CUDA driver gives their order and SM counts."""

import os
from typing import Any

from tuner.core.target import Device, Target
from tuner.devices import child, environment
from tuner.devices.environment import CUDA_MASK, CUDA_ORDER
from tuner.devices.findings import Findings

Row = dict[str, Any]


def probe() -> Findings:
    if environment.hides_all(os.environ.get(CUDA_MASK)):
        return Findings()
    try:
        answer = child.ask("nvidia")
    except child.ProbeFailed as error:
        return Findings(problems=[str(error)], complete=False)
    nvml, cuda, problems = answer["nvml"], answer["cuda"], answer["problems"]
    if cuda is not None:
        devices = [_cuda_device(index, row, nvml or []) for index, row in enumerate(cuda)]
        return Findings(devices, "nvml" if nvml else "cuda", problems)
    if nvml:
        return _from_nvml_alone(nvml, problems or ["libcuda.so.1 cannot be loaded"])
    return Findings(problems=problems, complete=not problems)


def identity(uuid: str, name: str) -> str:
    """NVML's spelling of a UUID that CUDA gave."""
    return f"MIG-{uuid}" if "MIG" in name.split() else f"GPU-{uuid}"


def selection(index: int) -> dict[str, str]:
    """By the mask's own entry, as a rule a number: some libraries cannot parse a UUID there."""
    select = {CUDA_MASK: environment.mask_entry(os.environ.get(CUDA_MASK), index)}
    if CUDA_ORDER in os.environ:
        select[CUDA_ORDER] = os.environ[CUDA_ORDER]
    return select


def _cuda_device(index: int, row: Row, nvml: list[Row]) -> Device:
    known = next((card for card in nvml if card["uuid"].endswith(row["uuid"])), None)
    uuid = known["uuid"] if known else identity(row["uuid"], row["name"])
    select = {CUDA_MASK: uuid} if uuid.startswith("MIG-") else selection(index)
    name = row["name"] or (known["name"] if known else "")
    return Device(index, _target(row, row["units"]), name, uuid, select)


def _from_nvml_alone(rows: list[Row], problems: list[str]) -> Findings:
    """In PCI order, which is CUDA's too if the cards are alike."""
    found = Findings([], "nvml", problems)
    positions = environment.visible(os.environ.get(CUDA_MASK), [row["uuid"] for row in rows])
    for index, row in enumerate(rows[position] for position in positions):
        if units := _estimated_units(row):
            select = {CUDA_MASK: row["uuid"]}
            found.devices.append(
                Device(index, _target(row, units), row["name"], row["uuid"], select)
            )
        else:
            found.problems.append(f"NVML cannot describe {row['name'] or 'a GPU'}")
            found.complete = False
    return found


def _estimated_units(row: Row) -> int:
    if not row["capability"] or not row["uuid"]:
        return 0
    cores_per_unit = 64 if tuple(row["capability"]) in ((6, 0), (7, 0), (7, 5), (8, 0)) else 128
    return int(row.get("units") or (row.get("cores") or 0) // cores_per_unit)


def _target(row: Row, units: int) -> Target:
    major, minor = row["capability"]
    return Target(f"sm_{major}{minor}", units)
