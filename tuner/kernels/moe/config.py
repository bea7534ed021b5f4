"""What a config of `moe` holds, and the rules that it must obey."""

from dataclasses import dataclass
from typing import NamedTuple

from tuner.core.errors import BadInput, quoted
from tuner.core.fields import DTYPE_BYTES, Shape, next_power_of_two
from tuner.core.target import Target
from tuner.kernels.fp8.scheme import BLOCK, native_dtype
from tuner.kernels.moe.activations import ACTIVATIONS
from tuner.kernels.runtime.options import TritonConfig

TOKENWISE = ("joined", "tokenwise")
PATHS = (*TOKENWISE, "unsorted", "sorted", "streamed")
MOST_UNSORTED_PAIRS = 512
MOST_TOKENWISE_TOKENS = 64


def operand_bytes(shape: Shape) -> int:
    return DTYPE_BYTES[shape["dtype"] if shape["quant"] == "none" else "fp8"]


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


@dataclass(frozen=True, kw_only=True)
class Tiles(TritonConfig):
    path: str = "sorted"
    block_m: int = 16
    swap: bool = False
    short_tiles: bool = False
    mixed: bool = False
    span: int = 1
    overlap: bool = True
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
        return Gemm(*(getattr(self, f"up_{name}") for name in _GEMM_FIELDS))

    @property
    def down(self) -> Gemm:
        return Gemm(*(getattr(self, f"down_{name}") for name in _GEMM_FIELDS))

    def stage_bytes(self, gemm: Gemm, shape: Shape) -> int:
        return (self.block_m + gemm.width) * gemm.depth * operand_bytes(shape)

    def check(self, shape: Shape, target: Target) -> None:
        if self.path not in PATHS:
            raise BadInput(f"path must be one of {', '.join(PATHS)}, not {quoted(self.path)}")
        self.require_warps("up_warps", "down_warps", target=target)
        if shape["quant"] != "none":
            native_dtype(target)
        if self.path in TOKENWISE:
            self._check_tokenwise(shape, target)
        elif self.path == "streamed":
            self._check_streamed(shape, target)
        else:
            self._check_tiled(shape, target)

    def _check_streamed(self, shape: Shape, target: Target) -> None:
        if problem := streaming_problem(shape, target):
            raise BadInput(problem)
        blocked = shape["quant"] != "none"
        self.require("block_m", least=64, most=128, power_of_two=True)
        self.require("up_n", least=256 if blocked else 128, most=256, power_of_two=True)
        self.require("up_k", least=BLOCK if blocked else 64, most=BLOCK, power_of_two=True)
        self.require("up_stages", least=2, most=12)
        self.require("span", least=1, most=64)
        if self.up_stages > most_streamed_stages(self.stage_bytes(self.up, shape), self.block_m, target):
            raise BadInput(f"these stages overflow shared memory on {target.arch}")

    def _check_tokenwise(self, shape: Shape, target: Target) -> None:
        self.require("up_n", least=2, most=BLOCK, power_of_two=True)
        self.require("down_n", least=1, most=BLOCK, power_of_two=True)
        self.require("up_k", "down_k", least=BLOCK, most=16384, power_of_two=True)
        for gemm in (self.up, self.down):
            if gemm.width * gemm.depth > 512 * gemm.warps * target.chip.wave:
                raise BadInput("these tiles give one thread more than 512 weights")
        if shape["m"] > MOST_TOKENWISE_TOKENS:
            raise BadInput(f"the {self.path} path takes at most {MOST_TOKENWISE_TOKENS} tokens")
        if shape["quant"] not in ("none", "fp8_block"):
            raise BadInput(f"the {self.path} path takes fp8 in blocks only")
        if self.path == "joined" and target.vendor == "amd":
            raise BadInput(f"{target.arch} may start programs out of order, so none can be joined")

    def _check_tiled(self, shape: Shape, target: Target) -> None:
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


_GEMM_FIELDS = ("n", "k", "warps", "stages", "tma", "resident")


def streaming_problem(shape: Shape, target: Target) -> str | None:
    """Why no config of the streamed path suits this shape."""
    if target.chip.matrix != "wgmma":
        return f"the streamed path is for Hopper, not for {target.arch}"
    if shape["dtype"] == "fp32" or shape["n"] % 16 or shape["k"] % 16:
        return "the streamed path needs bf16 or fp16, and n and k that are multiples of 16"
    activation = ACTIVATIONS[shape["activation"]]
    whole = activation.gated and not activation.interleaved and shape["n"] % BLOCK == 0
    if shape["quant"] != "none" and not (shape["quant"] == "fp8_block" and whole):
        return "the streamed path takes fp8 only in whole blocks of gate rows and of up rows"
    return None


def most_streamed_stages(stage_bytes: int, block_m: int, target: Target) -> int:
    """Beside the stages lie 256 bytes of results for each row, and the barriers and notes."""
    return (target.chip.shared_bytes - 256 * block_m - 2048) // stage_bytes


def _check_descriptors(gemm: Gemm, shape: Shape, target: Target) -> None:
    if not target.has_tma:
        raise BadInput(f"{target.arch} has no tensor descriptors")
    if any(shape[size] * operand_bytes(shape) % 16 for size in ("n", "k")):
        raise BadInput("tensor descriptors need rows that are multiples of 16 bytes")
    if gemm.depth > 256:
        raise BadInput("tensor descriptors take tiles of at most 256 along k")
