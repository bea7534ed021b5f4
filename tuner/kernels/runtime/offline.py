"""Compiles plans for any target, in a process that needs no GPU, and inspects the binaries."""

import re
import subprocess
from contextlib import suppress
from enum import Flag, auto
from typing import Any

from triton import knobs

from tuner.compat import triton as compat
from tuner.core.errors import TunerError
from tuner.core.target import Target
from tuner.core.tunable import Binary
from tuner.kernels.runtime.binaries import Specialization, ready_marker, specializations
from tuner.kernels.runtime.plan import COUNTERS, Call, Plan, Pointer

_MATRIX_INSTRUCTION = re.compile(r"v_mfma|v_wmma|mma\.sync|wgmma\.mma|tcgen05\.mma")
_AMD_USAGE = (r"\.vgpr_spill_count:\s*(\d+)", r"\.vgpr_count:\s*(\d+)", r"; Occupancy:\s*(\d+)")

# The lines of AMDGCN that bear on a release. A far branch adds its label to the program counter.
_EVENT = re.compile(
    r"""^\s*(?:
        (?P<store> (?:global|buffer|flat)_store (?!.*Folded\ Spill) )
        | (?P<atomic> (?:global|buffer|flat)_atomic )
        | (?P<write_back> buffer_wbl2 )
        | (?P<vmcnt> s_waitcnt\ .*vmcnt\(0\) )
        | (?P<storecnt> (?:s_waitcnt_vscnt\ null, | s_wait_storecnt\w*)\ 0x0\b )
        | (?P<barrier> s_barrier(?:_signal)?\b )
        | (?P<label> \.LBB\w+ ):
        | s_branch\ (?P<jump> \.LBB\w+ )
        | (?:s_cbranch\w+\  | s_add\w+\ .*\() (?P<branch> \.LBB\w+ )
        | (?P<end> s_endpgm | s_setpc )
    )""",
    re.MULTILINE | re.VERBOSE,
)


class _Pending(Flag):
    """What stands between a workgroup's stores and their release, on some path through the code."""

    STORES = auto()  # this wave's are in flight
    OTHER_WAVES = auto()  # passed the last barrier with theirs in flight
    DIRTY_L2 = auto()
    WRITE_BACK = auto()  # `buffer_wbl2` is in flight


_RELEASE_PROBLEMS = {
    _Pending.WRITE_BACK: "lacks the wait after buffer_wbl2",
    _Pending.DIRTY_L2: "does not write its L2 back",
    _Pending.STORES | _Pending.OTHER_WAVES: "does not wait for every wave's stores",
}


def compile_plan(plan: Plan, call: Call, target: Target) -> list[Binary]:
    compat.compile_for(target)
    compiled = []
    for signature, each in {s.signature: s for s in specializations(plan, call, target)}.items():
        kernel = compile_checked(each)
        compat.build_launcher(kernel, target)
        marker = ready_marker(signature)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        compiled.append(binary_of(kernel))
    return compiled


def compile_checked(specialization: Specialization) -> Any:
    """Refuses a binary that could signal through COUNTERS before its stores are visible.

    Such a race seldom shows, so no comparison with a reference would catch it.
    """
    kernel, arguments = specialization.compile(), specialization.launch.arguments.values()
    signals = any(isinstance(value, Pointer) and value.name == COUNTERS for value in arguments)
    assembly = getattr(kernel, "asm", {}).get("amdgcn") if signals else None
    if assembly and (problem := release_problem(assembly, kernel.metadata.target.arch)):
        raise TunerError(
            f"{kernel.name} {problem} before its atomic, so another workgroup could read stale sums"
        )
    return kernel


def release_problem(assembly: str, arch: str) -> str | None:
    """Why an atomic in this AMDGCN does not release the stores before it: a dataflow analysis."""
    events = [(found.lastgroup, found[found.lastindex or 0]) for found in _EVENT.finditer(assembly)]
    labels = {text: at for at, (kind, text) in enumerate(events) if kind == "label"}
    store_wait = "vmcnt" if arch.startswith("gfx9") else "storecnt"
    has_xcds = arch.startswith(("gfx94", "gfx95"))
    paths, visited, unreleased = [(0, _Pending(0))], set(), _Pending(0)
    while paths:
        at, pending = state = paths.pop()
        if state in visited:
            continue
        visited.add(state)
        kind, text = events[at]
        if kind == "store":
            pending |= _Pending.STORES | _Pending.DIRTY_L2 if has_xcds else _Pending.STORES
        elif kind == "write_back":
            pending = pending & ~_Pending.DIRTY_L2 | _Pending.WRITE_BACK
        elif kind == store_wait:
            pending &= ~(_Pending.STORES | _Pending.WRITE_BACK)
        elif kind == "barrier":
            pending &= ~_Pending.OTHER_WAVES
            if pending & (_Pending.STORES | _Pending.WRITE_BACK):
                pending |= _Pending.OTHER_WAVES
        elif kind == "atomic":
            unreleased |= pending
        if kind in ("jump", "branch"):
            paths.append((labels[text], pending))
        if kind not in ("jump", "end") and at + 1 < len(events):
            paths.append((at + 1, pending))
    return next((text for flags, text in _RELEASE_PROBLEMS.items() if unreleased & flags), None)


def binary_of(kernel: Any) -> Binary:
    is_amd = "amdgcn" in kernel.asm
    assembly = kernel.asm["amdgcn" if is_amd else "ptx"]
    usage = (_number(each, assembly) for each in _AMD_USAGE) if is_amd else _nvidia_usage(kernel)
    has_matrix_unit = bool(_MATRIX_INSTRUCTION.search(assembly))
    return Binary(kernel.name, kernel.metadata.shared, has_matrix_unit, *usage)


def _nvidia_usage(kernel: Any) -> tuple[int | None, int | None]:
    """Spills and registers."""
    usage = ""
    with suppress(OSError, RuntimeError, KeyError):
        tool, cubin = knobs.nvidia.cuobjdump.path, kernel.metadata_group[f"{kernel.name}.cubin"]
        command = [tool, "-res-usage", cubin]
        usage = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    stack = _number(r"STACK:(\d+)", usage)
    return stack and stack // 4, _number(r"REG:(\d+)", usage)


def _number(pattern: str, text: str) -> int | None:
    return int(found[1]) if (found := re.search(pattern, text)) else None
