"""The path `streamed`: both GEMMs in one persistent, warp-specialized Gluon kernel for Hopper.

The weights stream without a pause between the GEMMs. Each SM runs one program, whose warps are:

    scheduler  claims a work item by an atomic, waits for its inputs, and queues its descriptor
    producer   copies that item's rows and weights into the pipeline
    consumers  each multiply 64 rows of every tile
    signal     publishes to other programs the hidden rows that the consumers have stored

A down item waits only for items that were claimed before it, by programs that are running. So
there is no deadlock, however few of its programs the card runs at once.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tuner.core.dtypes import DTYPES
from tuner.core.fields import cdiv
from tuner.kernels.moe.config import Streamed
from tuner.kernels.moe.kernel.chunk import Chunk, Rows, bias_and_scale_arguments
from tuner.kernels.moe.kernel.epilogue import activation_constants
from tuner.kernels.moe.kernel.hopper.consumer import SUBTILE_N, consumer_warps
from tuner.kernels.moe.kernel.hopper.pipeline import MMA_M, allocate_stages
from tuner.kernels.moe.kernel.hopper.producer import producer_warps
from tuner.kernels.moe.kernel.hopper.queue import allocate_queue, scheduler_warp, signal_warp
from tuner.kernels.moe.kernel.routing import GROUP_M
from tuner.kernels.quant.scheme import BLOCK, FP8_MAX
from tuner.kernels.runtime.device import await_previous_kernel
from tuner.kernels.runtime.hopper import swizzled
from tuner.kernels.runtime.options import launch_options
from tuner.kernels.runtime.plan import Descriptor

_MAX_REGISTERS = 168  # for each thread, on average over the partitions


class Constants(NamedTuple):
    DEPENDENT: bool
    CONSUMERS: int
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    HIDDEN_N: int  # hidden columns of an up tile
    NUM_STAGES: int
    GATED: bool
    ROW_STEP: int
    ACTIVATION: str
    ALPHA: float
    BETA: float
    LIMIT: float
    FP8_MAX: float


@gluon.jit(
    do_not_specialize=[
        "lag", "down_tiles", "up_offset",
        "w1_scale_expert_stride", "w1_scale_row_stride", "w1_scale_k_stride",
        "w2_scale_expert_stride", "w2_scale_row_stride", "w2_scale_k_stride",
    ]
)  # fmt: skip
def streamed_moe(
    x, w1, w2, hidden, hidden_tiles, results, table, tokens, progress, weights, w1_bias, w2_bias,
    x_scale, hidden_scale, w1_scale, w2_scale, n, k, lag, down_tiles, up_offset, x_stride,
    w1_bias_expert_stride, w1_bias_stride, w2_bias_expert_stride, w2_bias_stride,
    w1_scale_expert_stride, w1_scale_row_stride, w1_scale_k_stride,
    w2_scale_expert_stride, w2_scale_row_stride, w2_scale_k_stride, C: gl.constexpr,
):  # fmt: skip
    """progress[0] counts claims, and progress[1 + tile] a row tile's finished up items.

    w1 and w2 are descriptors, hidden_tiles and results ragged ones. Offsets into x fit 32 bits.
    """
    stages, queue = allocate_stages(w1.dtype, C), allocate_queue(C.CONSUMERS)
    await_previous_kernel(C.DEPENDENT)
    schedule = (queue, table, progress, n, k, lag, down_tiles)
    sources = (stages, queue, x, w1, w2, hidden_tiles, tokens, n, k, x_stride)
    up = (
        hidden, hidden_scale, x_scale, tokens, weights, up_offset,
        (w1_bias, w1_bias_expert_stride, w1_bias_stride),
        (w1_scale, w1_scale_expert_stride, w1_scale_row_stride, w1_scale_k_stride),
    )  # fmt: skip
    down = (
        results, hidden_scale, (w2_bias, w2_bias_expert_stride, w2_bias_stride),
        (w2_scale, w2_scale_expert_stride, w2_scale_row_stride, w2_scale_k_stride),
    )  # fmt: skip
    # The lists give the warps and registers of each partition but the first, which has 216.
    # A fourth warp group would leave too few registers for a 256-wide wgmma.
    if C.CONSUMERS == 1:
        gl.warp_specialize([
            (consumer_warps, (stages, queue, up, down, n, k, gl.constexpr(0), C)),
            (producer_warps, (sources, C)),
            (scheduler_warp, (schedule, C)),
            (signal_warp, (queue, progress)),
        ], [2, 1, 1], [120, 120, 120])  # fmt: skip
    else:
        gl.warp_specialize([
            (consumer_warps, (stages, queue, up, down, n, k, gl.constexpr(0), C)),
            (consumer_warps, (stages, queue, up, down, n, k, gl.constexpr(1), C)),
            (producer_warps, (sources, C)),
            (scheduler_warp, (schedule, C)),
            (signal_warp, (queue, progress)),
        ], [4, 2, 1, 1], [216, 72, 72, 72])  # fmt: skip


def plan_streamed(chunk: Chunk, tiles: Streamed, x: Rows) -> Rows:
    """Adds the launch of both GEMMs. Returns each pair's result, in sorted order."""
    layer, target, gemm, dtype = chunk.layer, chunk.target, tiles.gemm, x.matrix.dtype
    x.require_vector_loads(tiles.path)
    arguments, hidden, results = chunk.queue_arguments(x, tiles.down_tiles)
    scales = x.scales and chunk.allocate("hidden_scale", "fp32", chunk.pairs, layer.n // BLOCK)
    constants = Constants(
        target.has_dependent_launch, CONSUMERS=tiles.block_m // MMA_M.value, BLOCK_M=tiles.block_m,
        BLOCK_N=gemm.block_n, BLOCK_K=gemm.block_k, HIDDEN_N=gemm.block_n // layer.activation.parts,
        NUM_STAGES=gemm.num_stages, FP8_MAX=FP8_MAX.get(dtype, 0.0), **activation_constants(layer),
    )  # fmt: skip
    ups, downs = cdiv(layer.n, constants.HIDDEN_N), cdiv(layer.k, tiles.down_tiles * gemm.block_n)
    if tiles.overlaps_gemms:  # a whole group must be claimed first, and a wave later it is done
        arguments["lag"] = GROUP_M.value + cdiv(target.units, ups)
    weights: dict[str, Any] = {}
    for name in ("w1", "w2"):
        weights[name] = _swizzled(chunk.weight_descriptor(name, gemm, gated=name == "w1"), dtype)
        weights |= bias_and_scale_arguments(chunk.call, name, name)

    def ragged(rows: Rows, columns: int) -> Descriptor:
        descriptor = rows.ragged_descriptor(MMA_M.value, MMA_M.value, columns)
        return _swizzled(descriptor, rows.matrix.dtype)

    arguments["results"] = ragged(results, SUBTILE_N.value)
    chunk.launch(
        streamed_moe, min(chunk.max_tiles * (ups + downs), target.units),
        launch_options(target) | {"maxnreg": _MAX_REGISTERS},
        **arguments, **weights, x_scale=x.scales, hidden_scale=scales,
        hidden_tiles=ragged(hidden, gemm.block_k), C=constants,
    )  # fmt: skip
    return results


def _swizzled(descriptor: Descriptor, dtype: str) -> Descriptor:
    return descriptor._replace(layout=swizzled(DTYPES[dtype].bits, len(descriptor.block)))
