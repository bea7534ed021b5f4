"""The producer and the epilogues of the kernels in which tokens are the wgmma's second operand.

All consumers work on the same tokens, and share out the rows of the weights. An epilogue takes
their sums as a tuple of [PIECE, rows], and a `place` as `store_piece` does.
"""
# mypy: disable-error-code="assignment"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from tuner.kernels.moe.kernel.epilogue import activate, activate_gated
from tuner.kernels.moe.kernel.hopper.queue import END, UP, read_work
from tuner.kernels.quant.kernel.hopper.layouts import PIECE, as_piece, piece_indices, store_piece

_LOOKAHEAD_K = gl.constexpr(512)  # before the end of a work item, at which the next is claimed


@gluon.jit
def produce(stages, queue, sources, rows, LOAD_TILE: gl.constexpr, C: gl.constexpr):
    """`rows` are a tile's row indices, in the bands that LOAD_TILE copies."""
    x, x_stride, hidden, tokens, w1, w2, n, k = sources
    stage, seq, wanted = 0, 0, queue[2].index(0)
    LOOKAHEAD: gl.constexpr = _LOOKAHEAD_K // C.BLOCK_K
    kind, expert, first_row, count, first, end, _tile = read_work(queue, seq)
    while kind != END:
        if kind == UP:
            gathered = ()
            for band in gl.static_range(len(rows)):
                token = gl.load(tokens + first_row + rows[band], rows[band] < count, 0)
                gathered += (token * x_stride,)
            steps = gl.cdiv(k, C.BLOCK_K)
            stage = LOAD_TILE(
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
                stage = LOAD_TILE(
                    (stages, stage), (hidden, offsets, count), (w2, expert, column),
                    0, steps, n, (wanted, when), C,
                )  # fmt: skip
                when -= steps
        seq += 1
        kind, expert, first_row, count, first, end, _tile = read_work(queue, seq)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _biases(bias, expert, rows, exists):
    start, expert_stride, stride = bias
    if start is None:
        return ()
    else:
        ptrs = start + expert.to(gl.int64) * expert_stride + rows * stride
        return (gl.load(ptrs, exists, 0.0).to(gl.float32),)


@gluon.jit
def _biased(values, biases):
    return values + biases[0] if len(biases) > 0 else values


@gluon.jit
def up_biases(bias, expert, column, n, up_offset, C: gl.constexpr):
    """Of the tile whose first hidden column is `column`."""
    PARTS: gl.constexpr = C.BLOCK_N // C.HIDDEN_N
    lane = piece_indices(C.BLOCK_N)[1]
    rows = (column + lane // PARTS) * C.ROW_STEP + lane % PARTS * up_offset
    return _biases(bias, expert, rows, column + lane // PARTS < n)


@gluon.jit
def down_biases(bias, expert, column, k, C: gl.constexpr):
    rows = column + piece_indices(C.BLOCK_N)[1]
    return _biases(bias, expert, rows, rows < k)


@gluon.jit
def up_epilogue(sums, context, C: gl.constexpr):
    place, factor, biases, weights, first_row = context
    for piece in gl.static_range(len(sums)):
        values = sums[piece] * factor
        if weights is not None:
            token = piece * PIECE + piece_indices(C.BLOCK_N)[0]
            values *= gl.load(weights + first_row + token, token < place[2], 0.0)
        values = _biased(values, biases)
        if C.GATED:
            gate, up = values.reshape(PIECE, C.HIDDEN_N, 2).split()
            store_piece(as_piece(activate_gated(gate, up, C)), piece * PIECE, place)
        else:
            store_piece(activate(values, C), piece * PIECE, place)


@gluon.jit
def down_epilogue(sums, context, C: gl.constexpr):
    place, factor, biases = context[0], context[1], context[2]
    for piece in gl.static_range(len(sums)):
        store_piece(_biased(sums[piece] * factor, biases), piece * PIECE, place)
