"""The main loop on packed 4-bit weights, which `linear` and `fused_moe` share.

Under SWAP the weights are the dot's first operand, which every matrix unit takes from registers,
and only packed words pass through shared memory. Without SWAP a program widens each weight once,
into shared memory, which is less work where several waves multiply the same weights.

`packing.Packing` describes the words.
"""
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl

from tuner.core.dtypes import DTYPES
from tuner.core.target import Target
from tuner.kernels.quant import packing as layout
from tuner.kernels.quant.kernel.unpack import (
    SLAB,
    offset_codes,
    offsets,
    scale_values,
    scaled_weights,
    shortfall,
)
from tuner.kernels.quant.packing import Packing
from tuner.kernels.quant.tiles import PackedTile, uses_wgmma
from tuner.kernels.runtime.device import await_wgmma, dot

HEADER = tl.constexpr(layout.HEADER)


class PackedConstants(NamedTuple):
    """A kernel's `C.PACKED`. `packed_mainloop` also reads its BLOCK_K, EVEN_K and SWAP."""

    CODES: str
    GROUP: int
    SCALES: str
    ZEROS: bool
    RUN: int
    BYTES: bool
    VENDOR: str
    BF16_MATH: bool
    ROUNDS_TO_BF16: bool
    DOT_SCALED: bool
    THREADS: int
    STAGES: int  # for loads that no dot reads, which are not pipelined otherwise
    LATE_SCALES: bool
    WGMMA: bool  # which reads the weights from registers, while later instructions run
    OVERLAP: bool


def packed_constants(packing: Packing, tile: PackedTile, target: Target) -> PackedConstants:
    scheme, is_wgmma = packing.scheme, uses_wgmma(tile, target)
    return PackedConstants(
        CODES=scheme.codes,
        GROUP=scheme.group or layout.WHOLE_ROW,
        SCALES=packing.scales,
        ZEROS=packing.has_zeros,
        RUN=packing.run,
        BYTES=packing.order == "bytes",
        VENDOR=target.vendor,
        BF16_MATH=target.vendor == "nvidia",
        ROUNDS_TO_BF16=target.arch.startswith("gfx95"),
        DOT_SCALED=packing.order == scheme.order(target) == "bytes",
        THREADS=tile.num_warps * target.chip.wave,
        STAGES=tile.num_stages if tile.late_scales and target.vendor == "nvidia" else 0,
        LATE_SCALES=tile.late_scales,
        WGMMA=is_wgmma,
        OVERLAP=is_wgmma and tile.overlap,
    )


@triton.constexpr_function
def scale_bits(name):
    return DTYPES[name].bits


@triton.jit
def _load_widely(ptr, index, C: tl.constexpr):
    """With a copy for each thread: Triton would repeat a smaller load for each use of a word."""
    if index.numel >= C.PACKED.THREADS:
        return tl.load(ptr + index)
    else:
        copies = index[:, :, None].broadcast_to(index.shape[0], index.shape[1], 2)
        loaded = _load_widely(ptr, copies.reshape(index.shape[0], 2 * index.shape[1]), C)
        return loaded.reshape(copies.shape).split()[0]


