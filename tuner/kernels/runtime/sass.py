"""Checks of the machine code of a kernel that was compiled for an NVIDIA chip."""

import re
import subprocess
from pathlib import Path
from typing import Any

from triton import knobs

_INSTRUCTION_BYTES = 16
_PTX_REGISTER_OPERAND = re.compile(r"wgmma\.mma_async[^;]*\}, \{")
_PTX_PARTIAL_WAIT = re.compile(r"wgmma\.wait_group\S* [1-9]")
_WGMMA = re.compile(r"[A-Z]GMMA\S* R\d+, (?:R(\d+),)?")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (0x\w+)")
_BRANCH = re.compile(r"BRA\b.*(0x\w+)")
_WRITE = re.compile(r"(\S+) (?:U?P\w, )?R(\d+)\b")
_WIDTHS = ((r"\.128|^LDSM.*\.4$", 4), (r"\.64|\.WIDE|^CS2R$|^LDSM.*\.2$", 2))
_MAX_GROUPS = 64  # in flight, beyond which no wait tells them apart


def cubin_of(kernel: Any) -> Path:
    return Path(kernel.metadata_group[f"{kernel.name}.cubin"])


def disassemble(kernel: Any) -> list[str]:
    command = [knobs.nvidia.cuobjdump.path, "-sass", cubin_of(kernel)]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", text, re.MULTILINE)


def leaves_operands_in_flight(ptx: str) -> bool:
    """Whether a wait may pass a wgmma that reads registers."""
    return bool(_PTX_PARTIAL_WAIT.search(ptx) and _PTX_REGISTER_OPERAND.search(ptx))


def has_wgmma_race(code: list[str]) -> bool:
    """Whether some path writes a register that a wgmma in flight may yet read.

    Triton's pipeliner emits such loops, and ptxas before CUDA 13.3 can make them of sound ones.
    """
    paths: list[tuple[int, tuple[frozenset[int], ...]]] = [(0, (frozenset(),))]
    visited = set()
    while paths:
        at, groups = place = paths.pop()  # the registers of each group, of which the last is open
        if place in visited or at == len(code):
            continue
        visited.add(place)
        text = re.sub(r"^@\S+ ", "", code[at])
        if wgmma := _WGMMA.match(text):
            read = range(int(wgmma[1]), int(wgmma[1]) + 4) if wgmma[1] else ()
            groups = (*groups[:-1], groups[-1].union(read), *[frozenset()] * ("gsb0" in text))
            if len(groups) > _MAX_GROUPS:
                groups = (groups[0] | groups[1], *groups[2:])
        elif wait := _WAIT.match(text):
            groups = groups[-1 - int(wait[1], 16) :]
        elif write := _WRITE.match(text):
            width = next((size for pattern, size in _WIDTHS if re.search(pattern, write[1])), 1)
            if any(int(write[2]) + each in group for each in range(width) for group in groups):
                return True
        if branch := _BRANCH.match(text):
            paths.append((int(branch[1], 16) // _INSTRUCTION_BYTES, groups))
        if not re.fullmatch(r"EXIT|BRA 0x\w+", code[at]):
            paths.append((at + 1, groups))
    return False
