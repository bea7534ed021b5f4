"""Compiles plans for any target, in a process that has no GPU and launches nothing."""

import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from tuner.core.target import Target
from tuner.core.tunable import Binary
from tuner.kernels.runtime import binaries
from tuner.kernels.runtime.plan import Call, Plan

_MATRIX_INSTRUCTION = re.compile(r"v_mfma|v_wmma|mma\.sync|wgmma\.mma|tcgen05\.mma")
_AMD_SPILLS = re.compile(r"\.vgpr_spill_count:\s*(\d+)")
_NVIDIA_STACK = re.compile(rb"STACK:(\d+)")


@dataclass(frozen=True)
class StandInDriver:
    """As much of a driver as the ordinary launch path needs in order to compile."""

    target: Target
    cache_folder: str

    def get_current_target(self) -> Any:
        if self.target.vendor == "amd":
            return GPUTarget("hip", self.target.arch, self.target.chip.wave)
        return GPUTarget("cuda", self.target.capability, self.target.chip.wave)

    def get_current_device(self) -> Any:
        # Triton keeps kernels in memory by device. Another folder must be filled anew.
        return self.target.arch, self.cache_folder

    def get_current_stream(self, _device: Any = None) -> int:
        return 0


def compile_plan(plan: Plan, call: Call, target: Target) -> list[Binary]:
    driver.set_active(StandInDriver(target, binaries.cache_folder()))
    buffers, compiled = plan.buffers(call), {}
    for launch in plan.needed:
        arguments = binaries.stand_ins(launch, buffers, target)
        signature = binaries.signature(launch, arguments, target)
        if signature not in compiled:
            kernel = binaries.build(launch, arguments)
            build_launcher(kernel, target)
            marker = binaries.ready_marker(signature)
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
            compiled[signature] = binary_of(kernel)
    return list(compiled.values())


def build_launcher(kernel: Any, target: Target) -> None:
    """Triton 3.6 also runs a C compiler for each signature. Spare the application that wait.

    It needs the vendor's driver library, so on a host without that GPU there is nothing to build.
    """
    with suppress(Exception):
        if target.vendor == "amd":
            from triton.backends.amd.driver import HIPLauncher as Launcher
        else:
            from triton.backends.nvidia.driver import CudaLauncher as Launcher
        Launcher(kernel.src, kernel.metadata)


def binary_of(kernel: Any) -> Binary:
    assembly = kernel.asm["amdgcn" if "amdgcn" in kernel.asm else "ptx"]
    return Binary(
        name=kernel.name,
        shared_bytes=kernel.metadata.shared,
        matrix_unit=bool(_MATRIX_INSTRUCTION.search(assembly)),
        spills=_spills(kernel),
    )


def _spills(kernel: Any) -> int | None:
    """In 32-bit registers for each thread."""
    if "amdgcn" in kernel.asm:
        found = _AMD_SPILLS.search(kernel.asm["amdgcn"])
        return int(found[1]) if found else None
    with suppress(OSError, RuntimeError, KeyError):
        tool, cubin = knobs.nvidia.cuobjdump.path, kernel.metadata_group[f"{kernel.name}.cubin"]
        usage = subprocess.run([tool, "-res-usage", cubin], capture_output=True, check=False).stdout
        if stack := _NVIDIA_STACK.search(usage):
            return int(stack[1]) // 4
    return None
