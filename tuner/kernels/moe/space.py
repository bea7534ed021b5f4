"""The default of `moe`, and where the search looks for better.

The search moves within the kind of config that is likely to win for a shape. The other kinds get
their turn as starts.
"""

from collections.abc import Iterator
from typing import Any

from tuner.core.fields import Shape, cdiv, next_power_of_two
from tuner.core.space import Config, Space
from tuner.core.target import Target
from tuner.kernels.moe.config import (
    GEMM_FIELDS,
    MOST_UNSORTED_PAIRS,
    Gemm,
    Stream,
    Tiles,
    Tokenwise,
    most_pairs,
    operand_bytes,
    streaming_problem,
)
from tuner.kernels.quant.scheme import BLOCK
from tuner.kernels.runtime.options import vendor_axes, vendor_defaults

_SKINNY_ROWS = 32


def default(shape: Shape, target: Target) -> Config:
    """Few distinct binaries, so that a new shape usually finds its own already compiled."""
    if target.vendor == "cpu":
        gemm = Gemm(128, 128, 4, 1, False, 0)
        return _tiles(target, "sorted", _block_m(shape, 64), gemm, gemm)
    if target.vendor == "nvidia" and shape["m"] == 1 and _suits_tokenwise(shape):
        return next(_tokenwise_starts(shape, target))
    on_hopper = not streaming_problem(shape, target)
    if _block_m(shape, 128) == 128 and shape["quant"] == "none" and on_hopper:
        return next(_tiled_starts(shape, target))
    return _plain_tiles(shape, target)


def fallbacks(shape: Shape, target: Target) -> list[Config]:
    """These take any strides."""
    smallest = Gemm(32, 32, 4, 1, False, 0)
    return [_plain_tiles(shape, target), _tiles(target, "sorted", 16, smallest, smallest)]


def space(shape: Shape, target: Target) -> Space:
    if target.vendor == "cpu":  # where warps and stages mean nothing, and small tiles take longer
        axes = {name: (value,) for name, value in default(shape, target).items()}
        return Space({**axes, "up_n": (64, 128, 256), "down_n": (64, 128, 256)})
    tiled = [c for c in _tiled_starts(shape, target) if _promising_tiles(c, shape, target)]
    streamed = [] if streaming_problem(shape, target) else list(_stream_starts(shape, target))
    if _suits_tokenwise(shape):
        return Space(
            _tokenwise_axes(target),
            lambda config: _promising_tokenwise(config, shape, target),
            [*_tokenwise_starts(shape, target), *tiled[:2]],
        )
    if streamed and _block_m(shape, 128) == 128:
        return Space(
            _stream_axes(),
            lambda config: _promising_stream(config, shape, target),
            [*tiled, *streamed],
        )
    return Space(
        _tiled_axes(shape, target),
        lambda config: _promising_tiles(config, shape, target),
        [*tiled, *streamed],
    )


def _rows(shape: Shape) -> float:
    """Of one expert, on average."""
    return float(shape["m"] * shape["top_k"] / shape["experts"])


def _block_m(shape: Shape, most: int) -> int:
    """Enough for most experts, of which the popular ones have well over the average."""
    rows = min(int(2.5 * _rows(shape)), shape["m"])
    return min(max(next_power_of_two(rows), 16), most)


def _suits_tokenwise(shape: Shape) -> bool:
    """Whether tokens seldom share an expert, whose weights that path reads once for each."""
    alone = shape["m"] == 1 or (shape["m"] <= 8 and _rows(shape) <= 0.25)
    vectorized = shape["n"] % 16 == shape["k"] % 16 == 0  # else its tiles would spill
    return alone and vectorized and shape["quant"] in ("none", "fp8_block")


def _tiles(target: Target, path: str, block_m: int, up: Gemm, down: Gemm, **others: Any) -> Config:
    gemms = {
        f"{name}_{field}": value
        for name, gemm in (("up", up), ("down", down))
        for field, value in zip(GEMM_FIELDS, gemm, strict=True)
    }
    plain = {
        "path": path,
        "block_m": block_m,
        "swap": block_m <= _SKINNY_ROWS,
        "short_tiles": False,
    }
    return Config({**plain, **gemms, **vendor_defaults(target), **others})


