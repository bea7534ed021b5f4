"""4-bit weights times a few tokens, for the least latency on Hopper, in Gluon.

A program has 16 or 32 rows, and its warps share out k. So small matrices fill the chip with no
partial sums in memory. Words go straight to registers, a slab to a thread: the order of k within
an mma is free, if x has the same. L1 bounds this at about two thirds of the memory's rate.

Values are [warps, rows or tokens, slabs, 4 words]. A kernel's `C` has PACKED and the BLOCK_N and
BLOCK_K of a `GemvTile`.
"""
# mypy: disable-error-code="assignment"

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from tuner.core.target import Target
from tuner.kernels.quant import gemv
from tuner.kernels.quant.arguments import require_hopper_operands
from tuner.kernels.quant.kernel.packed import HEADER, packed_constants, scale_bits
from tuner.kernels.quant.kernel.unpack import SLAB, factor_of, halves, widen
from tuner.kernels.quant.packing import Packing
from tuner.kernels.quant.tiles import PackedTile
from tuner.kernels.runtime.plan import Operand, Unfit

TOKENS = gl.constexpr(gemv.MAX_TOKENS)


def gemv_constants(
    tile: gemv.GemvTile, packing: Packing, x: Operand, target: Target
) -> dict[str, Any]:
    require_hopper_operands(packing, x, target)
    if 4 * packing.words >= 2**31:
        raise Unfit("a GEMV needs matrices under 2 GiB")
    return {
        "DEPENDENT": target.has_dependent_launch,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": tile.block_k,
        "PACKED": packed_constants(packing, PackedTile(gemv.MAX_TOKENS, *tile, 1), target),
    }


@gluon.constexpr_function
def _along(axis, warps):
    layout = gl.BlockedLayout([1, 1, 1, 4], [1, 8, 4, 1], [warps, 1, 1, 1], [3, 2, 1, 0])
    for other in (3, 2, 1, 0):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.constexpr_function
def _mma_layout(warps):
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def _summing_layout(warps):
    """Two lanes add up the warps' sums of a row, and a warp has the rows of one token."""
    return gl.BlockedLayout([warps // 2, 1, 1], [2, 16, 1], [1, 1, warps], [0, 1, 2])


@gluon.jit
def index(AXIS: gl.constexpr, SIZE: gl.constexpr):
    values = gl.arange(0, SIZE, _along(AXIS, gl.num_warps()))
    for other in gl.static_range(4):
        if other != AXIS:
            values = gl.expand_dims(values, other)
    return values


@gluon.jit
def zero_sums(C: gl.constexpr):
    return gl.zeros((gl.num_warps(), C.BLOCK_N, TOKENS), gl.float32, _mma_layout(gl.num_warps()))


@gluon.jit
def to_sums(values):
    """[warps, rows or 1, 1, 1], so that it broadcasts to the sums."""
    values = values.reshape(gl.num_warps(), values.shape[1], 1)
    return gl.convert_layout(values, _mma_layout(gl.num_warps()), assert_trivial=True)


@gluon.jit
def total_of(sums):
    """Over the warps: [BLOCK_N, TOKENS]."""
    return gl.sum(gl.convert_layout(sums, _summing_layout(gl.num_warps())), 0)


@gluon.jit
def total_indices(ROWS: gl.constexpr):
    """Of the rows and tokens of `total_of`."""
    layout: gl.constexpr = gl.SliceLayout(0, _summing_layout(gl.num_warps()))
    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    return row[:, None], gl.arange(0, TOKENS, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _load_fields(section, place, exists, BITS: gl.constexpr, C: gl.constexpr):
    """The bits of each slab's scales or zero point."""
    w_rows, rows, slab = place
    WIDTH: gl.constexpr = BITS * max(SLAB // C.PACKED.GROUP, 1)
    dtype: gl.constexpr = gl.uint8 if WIDTH == 8 else gl.uint16 if WIDTH == 16 else gl.uint32
    PER_WORD: gl.constexpr = 32 // WIDTH
    field = slab.to(gl.uint32) // max(C.PACKED.GROUP // SLAB, 1)
    offset = (field // PER_WORD * rows * PER_WORD + field % PER_WORD).to(gl.int32)
    ptrs = section.to(gl.pointer_type(dtype)) + (offset + w_rows * PER_WORD)
    return gl.load(ptrs, exists, 0).to(gl.uint32)


@gluon.jit
def _operand(pairs, INDEX: gl.constexpr):
    evens, odds = pairs
    values = gl.join(evens, odds).reshape(evens.shape[0], evens.shape[1], 8 * evens.shape[2])
    if INDEX == 1:
        values = values.permute(0, 2, 1)
    layout: gl.constexpr = gl.DotOperandLayout(INDEX, _mma_layout(gl.num_warps()), 8)
    return gl.convert_layout(values, layout, assert_trivial=True)


@gluon.jit
def add_chunk(sums, tokens, weights, chunk, k, is_wanted, C: gl.constexpr):
    """Each warp adds the products of its `chunk` of BLOCK_K, if it `is_wanted`.

    `tokens` are x, where each token's row begins in it, and how many exist. `weights` are a packed
    matrix, the program's rows of it, which all exist, and how many it has.
    """
    x, offsets, count = tokens
    w, w_rows, rows = weights
    BITS: gl.constexpr = scale_bits(C.PACKED.SCALES)
    slab = chunk * (C.BLOCK_K // SLAB) + index(2, C.BLOCK_K // SLAB)
    exists, place, section = is_wanted & (slab < k // SLAB), (w_rows, rows, slab), w + HEADER
    ptrs = section + (slab * rows + w_rows) * 4 + index(3, 4)
    words = gl.load(ptrs, exists, 0, eviction_policy="evict_first").to(gl.uint32, bitcast=True)
    section += k // SLAB * rows * 4
    scales, zeros = _load_fields(section, place, exists, BITS, C), None
    if C.PACKED.ZEROS:
        section += gl.cdiv(gl.cdiv(k, C.PACKED.GROUP), 32 // BITS) * rows
        zeros = _load_fields(section, place, exists, 8, C)
    token = index(1, TOKENS)
    x_ptrs = x.to(gl.pointer_type(gl.uint32)) + (offsets // 2 + slab * (SLAB // 2) + 0 * token)
    dtype: gl.constexpr = x.dtype.element_ty
    for pair in gl.static_range(4):
        x_pairs = gl.load(x_ptrs + (4 * pair + index(3, 4)), exists & (token < count), 0)
        own = scales >> pair // 2 * 8 & 0xFF if C.PACKED.GROUP < SLAB else scales
        widened = widen(words, gl.to_tensor(pair).to(gl.uint32), own, zeros, dtype, C)
        sums = mma_v2(_operand(widened, 0), _operand(halves(x_pairs, dtype, C), 1), sums)
    return sums


@gluon.jit
def multiply_rows(tokens, weights, k, C: gl.constexpr):
    """[BLOCK_N, TOKENS], over the whole of k."""
    sums = zero_sums(C)
    factor = factor_of(gl.load(weights[0], True, 0), tokens[0].dtype.element_ty, C)
    for first in range(0, gl.cdiv(k, C.BLOCK_K), gl.num_warps()):
        sums = add_chunk(sums, tokens, weights, first + index(0, gl.num_warps()), k, True, C)
    return total_of(sums) * factor
