"""Which thread holds which row of a tile's weights, and how many tokens a tile multiplies.

A wgmma gives each thread a pair of rows, eight apart, for every 16 x warps. Rows are dealt out so
that a thread's results are neighbours in memory, and a pair is a gate row with its up row. That
is the next row, or with HALVES the same row of the tile's second half.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tuner.kernels.runtime.wgmma import mma_layout

# Tokens that an epilogue takes at a time. The compiler would hoist a whole tile's indices out of
# the loop over tiles, into the main loop's registers.
PIECE = gl.constexpr(8)


@gluon.constexpr_function
def _doublings(first, end):
    return [first << bit for bit in range((end // first).bit_length() - 1)]


@gluon.constexpr_function
def _dealt(count, warps):
    """The bases of registers, lanes and warps, where each thread has a run of `count` things."""
    run = count // (8 * warps)
    return [_doublings(1, run), _doublings(run, 8 * run), _doublings(8 * run, count)]


@gluon.constexpr_function
def stored_layout(count, rows, width, warps, halves):
    """Of [count, rows, width]. The four lanes that share a row take a word each, or all the one."""
    registers, lanes, by_warp = _dealt(rows // (1 + halves), warps)
    registers = registers + [rows // 2] * halves
    return gl.DistributedLinearLayout(
        [[0, row, 0] for row in registers] + [[each, 0, 0] for each in _doublings(1, count)],
        [[0, 0, 1 % width], [0, 0, 2 % width]] + [[0, row, 0] for row in lanes],
        [[0, row, 0] for row in by_warp],
        [],
        [count, rows, width],
    )


@gluon.constexpr_function
def word_layout(rows, warps, halves):
    """Of one slab, [rows, 4]."""
    return gl.SliceLayout(0, stored_layout(1, rows, 4, warps, halves))


@gluon.constexpr_function
def piece_layout(columns, warps):
    registers, lanes, by_warp = _dealt(columns, warps)
    return gl.DistributedLinearLayout(
        [[0, each] for each in registers] + [[1, 0]],
        [[2, 0], [4, 0]] + [[0, each] for each in lanes],
        [[0, each] for each in by_warp],
        [],
        [PIECE.value, columns],
    )


@gluon.constexpr_function
def lower_height(height, block_m):
    """The next lower tile, or 0. Below 32 tokens a wgmma saves little, and each height is code."""
    if height > 64:
        return height - 32
    return height // 2 if height > max(block_m // 4, 8) else 0


@gluon.constexpr_function
def head_of(height):
    """A tile whose height is no power of two has a second accumulator, for the tail."""
    return 1 << height.bit_length() - 1


@gluon.jit
def to_operand(weights, TOKENS: gl.constexpr, HALVES: gl.constexpr):
    """[rows, k], from the order in memory to the wgmma's. No value changes its thread."""
    ROWS: gl.constexpr = weights.shape[0]
    DEPTH: gl.constexpr = weights.shape[1]
    WARPS: gl.constexpr = gl.num_warps()
    PAIRS: gl.constexpr = ROWS // (16 * WARPS)
    if HALVES:
        weights = weights.reshape(2, WARPS, 8, PAIRS, DEPTH).permute(3, 1, 0, 2, 4)
    else:
        weights = weights.reshape(WARPS, 8, PAIRS, 2, DEPTH).permute(2, 0, 3, 1, 4)
    operand: gl.constexpr = gl.DotOperandLayout(0, mma_layout(TOKENS, WARPS), 2)
    return gl.convert_layout(weights.reshape(ROWS, DEPTH), operand, assert_trivial=True)


@gluon.jit
def from_accumulator(acc):
    """A tuple of pieces [PIECE, rows], with the two rows of each pair side by side."""
    ROWS: gl.constexpr = acc.shape[0]
    WARPS: gl.constexpr = gl.num_warps()
    if acc.shape[1] > PIECE:
        left, right = acc.reshape(ROWS, 2, acc.shape[1] // 2).permute(0, 2, 1).split()
        return from_accumulator(left) + from_accumulator(right)
    else:
        sums = acc.reshape(ROWS // (16 * WARPS), WARPS, 2, 8, PIECE).permute(4, 1, 3, 0, 2)
        return (as_piece(sums.reshape(PIECE, ROWS)),)


@gluon.jit
def as_piece(values):
    layout: gl.constexpr = piece_layout(values.shape[1], gl.num_warps())
    return gl.convert_layout(values, layout, assert_trivial=True)


@gluon.jit
def piece_indices(COLUMNS: gl.constexpr):
    """Of its tokens and of its columns."""
    layout: gl.constexpr = piece_layout(COLUMNS, gl.num_warps())
    token = gl.arange(0, PIECE, gl.SliceLayout(1, layout))
    return token[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def store_piece(values, first_token, place):
    """`place` is a tile's corner, its tokens' stride, and how many tokens and columns exist."""
    corner, stride, count, columns = place
    token, column = piece_indices(values.shape[1])
    ptrs = corner + (token * stride + column) + first_token * stride
    mask = (token < count - first_token) & (column < columns)
    gl.store(ptrs, values.to(corner.dtype.element_ty), mask)
