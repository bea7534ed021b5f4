"""The tiles of Hopper's specialized kernel for 16-bit and block-fp8 weights."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tuner.core.dtypes import nbytes
from tuner.core.errors import BadInput
from tuner.core.fields import Shape, cdiv
from tuner.core.target import Target
from tuner.kernels.gemm.arguments import descriptor_problem
from tuner.kernels.quant.scheme import scheme_of, weight_bytes

ROW_BYTES = 128  # of a row in one step: the span of TMA's widest swizzle
MAX_STAGES = 8  # each has a named barrier

_SPLITS = (2, 3, 4, 6)
# As measured, a step costs 0.06 us beyond its area, and a split 1.5 us beyond its bytes.
_STEP_OVERHEAD, _REDUCTION = 3000, 75_000


def dense_problem(shape: Shape, target: Target) -> str | None:
    """Why no such tile suits this shape."""
    scheme = scheme_of(shape)
    if target.chip.matrix != "wgmma" or nbytes(shape["dtype"]) != 2:
        return "the specialized schedule needs Hopper, and a result of 16 bits"
    if scheme.is_quantized and not scheme.block:
        return f"the specialized schedule takes no {shape['quant']}"
    return descriptor_problem(shape, stores=True)


def block_k_of(shape: Shape) -> int:
    return ROW_BYTES // weight_bytes(shape)


def widths_for(block_k: int, split_k: int = 1) -> tuple[int, ...]:
    """Those that the registers hold. Beyond 192 columns, fp8's product is made in halves."""
    widest = 128 if split_k > 1 else 256
    is_fp8 = block_k == ROW_BYTES
    return tuple(n for n in range(64, widest + 1, 16) if not is_fp8 or n <= 192 or n % 32 == 0)


class DenseTile(NamedTuple):
    """With `fit_n`, one binary has every width up to `block_n`, and each call takes the fastest."""

    block_m: int
    block_n: int
    block_k: int
    split_k: int = 1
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

    def fitted(self, shape: Shape, target: Target) -> "DenseTile":
        """At the width that a call with this `m`, `n` and `k` runs."""
        tiles = (self._replace(block_n=width, fit_n=False) for width in reversed(self.widths))
        return min(tiles, key=lambda tile: tile.duration(shape, target))

    def tile_count(self, shape: Shape) -> int:
        return cdiv(max(shape["m"], 1), self.block_m) * cdiv(shape["n"], self.block_n)

    def duration(self, shape: Shape, target: Target) -> int:
        """In steps of one result, of which an H200 takes 50,000 in a microsecond."""
        area, steps = self.block_m * self.block_n, cdiv(shape["k"], self.block_k * self.split_k)
        reduction = (self.split_k > 1) * (_REDUCTION + 2 * area * self.split_k)
        waves = cdiv(self.tile_count(shape) * self.split_k, target.units)
        return waves * (steps * (area + _STEP_OVERHEAD) + reduction)

    def check(self, shape: Shape, target: Target) -> None:
        if problem := dense_problem(shape, target):
            raise BadInput(problem)
        block_k = block_k_of(shape)
        widths = widths_for(block_k, self.split_k)
        if self.block_m not in (64, 128) or self.block_n not in widths or self.block_k != block_k:
            raise BadInput(
                "here the specialized schedule takes a block_m of 64 or 128, a "
                f"block_n among {', '.join(map(str, widths))}, and a block_k of {block_k}"
            )
        if not 2 <= self.num_stages <= MAX_STAGES:
            raise BadInput(f"the specialized schedule takes 2 to {MAX_STAGES} stages")
        if not 1 <= self.split_k <= (most := min(cdiv(shape["k"], block_k), _SPLITS[-1])):
            raise BadInput(f"here the specialized schedule takes a split_k from 1 to {most}")


def dense_default(shape: Shape, target: Target) -> DenseTile:
    """Of four widths, so that a new shape usually finds its binary compiled."""
    tall, short = (
        next(tile for tile in _ranked(shape, target, block_m) if tile.block_n % 64 == 0)
        for block_m in (128, 64)
    )
    # A short tile loads more for each product, which pays only if more SMs get one.
    fills_more = tall.tile_count(shape) < short.tile_count(shape) <= target.units
    return short if shape["m"] <= 64 or fills_more else tall


def dense_starts(shape: Shape, target: Target) -> Iterator[DenseTile]:
    """The best tiles at this size. Where a bucket's sizes differ in waves, all widths in one."""
    block_m, short = 128 if shape["m"] > 64 else 64, _ranked(shape, target, 64)
    whole = _ranked(shape, target, 128) if block_m == 128 else short
    yield from whole[:2]
    if 64 < shape["m"] <= 256:
        yield short[0]
    if shape["m"] > 256:
        yield DenseTile(128, 256, block_k_of(shape), fit_n=True)
    unsplit = min(tiles[0].duration(shape, target) for tiles in (whole, short))
    for tile in _ranked(shape, target, block_m, _SPLITS)[:2]:
        if tile.duration(shape, target) < unsplit:
            yield tile


def is_promising(tile: DenseTile, shape: Shape, target: Target) -> bool:
    def duration(tile: DenseTile) -> int:
        return tile.fitted(shape, target).duration(shape, target)

    best = min(map(duration, dense_starts(shape, target)))
    return tile.num_stages == MAX_STAGES and duration(tile) <= 1.1 * best


def _ranked(
    shape: Shape, target: Target, block_m: int, splits: Sequence[int] = (1,)
) -> list[DenseTile]:
    block_k = block_k_of(shape)
    tiles = (
        DenseTile(block_m, block_n, block_k, split_k)
        for split_k in splits
        for block_n in reversed(widths_for(block_k, split_k))
        if split_k <= cdiv(shape["k"], block_k)
    )
    return sorted(tiles, key=lambda tile: tile.duration(shape, target))
