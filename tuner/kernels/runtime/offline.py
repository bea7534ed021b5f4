"""Compiles plans for any target, in a process that needs no GPU, and inspects the binaries."""

import re
import subprocess
from contextlib import suppress
from typing import Any

from triton import knobs

from tuner.compat import triton as compat
from tuner.core.errors import TunerError
from tuner.core.target import Target
from tuner.core.tunable import Binary
from tuner.kernels.runtime import sass
from tuner.kernels.runtime.amdgcn import has_lds_race, release_problem
from tuner.kernels.runtime.binaries import Specialization, mark_ready, specializations
from tuner.kernels.runtime.plan import COUNTERS, Call, Plan, Pointer

_MATRIX_INSTRUCTION = re.compile(r"v_mfma|v_wmma|mma\.sync|wgmma\.mma|tcgen05\.mma")
_AMD_USAGE = (r"\.vgpr_spill_count:\s*(\d+)", r"\.vgpr_count:\s*(\d+)", r"; Occupancy:\s*(\d+)")


def compile_plan(plan: Plan, call: Call, target: Target) -> list[Binary]:
    compat.compile_for(target)
    compiled = []
    for signature, each in {s.signature: s for s in specializations(plan, call, target)}.items():
        kernel = compile_checked(each)
        compat.build_launcher(kernel, target)
        mark_ready(signature)
        compiled.append(binary_of(kernel))
    return compiled


def compile_checked(specialization: Specialization) -> Any:
    """Refuses a binary that lacks a wait for its matrix unit, its waves or its workgroups.

    Such a race seldom shows, so no comparison with a reference would catch it.
    """
    kernel, arguments = specialization.compile(), specialization.launch.arguments.values()
    if not (assembly := kernel.asm.get("amdgcn")):
        if sass.leaves_operands_in_flight(kernel.asm["ptx"]) and _races_with_wgmma(kernel):
            raise TunerError(f"{kernel.name} can overwrite registers that a wgmma still reads")
        return kernel
    arch = kernel.metadata.target.arch
    signals = any(isinstance(value, Pointer) and value.name == COUNTERS for value in arguments)
    if signals and (problem := release_problem(assembly, arch)):
        raise TunerError(
            f"{kernel.name} {problem} before its atomic, so another workgroup could read stale sums"
        )
    if has_lds_race(assembly, arch):
        raise TunerError(f"{kernel.name} can pass a barrier with a store to LDS in flight")
    return kernel


def _races_with_wgmma(kernel: Any) -> bool:
    """Disassembling takes longer than loading, so the verdict is kept beside the cubin."""
    racy, sound = (sass.cubin_of(kernel).with_suffix(each) for each in (".racy", ".sound"))
    if racy.exists() or sound.exists():
        return racy.exists()
    is_racy = sass.has_wgmma_race(sass.disassemble(kernel))
    with suppress(OSError):  # a cache may be read-only
        (racy if is_racy else sound).touch()
    return is_racy


def binary_of(kernel: Any) -> Binary:
    is_amd = "hsaco" in kernel.asm
    assembly = kernel.asm.get("amdgcn" if is_amd else "ptx", "")  # other people's may have none
    usage = (_number(each, assembly) for each in _AMD_USAGE) if is_amd else _nvidia_usage(kernel)
    has_matrix_unit = bool(_MATRIX_INSTRUCTION.search(assembly))
    return Binary(kernel.name, kernel.metadata.shared, has_matrix_unit, *usage)


def _nvidia_usage(kernel: Any) -> tuple[int | None, int | None]:
    """Spills and registers."""
    usage = ""
    with suppress(OSError, RuntimeError, KeyError):
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", sass.cubin_of(kernel)]
        usage = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    stack = _number(r"STACK:(\d+)", usage)
    return stack and stack // 4, _number(r"REG:(\d+)", usage)


def _number(pattern: str, text: str) -> int | None:
    return int(found[1]) if (found := re.search(pattern, text)) else None
