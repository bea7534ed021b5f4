"""Reading configs, and the compiler options that differ between vendors."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from functools import lru_cache
from typing import Any, Self

from tuner.core.errors import BadInput, quoted
from tuner.core.fields import next_power_of_two
from tuner.core.space import TRITON, Config
from tuner.core.target import Target

_MAX_THREADS = 1024
_MFMA_K_BYTES = 32  # at most, before gfx950
_UNITS_PER_XCD = {"gfx942": (38, 20), "gfx950": (32,)}  # 20 on MI308X

# What AMD's own tuned GEMMs use: the 16 x 16 MFMA, and reads of 16 bytes from LDS.
CDNA_GEMM = {"matrix_instr_nonkdim": 16, "kpack": 2}


@dataclass(frozen=True, kw_only=True)
class TritonConfig:
    """A config with typed fields. A kernel's subclass adds its own, and their rules in `check`."""

    backend: str = TRITON
    waves_per_eu: int = 0
    matrix_instr_nonkdim: int = 0
    kpack: int = 1

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        if type(config) is not Config:
            return cls._parse(config)
        known: Self = _read_once(cls._parse, config.text, config)
        return known

    @classmethod
    def _parse(cls, config: Mapping[str, Any]) -> Self:
        known = {field.name: field for field in fields(cls)}
        for name, value in config.items():
            if name not in known:
                raise BadInput(f"the config has no field {quoted(name)}; it has {', '.join(known)}")
            if type(value) is not known[name].type:
                kind = getattr(known[name].type, "__name__", "")
                raise BadInput(f"the config's {name} must be of type {kind}, not {quoted(value)}")
        if missing := [n for n in known if n not in config and known[n].default is MISSING]:
            raise BadInput(f"the config lacks {', '.join(missing)}")
        return cls(**config)

    def require(self, *names: str, least: int, most: int, power_of_two: bool = False) -> None:
        for name in names:
            value = getattr(self, name)
            if not least <= value <= most or (power_of_two and value != next_power_of_two(value)):
                kind = "a power of two" if power_of_two else "a number"
                raise BadInput(f"{name} must be {kind} from {least} to {most}, not {quoted(value)}")

    def require_warps(self, *names: str, target: Target) -> None:
        self.require(*names, least=1, most=_MAX_THREADS // target.chip.wave, power_of_two=True)

    def repeats_work(self, rows: int, columns: int, warps: int, target: Target) -> bool:
        """Whether an AMD chip has more waves than matrix instructions for a dot of this result."""
        largest = 32 if target.chip.matrix == "mfma" and min(rows, columns) >= 32 else 16
        side = self.matrix_instr_nonkdim or largest
        return target.vendor == "amd" and warps * side * side > rows * columns

    def options(self, target: Target, warps: int, stages: int, k_bytes: int = 0) -> dict[str, Any]:
        """Launch options. Each vendor's backend raises on the other's.

        `k_bytes` is the least length of a row of any dot's first operand. Triton 3.6 compiles wrong
        products if that is less than `kpack` MFMAs take.

        Where the target has dependent launch it is switched on, so the kernel must begin with
        `await_previous_kernel(DEPENDENT)`.
        """
        options = launch_options(target, warps, stages)
        if target.vendor == "amd":
            options["waves_per_eu"] = self.waves_per_eu
        if target.chip.matrix == "mfma":
            options["matrix_instr_nonkdim"] = self.matrix_instr_nonkdim
            is_packable = target.arch != "gfx950" and k_bytes >= self.kpack * _MFMA_K_BYTES
            options["kpack"] = self.kpack if is_packable else 1
        return options


@lru_cache(4096)
def _read_once(parse: Any, _text: str, config: Config) -> Any:
    """The text tells 1 from True, which are equal in a dict."""
    return parse(config)


def launch_options(target: Target, warps: int = 4, stages: int = 1) -> dict[str, Any]:
    """Options for a kernel that has nothing to tune. See `TritonConfig.options`."""
    options: dict[str, Any] = {"num_warps": warps, "num_stages": stages}
    if target.has_dependent_launch:
        options["launch_pdl"] = True
    return options


def is_rdna(target: Target) -> bool:
    """Its waves are 32 wide and have 256 registers each, with no accumulator registers beside."""
    return target.vendor == "amd" and target.chip.wave == 32


def xcd_count(target: Target) -> int:
    """The dies that take programs in turn, each with an L2 of its own."""
    for units in _UNITS_PER_XCD.get(target.arch, ()):
        if target.units % units == 0:
            return target.units // units
    return 1


def vendor_axes(target: Target) -> dict[str, tuple[int, ...]]:
    """The axes that a space gains on AMD chips. The first value of each is Triton's default."""
    axes: dict[str, tuple[int, ...]] = {}
    if target.vendor == "amd":
        axes["waves_per_eu"] = (0, 1, 2, 4)
    if target.chip.matrix == "mfma":
        axes["matrix_instr_nonkdim"] = (0, 16, 32)
        if target.arch != "gfx950":
            axes["kpack"] = (1, 2)
    return axes


def vendor_defaults(target: Target, **preferred: int) -> dict[str, int]:
    """A value for each of `vendor_axes`. What is `preferred` but not among them is dropped."""
    return {name: preferred.get(name, values[0]) for name, values in vendor_axes(target).items()}