@triton.jit
def _load_groups(source, k0, BITS: tl.constexpr, SPAN: tl.constexpr, C: tl.constexpr):
    """The bits of scales or zero points [groups, rows], for SPAN weights from k0 on."""
    ptr, w_rows, rows, k = source
    GROUPS: tl.constexpr = max(SPAN // C.PACKED.GROUP, 1)
    PER_WORD: tl.constexpr = 32 // BITS
    TAKEN: tl.constexpr = min(GROUPS, PER_WORD)
    group = (k0 if C.EVEN_K else tl.minimum(k0, k - 1)).to(tl.uint32) // C.PACKED.GROUP
    word = (group // PER_WORD).to(rows.dtype) + tl.arange(0, GROUPS // TAKEN)[:, None]
    if not C.EVEN_K and GROUPS > TAKEN:
        word = tl.minimum(word, (k - 1) // C.PACKED.GROUP // PER_WORD)
    words = _load_widely(ptr, word * rows + w_rows[None, :], C).to(tl.uint32, bitcast=True)
    place = tl.arange(0, TAKEN).to(tl.uint32)[None, :, None]
    if TAKEN < PER_WORD:
        place += group % PER_WORD
    return (words[:, None, :] >> place * BITS & 2**BITS - 1).reshape(GROUPS, w_rows.shape[0])


@triton.jit
def _unpack_and_dot(words, scales, zeros, x_tile, acc, C: tl.constexpr):
    """Left alone, Triton would unpack into registers that the last step's wgmmas still read.

    So it is made to wait for them at once, by an empty use of their sum. Under OVERLAP they run on
    through the loads and barriers, until the next step needs its scales.
    """
    if C.PACKED.OVERLAP:
        WAIT: tl.constexpr = "wgmma.wait_group.sync.aligned 0;"
        scales = tl.inline_asm_elementwise(WAIT, "=r,0", [scales], tl.uint32, True, 1)
    w_tile = scaled_weights(words, scales, zeros, x_tile.dtype, C)
    acc = dot(w_tile, x_tile.T, acc) if C.SWAP else dot(x_tile, w_tile.T, acc)
    if C.PACKED.WGMMA and not C.PACKED.OVERLAP:
        acc = await_wgmma(acc)
    return acc


@triton.jit
def _dot_and_scale(words, scales, zeros, x_tile, acc, C: tl.constexpr):
    """Multiplies the codes of one group, takes its zero point out by a second dot, and scales the
    sum: for few rows of x, that is less arithmetic.
    """
    codes = offset_codes(words, x_tile.dtype, C)
    ones = tl.full(codes.shape, 1, tl.float32).to(x_tile.dtype)
    sums = dot(ones, x_tile.T, tl.zeros_like(acc))
    products = dot(codes, x_tile.T, tl.zeros_like(acc))
    points = offsets(zeros.T if C.PACKED.ZEROS else None, x_tile.dtype)
    products -= sums * tl.cast(points, tl.float32)
    return acc + products * scale_values(scales.T, tl.float32, 0, C)


@triton.jit
def _load_bytes(source, first, length, COUNT: tl.constexpr, RUN: tl.constexpr, C: tl.constexpr):
    """[rows, COUNT] of a section whose rows of `length` bytes lie in runs of RUN."""
    ptr, w_rows, rows, _ = source
    place = first + tl.arange(0, COUNT)[None, :]
    run = place // RUN if C.EVEN_K else tl.minimum(place // RUN, (length - 1) // RUN)
    ptrs = ptr + (run.to(rows.dtype) * rows + w_rows[:, None]) * (RUN // 4)
    return tl.load(ptrs.to(tl.pointer_type(tl.uint8)) + place % RUN)


@triton.jit
def _dot_scaled(word_source, scale_source, x_tile, acc, k0, k, C: tl.constexpr):
    """The chip converts and scales two weights in one instruction."""
    codes = _load_bytes(word_source, k0 // 2, k // 2, C.BLOCK_K // 2, SLAB // 2, C)
    scales = _load_bytes(scale_source, k0 // SLAB, k // SLAB, C.BLOCK_K // SLAB, 4, C)
    FORMAT: tl.constexpr = "bf16" if x_tile.dtype == tl.bfloat16 else "fp16"
    if C.SWAP:
        return tl.dot_scaled(codes, scales, "e2m1", x_tile.T, None, FORMAT, acc, fast_math=True)
    else:
        return tl.dot_scaled(x_tile, None, FORMAT, codes.T, scales, "e2m1", acc, fast_math=True)


@triton.jit
def _step(x_source, word_source, scale_source, zero_source, acc, k0, SPAN: tl.constexpr,
          C: tl.constexpr):  # fmt: skip
    """Adds the products of SPAN weights from k0 on."""
    x_ptrs, x_valid, x_k_stride = x_source
    word_ptr, w_rows, rows, k = word_source
    slab = (k0 // SLAB + tl.arange(0, SPAN // SLAB)).to(rows.dtype)[:, None, None]
    word_ptrs = word_ptr + (w_rows[None, :, None] * 4 + tl.arange(0, 4)[None, None, :])
    ks = (k0 + tl.arange(0, SPAN)).to(rows.dtype)[None, :]
    if C.EVEN_K:
        words = tl.load(word_ptrs + slab * (rows * 4))
        x_tile = tl.load(x_ptrs + ks * x_k_stride, x_valid, 0.0)
    else:
        words = tl.load(word_ptrs + slab * (rows * 4), slab < tl.cdiv(k, SLAB), 0)
        x_tile = tl.load(x_ptrs + ks * x_k_stride, x_valid & (ks < k), 0.0)
    words = words.to(tl.uint32, bitcast=True)
    scales = _load_groups(scale_source, k0, scale_bits(C.PACKED.SCALES), SPAN, C)
    zeros = _load_groups(zero_source, k0, 8, SPAN, C) if C.PACKED.ZEROS else None
    if C.PACKED.DOT_SCALED:  # which loads the same as bytes
        return _dot_scaled(word_source, scale_source, x_tile, acc, k0, k, C)
    elif C.PACKED.LATE_SCALES:
        return _dot_and_scale(words, scales, zeros, x_tile, acc, C)
    else:
        return _unpack_and_dot(words, scales, zeros, x_tile, acc, C)


@triton.jit
def packed_mainloop(x_ptrs, x_valid, x_k_stride, w, w_rows, rows, start, end, k, C: tl.constexpr):
    """The tile in float32, transposed under SWAP, summed from `start` to `end`.

    `w` is one packed matrix of `rows` rows, of which all `w_rows` exist. `x_ptrs` is a column.
    """
    SPAN: tl.constexpr = min(C.PACKED.GROUP, C.BLOCK_K) if C.PACKED.LATE_SCALES else C.BLOCK_K
    rows, groups = tl.cast(rows, w_rows.dtype), tl.cdiv(k, C.PACKED.GROUP)
    scale_ptr = w + HEADER + tl.cdiv(k, SLAB) * rows * 4
    zero_ptr = scale_ptr + tl.cdiv(groups, 32 // scale_bits(C.PACKED.SCALES)) * rows
    x_source, word_source = (x_ptrs, x_valid, x_k_stride), (w + HEADER, w_rows, rows, k)
    scale_source, zero_source = (scale_ptr, w_rows, rows, k), (zero_ptr, w_rows, rows, k)

    M: tl.constexpr = x_ptrs.shape[0]
    N: tl.constexpr = w_rows.shape[0]
    acc = tl.zeros((N, M) if C.SWAP else (M, N), tl.float32)
    # ptxas serializes wgmmas if the way around an empty loop joins it before their last wait.
    if not C.PACKED.OVERLAP or start < end:
        for first_k in tl.range(start, end, C.BLOCK_K, num_stages=C.PACKED.STAGES or None):
            for span in tl.static_range(C.BLOCK_K // SPAN):
                k0 = tl.multiple_of(first_k + span * SPAN, SPAN)
                acc = _step(x_source, word_source, scale_source, zero_source, acc, k0, SPAN, C)
    factor = tl.load(w).to(tl.float32, bitcast=True)
    if not C.PACKED.LATE_SCALES and not C.PACKED.DOT_SCALED:
        factor *= shortfall(x_ptrs.dtype.element_ty, C.PACKED.CODES)
    return acc * factor
