"""Reads the assembly text from which Triton assembles a kernel's binary."""

import json
import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from support.amdgcn.faults import UnknownInstruction

FIRST_AGPR = 256  # accumulation registers follow the VGPRs in one file
VCC, FIRST_TTMP, M0, EXEC, SGPR_COUNT = 106, 108, 124, 126, 128

_FILES = {"v": ("v", 0), "a": ("v", FIRST_AGPR), "s": ("s", 0), "ttmp": ("s", FIRST_TTMP)}
_NAMED_SGPRS = {
    "vcc": (VCC, 2), "vcc_lo": (VCC, 1), "vcc_hi": (VCC + 1, 1), "m0": (M0, 1),
    "exec": (EXEC, 2), "exec_lo": (EXEC, 1), "exec_hi": (EXEC + 1, 1),
    "flat_scratch_lo": (102, 1), "flat_scratch_hi": (103, 1),
}  # fmt: skip
_FLAGS = {
    "clamp", "dlc", "gds", "glc", "idxen", "lds", "nt", "offen", "row_half_mirror", "row_mirror",
    "sc0", "sc1", "slc",
}  # fmt: skip

_TOKEN = re.compile(r"(?:[^\s,(\[]|\(.*?\)|\[.*?\])+")
_REGISTER = re.compile(r"(v|a|s|ttmp)(?:(\d+)|\[(\d+):(\d+)\])(?:\.([lh]))?")
_MODIFIER = re.compile(r"([a-z]\w+):(.+)")
_INTEGER = re.compile(r"-?(0x[0-9a-f]+|\d+)")
# Spellings that differ between encodings or generations, and mean the same.
_SPELLING = re.compile(r"(_e32|_e64)?(_dpp|_sdwa)?$|(?<=^v)_dual|_nc(?=_)|_num(?=_)")
_LONG_BRANCH = re.compile(
    r"s_getpc_b64 .*\n(?:.*\n){1,4}?.*\((\.LBB\w+)-\.Lpost_getpc.*\n(?:.*\n){1,4}?\s*s_setpc_b64 .*"
)
_ARGUMENT = re.compile(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)")


class Operand(NamedTuple):
    """`kind` is "v" or "s" for registers, "constant", "off", or "symbol" for any other text."""

    kind: str
    value: int | float | str = 0  # of registers, the first one's number
    count: int = 1
    half: int | None = None  # 0 for .l, 1 for .h
    is_negated: bool = False
    is_absolute: bool = False
    is_sign_extended: bool = False

    def dword(self, index):
        """One of several registers, or 32 bits of a constant."""
        if self.kind in ("v", "s"):
            return self._replace(value=self.value + index, count=1)
        if not index:
            return self
        return self._replace(value=self.value >> 32 * index if type(self.value) is int else 0)


class Instruction(NamedTuple):
    name: str
    operands: tuple[Operand, ...]
    modifiers: dict
    text: str
    source: str = ""  # the line of Triton code
    partner: "Instruction | None" = None  # the second half of a dual-issue instruction

    def allow(self, *modifiers):
        """A modifier that was passed over would change the result in silence."""
        if unknown := self.modifiers.keys() - modifiers:
            raise UnknownInstruction(f"{self.name} with {', '.join(sorted(unknown))}")


class Argument(NamedTuple):
    offset: int
    size: int
    kind: str


@dataclass(frozen=True)
class Kernel:
    name: str
    arch: str
    instructions: list[Instruction]
    labels: dict[str, int]  # the index of the instruction that follows each
    descriptor: dict[str, int]  # the .amdhsa_ directives
    arguments: list[Argument]
    spills: int  # VGPRs

    @property
    def generation(self):
        """9 for CDNA, 11 for RDNA 3 and 12 for RDNA 4."""
        return int(self.arch[3:-2])

    @property
    def wave_size(self):
        return 32 if self.descriptor.get("wavefront_size32") else 64


def decode(assembly):
    code = _LONG_BRANCH.sub(r"s_branch \1", assembly.partition(".Lfunc_end0:")[0])
    instructions, labels, source = [], {}, ""
    for line in code.splitlines():
        text, _, comment = map(str.strip, line.partition(";"))
        if text.endswith(":"):
            labels[text[:-1]] = len(instructions)
        elif text.startswith(".loc"):
            source = comment
        elif text and not text.startswith("."):
            first, *second = map(_instruction, text.split(" :: "))
            partner = second[0] if second else None
            instructions.append(first._replace(text=text, source=source, partner=partner))
    return Kernel(
        name=re.search(r"\.amdhsa_kernel (\w+)", assembly)[1],
        arch=re.search(r"\.amdgcn_target .*-(gfx\w+)", assembly)[1],
        instructions=instructions,
        labels=labels,
        descriptor={name: int(n) for name, n in re.findall(r"\.amdhsa_(\w+) (\d+)\n", assembly)},
        arguments=[Argument(int(at), int(n), kind) for at, n, kind in _ARGUMENT.findall(assembly)],
        spills=int(re.search(r"\.vgpr_spill_count: +(\d+)", assembly)[1]),
    )


def _instruction(text):
    mnemonic, *tokens = _TOKEN.findall(text)
    operands, modifiers = [], {}
    for token in tokens:
        if token in _FLAGS:
            modifiers[token] = 1
        elif match := _MODIFIER.fullmatch(token):
            modifiers[match[1]] = _modifier_value(match[2])
        else:
            operands.append(operand(token))
    return Instruction(_name(mnemonic), tuple(operands), modifiers, text)


@cache
def _name(mnemonic):
    return _SPELLING.sub("", mnemonic)


def _modifier_value(text):
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    return json.loads(text) if text.startswith("[") else text


@cache
def operand(text):
    if _INTEGER.fullmatch(text):
        return Operand("constant", int(text, 0))
    if re.fullmatch(r"-?\d+\.\d+", text):
        return Operand("constant", float(text))
    if match := re.fullmatch(r"-(.+)|neg\((.+)\)", text):
        return operand(match[1] or match[2])._replace(is_negated=True)
    if match := re.fullmatch(r"\|(.+)\|", text):
        return operand(match[1])._replace(is_absolute=True)
    if match := re.fullmatch(r"sext\((.+)\)", text):
        return operand(match[1])._replace(is_sign_extended=True)
    if match := _REGISTER.fullmatch(text):
        kind, base = _FILES[match[1]]
        first, last = int(match[2] or match[3]), int(match[2] or match[4])
        return Operand(kind, base + first, last - first + 1, match[5] and "lh".index(match[5]))
    if text in _NAMED_SGPRS:
        return Operand("s", *_NAMED_SGPRS[text])
    return Operand("off") if text in ("off", "null") else Operand("symbol", text)
