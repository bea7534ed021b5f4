"""The path `specialized`: the streamed path's queue and schedule, for 4-bit weights."""
# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tuner.core.fields import cdiv
from tuner.kernels.moe.config import Specialized
from tuner.kernels.moe.kernel.chunk import Chunk, Rows, bias_arguments
from tuner.kernels.moe.kernel.epilogue import activation_constants
from tuner.kernels.moe.kernel.hopper.queue import (
    END,
    UP,
    allocate_queue,
    mark_stored,
    read_work,
    scheduler_warp,
    signal_warp,
)
from tuner.kernels.moe.kernel.hopper.swapped import (
    down_biases,
    down_epilogue,
    produce,
    up_biases,
    up_epilogue,
)
from tuner.kernels.quant.arguments import packing_of
from tuner.kernels.quant.kernel.hopper import slots_and_options, tile_constants, weight_arguments
from tuner.kernels.quant.kernel.hopper.mainloop import multiply_tile
from tuner.kernels.quant.kernel.hopper.producer import allocate_stages, band_rows, load_tile
from tuner.kernels.quant.kernel.packed import PackedConstants
from tuner.kernels.quant.kernel.unpack import factor_of
from tuner.kernels.runtime.device import await_previous_kernel
from tuner.kernels.runtime.hopper import free_all_stages
from tuner.kernels.runtime.plan import Unfit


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
def _producer_warps(stages, queue, sources, C: gl.constexpr):
    produce(stages, queue, sources, band_rows(C), load_tile, C)


@gluon.jit
def _consumer_warps(stages, queue, up, down, n, k, C: gl.constexpr):
    hidden, w1, w1_stride, w1_bias, weights, up_offset = up
    results, w2, w2_stride, w2_bias = down
    stage, phase = free_all_stages(C)
    seq = 0
    kind, expert, first_row, count, first, end, _tile = read_work(queue, seq)
    while kind != END:
        if kind == UP:
            column = first // C.HIDDEN_N * C.HIDDEN_N  # which shows Triton that it is aligned
            place = hidden + (first_row.to(gl.int64) * n + column), n, count, n - column
            biases = up_biases(w1_bias, expert, column, n, up_offset, C)
            factor = factor_of(gl.load(w1 + expert.to(gl.int64) * w1_stride), stages[0].dtype, C)
            stage, phase = multiply_tile(
                (stages, stage, phase), 0, gl.cdiv(k, C.BLOCK_K), count, up_epilogue,
                (place, factor, biases, weights, first_row),
                C.GATED and C.ROW_STEP == 1, C,
            )  # fmt: skip
        else:
            factor = factor_of(gl.load(w2 + expert.to(gl.int64) * w2_stride), stages[0].dtype, C)
            for index in range(first // C.BLOCK_N, gl.cdiv(end, C.BLOCK_N)):
                column = index * C.BLOCK_N
                place = results + (first_row.to(gl.int64) * k + column), k, count, k - column
                biases = down_biases(w2_bias, expert, column, k, C)
                stage, phase = multiply_tile(
                    (stages, stage, phase), 0, gl.cdiv(n, C.BLOCK_K), count, down_epilogue,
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
        (_producer_warps, (stages, queue, (x, x_stride, hidden, tokens, ups, downs, n, k), C)),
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
    ups, downs = cdiv(layer.n, constants.HIDDEN_N), cdiv(layer.k, config.span * tile.block_n)
    arguments, _, results = chunk.queue_arguments(x, config.span)
    programs = min(chunk.max_tiles * (ups + downs), slots)
    chunk.launch(specialized_moe, programs, options, **arguments, **weights, C=constants)
    return results
