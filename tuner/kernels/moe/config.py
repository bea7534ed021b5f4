"""What a config of `moe` holds, and the rules that it must obey. `path` tells its kind."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner.core.dtypes import nbytes
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Shape, next_power_of_two
from tuner.core.target import Target
from tuner.kernels.moe.activations import ACTIVATIONS
from tuner.kernels.quant.scheme import BLOCK
from tuner.kernels.runtime.options import TritonConfig

MOST_UNSORTED_PAIRS = 512
MOST_TOKENWISE_TOKENS = 64


def operand_bytes(shape: Shape) -> int:
    return nbytes(shape["dtype"] if shape["quant"] == "none" else "fp8")


def most_pairs(m: int, top_k: int) -> int:
    """For any size in the bucket of `m`, so that they all make the same choices."""
    return next_power_of_two(m) * top_k


class Gemm(NamedTuple):
    """The settings of one GEMM. `width` counts rows of weights, gate and up together."""

    width: int
    depth: int
    warps: int
    stages: int
    tma: bool
    resident: int  # persistent programs on each unit; 0 for one program for each tile


GEMM_FIELDS = ("n", "k", "warps", "stages", "tma", "resident")


@dataclass(frozen=True, kw_only=True)
class Tiles(TritonConfig):
    """The paths `sorted` and `unsorted`: one launch for each GEMM."""

    path: str = "sorted"
    block_m: int = 16
    swap: bool = False
    short_tiles: bool = False
    up_n: int
    up_k: int
    up_warps: int = 4
    up_stages: int = 2
    up_tma: bool = False
    up_resident: int = 0
    down_n: int
    down_k: int
    down_warps: int = 4
    down_stages: int = 2
    down_tma: bool = False
    down_resident: int = 0

    @property
    def up(self) -> Gemm:
        return Gemm(*(getattr(self, f"up_{name}") for name in GEMM_FIELDS))

    @property
    def down(self) -> Gemm:
        return Gemm(*(getattr(self, f"down_{name}") for name in GEMM_FIELDS))

    def stage_bytes(self, gemm: Gemm, shape: Shape) -> int:
        return (self.block_m + gemm.width) * gemm.depth * operand_bytes(shape)

    def check(self, shape: Shape, target: Target) -> None:
        self.require_warps("up_warps", "down_warps", target=target)
        self.require("block_m", least=32 if self.short_tiles else 16, most=256, power_of_two=True)
        self.require("up_n", "down_n", least=16, most=256, power_of_two=True)
        least = 16 if shape["quant"] == "none" else 32
        most = BLOCK if shape["quant"] == "fp8_block" else 512
        self.require("up_k", "down_k", least=least, most=most, power_of_two=True)
        self.require("up_stages", "down_stages", least=1, most=16)
        self.require("up_resident", "down_resident", least=0, most=16)
        for gemm in (self.up, self.down):
            if self.stage_bytes(gemm, shape) > target.chip.shared_bytes:
                raise BadInput(f"one stage of these tiles overflows shared memory on {target.arch}")
            if gemm.tma:
                _check_descriptors(gemm, shape, target)
        if self.path == "unsorted":
            if most_pairs(shape["m"], shape["top_k"]) > MOST_UNSORTED_PAIRS:
                raise BadInput(f"the unsorted path takes m * top_k up to {MOST_UNSORTED_PAIRS}")
            if self.up_resident or self.down_resident or self.short_tiles:
                raise BadInput("the unsorted path takes neither resident programs nor short_tiles")


def _check_descriptors(gemm: Gemm, shape: Shape, target: Target) -> None:
    if not target.has_tma:
        raise BadInput(f"{target.arch} has no tensor descriptors")
    if any(shape[size] * operand_bytes(shape) % 16 for size in ("n", "k")):
        raise BadInput("tensor descriptors need rows that are multiples of 16 bytes")
    if gemm.depth > 256:
        raise BadInput("tensor descriptors take tiles of at most 256 along k")


@dataclass(frozen=True, kw_only=True)
class Tokenwise(TritonConfig):
    """The paths `tokenwise` and `joined`: matrix-vector products, in two launches or in one."""

    path: str
    warps: int = 4
    up_n: int
    up_k: int
    down_n: int
    down_k: int

    def check(self, shape: Shape, target: Target) -> None:
        self.require_warps("warps", target=target)
        self.require("up_n", least=2, most=BLOCK, power_of_two=True)
        self.require("down_n", least=1, most=BLOCK, power_of_two=True)
        self.require("up_k", "down_k", least=BLOCK, most=16384, power_of_two=True)
        tile = max(self.up_n * self.up_k, self.down_n * self.down_k)
        if tile > 512 * self.warps * target.chip.wave:
            raise BadInput("these tiles give one thread more than 512 weights")
        if shape["m"] > MOST_TOKENWISE_TOKENS:
            raise BadInput(f"the {self.path} path takes at most {MOST_TOKENWISE_TOKENS} tokens")
        if shape["quant"] not in ("none", "fp8_block"):
            raise BadInput(f"the {self.path} path takes fp8 in blocks only")
        if self.path == "joined" and target.vendor == "amd":
            raise BadInput(f"{target.arch} may start programs out of order, so none can be joined")


@dataclass(frozen=True, kw_only=True)
class Stream(TritonConfig):
    """The path `streamed`: both GEMMs in one launch, with one tile."""

    path: str
    block_m: int
    width: int
    depth: int
    stages: int
    span: int = 1
    mixed: bool = False

    def most_stages(self, shape: Shape, target: Target) -> int:
        """Beside the stages lie 256 bytes of results for each row, and the barriers and notes."""
        room = target.chip.shared_bytes - 256 * self.block_m - 2048
        return room // ((self.block_m + self.width) * self.depth * operand_bytes(shape))

    def check(self, shape: Shape, target: Target) -> None:
        if problem := streaming_problem(shape, target):
            raise BadInput(problem)
        blocked = shape["quant"] != "none"
        self.require("block_m", least=64, most=128, power_of_two=True)
        self.require("width", least=256 if blocked else 128, most=256, power_of_two=True)
        self.require("depth", least=BLOCK if blocked else 64, most=BLOCK, power_of_two=True)
        self.require("stages", least=2, most=12)
        self.require("span", least=1, most=64)
        if self.stages > self.most_stages(shape, target):
            raise BadInput(f"these stages overflow shared memory on {target.arch}")


def streaming_problem(shape: Shape, target: Target) -> str | None:
    """Why no config of the streamed path suits this shape."""
    if target.chip.matrix != "wgmma":
        return f"the streamed path is for Hopper, not for {target.arch}"
    if shape["dtype"] == "fp32" or shape["n"] % 16 or shape["k"] % 16:
        return "the streamed path needs bf16 or fp16, and n and k that are multiples of 16"
    activation = ACTIVATIONS[shape["activation"]]
    if not activation.gated:
        return "the streamed path needs a gated activation"
    whole = not activation.interleaved and shape["n"] % BLOCK == 0
    if shape["quant"] != "none" and not (shape["quant"] == "fp8_block" and whole):
        return "the streamed path takes fp8 only in whole blocks of gate rows and of up rows"
    return None


Settings = Tiles | Tokenwise | Stream

_KINDS: dict[str, type[Settings]] = {
    "tokenwise": Tokenwise,
    "joined": Tokenwise,
    "unsorted": Tiles,
    "sorted": Tiles,
    "streamed": Stream,
}


def read(config: Mapping[str, Any]) -> Settings:
    if (path := config.get("path", "sorted")) not in _KINDS:
        raise BadInput(f"path must be one of {', '.join(_KINDS)}, not {quoted(path)}")
    return _KINDS[path].read(config)
