"""The default of attention, and where the search looks for better."""

from collections.abc import Iterator
from typing import Any

from tuner.core.fields import DTYPE_BYTES, Shape, cdiv, next_power_of_two
from tuner.core.space import TRITON, Config, Space
from tuner.core.target import Target
from tuner.kernels.attention.candidates import other_configs
from tuner.kernels.attention.config import LEAST_TILE, Tiles, group_of, key_bytes, slices
from tuner.kernels.runtime.options import vendor_axes, vendor_defaults


def default(shape: Shape, target: Target) -> Config:
    return _default(shape, target, _rows(shape)).but(decode_split=2 * (shape["batch"] == "mixed"))


def decode_tiles(shape: Shape, target: Target, split: int) -> Tiles:
    """For the decodes of a mixed batch."""
    rows = max(next_power_of_two(group_of(shape)), LEAST_TILE)
    return Tiles.read(_default(shape, target, rows).but(split=split))


def fallbacks(shape: Shape, target: Target) -> list[Config]:
    return [_config(target, LEAST_TILE, LEAST_TILE, split=1, num_stages=1)]


def space(shape: Shape, target: Target) -> Space:
    return Space({})


def _default(shape: Shape, target: Target, rows: int) -> Config:
    return _config(target, min(rows, 128), 64, split=2, num_stages=3)


def _rows(shape: Shape) -> int:
    return max(next_power_of_two(shape["q_len"] * group_of(shape)), LEAST_TILE)


def _config(target: Target, block_m: int, block_n: int, **others: Any) -> Config:
    plain = {"split": 0, "decode_split": 0, "num_warps": 4, "num_stages": 2}
    blocks = {"block_m": block_m, "block_n": block_n}
    return Config({"backend": TRITON, **blocks, **plain, **vendor_defaults(target), **others})
