"""The producer warps, which copy each work item's operands into the pipeline."""
# mypy: disable-error-code="assignment"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
)

from tuner.kernels.moe.kernel.hopper.pipeline import MMA_M
from tuner.kernels.moe.kernel.hopper.queue import END, UP, read_work, request_work
from tuner.kernels.runtime.hopper import advance, cp_async, row_layout, tma_load

# Steps before the end of a work item at which the next is claimed: early enough to hide the
# scheduler's memory latency, and late enough not to hold work that an idle SM could take.
_LOOKAHEAD = gl.constexpr(5)


@gluon.jit
def producer_warps(sources, C: gl.constexpr):
    stages, queue, x, w1, w2, hidden, tokens, n, k, x_stride = sources
    stage, phase, seq = 0, 1, 0  # a new barrier's phase 1 counts as past
    kind, expert, first_row, count, first, end, _tile = read_work(queue, seq)
    while kind != END:
        if kind == UP:
            rows = x, x_stride, tokens + first_row, count
            stage, phase = _load_up(stages, queue, stage, phase, rows, w1, expert, first, k, C)
        else:
            _fence_async_proxy()
            for column in range(first, end, C.BLOCK_N):
                stage, phase = _load_down(
                    stages, queue, stage, phase, (hidden, first_row, count),
                    w2, expert, column, n, column + C.BLOCK_N >= end, C,
                )  # fmt: skip
        seq += 1
        kind, expert, first_row, count, first, end, _tile = read_work(queue, seq)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _fence_async_proxy():
    """TMA reads through the async proxy, which is not otherwise ordered after plain stores."""
    gl.inline_asm_elementwise(
        "fence.proxy.async.global; // $0", "=r", [], dtype=gl.int32, is_pure=False, pack=1
    )
    fence_async_shared()  # here once, or else Triton adds one to every step


@gluon.jit
def _load_up(stages, queue, stage, phase, source, w1, expert, column, k, C: gl.constexpr):
    """Every step of an up tile: weights by TMA, and rows gathered from x by cp.async."""
    rows, weights, full, empty = stages
    x, x_stride, tokens, count = source
    BITS: gl.constexpr = w1.dtype.primitive_bitwidth
    row = gl.arange(0, MMA_M, gl.SliceLayout(1, row_layout(BITS, 2)))
    lane = gl.arange(0, C.BLOCK_K, gl.SliceLayout(0, row_layout(BITS, 2)))[None, :]
    x_offsets = ()
    for consumer in gl.static_range(C.CONSUMERS):
        token = gl.load(tokens + consumer * MMA_M + row, row < count - consumer * MMA_M, 0)
        x_offsets += (token[:, None] * x_stride,)
    steps = gl.cdiv(k, C.BLOCK_K)
    for step in range(steps):
        request_work(queue, step == gl.maximum(steps - _LOOKAHEAD, 0))
        mbarrier.wait(empty.index(stage), phase)
        barrier, tile = full.index(stage), weights.index(stage).reshape(w1.block_shape)
        mbarrier.expect(barrier, C.BLOCK_N * C.BLOCK_K * BITS // 8)
        tma_load(w1, [expert, 0, column, step * C.BLOCK_K], barrier, tile)
        ks = step * C.BLOCK_K + lane
        height = gl.where(ks < k, count, 0)
        for consumer in gl.static_range(C.CONSUMERS):
            if consumer == 0 or count > consumer * MMA_M:
                cp_async(
                    rows.index(stage * C.CONSUMERS + consumer), x + ks + x_offsets[consumer],
                    row[:, None] + consumer * MMA_M < height, cache_modifier=".cg",
                )  # fmt: skip
        async_copy.mbarrier_arrive(barrier, increment_count=False)
        stage, phase = advance(stage, phase, C)
    return stage, phase


@gluon.jit
def _load_down(stages, queue, stage, phase, source, w2, expert, column, n, last, C: gl.constexpr):
    """Every step of a down tile, all by TMA. It may be the `last` of its work item."""
    rows, weights, full, empty = stages
    hidden, first_row, count = source
    ROW_BYTES: gl.constexpr = C.BLOCK_K * w2.dtype.primitive_bitwidth // 8
    steps, both = gl.cdiv(n, C.BLOCK_K), count > MMA_M
    for step in range(steps):
        request_work(queue, last & (step == gl.maximum(steps - _LOOKAHEAD, 0)))
        mbarrier.wait(empty.index(stage), phase)
        barrier, tile = full.index(stage), weights.index(stage).reshape(w2.block_shape)
        mbarrier.expect(barrier, (C.BLOCK_N + MMA_M) * ROW_BYTES, pred=not both)
        mbarrier.expect(barrier, (C.BLOCK_N + 2 * MMA_M) * ROW_BYTES, pred=both)
        tma_load(w2, [expert, column, step * C.BLOCK_K], barrier, tile)
        for consumer in gl.static_range(C.CONSUMERS):
            valid = gl.minimum(count - consumer * MMA_M, MMA_M)
            has_rows = valid > 0
            origin = first_row + consumer * MMA_M + valid, MMA_M - valid, step * C.BLOCK_K
            x_tile = rows.index(stage * C.CONSUMERS + consumer).reshape(hidden.block_shape)
            tma_load(hidden, origin, barrier, x_tile, pred=has_rows)
        async_copy.mbarrier_arrive(barrier, increment_count=False)
        stage, phase = advance(stage, phase, C)
    return stage, phase
