"""What a config of `moe` holds, and the rules that it must obey. `path` tells its kind.

The dataclasses' fields are spelled as stored configs spell them. Their properties map those to
the names that the kernels use.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Shape, next_power_of_two
from tuner.core.target import Target
from tuner.kernels.moe.activations import ACTIVATIONS
from tuner.kernels.quant.gemv import GemvTile, gemv_problem
from tuner.kernels.quant.packing import INT4_GROUPS
from tuner.kernels.quant.scheme import BLOCK, scheme_of, tile_bytes, weight_bytes
from tuner.kernels.quant.specialized import SpecializedTile, specialized_problem
from tuner.kernels.quant.tiles import PackedTile
from tuner.kernels.runtime.options import TritonConfig

MAX_UNSORTED_PAIRS = 512
_MAX_TOKENWISE_TOKENS = 64


def max_pairs(m: int, top_k: int) -> int:
    """For any size in the bucket of `m`, so that they all make the same choices."""
    return next_power_of_two(m) * top_k


class Gemm(NamedTuple):
    """The settings of one GEMM. `block_n` counts rows of weights, gate and up together."""

    block_n: int
    block_k: int
    num_warps: int = 4
    num_stages: int = 1
    tma: bool = False
    programs_per_unit: int = 0  # 0 for one program for each tile

    @property
    def is_persistent(self) -> bool:
        return self.programs_per_unit > 0

    def stage_bytes(self, block_m: int, shape: Shape, target: Target) -> int:
        return tile_bytes(shape, target, block_m, self.block_n, self.block_k)


_STORED_GEMM = ("n", "k", "warps", "stages", "tma", "resident")  # after `up_` or `down_`


def stored_fields(up: Iterable[Any], down: Iterable[Any]) -> dict[str, Any]:
    """Values in the order of `Gemm`'s first fields, under their names in a config of `Tiles`."""
    return {
        f"{prefix}_{name}": value
        for prefix, values in (("up", up), ("down", down))
        for name, value in zip(_STORED_GEMM, values, strict=False)
    }


@dataclass(frozen=True, kw_only=True)
class Tiles(TritonConfig):
    """The paths `sorted` and `unsorted`: one launch of the grouped GEMM for each of up and down."""

    path: str = "sorted"
    block_m: int = 16
    swap: bool = False
    late_scales: bool = False
    overlap: bool = False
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
        return Gemm(*(getattr(self, f"up_{name}") for name in _STORED_GEMM))

    @property
    def down(self) -> Gemm:
        return Gemm(*(getattr(self, f"down_{name}") for name in _STORED_GEMM))

    def packed(self, gemm: Gemm) -> PackedTile:
        return PackedTile(self.block_m, *gemm[:4], self.swap, self.late_scales, self.overlap)

    def check(self, shape: Shape, target: Target) -> None:
        self.require_warps("up_warps", "down_warps", target=target)
        self.require("block_m", least=32 if self.short_tiles else 16, most=256, power_of_two=True)
        self.require("up_n", "down_n", least=16, most=256, power_of_two=True)
        # Looser than `check_tile`: here a tile may span scale blocks along n, though not along k.
        least, most = scheme_of(shape).min_block_k, scheme_of(shape).block or 512
        self.require("up_k", "down_k", least=least, most=most, power_of_two=True)
        self.require("up_stages", "down_stages", least=1, most=16)
        self.require("up_resident", "down_resident", least=0, most=16)
        self.packed(self.up).check(scheme_of(shape))
        for gemm in (self.up, self.down):
            if gemm.stage_bytes(self.block_m, shape, target) > target.chip.shared_bytes:
                raise BadInput(f"one stage of these tiles overflows shared memory on {target.arch}")
            if gemm.tma:
                _check_descriptors(gemm, shape, target)
        if self.path == "unsorted":
            if max_pairs(shape["m"], shape["top_k"]) > MAX_UNSORTED_PAIRS:
                raise BadInput(f"the unsorted path takes m * top_k up to {MAX_UNSORTED_PAIRS}")
            if self.up.is_persistent or self.down.is_persistent or self.short_tiles:
                raise BadInput("the unsorted path takes neither *_resident nor short_tiles")


