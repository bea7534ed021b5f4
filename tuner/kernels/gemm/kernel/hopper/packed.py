"""4-bit weights on Hopper, in persistent, warp-specialized programs.

Each first takes its share of the tiles that `config.StreamK` shares out, so that the next loads
overlap their reduction, and then whole tiles in turn.
"""
# mypy: disable-error-code="assignment,var-annotated"

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from tuner.core.target import Target
from tuner.kernels.gemm.arguments import as_matrix, packed_arguments
from tuner.kernels.gemm.config import Tiles
from tuner.kernels.gemm.kernel.tile import origin_of
from tuner.kernels.quant.arguments import packing_of
from tuner.kernels.quant.kernel.hopper import slots_and_options, tile_constants, weight_arguments
from tuner.kernels.quant.kernel.hopper.layouts import PIECE, piece_indices, store_piece
from tuner.kernels.quant.kernel.hopper.mainloop import multiply_tile
from tuner.kernels.quant.kernel.hopper.producer import allocate_stages, band_rows, load_tile
from tuner.kernels.quant.kernel.packed import PackedConstants
from tuner.kernels.quant.kernel.unpack import factor_of
from tuner.kernels.runtime.device import arrives_last, await_previous_kernel
from tuner.kernels.runtime.hopper import free_all_stages
from tuner.kernels.runtime.plan import COUNTERS, Call, Launch, Operand, Plan, Pointer, Unfit

_LOADS_IN_FLIGHT = gl.constexpr(64)  # registers, as partial sums are added up


class Constants(NamedTuple):
    DEPENDENT: bool
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    NUM_STAGES: int
    CONSUMER_WARPS: int
    PRODUCER_WARPS: int
    WORKER_REGISTERS: int
    PACKED: PackedConstants
    EVEN_K: bool


