"""The default and the space of `linear` for 4-bit weights on Hopper."""

from collections.abc import Iterator
from functools import lru_cache

from tuner.core.fields import Shape, cdiv, next_power_of_two
from tuner.core.space import TRITON, Config, Space
from tuner.core.target import Target
from tuner.kernels.gemm.config import Tiles
from tuner.kernels.quant.gemv import GemvTile, gemv_problem, gemv_tile
from tuner.kernels.quant.specialized import (
    AXES,
    SKINNY_TOKENS,
    SpecializedTile,
    specialized_problem,
    usual_tile,
)

_SPLITS = (1, 2, 3, 4, 6, 8)
_STREAM_SPLIT = 4
_LEAST_FILL = 0.6  # of the SMs. With fewer tiles, narrower ones or a split are faster
_MAX_GEMV_WEIGHTS = 2**25  # for up to four tokens. Beyond it, bandwidth counts more than latency


def applies(shape: Shape, target: Target) -> bool:
    return not specialized_problem(shape, target, shape["n"], shape["k"])


def default(shape: Shape, target: Target) -> Config:
    is_small = shape["n"] * shape["k"] * max(shape["m"], 4) <= 4 * _MAX_GEMV_WEIGHTS
    if is_small and not gemv_problem(shape, target, shape["k"]):
        return next(_gemv_starts(shape, target))
    return next(_specialized_starts(shape, target))


def space(shape: Shape, target: Target, portable: Config) -> Space:
    """`portable` is a start too, for calls whose layout only that kernel takes."""
    axes = {
        "backend": (TRITON,),
        "schedule": ("specialized",),
        **AXES,
        "block_m": (_block_m(shape),),
        "split_k": _SPLITS,
    }

    def keep(config: Config) -> bool:
        tiles = Tiles.read(config)
        return tiles.is_specialized and _promising(tiles, shape, target)

    def starts() -> Iterator[Config]:
        yield from _specialized_starts(shape, target)
        if not gemv_problem(shape, target, shape["k"]):
            yield from _gemv_starts(shape, target)
        yield portable

    return Space(axes, keep, starts())


def _promising(tiles: Tiles, shape: Shape, target: Target) -> bool:
    if not tiles.specialized.is_promising(shape, target):
        return False
    if tiles.split_k == 1:
        return True
    count = tiles.count(shape["m"], shape["n"])
    slots = tiles.specialized.resident_for(shape, target) * target.units
    if count * tiles.split_k > slots:  # then all larger splits share the same steps out alike
        return tiles.split_k == _STREAM_SPLIT or count * (tiles.split_k - 1) < slots
    return 2 * tiles.split_k <= cdiv(shape["k"], tiles.block_k)


def _block_m(shape: Shape) -> int:
    return min(max(next_power_of_two(shape["m"]), 16), 128)


def _specialized_starts(shape: Shape, target: Target) -> Iterator[Config]:
    """First the widest tile that fills the chip, then the others."""
    block_m = _block_m(shape)
    widths = (128, 64) if block_m <= SKINNY_TOKENS else (256, 128, 64)
    counts = {n: cdiv(max(shape["m"], 1), block_m) * cdiv(shape["n"], n) for n in widths}
    best = next((n for n in widths if counts[n] >= _LEAST_FILL * target.units), 64)
    for block_n in sorted(widths, key=lambda n: n != best):
        tile = usual_tile(block_m, block_n, shape, target)
        yield _config("specialized", tile, _split(tile, counts[block_n], shape, target))


def _split(tile: SpecializedTile, count: int, shape: Shape, target: Target) -> int:
    slots = tile.resident_for(shape, target) * target.units
    if count > slots:  # a tall tile's partial sums are worth it only for a sparse last wave
        is_sparse = tile.block_m <= SKINNY_TOKENS or 2 * (count % slots) <= slots
        return _STREAM_SPLIT if is_sparse else 1
    steps = cdiv(shape["k"], tile.block_k)
    fitting = (
        split
        for split in _SPLITS
        if (count * split <= target.units and 2 * split <= steps)
        or (count * split <= slots and 12 * split <= steps)
    )
    return max(fitting, default=1)


def _gemv_starts(shape: Shape, target: Target) -> Iterator[Config]:
    tiles = (gemv_tile(shape["n"], shape["k"], warps, target) for warps in (16, 8))
    return (_config("gemv", tile, 1) for tile in dict.fromkeys(tiles))


@lru_cache(1024)  # a miss then finds its config parsed and hashed
def _config(schedule: str, tile: SpecializedTile | GemvTile, split_k: int) -> Config:
    fields = {"block_m": 16, **tile._asdict(), "split_k": split_k}
    return Config({"backend": TRITON, "schedule": schedule, **fields})