def _check_descriptors(gemm: Gemm, shape: Shape, target: Target) -> None:
    if not target.has_tma:
        raise BadInput(f"{target.arch} has no tensor descriptors")
    if scheme_of(shape).is_packed:
        raise BadInput(f"tensor descriptors take no {shape['quant']}")
    if any(weight_bytes(shape, shape[size]) % 16 for size in ("n", "k")):
        raise BadInput("tensor descriptors need rows that are multiples of 16 bytes")
    if gemm.block_k > 256:
        raise BadInput("tensor descriptors take tiles of at most 256 along k")


@dataclass(frozen=True, kw_only=True)
class Tokenwise(TritonConfig):
    """The paths `tokenwise` and `joined`: GEMVs, in two launches or in one."""

    path: str
    warps: int = 4
    up_n: int
    up_k: int
    down_n: int
    down_k: int

    @property
    def up(self) -> Gemm:
        return Gemm(self.up_n, self.up_k, self.warps)

    @property
    def down(self) -> Gemm:
        return Gemm(self.down_n, self.down_k, self.warps)

    def check(self, shape: Shape, target: Target) -> None:
        self.require_warps("warps", target=target)
        self.require("up_n", least=2, most=BLOCK, power_of_two=True)
        self.require("down_n", least=1, most=BLOCK, power_of_two=True)
        self.require("up_k", "down_k", least=BLOCK, most=16384, power_of_two=True)
        tile = max(self.up_n * self.up_k, self.down_n * self.down_k)
        if tile > 512 * self.warps * target.chip.wave:
            raise BadInput("these tiles give one thread more than 512 weights")
        if shape["m"] > _MAX_TOKENWISE_TOKENS:
            raise BadInput(f"the {self.path} path takes at most {_MAX_TOKENWISE_TOKENS} tokens")
        if scheme_of(shape).is_quantized and not scheme_of(shape).block:
            raise BadInput(f"the {self.path} path takes quantized weights as fp8 in blocks only")
        if scheme_of(shape).on(target).is_widened:
            raise BadInput(f"the {self.path} path takes no fp8 on {target.arch}")
        if self.path == "joined" and target.vendor == "amd":
            raise BadInput(f"{target.arch} may start programs out of order, so none can be joined")


@dataclass(frozen=True, kw_only=True)
class Streamed(TritonConfig):
    """The path `streamed`: both GEMMs in one launch, with one tile."""

    path: str
    block_m: int
    width: int
    depth: int
    stages: int
    span: int = 1
    mixed: bool = False

    @property
    def gemm(self) -> Gemm:
        return Gemm(self.width, self.depth, num_stages=self.stages, tma=True, programs_per_unit=1)

    @property
    def down_tiles(self) -> int:
        """Column tiles in one work item of the down GEMM."""
        return self.span

    @property
    def overlaps_gemms(self) -> bool:
        return self.mixed

    def max_stages(self, shape: Shape, target: Target) -> int:
        """Beside the stages lie 256 bytes a row for the epilogue, the mbarriers and the queue."""
        free = target.chip.shared_bytes - 256 * self.block_m - 2048
        return free // self.gemm.stage_bytes(self.block_m, shape, target)

    def check(self, shape: Shape, target: Target) -> None:
        if problem := streamed_problem(shape, target):
            raise BadInput(problem)
        blocked = scheme_of(shape).block is not None
        self.require("block_m", least=64, most=128, power_of_two=True)
        self.require("width", least=256 if blocked else 128, most=256, power_of_two=True)
        self.require("depth", least=BLOCK if blocked else 64, most=BLOCK, power_of_two=True)
        self.require("stages", least=2, most=12)
        self.require("span", least=1, most=64)
        if self.stages > self.max_stages(shape, target):
            raise BadInput(f"these stages overflow shared memory on {target.arch}")


def streamed_problem(shape: Shape, target: Target) -> str | None:
    """Why no config of the streamed path suits this shape."""
    if target.chip.matrix != "wgmma":
        return f"the streamed path is for Hopper, not for {target.arch}"
    if shape["dtype"] == "fp32" or shape["n"] % 16 or shape["k"] % 16:
        return "the streamed path needs bf16 or fp16, and n and k that are multiples of 16"
    activation = ACTIVATIONS[shape["activation"]]
    if not activation.gated:
        return "the streamed path needs a gated activation"
    scheme, whole = scheme_of(shape), not activation.interleaved and shape["n"] % BLOCK == 0
    if scheme.is_quantized and not (scheme.block and whole):
        return "the streamed path takes no quantization but fp8 in whole blocks of gate and up rows"
    return None


