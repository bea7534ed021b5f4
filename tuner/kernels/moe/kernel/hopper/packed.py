"""The path `specialized`: the streamed path's queue and schedule, for 4-bit weights.

All consumers work on the same tokens, and share out the rows of the weights.
"""
# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from tuner.core.fields import cdiv
from tuner.kernels.moe.config import Specialized
from tuner.kernels.moe.kernel.chunk import Chunk, Rows, bias_arguments
from tuner.kernels.moe.kernel.epilogue import activate, activate_gated, activation_constants
from tuner.kernels.moe.kernel.hopper.queue import (
    END,
    UP,
    allocate_queue,
    mark_stored,
    read_work,
    scheduler_warp,
    signal_warp,
)
from tuner.kernels.quant.arguments import packing_of
from tuner.kernels.quant.kernel.hopper import slots_and_options, tile_constants, weight_arguments
from tuner.kernels.quant.kernel.hopper.layouts import PIECE, as_piece, piece_indices, store_piece
from tuner.kernels.quant.kernel.hopper.mainloop import multiply_tile
from tuner.kernels.quant.kernel.hopper.producer import allocate_stages, band_rows, load_tile
from tuner.kernels.quant.kernel.packed import PackedConstants
from tuner.kernels.quant.kernel.unpack import factor_of
from tuner.kernels.runtime.device import await_previous_kernel
from tuner.kernels.runtime.hopper import free_all_stages
from tuner.kernels.runtime.plan import Pointer, Unfit

_LOOKAHEAD_K = gl.constexpr(512)  # before the end of a work item, at which the next is claimed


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
    HIDDEN_N: int  # hidden columns of an up tile
    GATED: bool
    ROW_STEP: int
    ACTIVATION: str
    ALPHA: float
    BETA: float
    LIMIT: float


@gluon.jit
def _producer_warps(stages, queue, x, x_stride, hidden, tokens, w1, w2, n, k, C: gl.constexpr):
    stage, seq = 0, 0
    rows, wanted = band_rows(C), queue[2].index(0)
    LOOKAHEAD: gl.constexpr = _LOOKAHEAD_K // C.BLOCK_K
    kind, expert, first_row, count, first, end, _tile = read_work(queue, seq)
    while kind != END:
        if kind == UP:
            gathered = ()
            for band in gl.static_range(len(rows)):
                token = gl.load(tokens + first_row + rows[band], rows[band] < count, 0)
                gathered += (token * x_stride,)
            steps = gl.cdiv(k, C.BLOCK_K)
            stage = load_tile(
                (stages, stage), (x, gathered, count), (w1, expert, first * C.ROW_STEP),
                0, steps, k, (wanted, gl.maximum(steps - LOOKAHEAD, 0)), C,
            )  # fmt: skip
        else:
            offsets = ()
            for band in gl.static_range(len(rows)):
                offsets += ((first_row + rows[band]) * n,)
            steps = gl.cdiv(n, C.BLOCK_K)
            when = gl.maximum(gl.cdiv(end - first, C.BLOCK_N) * steps - LOOKAHEAD, 0)
            for column in range(first, end, C.BLOCK_N):
                stage = load_tile(
                    (stages, stage), (hidden, offsets, count), (w2, expert, column),
                    0, steps, n, (wanted, when), C,
                )  # fmt: skip
                when -= steps
        seq += 1
        kind, expert, first_row, count, first, end, _tile = read_work(queue, seq)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _up_epilogue(sums, context, C: gl.constexpr):
    place, factor, biases, weights, first_row = context
    for piece in gl.static_range(len(sums)):
        values = sums[piece] * factor
        if weights is not None:
            token = piece * PIECE + piece_indices(C.BLOCK_N)[0]
            values *= gl.load(weights + first_row + token, token < place[2], 0.0)
        values += biases
        if C.GATED:
            gate, up = values.reshape(PIECE, C.HIDDEN_N, 2).split()
            store_piece(as_piece(activate_gated(gate, up, C)), piece * PIECE, place)
        else:
            store_piece(activate(values, C), piece * PIECE, place)


@gluon.jit
def _down_epilogue(sums, context, C: gl.constexpr):
    place, factor, biases = context
    for piece in gl.static_range(len(sums)):
        store_piece(sums[piece] * factor + biases, piece * PIECE, place)


@gluon.jit
def _biases(bias, expert, rows, exists):
    start, expert_stride, stride = bias
    if start is None:
        return 0.0
    else:
        ptrs = start + expert.to(gl.int64) * expert_stride + rows * stride
        return gl.load(ptrs, exists, 0.0).to(gl.float32)


