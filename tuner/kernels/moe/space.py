"""The default of `moe`, and where the search looks for better."""

from typing import Any

from tuner.core.fields import Shape, next_power_of_two
from tuner.core.space import Config, Space
from tuner.core.target import Target
from tuner.kernels.moe.config import operand_bytes
from tuner.kernels.runtime.options import vendor_defaults


def default(shape: Shape, target: Target) -> Config:
    rows = shape["m"] * shape["top_k"] // shape["experts"]
    block_m = min(max(next_power_of_two(2 * rows), 16), 64)
    depth = 128 // operand_bytes(shape)
    stages = 3 if target.vendor == "nvidia" else 2
    gemm = {"n": 128 if block_m == 64 else 64, "k": depth, "stages": stages}
    both = {f"{name}_{key}": value for name in ("up", "down") for key, value in gemm.items()}
    return _config(target, block_m=block_m, swap=block_m < 64, **both)


def fallbacks(target: Target) -> list[Config]:
    sizes = dict.fromkeys(("up_n", "up_k", "down_n", "down_k"), 32)
    return [_config(target, **sizes, up_stages=1, down_stages=1)]


def space(shape: Shape, target: Target) -> Space:
    axes = {name: (value,) for name, value in default(shape, target).items()}
    return Space({**axes, "up_n": (64, 128), "down_n": (64, 128)})


def _config(target: Target, **fields: Any) -> Config:
    return Config({**vendor_defaults(target), **fields})
