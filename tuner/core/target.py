"""What winners are stored by: an architecture and its compute-unit count, never a product name."""

import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from tuner.core.errors import BadInput, quoted
from tuner.core.resources import shipped

Vendor = Literal["amd", "nvidia", "cpu"]

_SPELLING = re.compile(r"(?:(gfx[0-9a-f]{3,4})|sm_?([0-9]{2,3})a?)(?::([0-9]{1,4}))?")
_TYPICAL_UNITS = 64


@dataclass(frozen=True)
class Chip:
    """A row of configs/chips.toml."""

    wave: int
    shared_bytes: int
    matrix: Literal["mfma", "wmma", "mma", "wgmma", "tcgen05", "none"]
    fp8: Literal["ocp", "fnuz", "none"]


@dataclass(frozen=True)
class Target:
    """`gfx942:304`, `sm_90:132`, or `cpu` for Triton's interpreter."""

    arch: str
    units: int

    @classmethod
    def parse(cls, text: str, *, need_units: bool = True) -> "Target":
        """Without `need_units` a bare architecture will do, which is enough to compile for."""
        spelled = text.strip().lower()
        if spelled == "cpu":
            return CPU
        match = _SPELLING.fullmatch(spelled)
        units = int(match[3] or (0 if need_units else _TYPICAL_UNITS)) if match else 0
        if not match or not units:
            raise BadInput(
                f"target {quoted(text)} is not ARCH:UNITS, such as gfx942:304 or sm_90:132, or cpu"
            )
        return cls(match[1] or f"sm_{match[2]}", units)

    def __str__(self) -> str:
        return "cpu" if self.arch == "cpu" else f"{self.arch}:{self.units}"

    @property
    def vendor(self) -> Vendor:
        if self.arch == "cpu":
            return "cpu"
        return "amd" if self.arch.startswith("gfx") else "nvidia"

    @property
    def chip(self) -> Chip:
        return _chip(self.arch)

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability (90 for sm_90); 0 for the others."""
        return int(self.arch[3:]) if self.vendor == "nvidia" else 0

    @property
    def has_tma(self) -> bool:
        """Whether tiles can be copied by tensor descriptor. The interpreter imitates it."""
        return self.capability >= 90 or self.vendor == "cpu"

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel can be started while the one before it is still running."""
        return self.capability >= 90


# A few units, so that code which spreads work over them is exercised on the interpreter.
CPU = Target("cpu", 4)


@dataclass(frozen=True)
class Device:
    """One GPU or partition, under the index that torch gives it in this environment."""

    index: int
    target: Target
    name: str
    identity: str  # the same for this card in every process, whatever its index there
    select: dict[str, str] = field(default_factory=dict)  # variables that leave only it visible

    def to_json(self) -> dict[str, Any]:
        return {
            "index": self.index,
            "target": str(self.target),
            "arch": self.target.arch,
            "units": self.target.units,
            "wave": self.target.chip.wave,
            "name": self.name,
        }


@cache
def _chip(arch: str) -> Chip:
    import tomllib

    table = tomllib.loads((shipped("configs") / "chips.toml").read_text(encoding="utf-8"))
    if (row := arch if arch in table else _older_relative(arch, list(table))) is not None:
        return Chip(**table[row])
    if arch.startswith("gfx"):
        return Chip(64 if len(arch) == len("gfx900") else 32, 65536, "none", "none")
    return Chip(32, 49152, "mma", "none")


def _older_relative(arch: str, known: list[str]) -> str | None:
    """The known architecture whose abilities an unknown one is sure to have."""
    if sm := re.fullmatch(r"sm_([0-9]+)([0-9])", arch):
        major, minor = int(sm[1]), int(sm[2])
        older = (f"sm_{major}{each}" for each in range(minor, -1, -1))
        # A new generation may lack its forerunner's matrix unit, as sm_120 does, but not mma.
        return next((name for name in older if name in known), "sm_120" if major > 9 else None)
    version = _gfx_version(arch)
    is_cdna = (9, 4) <= version < (10, 0)  # gfx90x mixes chips with and without a matrix unit
    if not is_cdna and version < (11, 0):
        return None
    line = [name for name in known if name.startswith("gfx9" if is_cdna else "gfx1")]
    return max((n for n in line if _gfx_version(n) <= version), key=_gfx_version, default=None)


def _gfx_version(arch: str) -> tuple[int, int]:
    """Major and minor. The last digit is a stepping, which changes no ability."""
    match = re.fullmatch(r"gfx([0-9]+)([0-9])[0-9a-f]", arch)
    return (int(match[1]), int(match[2])) if match else (0, 0)
