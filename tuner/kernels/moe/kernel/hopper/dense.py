"""The path `swapped`: the streamed path's queue and schedule, with tiles as tall as their tokens.

A tile is 256 rows of 16-bit weights by any multiple of 16 tokens, so little of it is padding. Each
of two warpgroups multiplies two boxes of 64 rows, an even and an odd one. TMA deals out the rows so
that a thread's results from both are neighbours in memory, as `from_accumulator` has them.
"""
# mypy: disable-error-code="assignment,var-annotated"

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from tuner.compat.triton import VERSION
from tuner.core.fields import cdiv
from tuner.kernels.moe.config import Swapped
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
from tuner.kernels.quant.kernel.hopper.layouts import from_accumulator
from tuner.kernels.runtime import wgmma
from tuner.kernels.runtime.device import await_previous_kernel
from tuner.kernels.runtime.hopper import (
    advance,
    advance_by,
    allocate_barriers,
    cp_async,
    free_all_stages,
    meet_at,
    previous_stage,
    row_layout,
    swizzled,
    tma_load,
)
from tuner.kernels.runtime.options import launch_options
from tuner.kernels.runtime.plan import Descriptor, Pointer
from tuner.kernels.runtime.wgmma import MMA_M, SUBTILE_N

_BAND = gl.constexpr(Swapped.band)
_BOXES, _ROW_BYTES = gl.constexpr(4), gl.constexpr(128)
_MAX_REGISTERS, _WORKER_REGISTERS = 168, gl.constexpr(56)  # which leaves 224 to a consumer
# LLVM peels a main loop's first step. From Triton 3.8's code, ptxas then serializes the wgmmas.
# 3.6 keeps the peeled loops, which are the ones that were timed.
_HIDES_FIRST_STEP = gl.constexpr(VERSION > (3, 6))


class Constants(NamedTuple):
    DEPENDENT: bool
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    NUM_STAGES: int
    EVEN_K: bool
    HIDDEN_N: int  # hidden columns of an up tile
    GATED: bool
    ROW_STEP: int
    ACTIVATION: str
    ALPHA: float
    BETA: float
    LIMIT: float
    CONSUMER_WARPS: int = 8
    PRODUCER_WARPS: int = 2


@gluon.jit
def _allocate_stages(dtype: gl.constexpr, C: gl.constexpr):
    """Boxes of weights, bands of tokens, and the mbarriers `full`.

    In one buffer, Triton would put a fence between the TMA and the cp.async of every step.
    """
    BANDS: gl.constexpr = C.NUM_STAGES * C.BLOCK_M // _BAND
    layout: gl.constexpr = swizzled(16, 2)
    return (
        gl.allocate_shared_memory(dtype, [C.NUM_STAGES * _BOXES, MMA_M, C.BLOCK_K], layout),
        gl.allocate_shared_memory(dtype, [BANDS, _BAND, C.BLOCK_K], layout),
        allocate_barriers(C.NUM_STAGES, 32 * C.PRODUCER_WARPS + 1),  # and one for the weights
    )


