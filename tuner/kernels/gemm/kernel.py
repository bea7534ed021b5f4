"""out = x @ w.T + bias, for x [m, k] and w [n, k]: the kernels, and their launches.

`m` is never specialized on, so that every size in a bucket runs the same binary.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tuner.core.dtypes import nbytes
from tuner.core.fields import cdiv
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.kernels.gemm.arguments import as_matrix, given_activation_scales, weight_scales
from tuner.kernels.gemm.config import Tiles
from tuner.kernels.quant.kernel.fp8 import BLOCK, quantize, widen_fp8
from tuner.kernels.quant.kernel.packed import PackedConstants, packed_constants, packed_mainloop
from tuner.kernels.quant.scheme import UNQUANTIZED, Scales, packing_of
from tuner.kernels.runtime.device import arrives_last, await_previous_kernel, dot, narrow, remap_xcd
from tuner.kernels.runtime.options import xcd_count
from tuner.kernels.runtime.plan import (
    COUNTERS,
    Call,
    Descriptor,
    Launch,
    Operand,
    Plan,
    Pointer,
    Unfit,
)

_MAX_PARTIALS = 2**26  # of float32, so 256 MiB
_UNSCALED = Scales(UNQUANTIZED)

# Grouped launch order: this many row tiles run side by side, and share their tiles of w in L2.
GROUP_M = tl.constexpr(8)


class Constants(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    DEPENDENT: bool
    SPLIT_K: int = 1
    SWAP: bool = False
    TMA: bool = True
    EVEN_K: bool = False
    INT64_OFFSETS: bool = False
    BLOCK_SCALED: bool = False
    XCDS: int = 1
    PACKED: PackedConstants | str = ""


@triton.jit
def _tile_origin(tile, m, n, C: tl.constexpr):
    """The first row and column of a tile."""
    group_size = GROUP_M * tl.cdiv(n, C.BLOCK_N)
    first = tile // group_size * GROUP_M
    group_m = tl.minimum(tl.cdiv(m, C.BLOCK_M) - first, GROUP_M)
    within = tile % group_size
    return (first + within % group_m) * C.BLOCK_M, within // group_m * C.BLOCK_N


@triton.jit
def _mainloop(x, w, scales, strides, tile, start, end, sizes, C: tl.constexpr):
    """fp8 products are promoted to the accumulator at each step, outside the matrix unit, which
    keeps too few bits for a long sum. BLOCK_SCALED tiles must lie within one block of scales.
    """
    x_scale, x_scale_row_stride, x_scale_k_stride = scales[0]
    w_scale, w_scale_row_stride, w_scale_k_stride = scales[1]
    x_row_stride, x_k_stride, w_row_stride, w_k_stride = strides
    m0, n0, offs_m, offs_n = tile
    m, n, k = sizes
    PROMOTES: tl.constexpr = x_scale is not None or C.BLOCK_SCALED
    acc = tl.zeros((C.BLOCK_N, C.BLOCK_M) if C.SWAP else (C.BLOCK_M, C.BLOCK_N), tl.float32)
    for k0 in range(start, end, C.BLOCK_K):
        if C.TMA:
            w_tile = w.load([n0, k0])
            x_tile = x.load([m0, k0])
        else:
            offs_k = tl.multiple_of(k0, C.BLOCK_K) + tl.arange(0, C.BLOCK_K)
            offs_k = offs_k.to(offs_m.dtype)[None, :]
            x_mask, w_mask = offs_m[:, None] < m, offs_n[:, None] < n
            if not C.EVEN_K:
                x_mask, w_mask = x_mask & (offs_k < k), w_mask & (offs_k < k)
            w_tile = tl.load(w + offs_n[:, None] * w_row_stride + offs_k * w_k_stride, w_mask, 0.0)
            x_tile = tl.load(x + offs_m[:, None] * x_row_stride + offs_k * x_k_stride, x_mask, 0.0)
        if w_tile.dtype == tl.uint8:
            w_tile = widen_fp8(w_tile, x_tile.dtype)
        partial = tl.zeros_like(acc) if PROMOTES else acc
        product = dot(w_tile, x_tile.T, partial) if C.SWAP else dot(x_tile, w_tile.T, partial)
        if not PROMOTES:
            acc = product
        elif C.BLOCK_SCALED:
            block = k0 // BLOCK
            if x_scale is not None:
                x_scales = x_scale + offs_m * x_scale_row_stride + block * x_scale_k_stride
            w_scales = w_scale + n0 // BLOCK * w_scale_row_stride + block * w_scale_k_stride
            if x_scale is None:
                acc += product * tl.load(w_scales)
            else:
                scale = tl.load(x_scales, offs_m < m, 0.0) * tl.load(w_scales)
                acc += product * (scale[None, :] if C.SWAP else scale[:, None])
        else:
            acc += product
    return acc


@triton.jit(do_not_specialize=["m", "x_scale_k_stride", "w_scale_row_stride"])
def tiled_gemm(
    x, w, bias, out, x_scale, w_scale, partials, counters,
    m, n, k, x_scale_row_stride, x_scale_k_stride, w_scale_row_stride, w_scale_k_stride,
    x_row_stride, x_k_stride, w_row_stride, w_k_stride, bias_stride, out_row_stride, out_n_stride,
    C: tl.constexpr,
):  # fmt: skip
    """One program for each tile and split of k.

    SWAP computes the transposed tile: the matrix unit wants a tall first operand, which a few
    rows of x cannot be. With SPLIT_K, the last split to arrive reduces all of them in a fixed
    order, so the result is deterministic.
    """
    await_previous_kernel(C.DEPENDENT)
    offset: tl.constexpr = tl.int64 if C.INT64_OFFSETS else tl.int32
    pid = remap_xcd(tl.program_id(0), tl.num_programs(0), C.XCDS)
    tile, split = pid // C.SPLIT_K, pid % C.SPLIT_K
    m0, n0 = _tile_origin(tile, m, n, C)
    offs_m = (m0 + tl.arange(0, C.BLOCK_M)).to(offset)
    offs_n = (n0 + tl.arange(0, C.BLOCK_N)).to(offset)
    k_tiles = tl.cdiv(k, C.BLOCK_K)
    start, end = (
        split * k_tiles // C.SPLIT_K * C.BLOCK_K,
        (split + 1) * k_tiles // C.SPLIT_K * C.BLOCK_K,
    )

    if C.PACKED != "":
        x_ptrs, w_rows = x + offs_m[:, None] * x_row_stride, tl.minimum(offs_n, n - 1)
        acc = packed_mainloop(
            x_ptrs, offs_m[:, None] < m, x_k_stride, w, w_rows, n, start, end, k, C
        )
    else:
        scales = (
            (x_scale, x_scale_row_stride, x_scale_k_stride),
            (w_scale, w_scale_row_stride, w_scale_k_stride),
        )
        strides = x_row_stride, x_k_stride, w_row_stride, w_k_stride
        acc = _mainloop(x, w, scales, strides, (m0, n0, offs_m, offs_n), start, end, (m, n, k), C)
    if C.SWAP:
        acc = acc.T

    is_last = True
    if C.SPLIT_K > 1:
        tile_size: tl.constexpr = C.BLOCK_M * C.BLOCK_N
        offs_tile = tl.arange(0, C.BLOCK_M)[:, None] * C.BLOCK_N + tl.arange(0, C.BLOCK_N)[None, :]
        slices = partials + tile * (C.SPLIT_K * tile_size) + offs_tile
        tl.store(slices + split * tile_size, acc, offs_m[:, None] < m)
        is_last = arrives_last(counters + tile, C.SPLIT_K)
    if is_last:
        if C.SPLIT_K > 1:
            acc = tl.zeros((C.BLOCK_M, C.BLOCK_N), tl.float32)
            for each in tl.static_range(C.SPLIT_K):
                acc += tl.load(
                    slices + each * tile_size, offs_m[:, None] < m, 0.0, cache_modifier=".cg"
                )
        if x_scale is not None and not C.BLOCK_SCALED:
            acc *= tl.load(x_scale + offs_m * x_scale_row_stride, offs_m < m, 0.0)[:, None]
        if w_scale is not None and not C.BLOCK_SCALED:
            acc *= tl.load(w_scale + offs_n * w_scale_row_stride, offs_n < n, 0.0)[None, :]
        if bias is not None:
            acc += tl.load(bias + offs_n * bias_stride, offs_n < n, 0.0).to(tl.float32)[None, :]
        tl.store(
            out + offs_m[:, None] * out_row_stride + offs_n[None, :] * out_n_stride,
            narrow(acc, out.dtype.element_ty),
            (offs_m[:, None] < m) & (offs_n[None, :] < n),
        )


@triton.jit(do_not_specialize=["m"])
def persistent_gemm(x, w, bias, out, m, n, k, bias_stride, C: tl.constexpr):
    """One program for each SM takes tile after tile, all through tensor descriptors.

    The next tile's loads overlap this tile's epilogue, which is subtiled into two halves: that
    leaves shared memory for one more stage.
    """
    await_previous_kernel(C.DEPENDENT)
    tiles = tl.cdiv(m, C.BLOCK_M) * tl.cdiv(n, C.BLOCK_N)
    programs = tl.num_programs(0)
    # A second counter for the stores keeps the pipelined loads from depending on them.
    stored = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), tiles, programs, flatten=True):
        m0, n0 = _tile_origin(tile, m, n, C)
        acc = tl.zeros((C.BLOCK_M, C.BLOCK_N), tl.float32)
        for step in range(tl.cdiv(k, C.BLOCK_K)):
            x_tile, w_tile = x.load([m0, step * C.BLOCK_K]), w.load([n0, step * C.BLOCK_K])
            acc = dot(x_tile, w_tile.T, acc)

        stored += programs
        m0, n0 = _tile_origin(stored, m, n, C)
        if bias is not None:
            offs_n = n0 + tl.arange(0, C.BLOCK_N)
            acc += tl.load(bias + offs_n * bias_stride, offs_n < n, 0.0).to(tl.float32)[None, :]
        left, right = acc.reshape(C.BLOCK_M, 2, C.BLOCK_N // 2).permute(0, 2, 1).split()
        out.store([m0, n0], narrow(left, out.dtype))
        out.store([m0, n0 + C.BLOCK_N // 2], narrow(right, out.dtype))


def plan(call: Call, config: Config, target: Target) -> Plan:
    tiles = Tiles.read(config)
    if not call.operands["out"].span:
        return Plan([])
    if "w_scale" not in call.operands:
        if tiles.persistent:
            return _persistent(call, tiles, target)
        return _tiled(call, "x", _UNSCALED, _UNSCALED, tiles, target)
    of_w = weight_scales(call)
    if of_w.scheme.on(target).is_widened:
        return _tiled(call, "x", _UNSCALED, of_w, tiles, target)
    if of_x := given_activation_scales(call):
        return _tiled(call, "x", of_x, of_w, tiles, target)

    fixed = Pointer("x_scale") if "x_scale" in call.operands else None
    x = as_matrix(call.operands["x"])
    first = quantize(
        Pointer("x"), x, "x8", of_w.scheme, target, fixed_scale=fixed, block_major=True
    )
    scratch = {"x8": first.values, "x8_scale": first.scales}
    of_x = Scales(of_w.scheme, (), *first.scales.strides)
    rest = _tiled(Call({**call.operands, **scratch}), "x8", of_x, of_w, tiles, target)
    return Plan([first.launch, *rest.launches], {**scratch, **rest.scratch}, rest.counters)


def _tiled(
    call: Call, x_name: str, of_x: Scales, of_w: Scales, tiles: Tiles, target: Target
) -> Plan:
    x, w, out = (as_matrix(call.operands[name]) for name in (x_name, "w", "out"))
    count, split = _tile_count(out, tiles), tiles.split_k > 1
    partials = Operand.dense("fp32", count, tiles.split_k, tiles.block_m, tiles.block_n)
    if split and partials.span > _MAX_PARTIALS:
        raise Unfit("split_k would need more than 256 MiB of scratch memory")
    packing, tile = packing_of(call, "w"), (tiles.block_n, tiles.block_k, tiles.num_warps)
    arguments = {
        **_common_arguments(call, x_name, tiles),
        "out": Pointer("out"),
        "x_scale": Pointer(f"{x_name}_scale") if of_x.scheme.is_quantized else None,
        "w_scale": Pointer("w_scale") if of_w.scheme.is_quantized else None,
        "partials": Pointer("partials") if split else None,
        "counters": Pointer(COUNTERS) if split else None,
        "x_scale_row_stride": of_x.row,
        "x_scale_k_stride": of_x.column,
        "w_scale_row_stride": of_w.row,
        "w_scale_k_stride": of_w.column,
        "x_row_stride": x.strides[0],
        "x_k_stride": x.strides[1],
        "w_row_stride": w.strides[0],
        "w_k_stride": w.strides[1],
        "out_row_stride": out.strides[0],
        "out_n_stride": out.strides[1],
        "C": _constants(
            tiles,
            target,
            SPLIT_K=tiles.split_k,
            SWAP=tiles.swap,
            TMA=tiles.schedule != "pointers",
            EVEN_K=x.shape[1] % tiles.block_k == 0,
            INT64_OFFSETS=any(operand.span >= 2**31 for operand in call.operands.values()),
            BLOCK_SCALED=of_w.scheme.block is not None,
            XCDS=xcd_count(target),
            PACKED=packed_constants(packing, *tile, tiles.late_scales, target) if packing else "",
        ),
    }
    if of_w.scheme.on(target).is_widened:
        arguments["w"] = Pointer("w", as_bytes=True)
    k_bytes = nbytes(x.dtype, tiles.block_k)
    options = tiles.options(target, tiles.num_warps, tiles.num_stages, k_bytes)
    launch = Launch(tiled_gemm, (count * tiles.split_k,), arguments, options)
    return Plan([launch], {"partials": partials}, count) if split else Plan([launch])


def _persistent(call: Call, tiles: Tiles, target: Target) -> Plan:
    out = as_matrix(call.operands["out"])
    arguments = {
        **_common_arguments(call, "x", tiles),
        "C": _constants(tiles, target),
        "out": _descriptor("out", out, tiles.block_m, tiles.block_n // 2),
    }
    grid = (min(_tile_count(out, tiles), target.units),)
    options = tiles.options(target, tiles.num_warps, tiles.num_stages)
    return Plan([Launch(persistent_gemm, grid, arguments, options)])


def _common_arguments(call: Call, x_name: str, tiles: Tiles) -> dict[str, Any]:
    x, w, bias = as_matrix(call.operands[x_name]), call.operands["w"], call.operands.get("bias")
    plain = tiles.schedule == "pointers"
    return {
        "x": Pointer(x_name) if plain else _descriptor(x_name, x, tiles.block_m, tiles.block_k),
        "w": Pointer("w") if plain else _descriptor("w", w, tiles.block_n, tiles.block_k),
        "bias": Pointer("bias") if bias else None,
        "bias_stride": bias.strides[0] if bias else 0,
        "m": x.shape[0],
        "n": call.operands["out"].shape[-1],
        "k": x.shape[1],
    }


def _constants(tiles: Tiles, target: Target, **others: Any) -> Constants:
    blocks = tiles.block_m, tiles.block_n, tiles.block_k
    return Constants(*blocks, target.has_dependent_launch, **others)


def _tile_count(out: Operand, tiles: Tiles) -> int:
    return cdiv(out.shape[0], tiles.block_m) * cdiv(out.shape[1], tiles.block_n)


def _descriptor(name: str, matrix: Operand, *block: int) -> Descriptor:
    if not matrix.tileable:
        raise Unfit(f"tensor descriptors need the rows of {name} dense and aligned to 16 bytes")
    return Descriptor(Pointer(name), matrix.shape, matrix.strides, block)
