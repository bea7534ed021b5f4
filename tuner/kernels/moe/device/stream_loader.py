"""The scheduler and the loader of stream.py."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from tuner.kernels.moe.device.routing import locate
from tuner.kernels.moe.device.stream_rings import (
    DOWN,
    END,
    ROWS,
    UP,
    advance,
    ask_for_note,
    await_request,
    read_note,
    row_layout,
    write_note,
)

# Steps before the end of a piece at which the next is claimed: early enough to hide the
# scheduler's trips to memory, and late enough not to hold work that an idle unit could take.
_LEAD = gl.constexpr(5)


@gluon.jit
def _piece(claim, tiles, lag, ups, downs):
    """Whether a claim is for the first GEMM, and its number among that GEMM's pieces.

    A tile has `ups` and `downs` pieces. Those of the second GEMM follow `lag` tiles behind, so
    that work bound by the matrix unit and work bound by memory run side by side.
    """
    mixed = claim - lag * ups
    turn, within = mixed // (ups + downs), mixed % (ups + downs)
    is_up = (mixed < 0) | ((turn < tiles - lag) & (within < ups))
    downs_before = gl.where(mixed < 0, 0, turn * downs)
    ups_before = gl.minimum(lag + turn + 1, tiles) * ups
    return is_up, claim - gl.where(is_up, downs_before, ups_before)


@gluon.jit
def schedule_pieces(plan, C: gl.constexpr):
    notes, table, progress, n, k, lag, span = plan
    ups, downs = gl.cdiv(n, C.COLUMNS), gl.cdiv(k, span * C.WIDTH)
    tiles = gl.load(table)
    claim, number = gl.atomic_add(progress, 1, sem="relaxed"), 0
    while claim < tiles * (ups + downs):
        is_up, piece = _piece(claim, tiles, gl.minimum(lag, tiles), ups, downs)
        expert, first_row, count, column, tile = locate(
            table, piece, gl.where(is_up, ups, downs), C.WORKERS * ROWS
        )
        if not is_up:
            while gl.atomic_add(progress + 1 + tile, 0, sem="acquire") < ups * gl.cdiv(count, ROWS):
                pass
        first = column * gl.where(is_up, C.COLUMNS, span * C.WIDTH)
        end = gl.minimum(first + span * C.WIDTH, k)
        kind = gl.where(is_up, UP, DOWN)
        write_note(notes, number, (kind, expert, first_row, count, first, end, tile))
        await_request(notes, number)
        claim = gl.atomic_add(progress, 1, sem="relaxed")
        number += 1
    write_note(notes, number, (END,))


@gluon.jit
def load_pieces(sources, C: gl.constexpr):
    stages, notes, x, w1, w2, hidden, order, n, k, top_k, x_stride = sources
    row = gl.arange(0, ROWS, gl.SliceLayout(1, row_layout(w1.dtype.primitive_bitwidth)))
    stage, phase, number = 0, 1, 0  # a new barrier's phase 1 counts as past
    kind, expert, first_row, count, first, end, _tile = read_note(notes, number)
    while kind != END:
        if kind == UP:
            upper = gl.load(order + first_row + row, row < count, 0) // top_k
            lower = gl.load(order + first_row + ROWS + row, ROWS + row < count, 0) // top_k
            starts = x + upper.to(gl.int64) * x_stride, x + lower.to(gl.int64) * x_stride
            stage, phase = _send(
                stages, notes, stage, phase, starts, count, w1, expert, first, k, True, C
            )
        else:
            start = hidden + (first_row + row).to(gl.int64) * n
            for column in range(first, end, C.WIDTH):
                stage, phase = _send(
                    stages, notes, stage, phase, (start, start + ROWS * n), count,
                    w2, expert, column, n, column + C.WIDTH >= end, C,
                )  # fmt: skip
        number += 1
        kind, expert, first_row, count, first, end, _tile = read_note(notes, number)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _send(stages, notes, stage, phase, starts, count, w, expert, column, depth, last, C: gl.constexpr):
    """Every step of one tile. `starts` point to each worker's rows."""
    rows, weights, filled, emptied = stages
    BITS: gl.constexpr = w.dtype.primitive_bitwidth
    row = gl.arange(0, ROWS, gl.SliceLayout(1, row_layout(BITS)))[:, None]
    lane = gl.arange(0, C.DEPTH, gl.SliceLayout(0, row_layout(BITS)))[None, :]
    steps = gl.cdiv(depth, C.DEPTH)
    for step in range(steps):
        ask_for_note(notes, last & (step == gl.maximum(steps - _LEAD, 0)))
        mbarrier.wait(emptied.index(stage), phase)
        barrier, tile = filled.index(stage), weights.index(stage).reshape(w.block_shape)
        mbarrier.expect(barrier, C.WIDTH * C.DEPTH * BITS // 8)
        if len(w.block_shape) == 4:
            tma.async_copy_global_to_shared(w, [expert, 0, column, step * C.DEPTH], barrier, tile)
        else:
            tma.async_copy_global_to_shared(w, [expert, column, step * C.DEPTH], barrier, tile)
        ks = step * C.DEPTH + lane
        for worker in gl.static_range(C.WORKERS):
            if worker == 0 or count > worker * ROWS:
                async_copy.async_copy_global_to_shared(
                    rows.index(stage * C.WORKERS + worker), starts[worker][:, None] + ks,
                    (row < count - worker * ROWS) & (ks < depth), cache_modifier=".cg",
                )  # fmt: skip
        async_copy.mbarrier_arrive(barrier, increment_count=False)
        stage, phase = advance(stage, phase, C)
    return stage, phase
