"""Tries the probes in turn. A process uses one vendor's GPUs, so the first that finds any wins."""

import os
from dataclasses import replace
from pathlib import Path

from tuner.core.errors import TunerError
from tuner.core.target import CPU, Device, Target
from tuner.devices import amd, child, environment, installed, kfd, nvidia
from tuner.devices.environment import CUDA_MASK, HIP_MASK
from tuner.devices.findings import Findings

CPU_DEVICE = Device(0, CPU, "CPU (Triton's interpreter)", "cpu", environment.blind_environment())
WSL_GPU = Path("/dev/dxg")


def survey() -> Findings:
    """`detect()`, with where its answer came from and what went wrong on the way."""
    found = _find_gpus()
    return found if found.devices else replace(found, devices=[CPU_DEVICE], source="none")


def _find_gpus() -> Findings:
    if environment.sysfs_is_explicit() and (cards := kfd.cards(environment.sysfs())):
        return amd.visible_devices(cards, "kfd")
    vendor = installed.torch_vendor()
    # Many hosts have a Ryzen's integrated GPU beside the NVIDIA card that their torch is for.
    probes = (nvidia.probe, amd.probe) if vendor == "nvidia" else (amd.probe, nvidia.probe)
    problems: list[str] = []
    complete = True
    for probe in probes:
        found = probe()
        problems += found.problems
        complete = complete and found.complete
        if found.devices or (not complete and vendor != "cpu"):
            break
    under_wsl = not found.devices and os.access(WSL_GPU, os.F_OK)
    if vendor != "cpu" and (under_wsl or not complete):
        try:
            if devices := _ask_torch():
                return Findings(devices, "torch", problems)
        except TunerError as error:
            problems.append(str(error))
    return replace(found, problems=problems, complete=complete)


def _ask_torch() -> list[Device]:
    mask = environment.hip_mask() if installed.torch_vendor() == "amd" else os.getenv(CUDA_MASK)
    if environment.hides_all(mask):
        return []
    devices: list[Device] = []
    for index, row in enumerate(child.ask("torch")):
        target, identity = Target.parse(row["target"]), row["identity"]
        if target.vendor == "amd":
            select = dict.fromkeys((HIP_MASK, CUDA_MASK), environment.mask_entry(mask, index))
        else:
            select = nvidia.selection(index)
        if any(device.identity == identity for device in devices):
            identity = f"{identity}-{index}"
        devices.append(Device(index, target, row["name"] or target.arch, identity, select))
    return devices
