"""Compiles plans for any target, in a process that has no GPU and launches nothing."""

import re
import subprocess
from contextlib import suppress
from typing import Any

from triton import knobs

from tuner.compat import triton as compat
from tuner.core.target import Target
from tuner.core.tunable import Binary
from tuner.kernels.runtime.binaries import ready_marker, specializations
from tuner.kernels.runtime.plan import Call, Plan

_MATRIX_INSTRUCTION = re.compile(r"v_mfma|v_wmma|mma\.sync|wgmma\.mma|tcgen05\.mma")
_AMD_SPILLS = re.compile(r"\.vgpr_spill_count:\s*(\d+)")
_NVIDIA_STACK = re.compile(rb"STACK:(\d+)")


def compile_plan(plan: Plan, call: Call, target: Target) -> list[Binary]:
    compat.compile_for(target)
    compiled = []
    for signature, each in {s.signature: s for s in specializations(plan, call, target)}.items():
        kernel = each.compile()
        compat.build_launcher(kernel, target)
        marker = ready_marker(signature)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        compiled.append(binary_of(kernel))
    return compiled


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
