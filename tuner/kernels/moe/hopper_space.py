"""The default and the space of `moe` for 4-bit weights on Hopper."""

from collections.abc import Iterator
from itertools import chain

from tuner.core.fields import Shape, cdiv, next_power_of_two
from tuner.core.space import Config, Space
from tuner.core.target import Target
from tuner.kernels.moe.activations import ACTIVATIONS
from tuner.kernels.moe.config import Gemv, Specialized, specialized_path_problem, stored_fields
from tuner.kernels.quant import gemv
from tuner.kernels.quant.specialized import (
    AXES,
    SKINNY_TOKENS,
    SpecializedTile,
    deepest_tile,
    usual_tile,
)

_DOWN_WEIGHTS = 3 * 2**15  # of a skinny work item: enough to hide the latency of claiming it


def applies(shape: Shape, target: Target) -> bool:
    return not specialized_path_problem(shape, target)


def default(shape: Shape, target: Target) -> Config:
    suits_gemv = _suits_gemv(shape, target)
    return next((_gemv_starts if suits_gemv else _specialized_starts)(shape, target))


def space(shape: Shape, target: Target, portable: Config) -> Space:
    """`portable` is a start too, for calls whose layout only that kernel takes."""
    specialized = chain(_specialized_starts(shape, target), [portable])
    if _suits_gemv(shape, target):
        axes = {"path": ("gemv",), **stored_fields(gemv.AXES.values(), gemv.AXES.values())}
        return Space(axes, _promising_gemv, chain(_gemv_starts(shape, target), specialized))
    is_few = shape["m"] <= 2 and not gemv.gemv_problem(shape, target, shape["n"], shape["k"])
    block_m = _block_m(shape)
    heights = tuple(each for each in AXES["block_m"] if block_m // 2 <= each <= 2 * block_m)
    return Space(
        {"path": ("specialized",), **AXES, "block_m": heights, "span": (1, 2, 4, 8)},
        lambda config: _promising_specialized(config, shape, target),
        chain(specialized, _gemv_starts(shape, target) if is_few else ()),
    )


def _up_rows(shape: Shape) -> int:
    """Of the weights that the first GEMM reads, if no tokens share an expert."""
    experts = min(max(shape["m"], 1) * shape["top_k"], shape["experts"])
    return int(experts * shape["n"] * ACTIVATIONS[shape["activation"]].parts)


def _suits_gemv(shape: Shape, target: Target) -> bool:
    """Whether even the narrowest specialized tiles would leave much of the chip idle."""
    is_alone = shape["m"] == 1 or 4 * shape["m"] * shape["top_k"] <= shape["experts"]
    is_starved = _up_rows(shape) <= 3 * 64 * target.units
    return is_alone and is_starved and not gemv.gemv_problem(shape, target, shape["n"], shape["k"])


def _gemv_starts(shape: Shape, target: Target) -> Iterator[Config]:
    tokens = max(shape["m"], 1)
    up = gemv.gemv_tile(_up_rows(shape), shape["k"], 8, target)
    down = gemv.gemv_tile(tokens * shape["k"], shape["top_k"] * shape["n"], 16, target)
    for each in (up, gemv.GemvTile(32, 128, 8)):
        yield Config({"path": "gemv", **stored_fields(each, down)})


def _promising_gemv(config: Config) -> bool:
    tiles = Gemv.read(config)
    return tiles.up.is_promising and tiles.down.is_promising


def _block_m(shape: Shape) -> int:
    """Enough for most experts. Lower tiles run inside it, so too tall costs only stages."""
    rows = min(int(1.5 * shape["m"] * shape["top_k"] / shape["experts"]) + 6, shape["m"])
    return min(max(next_power_of_two(rows), 16), 128)


def _span(tile: SpecializedTile, shape: Shape) -> int:
    weights = _DOWN_WEIGHTS * (1 if tile.block_m <= SKINNY_TOKENS else 2)
    return min(next_power_of_two(cdiv(weights, tile.block_n * shape["n"])), 8)


def _specialized_starts(shape: Shape, target: Target) -> Iterator[Config]:
    block_m = _block_m(shape)
    if block_m > SKINNY_TOKENS:
        tiles = [usual_tile(block_m, 256, shape, target)]
    else:  # three programs on an SM hide each other's waits best
        tiles = [
            deepest_tile(block_m, n, k, 4, 3, shape, target) for n, k in ((128, 128), (64, 256))
        ]
        if _up_rows(shape) < 3 * 128 * target.units:
            tiles.reverse()
    for tile in tiles:
        yield Config({"path": "specialized", **tile._asdict(), "span": _span(tile, shape)})


def _promising_specialized(config: Config, shape: Shape, target: Target) -> bool:
    own = Specialized.read(config)
    span = _span(own.tile, shape)
    return own.tile.is_promising(shape, target) and span // 2 <= own.span <= 2 * span