@gluon.jit
def _load_tile(pipeline, rows, weights, first_step, end_step, k, signal, C: gl.constexpr):
    """As `load_tile` of the 4-bit kernels. The descriptors come with the rows of their runs."""
    stages, stage = pipeline
    boxes, bands, full = stages
    x, offsets, count = rows
    w, expert, first_row = weights
    layout: gl.constexpr = row_layout(16, C.PRODUCER_WARPS)
    row = gl.arange(0, _BAND, gl.SliceLayout(1, layout))[:, None]
    lane = gl.arange(0, C.BLOCK_K, gl.SliceLayout(0, layout))[None, :]
    for step in range(first_step, end_step):
        mbarrier.arrive(signal[0], pred=step == signal[1])
        meet_at("bar.sync", stage, C)
        barrier, k0 = full.index(stage), step * C.BLOCK_K
        mbarrier.expect(barrier, C.BLOCK_N * _ROW_BYTES)
        for box in gl.static_range(_BOXES):
            source = w[box // 2]
            origin = expert, first_row // w[2] + box % 2 * source.block_shape[1], 0, 0, k0
            tile = boxes.index(stage * _BOXES + box).reshape(source.block_shape)
            tma_load(source, origin, barrier, tile)
        height = count if C.EVEN_K else gl.where(k0 + lane < k, count, 0)
        for band in gl.static_range(len(offsets)):
            if band == 0 or count > band * _BAND:
                cp_async(
                    bands.index(stage * len(offsets) + band),
                    x + (offsets[band][:, None] + (k0 + lane)), row < height - band * _BAND,
                    cache_modifier=".cg",
                )  # fmt: skip
        async_copy.mbarrier_arrive(barrier, increment_count=False)
        stage, _ = advance(stage, 0, C)
    return stage


@gluon.jit
def _producer_warps(stages, queue, sources, C: gl.constexpr):
    x, x_stride, hidden, tokens, w1, w2, n, k = sources
    rows = ()
    row = gl.arange(0, _BAND, gl.SliceLayout(1, row_layout(16, C.PRODUCER_WARPS)))
    for first in gl.static_range(0, C.BLOCK_M, _BAND):
        rows += (first + row,)
    UP_RUN: gl.constexpr = 16 if C.GATED and C.ROW_STEP == 1 else 32
    ups, downs = (w1[0], w1[1], UP_RUN), (w2[0], w2[1], gl.constexpr(32))
    produce(stages, queue, (x, x_stride, hidden, tokens, ups, downs, n, k), rows, _load_tile, C)


@gluon.jit
def _mainloop(pipeline, steps, sums, COUNT: gl.constexpr, C: gl.constexpr):
    """Overwrites the first COUNT subtiles of the even and the odd sums."""
    stages, stage, phase, warpgroup = pipeline
    boxes, full = stages[0], stages[2]
    even, odd = sums[0][:COUNT], sums[1][:COUNT]
    first = _opaque(gl.to_tensor(0)) if _HIDES_FIRST_STEP else 0
    for step in range(steps):
        mbarrier.wait(full.index(stage), phase)
        w = (stage * _BOXES + warpgroup) * MMA_M * _ROW_BYTES
        x = (C.NUM_STAGES * C.BLOCK_N + stage * C.BLOCK_M) * _ROW_BYTES
        even = wgmma.accumulate(w, x, even, boxes.dtype, step)
        if step > first:
            meet_at("bar.arrive", previous_stage(stage, C), C)
        odd = wgmma.accumulate(w + 2 * MMA_M * _ROW_BYTES, x, odd, boxes.dtype, step)
        stage, phase = advance(stage, phase, C)
    both = wgmma.settled(even + odd)
    meet_at("bar.arrive", previous_stage(stage, C), C)
    return both[:COUNT] + sums[0][COUNT:], both[COUNT:] + sums[1][COUNT:]


@gluon.jit
def _lowest_tile(pipeline, steps, sums, count, LOW: gl.constexpr, HIGH: gl.constexpr,
                 C: gl.constexpr):  # fmt: skip
    """Bisects the main loops of LOW to HIGH subtiles for the one that holds `count` tokens."""
    MIDDLE: gl.constexpr = (LOW + HIGH) // 2
    if LOW == HIGH:
        sums = _mainloop(pipeline, steps, sums, LOW, C)
    elif count <= MIDDLE * SUBTILE_N:
        sums = _lowest_tile(pipeline, steps, sums, count, LOW, MIDDLE, C)
    else:
        sums = _lowest_tile(pipeline, steps, sums, count, MIDDLE + 1, HIGH, C)
    return sums


@gluon.jit
def _opaque(value):
    """What is computed from it cannot be hoisted into the registers of the main loop."""
    return gl.inline_asm_elementwise("", "=r,0", [value], gl.int32, False, 1)


@gluon.jit
def _store_tile(sums, out, width, corner, count, biases, weights, EPILOGUE: gl.constexpr,
                C: gl.constexpr):  # fmt: skip
    """All heights share one epilogue, which skips the subtiles that hold no tokens."""
    first_row, column = corner
    start, stride = out + (first_row.to(gl.int64) * width + column), _opaque(width // 16) * 16
    for index in gl.static_range(len(sums[0])):
        rest = _opaque(count) - index * SUBTILE_N
        if index == 0 or rest > 0:
            both = gl.join(sums[0][index], sums[1][index]).permute(2, 0, 1)
            place = start + index * SUBTILE_N * stride, stride, rest, width - column
            context = place, 1.0, biases, weights, first_row + index * SUBTILE_N
            EPILOGUE(from_accumulator(both.reshape(C.BLOCK_N, SUBTILE_N)), context, C)


@gluon.jit
def _consumer_warps(stages, queue, up, down, n, k, C: gl.constexpr):
    """Up and down items share the main loops, and every tile the registers of its sums."""
    hidden, w1_bias, weights, up_offset = up
    results, w2_bias = down
    stage, phase = free_all_stages(C)
    warpgroup, sums = wgmma.warpgroup_index(), (wgmma.zeros(C.BLOCK_M),) * 2
    seq = 0
    kind, expert, first_row, count, first, end, _tile = read_work(queue, seq)
    while kind != END:
        steps = gl.cdiv(gl.where(kind == UP, k, n), C.BLOCK_K)
        for start in range(first, gl.where(kind == UP, first + 1, end), C.BLOCK_N):
            pipeline = stages, stage, phase, warpgroup
            sums = _lowest_tile(pipeline, steps, sums, count, 1, C.BLOCK_M // SUBTILE_N, C)
            stage, phase = advance_by(stage, phase, steps, C)
            column = start // C.HIDDEN_N * C.HIDDEN_N  # which shows Triton that it is aligned
            corner = first_row, column
            if kind == UP:
                _store_tile(
                    sums, hidden, n, corner, count,
                    up_biases(w1_bias, expert, column, n, up_offset, C), weights, up_epilogue, C,
                )  # fmt: skip
            else:
                _store_tile(
                    sums, results, k, corner, count,
                    down_biases(w2_bias, expert, column, k, C), None, down_epilogue, C,
                )  # fmt: skip
        mark_stored(queue, seq)
        seq += 1
        kind, expert, first_row, count, first, end, _tile = read_work(queue, seq)


@gluon.jit(do_not_specialize=["lag", "down_tiles", "up_offset"])
def swapped_moe(
    x, w1_even, w1_odd, w2_even, w2_odd, hidden, results, table, tokens, progress, weights,
    w1_bias, w2_bias, n, k, lag, down_tiles, up_offset, x_stride,
    w1_bias_expert_stride, w1_bias_stride, w2_bias_expert_stride, w2_bias_stride, C: gl.constexpr,
):  # fmt: skip
    stages, queue = _allocate_stages(x.dtype.element_ty, C), allocate_queue(1)
    sources = x, x_stride, hidden, tokens, (w1_even, w1_odd), (w2_even, w2_odd), n, k
    up = hidden, (w1_bias, w1_bias_expert_stride, w1_bias_stride), weights, up_offset
    down = results, (w2_bias, w2_bias_expert_stride, w2_bias_stride)
    await_previous_kernel(C.DEPENDENT)
    gl.warp_specialize([
        (_consumer_warps, (stages, queue, up, down, n, k, C)),
        (_producer_warps, (stages, queue, sources, C)),
        (scheduler_warp, ((queue, table, progress, n, k, lag, down_tiles), C, SUBTILE_N)),
        (signal_warp, (queue, progress)),
    ], [C.PRODUCER_WARPS, 1, 1], [_WORKER_REGISTERS] * 3)  # fmt: skip


def plan_swapped(chunk: Chunk, config: Swapped, x: Rows) -> Rows:
    """Adds the launch of both GEMMs. Returns each pair's result, in sorted order."""
    layer, target, activation = chunk.layer, chunk.target, chunk.layer.activation
    wgmma.require_known_triton()
    x.require_vector_loads(config.path)
    constants = Constants(
        target.has_dependent_launch, config.block_m, config.block_n, config.block_k,
        config.num_stages(target), EVEN_K=layer.n % config.block_k == layer.k % config.block_k == 0,
        HIDDEN_N=config.block_n // activation.parts, **activation_constants(layer),
    )  # fmt: skip
    weights: dict[str, Any] = {}
    for name, halves in (("w1", activation.gated and not activation.interleaved), ("w2", False)):
        weights[f"{name}_even"], weights[f"{name}_odd"] = _descriptors(chunk, name, halves)
        weights |= bias_arguments(chunk.call, name, name)
    ups, downs = cdiv(layer.n, constants.HIDDEN_N), cdiv(layer.k, config.span * config.block_n)
    options = launch_options(target, constants.CONSUMER_WARPS) | {"maxnreg": _MAX_REGISTERS}
    arguments, _, results = chunk.queue_arguments(x, config.span)
    programs = min(chunk.max_tiles * (ups + downs), target.units)
    chunk.launch(swapped_moe, programs, options, **arguments, **weights, C=constants)
    return results


def _descriptors(chunk: Chunk, name: str, halves: bool) -> list[Descriptor]:
    """Of the even and the odd pairs of rows, as [experts, runs, 2, 8, k]. A warp takes one run.

    A pair is two neighbouring rows, or with `halves` a gate row and its up row.
    """
    w = chunk.tileable_weights(name)
    (experts, rows, k), (expert_stride, stride, _) = w.shape, w.strides
    pair, partner = (stride, rows // 2 * stride) if halves else (2 * stride, stride)
    shape, strides = (
        (experts, rows // 32, 2, 8, k),
        (expert_stride, 16 * pair, partner, 2 * pair, 1),
    )
    block = (1, 4, 2, 8, Swapped.block_k)
    return [
        Descriptor(Pointer(name, at), shape, strides, block, swizzled(16, 5)) for at in (0, pair)
    ]
