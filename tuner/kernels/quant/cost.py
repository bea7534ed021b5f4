"""Hopper's kernels for 4-bit weights as tile loops, for the search's cost model."""

from collections.abc import Mapping
from typing import Any

from tuner.core.fields import Shape, cdiv
from tuner.core.target import Target
from tuner.kernels.quant.gemv import GemvTile
from tuner.kernels.quant.scheme import scheme_of
from tuner.kernels.quant.specialized import SpecializedTile
from tuner.kernels.quant.tiles import unpack_instructions
from tuner.kernels.runtime.cost import Loop

_LEAST_WGMMA_CLOCKS = 13  # with the weights in registers, however few the tokens
_STEP_INSTRUCTIONS = 60  # of a thread, for barriers, descriptors and scales


def specialized_loop(
    kernel: str, tile: SpecializedTile, shape: Shape, target: Target, tokens: float,
    grid: Mapping[str, Any],
) -> Loop:  # fmt: skip
    """A tile has `tokens` on average. `grid` has the fields that depend on the sizes."""
    weights, wgmmas = tile.block_n * tile.block_k, tile.block_n * tile.block_k / (64 * 16)
    unpacking = unpack_instructions(scheme_of(shape), shape["dtype"], False, target)
    return Loop(
        kernel,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        shared_bytes=tile.num_stages * (weights / 2 + 2 * tile.block_m * tile.block_k),
        registers=0,
        load_bytes=weights / 2 + 2 * tokens * tile.block_k,
        run_bytes=16 * tile.block_n,
        matrix_clocks=wgmmas * max(tokens / 2, _LEAST_WGMMA_CLOCKS),
        instructions=unpacking * weights + _STEP_INSTRUCTIONS * 32 * tile.num_warps,
        programs_per_unit=max(tile.resident_for(shape, target), 1),
        **grid,
    )


def gemv_loop(kernel: str, tile: GemvTile, shape: Shape, target: Target, rows: int, k: int) -> Loop:
    """For `rows` rows of `k` weights in all. Only occupancy hides the latency of their loads."""
    threads, depth = 32 * tile.num_warps, tile.num_warps * tile.block_k
    unpacking = unpack_instructions(scheme_of(shape), shape["dtype"], False, target)
    steps = cdiv(k, depth)
    return Loop(
        kernel, programs=cdiv(rows, tile.block_n), steps=steps, max_steps=steps,
        num_warps=tile.num_warps, num_stages=1, shared_bytes=32 * tile.block_n * tile.num_warps,
        registers=tile.block_k * (tile.block_n + 16) / 256, load_bytes=tile.block_n * k / steps / 2,
        run_bytes=8 * tile.block_n, dram_bytes=rows * k / 2, barriers=0,
        instructions=unpacking * tile.block_n * depth + 2 * _STEP_INSTRUCTIONS * threads,
    )  # fmt: skip
