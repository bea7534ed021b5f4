"""The default of attention, and where the search looks for better."""

from collections.abc import Iterator
from typing import Any

from tuner.core.fields import DTYPE_BYTES, Shape, cdiv, next_power_of_two
from tuner.core.space import TRITON, Config, Space
from tuner.core.target import Target
from tuner.kernels.attention.candidates import other_configs
from tuner.kernels.attention.config import (
    LEAST_TILE,
    PORTABLE,
    SPECIALIZED,
    Tiles,
    can_specialize,
    group_of,
    key_bytes,
    slices,
)
from tuner.kernels.runtime.options import vendor_axes, vendor_defaults

_SHORT = 32  # rows up to which a tile only waits for memory
_BLOCK_BYTES = 2**15


def default(shape: Shape, target: Target) -> Config:
    return _portable_default(shape, target)


def decode_tiles(shape: Shape, target: Target, split: int) -> Tiles:
    """For the decodes of a mixed batch."""
    rows = max(next_power_of_two(group_of(shape)), LEAST_TILE)
    return Tiles.read(_fitted(shape, target, rows).but(split=split))


def fallbacks(shape: Shape, target: Target) -> list[Config]:
    smallest = _config(target, LEAST_TILE, LEAST_TILE, split=1, num_stages=1)
    return [_portable_default(shape, target), smallest]


def space(shape: Shape, target: Target) -> Space:
    if target.vendor == "cpu":
        return _interpreter_space(shape, target)
    rows, nvidia = _rows(shape), target.vendor == "nvidia"
    specialize = can_specialize(shape, target) and rows >= 128
    heights = [m for m in (16, 32, 64, 128, 256) if min(rows // 4, 32) <= m <= rows]
    axes: dict[str, tuple[Any, ...]] = {
        "backend": (TRITON,),
        "block_m": tuple(sorted(heights + [192] * specialize)),
        "block_n": (16, 32, 64, 128, 256),
        "split": (0, 1, 2, 3, 4, 6, 8),
        "decode_split": (0, 2, 4) if shape["batch"] == "mixed" else (0,),
        "schedule": (PORTABLE, SPECIALIZED) if specialize else (PORTABLE,),
        "num_warps": (1, 2, 4, 8),
        "num_stages": (2, 3, 4, 5, 6) if nvidia else (1, 2, 3),
        **vendor_axes(target),
    }

    def keep(config: Config) -> bool:
        return _promising(Tiles.read(config), shape, target)

    return Space(axes, keep, [*other_configs(shape, target), *filter(keep, _starts(shape, target))])


def _promising(tiles: Tiles, shape: Shape, target: Target) -> bool:
    if tiles.shared_bytes(shape, target) > target.chip.shared_bytes:
        return False
    return True


def _starts(shape: Shape, target: Target) -> Iterator[Config]:
    yield _portable_default(shape, target)


def _interpreter_space(shape: Shape, target: Target) -> Space:
    """Warps and stages mean nothing there, and small tiles only take longer."""
    axes = {name: (value,) for name, value in default(shape, target).items()}
    return Space({**axes, "block_n": (64, 128, 256), "split": (0, 1)})


def _portable_default(shape: Shape, target: Target) -> Config:
    config = _fitted(shape, target, _rows(shape))
    # A decode batch may be replayed on any lengths, so it is always ready to split.
    starved = shape["batch"] == "decode" or _tiles(shape, config["block_m"]) < target.units
    return config.but(split=2 * starved, decode_split=2 * (shape["batch"] == "mixed"))


def _fitted(shape: Shape, target: Target, rows: int) -> Config:
    """The largest usual tile that fits registers and shared memory."""
    size, nvidia = DTYPE_BYTES[shape["dtype"]], target.vendor == "nvidia"
    columns = max(sum(slices(shape["head_dim"])), sum(slices(shape["v_dim"]))) * size // 2
    block_m = min(rows, 128 if columns <= 128 else 64 if columns <= 256 else LEAST_TILE)
    budget = _BLOCK_BYTES if nvidia or target.vendor == "cpu" else _BLOCK_BYTES // 2
    block_n = min(next_power_of_two(budget * 3 // 2 // key_bytes(shape) + 1) // 2, 128)
    if block_m > _SHORT:
        block_n = min(block_n, 64)
    warps = 8 if block_m * columns > 64 * 128 and target.chip.wave == 32 else 4
    config = _config(target, block_m, max(block_n, LEAST_TILE), num_warps=warps)
    for stages in (3, 2) if nvidia else (2,):
        config = config.but(num_stages=stages)
        if Tiles.read(config).shared_bytes(shape, target) <= target.chip.shared_bytes * 7 // 8:
            return config
    return config.but(num_stages=1)


def _rows(shape: Shape) -> int:
    return max(next_power_of_two(shape["q_len"] * group_of(shape)), LEAST_TILE)


def _tiles(shape: Shape, block_m: int) -> int:
    count: int = max(cdiv(shape["q_tokens"] * group_of(shape), block_m), shape["seqs"])
    return int(count * shape["kv_heads"])


def _config(target: Target, block_m: int, block_n: int, **others: Any) -> Config:
    plain = {"split": 0, "decode_split": 0, "schedule": PORTABLE, "num_warps": 4, "num_stages": 2}
    blocks = {"block_m": block_m, "block_n": block_n}
    return Config({"backend": TRITON, **blocks, **plain, **vendor_defaults(target), **others})
