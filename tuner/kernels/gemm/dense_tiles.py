"""The tiles of Hopper's specialized kernel for 16-bit and block-fp8 weights."""

from collections.abc import Iterator
from typing import NamedTuple

from tuner.core.dtypes import nbytes
from tuner.core.errors import BadInput
from tuner.core.fields import Shape, cdiv
from tuner.core.target import Target
from tuner.kernels.quant.scheme import scheme_of, weight_bytes

ROW_BYTES = 128  # of a row in one step: the span of TMA's widest swizzle
MAX_STAGES = 8  # each has a named barrier


def dense_problem(shape: Shape, target: Target) -> str | None:
    """Why no such tile suits this shape."""
    scheme = scheme_of(shape)
    if target.chip.matrix != "wgmma" or nbytes(shape["dtype"]) != 2:
        return "the specialized schedule needs Hopper, and a result of 16 bits"
    if scheme.is_quantized and not scheme.block:
        return f"the specialized schedule takes no {shape['quant']}"
    if not (shape["n"] and shape["k"]) or shape["n"] % 8 or weight_bytes(shape, shape["k"]) % 16:
        return "tensor descriptors need rows that are multiples of 16 bytes"
    return None


def block_k_of(shape: Shape) -> int:
    return ROW_BYTES // weight_bytes(shape)


def widths_for(block_k: int) -> tuple[int, ...]:
    """Beyond 192 columns, fp8's product is made in halves."""
    is_fp8 = block_k == ROW_BYTES
    return tuple(n for n in range(64, 257, 16) if not is_fp8 or n <= 192 or n % 32 == 0)


class DenseTile(NamedTuple):
    """With `fit_n`, one binary has every width up to `block_n`, and each call takes the fastest."""

    block_m: int
    block_n: int
    block_k: int
    num_stages: int = MAX_STAGES  # or as many as fit
    fit_n: bool = False

    @property
    def num_warps(self) -> int:
        """Of the consumers."""
        return self.block_m // 16

    @property
    def widths(self) -> tuple[int, ...]:
        if not self.fit_n:
            return (self.block_n,)
        return tuple(n for n in widths_for(self.block_k) if n <= self.block_n)

    def fitted(self, m: int, n: int, target: Target) -> "DenseTile":
        """At the width that a call of these sizes runs."""
        tiles = (self._replace(block_n=width, fit_n=False) for width in reversed(self.widths))
        return min(tiles, key=lambda tile: tile.duration(m, n, target))

    def tile_count(self, m: int, n: int) -> int:
        return cdiv(m, self.block_m) * cdiv(n, self.block_n)

    def duration(self, m: int, n: int, target: Target) -> int:
        """In no unit. As measured, a step takes as long as its area and 24 more columns."""
        return cdiv(self.tile_count(m, n), target.units) * (self.block_m * self.block_n + 128 * 24)

    def check(self, shape: Shape, target: Target) -> None:
        if problem := dense_problem(shape, target):
            raise BadInput(problem)
        block_k = block_k_of(shape)
        widths = widths_for(block_k)
        if self.block_m not in (64, 128) or self.block_n not in widths or self.block_k != block_k:
            raise BadInput(
                "for these weights, the specialized schedule takes a block_m of 64 or 128, a "
                f"block_n among {', '.join(map(str, widths))}, and a block_k of {block_k}"
            )
        if not 2 <= self.num_stages <= MAX_STAGES:
            raise BadInput(f"the specialized schedule takes 2 to {MAX_STAGES} stages")


def dense_default(shape: Shape, target: Target) -> DenseTile:
    """Of four widths, so that a new shape usually finds its binary compiled."""
    m, n = shape["m"], shape["n"]
    tall, short = (
        next(tile for tile in _ranked(shape, target, block_m) if tile.block_n % 64 == 0)
        for block_m in (128, 64)
    )
    # A short tile loads more for each product, which pays only if more SMs get one.
    fills_more = tall.tile_count(m, n) < short.tile_count(m, n) <= target.units
    return short if m <= 64 or fills_more else tall


def dense_starts(shape: Shape, target: Target) -> Iterator[DenseTile]:
    """The best widths at this size. Where a bucket's sizes differ in waves, all of them in one."""
    if shape["m"] > 64:
        yield from _ranked(shape, target, 128)[:2]
    if shape["m"] <= 256:
        yield from _ranked(shape, target, 64)[: 1 + (shape["m"] <= 64)]
    else:
        yield DenseTile(128, 256, block_k_of(shape), fit_n=True)


def is_promising(tile: DenseTile, shape: Shape, target: Target) -> bool:
    sizes = shape["m"], shape["n"], target
    best = min(each.fitted(*sizes).duration(*sizes) for each in dense_starts(shape, target))
    return tile.num_stages == MAX_STAGES and tile.fitted(*sizes).duration(*sizes) <= 1.1 * best


def _ranked(shape: Shape, target: Target, block_m: int) -> list[DenseTile]:
    block_k = block_k_of(shape)
    tiles = (DenseTile(block_m, width, block_k) for width in reversed(widths_for(block_k)))
    return sorted(tiles, key=lambda tile: tile.duration(shape["m"], shape["n"], target))