def _plain_tiles(shape: Shape, target: Target) -> Config:
    nvidia, roomy = target.vendor == "nvidia", target.chip.matrix == "wgmma"
    block_m = _block_m(shape, 128 if roomy and shape["quant"] == "none" else 64)
    depth = min(128 // operand_bytes(shape), 128)
    if block_m <= _SKINNY_ROWS:
        gemm = Gemm(64, min(2 * depth, 128) if nvidia else depth, 4, 3 if nvidia else 2, False, 0)
    else:
        gemm = Gemm(128, depth, 8 if block_m == 128 else 4, 3 if nvidia else 2, False, 0)
    return _tiles(target, "sorted", block_m, gemm, gemm)


def _tiled_starts(shape: Shape, target: Target) -> Iterator[Config]:
    def gemm(width: int, depth: int, warps: int, stages: int, tma: bool, resident: int = 0) -> Gemm:
        """`depth` is for 16-bit weights."""
        depth = depth * 2 // operand_bytes(shape) if shape["quant"] == "none" else BLOCK
        stages = stages if target.vendor == "nvidia" else 2
        return Gemm(width, depth, warps, stages, tma and target.has_tma, resident)

    block_m, paths = _block_m(shape, 128), _tiled_paths(shape)
    skinny = [
        (gemm(32, 256, 2, 3, False), gemm(64, 64, 4, 3, False)),
        (gemm(64, 128, 4, 5, True), gemm(128, 128, 4, 3, True)),
        (gemm(64, 256, 4, 3, True), gemm(128, 64, 4, 4, True)),
        (gemm(128, 128, 4, 3, True), gemm(128, 64, 4, 4, False)),
    ]
    if block_m <= _SKINNY_ROWS:
        yield from (_tiles(target, paths[0], block_m, *gemms) for gemms in skinny)
        yield from (_tiles(target, path, block_m, *skinny[1]) for path in paths[1:])
        return
    wide, narrow = gemm(256, 64, 8, 4, True), gemm(128, 64, 4, 3, True)
    if block_m == 128:
        for gemms in (
            (wide, wide._replace(resident=1)),
            (narrow, narrow),
            (wide, gemm(128, 64, 4, 5, True)),
        ):
            yield _tiles(target, "sorted", 128, *gemms, short_tiles=True)
    if block_m == 64 or _rows(shape) < 128 or shape["quant"] != "none":
        yield _tiles(target, "sorted", 64, gemm(128, 64, 4, 4, True), gemm(128, 64, 4, 4, True, 2))
    if block_m == 64:
        yield _tiles(target, "sorted", 64, *skinny[3], swap=True)
    if not target.has_tma:
        yield _tiles(target, "sorted", 128, *[gemm(128, 64, 8, 3, False)] * 2)


def _tiled_paths(shape: Shape) -> tuple[str, ...]:
    few = most_pairs(shape["m"], shape["top_k"]) <= MOST_UNSORTED_PAIRS
    return ("unsorted", "sorted") if few else ("sorted",)


def _tiled_axes(shape: Shape, target: Target) -> dict[str, tuple[Any, ...]]:
    block_m, nvidia = _block_m(shape, 128), target.vendor == "nvidia"
    skinny = block_m <= 64
    each = (
        (32, 64, 128, 256) if skinny else (64, 128, 256),
        (32, 64, 128, 256) if skinny else (32, 64, 128),
        (2, 4, 8),
        (2, 3, 4, 5, 6) if nvidia else (1, 2, 3),
        (False, True) if target.has_tma else (False,),
        (0, 1, 2, 4),
    )
    return {
        "path": _tiled_paths(shape),
        "block_m": tuple(b for b in (16, 32, 64, 128) if block_m // 2 <= b <= 2 * block_m),
        "swap": (False, True) if skinny else (False,),
        "short_tiles": (False,) if skinny else (False, True),
        **{f"{n}_{f}": v for n in ("up", "down") for f, v in zip(GEMM_FIELDS, each, strict=True)},
        "up_resident": (0,),
        **vendor_axes(target),
    }


def _promising_tiles(config: Config, shape: Shape, target: Target) -> bool:
    tiles = Tiles.read(config)
    asynchronous = target.chip.matrix in ("wgmma", "tcgen05")
    for gemm, depth in ((tiles.up, shape["k"]), (tiles.down, shape["n"])):
        held = tiles.stage_bytes(gemm, shape) * (gemm.stages - (not asynchronous))
        sums = tiles.block_m * gemm.width * (1 if shape["quant"] == "none" else 2)
        if (
            held * max(gemm.resident, 1) > target.chip.shared_bytes
            or not 4 <= sums // (gemm.warps * target.chip.wave) <= 128
            or gemm.depth > max(next_power_of_two(depth), 128)
        ):
            return False
    return not asynchronous or tiles.swap or tiles.block_m >= 64


def _tokenwise_starts(shape: Shape, target: Target) -> Iterator[Config]:
    """Each thread gets the same number of bytes to load, whatever the weights' dtype."""
    up_k = min(max(next_power_of_two(shape["k"]), BLOCK), 2048)
    for warps, thread_bytes in ((4, 256), (8, 256), (2, 128), (8, 128)):
        weights = warps * target.chip.wave * thread_bytes // operand_bytes(shape)
        down_k = min(next_power_of_two(_down_depth(shape)), 4096, max(weights // 2, BLOCK))
        up_n, down_n = (min(max(weights // depth, 2), BLOCK) for depth in (up_k, down_k))
        for path in _tokenwise_axes(target)["path"]:
            tiles = {"up_n": up_n, "up_k": up_k, "down_n": down_n, "down_k": down_k}
            yield Config({"path": path, "warps": warps, **tiles, **vendor_defaults(target)})


def _down_depth(shape: Shape) -> int:
    return int(shape["top_k"] * cdiv(shape["n"], BLOCK) * BLOCK)


def _tokenwise_axes(target: Target) -> dict[str, tuple[Any, ...]]:
    rows, depths = (2, 4, 8, 16, 32), (512, 1024, 2048, 4096, 8192)
    matrix_unit = {name: (value,) for name, value in vendor_defaults(target).items()}
    return {
        "path": ("tokenwise",) if target.vendor == "amd" else ("tokenwise", "joined"),
        "warps": (2, 4, 8, 16),
        "up_n": rows,
        "up_k": depths,
        "down_n": rows,
        "down_k": depths,
        **matrix_unit,
    }


def _promising_tokenwise(config: Config, shape: Shape, target: Target) -> bool:
    tiles = Tokenwise.read(config)
    threads = tiles.warps * target.chip.wave
    phases = (tiles.up_n, tiles.up_k, shape["k"]), (tiles.down_n, tiles.down_k, _down_depth(shape))
    return all(
        32 <= rows * step // threads <= 256 and step <= max(next_power_of_two(depth), 512)
        for rows, step, depth in phases
    )


def _stream_starts(shape: Shape, target: Target) -> Iterator[Config]:
    """A piece of the second GEMM spans enough tiles to hide the time that claiming it takes."""
    line = 128 // operand_bytes(shape)
    span = min(next_power_of_two(cdiv(6 * line, shape["n"])), 4)
    height = _block_m(shape, 128)
    tiles = [(128, 256, line)] * (height >= 64) + [(64, 256, line)] * (_rows(shape) <= 64)
    if height <= _SKINNY_ROWS and shape["quant"] == "none":
        tiles.append((64, 128, 2 * line))
    for index, (block_m, width, depth) in enumerate(tiles):
        config = Config(
            path="streamed", block_m=block_m, width=width, depth=depth, stages=2,
            span=span, mixed=False,
        )  # fmt: skip
        config = config.but(stages=Stream.read(config).most_stages(shape, target))
        yield config
        if index == 0:  # these share its binary
            yield from (config.but(mixed=True), config.but(span=2 * span))


def _stream_axes() -> dict[str, tuple[Any, ...]]:
    return {
        "path": ("streamed",),
        "block_m": (64, 128),
        "width": (128, 256),
        "depth": (64, 128),
        "stages": (3, 4, 5, 6, 8),
        "span": (1, 2, 4, 8),
        "mixed": (False, True),
    }


def _promising_stream(config: Config, shape: Shape, target: Target) -> bool:
    stream = Stream.read(config)
    return stream.stages == stream.most_stages(shape, target)