@dataclass(frozen=True, kw_only=True)
class Swapped(TritonConfig):
    """The path `swapped`: as `streamed`, with tiles of any multiple of 16 pairs up to `block_m`."""

    path: str
    block_m: int
    span: int = 1

    block_n: ClassVar[int] = 256
    block_k: ClassVar[int] = 64
    band: ClassVar[int] = 32  # pairs that the producer copies at once

    def num_stages(self, target: Target) -> int:
        """As many as fit beside the mbarriers and the queue."""
        stage_bytes = 2 * self.block_k * (self.block_m + self.block_n)
        return (target.chip.shared_bytes - 1024) // stage_bytes

    def check(self, shape: Shape, target: Target) -> None:
        if problem := swapped_problem(shape, target):
            raise BadInput(problem)
        self.require("block_m", least=self.band, most=192)  # each pair takes a register
        self.require("span", least=1, most=64)
        if self.block_m % self.band:
            raise BadInput(f"block_m must be a multiple of {self.band}, not {self.block_m}")


def swapped_problem(shape: Shape, target: Target) -> str | None:
    """Why no config of the swapped path suits this shape."""
    if target.chip.matrix != "wgmma":
        return f"the swapped path is for Hopper, not for {target.arch}"
    if shape["dtype"] == "fp32" or scheme_of(shape).is_quantized:
        return "the swapped path needs weights in bf16 or fp16"
    if ACTIVATIONS[shape["activation"]].parts * shape["n"] % 32 or shape["k"] % 32:
        return "the swapped path needs a multiple of 32 rows in both w1 and w2"
    return None


@dataclass(frozen=True, kw_only=True)
class Specialized(TritonConfig):
    """The path `specialized`: as `streamed`, for 4-bit weights."""

    path: str
    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    span: int = 1

    @property
    def tile(self) -> SpecializedTile:
        return SpecializedTile(*(getattr(self, name) for name in SpecializedTile._fields))

    def check(self, shape: Shape, target: Target) -> None:
        if problem := specialized_path_problem(shape, target):
            raise BadInput(problem)
        self.require("span", least=1, most=64)
        self.tile.check(shape, target)


def specialized_path_problem(shape: Shape, target: Target) -> str | None:
    """Why no config of the specialized path suits this shape."""
    if shape["quant"] == "int4_channel" and {shape["n"], shape["k"]} & INT4_GROUPS.keys():
        return "the specialized path needs w1 and w2 packed alike, and one's rows are a group"
    return specialized_problem(shape, target, shape["n"], shape["n"], shape["k"])


@dataclass(frozen=True, kw_only=True)
class Gemv(TritonConfig):
    """The path `gemv`: as `tokenwise`, for 4-bit weights."""

    path: str
    up_n: int
    up_k: int
    up_warps: int
    down_n: int
    down_k: int
    down_warps: int

    @property
    def up(self) -> GemvTile:
        return GemvTile(self.up_n, self.up_k, self.up_warps)

    @property
    def down(self) -> GemvTile:
        return GemvTile(self.down_n, self.down_k, self.down_warps)

    def check(self, shape: Shape, target: Target) -> None:
        if problem := gemv_problem(shape, target, shape["n"], shape["k"]):
            raise BadInput(problem)
        self.up.check()
        self.down.check()


AnyConfig = Tiles | Tokenwise | Streamed | Swapped | Specialized | Gemv

_KINDS: dict[str, type[AnyConfig]] = {
    "tokenwise": Tokenwise,
    "joined": Tokenwise,
    "unsorted": Tiles,
    "sorted": Tiles,
    "streamed": Streamed,
    "swapped": Swapped,
    "specialized": Specialized,
    "gemv": Gemv,
}


def read(config: Mapping[str, Any]) -> AnyConfig:
    if (path := config.get("path", "sorted")) not in _KINDS:
        raise BadInput(f"path must be one of {', '.join(_KINDS)}, not {quoted(path)}")
    return _KINDS[path].read(config)
