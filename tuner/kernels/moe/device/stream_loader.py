"""The scheduler, the loader and the announcer of stream.py."""
# mypy: disable-error-code="assignment"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
)

from tuner.kernels.moe.device.routing import locate
from tuner.kernels.moe.device.stream_rings import (
    DOWN,
    END,
    ROWS,
    UP,
    advance,
    ask_for_note,
    await_request,
    await_stored,
    load_cells,
    load_tile,
    read_note,
    retire_note,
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
            while gl.atomic_add(progress + 1 + tile, 0, sem="acquire") < ups:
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
def announce_pieces(notes, progress):
    """A release waits for the stores before it to land, which the workers have no time for."""
    number = 0
    kind, _expert, _first_row, _count, _first, _end, tile = read_note(notes, number)
    while kind != END:
        await_stored(notes, number)
        if kind == UP:
            gl.atomic_add(progress + 1 + tile, 1, sem="release")
        retire_note(notes, number)
        number += 1
        kind, _expert, _first_row, _count, _first, _end, tile = read_note(notes, number)


@gluon.jit
def load_pieces(sources, C: gl.constexpr):
    stages, notes, x, w1, w2, hidden, tokens, n, k, x_stride = sources
    stage, phase, number = 0, 1, 0  # a new barrier's phase 1 counts as past
    kind, expert, first_row, count, first, end, _tile = read_note(notes, number)
    while kind != END:
        if kind == UP:
            rows = x, x_stride, tokens + first_row, count
            stage, phase = _send_up(stages, notes, stage, phase, rows, w1, expert, first, k, C)
        else:
            _see_ordinary_stores()
            for column in range(first, end, C.WIDTH):
                stage, phase = _send_down(
                    stages, notes, stage, phase, (hidden, first_row, count),
                    w2, expert, column, n, column + C.WIDTH >= end, C,
                )  # fmt: skip
        number += 1
        kind, expert, first_row, count, first, end, _tile = read_note(notes, number)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _see_ordinary_stores():
    """Copies by descriptor are not ordered after them otherwise."""
    gl.inline_asm_elementwise(
        "fence.proxy.async.global; // $0", "=r", [], dtype=gl.int32, is_pure=False, pack=1
    )
    fence_async_shared()  # here once, or else Triton adds one to every step


@gluon.jit
def _send_up(stages, notes, stage, phase, source, w1, expert, column, k, C: gl.constexpr):
    """Every step of a tile of the first GEMM. Its rows are gathered from x."""
    rows, weights, filled, emptied = stages
    x, x_stride, tokens, count = source
    BITS: gl.constexpr = w1.dtype.primitive_bitwidth
    row = gl.arange(0, ROWS, gl.SliceLayout(1, row_layout(BITS, 2)))
    lane = gl.arange(0, C.DEPTH, gl.SliceLayout(0, row_layout(BITS, 2)))[None, :]
    starts = ()
    for worker in gl.static_range(C.WORKERS):
        token = gl.load(tokens + worker * ROWS + row, row < count - worker * ROWS, 0)
        starts += (token[:, None] * x_stride,)
    steps = gl.cdiv(k, C.DEPTH)
    for step in range(steps):
        ask_for_note(notes, step == gl.maximum(steps - _LEAD, 0))
        mbarrier.wait(emptied.index(stage), phase)
        barrier, tile = filled.index(stage), weights.index(stage).reshape(w1.block_shape)
        mbarrier.expect(barrier, C.WIDTH * C.DEPTH * BITS // 8)
        load_tile(w1, [expert, 0, column, step * C.DEPTH], barrier, tile)
        ks = step * C.DEPTH + lane
        height = gl.where(ks < k, count, 0)
        for worker in gl.static_range(C.WORKERS):
            if worker == 0 or count > worker * ROWS:
                load_cells(
                    rows.index(stage * C.WORKERS + worker), x + ks + starts[worker],
                    row[:, None] + worker * ROWS < height, cache_modifier=".cg",
                )  # fmt: skip
        async_copy.mbarrier_arrive(barrier, increment_count=False)
        stage, phase = advance(stage, phase, C)
    return stage, phase


@gluon.jit
def _send_down(stages, notes, stage, phase, source, w2, expert, column, n, last, C: gl.constexpr):
    """Every step of a tile of the second GEMM, which may be the `last` of its piece."""
    rows, weights, filled, emptied = stages
    hidden, first_row, count = source
    ROW_BYTES: gl.constexpr = C.DEPTH * w2.dtype.primitive_bitwidth // 8
    steps, both = gl.cdiv(n, C.DEPTH), count > ROWS
    for step in range(steps):
        ask_for_note(notes, last & (step == gl.maximum(steps - _LEAD, 0)))
        mbarrier.wait(emptied.index(stage), phase)
        barrier, tile = filled.index(stage), weights.index(stage).reshape(w2.block_shape)
        mbarrier.expect(barrier, (C.WIDTH + ROWS) * ROW_BYTES, pred=not both)
        mbarrier.expect(barrier, (C.WIDTH + 2 * ROWS) * ROW_BYTES, pred=both)
        load_tile(w2, [expert, column, step * C.DEPTH], barrier, tile)
        for worker in gl.static_range(C.WORKERS):
            own = gl.minimum(count - worker * ROWS, ROWS)
            load_tile(
                hidden, [first_row + worker * ROWS + own, ROWS - own, step * C.DEPTH], barrier,
                rows.index(stage * C.WORKERS + worker).reshape(hidden.block_shape), pred=own > 0,
            )  # fmt: skip
        async_copy.mbarrier_arrive(barrier, increment_count=False)
        stage, phase = advance(stage, phase, C)
    return stage, phase
