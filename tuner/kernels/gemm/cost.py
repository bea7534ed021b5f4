"""A config of `linear` as a tile loop, for the search's cost model."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tuner.core.dtypes import nbytes
from tuner.core.fields import Shape, cdiv
from tuner.core.target import Target
from tuner.kernels.gemm.config import SKINNY_ROWS, Tiles
from tuner.kernels.gemm.dense_tiles import ROW_BYTES, DenseTile
from tuner.kernels.quant.cost import gemv_loop, specialized_loop
from tuner.kernels.quant.scheme import operand_bytes, scheme_of, weight_bytes
from tuner.kernels.quant.tiles import unpack_instructions
from tuner.kernels.runtime.cost import Loop, LoopModel, dot, gemm_loop

_OUT_OF_BOUNDS = 3.5  # times as long as TMA takes for a row that exists
_QUANTIZE_INSTRUCTIONS = 8  # for each element of x, as counted in a compiled main loop


def model(shape: Shape, target: Target) -> LoopModel:
    return LoopModel(target, partial(_loops, shape, target))


def _loops(shape: Shape, target: Target, config: Mapping[str, Any]) -> list[Loop]:
    m, n, k = (max(shape[name], 1) for name in "mnk")
    tiles, scheme = Tiles(**config), scheme_of(shape).on(target)
    block_m, block_n, block_k = tile = tiles.block_m, tiles.block_n, tiles.block_k
    size, w_size, out_size = (
        operand_bytes(shape, target),
        weight_bytes(shape, 8) / 8,
        nbytes(shape["dtype"]),
    )
    rows, dram_bytes = m / cdiv(m, block_m), (m * size + n * w_size) * k + m * n * out_size
    if tiles.schedule == "gemv":
        return [gemv_loop("packed_gemv", tiles.gemv, shape, target, n, k)]
    if tiles.is_specialized and not scheme.is_packed:
        tile_loop = _dense_loop(
            tiles.dense.fitted(shape, target), shape, target, config, dram_bytes
        )
        return [tile_loop, *[_quantize("quantize_blocks", m * k)] * scheme.is_quantized]
    if tiles.is_specialized:
        # The search also surveys tiles that do not fit.
        slots = max(tiles.specialized.resident_for(shape, target), 1) * target.units
        grid = _grid(tiles, tiles.count(m, n), k, rows * block_n, out_size, slots)
        grid["dram_bytes"] = dram_bytes
        return [specialized_loop("specialized_gemm", tiles.specialized, shape, target, rows, grid)]
    loop = gemm_loop(
        "persistent_gemm" if tiles.persistent else "tiled_gemm", target, config, tile, size,
        tiles.num_warps, tiles.num_stages, (tiles.uses_tma,) * 2, tiles.promotes(shape, target),
        rows, w_size, unpack_instructions(scheme, shape["dtype"], tiles.late_scales, target),
        dram_bytes=dram_bytes,
        programs_per_unit=int(tiles.persistent),
        staging_bytes=tiles.persistent * block_m * tiles.head_n * out_size // 2,
        **_grid(tiles, tiles.count(m, n), k, rows * block_n, out_size, target.units),
    )  # fmt: skip
    if tiles.uses_tma and block_m > SKINNY_ROWS and (m < block_m or tiles.streams):
        missing = (block_m - rows) * block_k * size
        loop = loop._replace(load_bytes=loop.load_bytes + _OUT_OF_BOUNDS * missing)
    if tiles.tail_n:  # its product reads x again, and runs beside the head's promotion
        tail = dot(target, block_m, tiles.tail_n, block_k, size, tiles.num_warps)
        loop = loop._replace(
            operand_bytes=loop.operand_bytes + tail.a_bytes,
            is_async=loop.is_async or (tail.is_async and not tiles.persistent),
        )
    if tiles.quantizes:
        loop = loop._replace(
            shared_bytes=loop.shared_bytes + tiles.num_stages * block_m * block_k * (out_size - 1),
            load_bytes=loop.load_bytes + rows * block_k * (out_size - 1),
            instructions=loop.instructions + _QUANTIZE_INSTRUCTIONS * block_m * block_k,
            barriers=loop.barriers + 2,
        )
    elif scheme.quantizes_activations:
        return [loop, _quantize("quantize_blocks" if scheme.block else "quantize_rows", m * k)]
    return [loop]


def _dense_loop(
    tile: DenseTile, shape: Shape, target: Target, config: Mapping[str, Any], dram_bytes: float
) -> Loop:
    """Its consumers have registers to spare, and its stages are about as many as fit."""
    block_m, block_n, block_k, split_k = tile[:4]
    size, steps = weight_bytes(shape), cdiv(shape["k"], block_k * split_k)
    trips, partials = (2, split_k) if split_k > 1 else (0, 0)
    stages = (target.chip.shared_bytes - 256 * block_m) // ((block_m + block_n) * ROW_BYTES)
    loop = gemm_loop(
        "dense_gemm", target, config, (block_m, block_n, block_k), size, tile.num_warps,
        min(stages, tile.num_stages), tma=(True, True), promotes=size == 1, rows=block_m,
        dram_bytes=dram_bytes, programs_per_unit=1, programs=tile.tile_count(shape) * split_k,
        steps=steps, max_steps=steps, round_trips=trips,
        edge_bytes=(2 + 4 * partials) * block_m * block_n,
    )  # fmt: skip
    return loop._replace(registers=0, is_async=True)


def _grid(
    tiles: Tiles, count: int, k: int, elements: float, out_size: int, units: int
) -> dict[str, float]:
    """The fields of a Loop that say how `count` tiles of `elements` are shared out.

    Each program of a split tile stores its partial sums and counts itself in. The last reads all.
    """
    streams = tiles.streams or tiles.is_specialized
    k_tiles, splits = cdiv(k, tiles.block_k), 1 if streams else tiles.split_k
    programs, steps, max_steps = count * splits, k_tiles / splits, float(cdiv(k_tiles, splits))
    trips, partials = (2.0, splits + 1.0) if splits > 1 else (0, 0)
    if streams and (stream := tiles.stream_k(count, k, units)).shared_tiles:
        # A unit runs one program of each wave, so their average stands for them all.
        waves, segments = stream.whole_tiles // units + 1, 1 + (stream.pitch % stream.share > 0)
        programs = waves * units if stream.whole_tiles else stream.sharers
        steps = max_steps = ((waves - 1) * k_tiles + stream.share) / waves
        trips = (3 * segments - 1) / waves
        partials = (cdiv(stream.pitch, stream.share) + 2 * segments - 1) / waves
    return {
        "programs": programs,
        "steps": steps,
        "max_steps": max_steps,
        "round_trips": trips,
        "edge_bytes": elements * (out_size + 4 * partials),
    }


def _quantize(kernel: str, elements: int) -> Loop:
    """The same for every config, but for those that do without it."""
    each = 2048
    return Loop(
        kernel, programs=cdiv(elements, each), steps=1, max_steps=1, num_warps=4, num_stages=1,
        shared_bytes=0, registers=16, load_bytes=2 * each, run_bytes=256, dram_bytes=3 * elements,
        instructions=_QUANTIZE_INSTRUCTIONS * each, round_trips=0,
    )  # fmt: skip
