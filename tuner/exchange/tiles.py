"""Translates between tuner's configs and those of the Triton kernels in vLLM and SGLang."""

from collections.abc import Mapping
from typing import Any

from tuner.core.fields import Shape, next_power_of_two
from tuner.core.space import TRITON, Config
from tuner.core.target import Target
from tuner.kernels.moe.config import Gemm, Tiles, stored_fields
from tuner.kernels.quant.base import QuantScheme
from tuner.kernels.quant.scheme import BLOCK, SCHEMES, scheme_of, weight_bytes
from tuner.kernels.runtime.options import vendor_defaults

EngineConfig = Mapping[str, int]

BLOCKS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")

_TILED_PATHS = ("sorted", "unsorted")
_SWAPPED_BELOW = 64  # rows; fewer would leave most of a matrix instruction empty
_MAX_ACCUMULATORS = 128  # for each thread
_GROUPED_FROM = 128  # rows of an expert; with fewer, no two tiles share weights


def moe_config(up: EngineConfig, down: EngineConfig, quant: str, target: Target) -> Config:
    gemms = (
        (*_settings(theirs, quant, target), bool(theirs.get("USE_TMA")) and target.has_tma)
        for theirs in (up, down)
    )
    return Config({**_common(up, target), "path": "sorted", **stored_fields(*gemms)})


def linear_config(theirs: EngineConfig, quant: str, target: Target) -> Config:
    n, k, warps, stages = _settings(theirs, quant, target)
    ours = {"block_n": min(n, BLOCK), "block_k": k, "num_warps": warps, "num_stages": stages}
    return Config({**_common(theirs, target), "split_k": 1, "schedule": "pointers", **ours})


def int4_config(theirs: EngineConfig, target: Target) -> Config:
    """For vLLM's int4 kernel itself, without another vendor's options or old files' 0 stages."""
    known = (*BLOCKS, "GROUP_SIZE_M", "num_warps", "num_stages", *vendor_defaults(target))
    given = {name: theirs[name] for name in known if theirs.get(name)}
    return Config({"GROUP_SIZE_M": 1, "SPLIT_K": 1, **vendor_defaults(target), **given})


def untuned_int4(tokens: int, is_on_cuda_kernel: bool = False) -> EngineConfig:
    """What vLLM takes without a file. Its launcher chooses the other two sides of the tile."""
    rows = 16 if tokens <= 20 else 32 if tokens <= 40 else 64
    rows = min(next_power_of_two(tokens), 16) if is_on_cuda_kernel else rows
    return {"BLOCK_SIZE_M": rows, "GROUP_SIZE_M": 1, "SPLIT_K": 1}


def _common(theirs: EngineConfig, target: Target) -> dict[str, Any]:
    vendor = {name: theirs.get(name, usual) for name, usual in vendor_defaults(target).items()}
    rows = theirs["BLOCK_SIZE_M"]
    return {"backend": TRITON, "block_m": rows, "swap": rows < _SWAPPED_BELOW, **vendor}


def _settings(theirs: EngineConfig, quant: str, target: Target) -> tuple[int, int, int, int]:
    block_k = _block_k(theirs, SCHEMES[quant])
    # Old files for AMD say 0 stages, which meant the pipeline that is now 2.
    stages = theirs.get("num_stages", _usual_stages(target)) or 2
    return theirs["BLOCK_SIZE_N"], block_k, theirs.get("num_warps", 4), stages


def _block_k(theirs: EngineConfig, scheme: QuantScheme) -> int:
    """A step of the main loop must lie within one block of scales."""
    return min(theirs["BLOCK_SIZE_K"], scheme.block) if scheme.block else theirs["BLOCK_SIZE_K"]


def is_tiled(config: Config) -> bool:
    """Whether it works as the engines' kernel does. The other paths have no counterpart there."""
    return config.backend == TRITON and config.get("path", "sorted") in _TILED_PATHS


def portable(vllms: Config, shape: Shape) -> EngineConfig:
    """One of vLLM's kernel, without what only some of its releases take or mend at the launch."""
    config = {name: value for name, value in vllms.items() if name != "USE_TMA"}
    scheme = scheme_of(shape)
    return config | {"BLOCK_SIZE_K": _block_k(config, scheme)} if scheme.block else config


def engine_configs(
    config: Config | None, shape: Shape, target: Target
) -> tuple[EngineConfig, EngineConfig]:
    """For the up and the down GEMM. Without a tiled `config`, they follow a rule of thumb."""
    rows = shape["m"] * shape["top_k"] // shape["experts"]
    tiles = _rule_of_thumb(rows, shape, target) if config is None else Tiles.read(config)
    common = {
        "GROUP_SIZE_M": 16 if rows > _GROUPED_FROM else 1,
        **{name: getattr(tiles, name) for name in vendor_defaults(target)},
    }
    up, down = (_fitted(tiles.block_m, gemm, shape, target) for gemm in (tiles.up, tiles.down))
    return up | common, down | common


def _rule_of_thumb(rows: int, shape: Shape, target: Target) -> Tiles:
    block_m = min(max(next_power_of_two(2 * rows), 16), 128)
    block_n, k_bytes = (64, 256) if block_m < 64 else (128, 128)
    block_k = min(k_bytes // weight_bytes(shape), BLOCK)
    gemm = Gemm(block_n, block_k, 8 if block_m == 128 else 4, _usual_stages(target))
    return Tiles.read({"block_m": block_m, **stored_fields(gemm, gemm)})


def _fitted(block_m: int, gemm: Gemm, shape: Shape, target: Target) -> dict[str, int]:
    """An engine has no fallback, so stages are dropped until all of them fit in shared memory."""
    block_n, warps = gemm.block_n, gemm.num_warps
    block_scaled = scheme_of(shape).block is not None  # which needs a second accumulator
    while block_m * block_n * (1 + block_scaled) > _MAX_ACCUMULATORS * warps * target.chip.wave:
        warps, block_n = (2 * warps, block_n) if warps < 8 else (warps, block_n // 2)
    stage_bytes = gemm._replace(block_n=block_n).stage_bytes(block_m, shape, target)
    if block_scaled:
        stage_bytes += 4 * (block_m + block_n)  # the scales
    # Only the newest pipelines keep a buffer for the stage that is being multiplied.
    unbuffered = target.chip.matrix not in ("wgmma", "tcgen05")
    stages = min(gemm.num_stages, (target.chip.shared_bytes - 1024) // stage_bytes + unbuffered)
    sizes = dict(zip(BLOCKS, (block_m, block_n, gemm.block_k), strict=True))
    return {**sizes, "num_warps": warps, "num_stages": max(stages, 1)}


def _usual_stages(target: Target) -> int:
    return 2 if target.vendor == "amd" else 3
