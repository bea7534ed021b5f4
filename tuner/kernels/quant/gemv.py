"""Tiles of Hopper's GEMVs for 4-bit weights."""

from typing import NamedTuple

from tuner.core.errors import BadInput
from tuner.core.fields import Shape, cdiv, next_power_of_two
from tuner.core.target import Target
from tuner.kernels.quant.packing import SLAB
from tuner.kernels.quant.scheme import scheme_of

MAX_TOKENS = 8  # of one mma
AXES = {"block_n": (16, 32), "block_k": (128, 256), "num_warps": (4, 8, 16, 32)}


class GemvTile(NamedTuple):
    """`block_k` is what each warp takes at a time."""

    block_n: int
    block_k: int
    num_warps: int

    @property
    def is_promising(self) -> bool:
        """With more weights for each thread, too few warps fit an SM to hide the latency."""
        return self.block_n * self.block_k <= 4096

    def check(self) -> None:
        for name, values in AXES.items():
            if getattr(self, name) not in values:
                raise BadInput(f"a GEMV's {name} must be one of {', '.join(map(str, values))}")


def gemv_tile(rows: int, k: int, warps_per_unit: int, target: Target) -> GemvTile:
    """With about that many warps on each SM, for `rows` rows of `k` weights in all."""
    wanted = min(cdiv(warps_per_unit * target.units, cdiv(rows, 16)), cdiv(k, 256))
    return GemvTile(16, 256, min(max(next_power_of_two(wanted), 4), 32))


def gemv_problem(shape: Shape, target: Target, *depths: int) -> str | None:
    """Why no such tile suits rows that are `depths` long."""
    if target.chip.matrix != "wgmma" or not scheme_of(shape).is_packed:
        return "a GEMV is for 4-bit weights on Hopper"
    if shape["m"] > MAX_TOKENS or not all(depths) or any(k % SLAB for k in depths):
        return f"a GEMV takes up to {MAX_TOKENS} tokens, and rows that are multiples of {SLAB}"
    return None