@gluon.jit
def _consumer_warps(stages, queue, up, down, n, k, C: gl.constexpr):
    hidden, w1, w1_stride, w1_bias, weights, up_offset = up
    results, w2, w2_stride, w2_bias = down
    lane = piece_indices(C.BLOCK_N)[1]
    PARTS: gl.constexpr = C.BLOCK_N // C.HIDDEN_N
    stage, phase = free_all_stages(C)
    seq = 0
    kind, expert, first_row, count, first, end, _tile = read_work(queue, seq)
    while kind != END:
        if kind == UP:
            column = first // C.HIDDEN_N * C.HIDDEN_N  # which shows Triton that it is aligned
            place = hidden + (first_row.to(gl.int64) * n + column), n, count, n - column
            rows = (column + lane // PARTS) * C.ROW_STEP + lane % PARTS * up_offset
            biases = _biases(w1_bias, expert, rows, column + lane // PARTS < n)
            factor = factor_of(gl.load(w1 + expert.to(gl.int64) * w1_stride), stages[0].dtype, C)
            stage, phase = multiply_tile(
                (stages, stage, phase), 0, gl.cdiv(k, C.BLOCK_K), count, _up_epilogue,
                (place, factor, biases, weights, first_row),
                C.GATED and C.ROW_STEP == 1, C,
            )  # fmt: skip
        else:
            factor = factor_of(gl.load(w2 + expert.to(gl.int64) * w2_stride), stages[0].dtype, C)
            for index in range(first // C.BLOCK_N, gl.cdiv(end, C.BLOCK_N)):
                column = index * C.BLOCK_N
                place = results + (first_row.to(gl.int64) * k + column), k, count, k - column
                biases = _biases(w2_bias, expert, column + lane, column + lane < k)
                stage, phase = multiply_tile(
                    (stages, stage, phase), 0, gl.cdiv(n, C.BLOCK_K), count, _down_epilogue,
                    (place, factor, biases), False, C,
                )  # fmt: skip
        mark_stored(queue, seq)
        seq += 1
        kind, expert, first_row, count, first, end, _tile = read_work(queue, seq)


@gluon.jit(do_not_specialize=["lag", "down_tiles", "up_offset"])
def specialized_moe(
    x, w1, w1_words, w1_scales, w1_zeros, w2, w2_words, w2_scales, w2_zeros, hidden, results,
    table, tokens, progress, weights, w1_bias, w2_bias, n, k, lag, down_tiles, up_offset, x_stride,
    w1_stride, w2_stride, w1_bias_expert_stride, w1_bias_stride, w2_bias_expert_stride,
    w2_bias_stride, C: gl.constexpr,
):  # fmt: skip
    ups, downs = (w1_words, w1_scales, w1_zeros), (w2_words, w2_scales, w2_zeros)
    stages, queue = allocate_stages(x.dtype.element_ty, ups, C), allocate_queue(1)
    up_bias = w1_bias, w1_bias_expert_stride, w1_bias_stride
    up = hidden, w1, w1_stride, up_bias, weights, up_offset
    down = results, w2, w2_stride, (w2_bias, w2_bias_expert_stride, w2_bias_stride)
    await_previous_kernel(C.DEPENDENT)
    gl.warp_specialize([
        (_consumer_warps, (stages, queue, up, down, n, k, C)),
        (_producer_warps, (stages, queue, x, x_stride, hidden, tokens, ups, downs, n, k, C)),
        (scheduler_warp, ((queue, table, progress, n, k, lag, down_tiles), C)),
        (signal_warp, (queue, progress)),
    ], [C.PRODUCER_WARPS, 1, 1], [C.WORKER_REGISTERS] * 3)  # fmt: skip


def plan_specialized(chunk: Chunk, config: Specialized, x: Rows) -> Rows:
    """Adds the launch of both GEMMs. Returns each pair's result, in sorted order."""
    layer, target, tile = chunk.layer, chunk.target, config.tile
    up, down = packing_of(chunk.call, "w1"), packing_of(chunk.call, "w2")
    assert up and down
    if up._replace(rows=down.rows, k=down.k) != down:
        raise Unfit("the specialized path needs w1 and w2 packed alike")
    slots, options = slots_and_options(tile, up, x.matrix, target)
    constants = Constants(
        **tile_constants(tile, up, target), **activation_constants(layer),
        EVEN_K=layer.n % tile.block_k == layer.k % tile.block_k == 0,
        HIDDEN_N=tile.block_n // layer.activation.parts,
    )  # fmt: skip
    weights: dict[str, Any] = {}
    halves = 1 + (layer.activation.gated and not layer.activation.interleaved)
    for name, packing, parts in (("w1", up, halves), ("w2", down, 1)):
        weights |= weight_arguments(name, chunk.call.operands[name], packing, tile, parts)
        weights |= {f"{name}_stride": packing.words, **bias_arguments(chunk.call, name, name)}
    hidden = chunk.sorted_rows("hidden", layer.dtype, layer.n)
    results = chunk.sorted_rows("results", layer.dtype, layer.k)
    ups, downs = cdiv(layer.n, constants.HIDDEN_N), cdiv(layer.k, config.span * tile.block_n)
    chunk.launch(
        specialized_moe, min(chunk.max_tiles * (ups + downs), slots), options,
        x=x.start, x_stride=x.matrix.strides[0], hidden=hidden.start, results=results.start,
        table=Pointer("table"), tokens=Pointer("tokens"), progress=Pointer("progress"),
        weights=Pointer("sorted_weights") if layer.weights_on_input else None, **weights,
        n=layer.n, k=layer.k, lag=chunk.max_tiles, down_tiles=config.span,
        up_offset=layer.up_offset, C=constants,
    )  # fmt: skip
    return results