@gluon.jit
def _segments(grid):
    """How many runs of steps this program takes: in shared tiles, and in all."""
    _, _, _, whole_tiles, shared_tiles, share, pitch = grid
    first = gl.program_id(0) * share
    shared = gl.maximum(gl.minimum(gl.cdiv(first + share, pitch), shared_tiles) - first // pitch, 0)
    return shared, shared + gl.cdiv(whole_tiles - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def _segment(grid, index, shared, C: gl.constexpr):
    """Its tile's number, first row and first column, and its first step and the end of them."""
    m, n, k, _, shared_tiles, share, pitch = grid
    tile = shared_tiles + (index - shared) * gl.num_programs(0) + gl.program_id(0)
    first, end = 0, gl.cdiv(k, C.BLOCK_K)
    if index < shared:
        tile = gl.program_id(0) * share // pitch + index
        start = gl.program_id(0) * share - tile * pitch
        first, end = gl.maximum(start, 0), gl.minimum(start + share, end)
    m0, n0 = origin_of(tile, m, n, C.BLOCK_M, C.BLOCK_N)
    return tile, m0, n0, first, end


@gluon.jit
def _producer_warps(stages, grid, x, x_stride, w, C: gl.constexpr):
    stage = 0
    shared, segments = _segments(grid)
    rows, offsets = band_rows(C), ()
    for band in gl.static_range(len(rows)):
        offsets += (rows[band] * x_stride,)
    for index in range(segments):
        _, m0, n0, first, end = _segment(grid, index, shared, C)
        stage = load_tile(
            (stages, stage), (x + m0 * x_stride, offsets, grid[0] - m0), (w, 0, n0),
            first, end, grid[2], (), C,
        )  # fmt: skip
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _epilogue(sums, context, C: gl.constexpr):
    result, own, parts = context
    place, factor, biases = result
    if parts == 1:
        for piece in gl.static_range(len(sums)):
            store_piece(sums[piece] * factor + biases, piece * PIECE, place)
    else:
        for piece in gl.static_range(len(sums)):
            store_piece(sums[piece], piece * PIECE, (own, C.BLOCK_N, place[2], C.BLOCK_N))


@gluon.jit
def _reduce(partials, parts, result, C: gl.constexpr):
    """Adds up a tile's partial sums in their order, so that the result is deterministic."""
    place, factor, biases = result
    token, column = piece_indices(C.BLOCK_N)
    PIECES: gl.constexpr = min(C.BLOCK_M // PIECE, 4)
    AT_ONCE: gl.constexpr = _LOADS_IN_FLIGHT * 4 * gl.num_warps() // (PIECES * C.BLOCK_N)
    for first in range(0, place[2], PIECES * PIECE):
        ptrs = partials + ((first + token) * C.BLOCK_N + column)
        totals = ()
        for _ in gl.static_range(PIECES):
            totals += (gl.zeros_like(ptrs, dtype=gl.float32),)
        for start in range(0, parts, AT_ONCE):
            source, grown = ptrs + start * (C.BLOCK_M * C.BLOCK_N), ()
            for piece in gl.static_range(PIECES):
                total, exists = totals[piece], token < place[2] - first - piece * PIECE
                for part in gl.static_range(AT_ONCE):
                    at = source + (part * C.BLOCK_M + piece * PIECE) * C.BLOCK_N
                    total += gl.load(at, exists & (start + part < parts), 0.0, cache_modifier=".cg")
                grown += (total,)
            totals = grown
        for piece in gl.static_range(PIECES):
            store_piece(totals[piece] * factor + biases, first + piece * PIECE, place)


@gluon.jit
def _consumer_warps(stages, grid, w, bias, bias_stride, out, out_stride, scratch, C: gl.constexpr):
    m, n, _, _, _, share, pitch = grid
    partials, counters = scratch
    stage, phase = free_all_stages(C)
    shared, segments = _segments(grid)
    factor = factor_of(gl.load(w), stages[0].dtype, C)
    for index in range(segments):
        tile, m0, n0, first, end = _segment(grid, index, shared, C)
        biases = 0.0
        if bias is not None:
            column = n0 + piece_indices(C.BLOCK_N)[1]
            biases = gl.load(bias + column.to(gl.int64) * bias_stride, column < n, 0.0).to(
                gl.float32
            )
        count, corner = gl.minimum(m - m0, C.BLOCK_M), out + (m0.to(gl.int64) * out_stride + n0)
        result = (corner, out_stride, count, n - n0), factor, biases
        leader = tile * pitch // share
        parts = gl.where(index < shared, ((tile + 1) * pitch - 1) // share - leader + 1, 1)
        SIZE: gl.constexpr = C.BLOCK_M * C.BLOCK_N
        own = partials + (gl.program_id(0) + tile) * SIZE
        stage, phase = multiply_tile(
            (stages, stage, phase), first, end, count, _epilogue, (result, own, parts),
            False, C,
        )  # fmt: skip
        if parts > 1:  # on its own, since `and` evaluates both sides
            if arrives_last(counters + tile, parts):
                _reduce(partials + (leader + tile) * SIZE, parts, result, C)


@gluon.jit(do_not_specialize=["m", "whole_tiles", "shared_tiles", "share", "pitch"])
def specialized_gemm(
    x, w, w_words, w_scales, w_zeros, bias, out, partials, counters, m, n, k,
    x_stride, bias_stride, out_stride, whole_tiles, shared_tiles, share, pitch, C: gl.constexpr,
):  # fmt: skip
    weights = w_words, w_scales, w_zeros
    stages = allocate_stages(x.dtype.element_ty, weights, C)
    grid, scratch = (m, n, k, whole_tiles, shared_tiles, share, pitch), (partials, counters)
    await_previous_kernel(C.DEPENDENT)
    gl.warp_specialize([
        (_consumer_warps, (stages, grid, w, bias, bias_stride, out, out_stride, scratch, C)),
        (_producer_warps, (stages, grid, x, x_stride, weights, C)),
    ], [C.PRODUCER_WARPS], [C.WORKER_REGISTERS])  # fmt: skip


def plan_specialized(call: Call, tiles: Tiles, target: Target) -> Plan:
    x, out = (as_matrix(call.operands[name]) for name in ("x", "out"))
    packing, tile = packing_of(call, "w"), tiles.specialized
    assert packing
    if out.strides[1] != 1 or out.strides[0] * tile.block_m >= 2**31:
        raise Unfit("specialized tiles need dense rows of out, and a tile's within 2**31 elements")
    slots, options = slots_and_options(tile, packing, x, target)
    stream = tiles.stream_k(tiles.count(*out.shape), packing.k, slots)
    arguments = {
        **weight_arguments("w", call.operands["w"], packing, tile),
        **stream._asdict(),
        **packed_arguments(call),
        "partials": Pointer("partials"),
        "counters": Pointer(COUNTERS),
        "out_stride": out.strides[0],
        "C": Constants(
            **tile_constants(tile, packing, target), EVEN_K=packing.k % tile.block_k == 0
        ),
    }
    programs = max(min(stream.whole_tiles, slots), stream.sharers)
    # Neither buffer is ever empty, so that a size which shares nothing runs the same binary.
    counters = max(stream.shared_tiles, 1)
    partials = Operand.dense("fp32", stream.sharers + counters, tile.block_m, tile.block_n)
    launch = Launch(specialized_gemm, (programs,), arguments, options)
    return Plan([launch], {"partials": partials}, counters)
