"""The grouped GEMM of the paths `sorted` and `unsorted`, launched once for up and once for down.

Up gathers its rows of x by token and applies the activation. Down reads those results, which lie
in sorted order. In the kernel `n` counts this GEMM's result columns, and `k` is its inner size.

A gated tile multiplies BLOCK_N / 2 gate rows and as many up rows in one dot. `up_offset` is how
many rows of w lie between a gate row and its up row, and ROW_STEP between two gate rows.
"""
# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tuner.core.dtypes import nbytes
from tuner.core.fields import cdiv
from tuner.kernels.moe.arguments import Layer
from tuner.kernels.moe.config import Gemm, Tiles
from tuner.kernels.moe.kernel.chunk import Chunk, Rows, bias_and_scale_arguments
from tuner.kernels.moe.kernel.epilogue import activate, activate_gated, activation_constants
from tuner.kernels.moe.kernel.routing import locate, locate_unsorted
from tuner.kernels.quant.arguments import packing_of, weight_shape
from tuner.kernels.quant.kernel.fp8 import BLOCK, scale_for, to_fp8, widen_fp8
from tuner.kernels.quant.kernel.packed import PackedConstants, packed_constants, packed_mainloop
from tuner.kernels.quant.scheme import FP8_MAX, Fp8Scheme
from tuner.kernels.quant.tiles import packed_options
from tuner.kernels.runtime.device import await_previous_kernel, await_wgmma, dot, narrow, remap_xcd
from tuner.kernels.runtime.options import xcd_count
from tuner.kernels.runtime.plan import Descriptor, Operand, Pointer


class Constants(NamedTuple):
    DEPENDENT: bool
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    SWAP: bool
    IS_PERSISTENT: bool
    EVEN_K: bool
    INT64_OFFSETS: bool  # within one expert's weights
    SCALING: str  # see `_scaling`
    W_TMA: bool
    XCDS: int
    REGISTER_WGMMA: bool  # a gated TMA tile is reshaped in registers, which a swapped dot reads
    X_TMA: bool = False  # it and OUT_TMA are through ragged descriptors
    OUT_TMA: bool = False
    EPILOGUE_SUBTILE: bool = False
    BLOCK_PAIRS: int = 0  # ids that each program scans, if nothing was sorted
    GATED: bool = False
    ROW_STEP: int = 1
    ACTIVATION: str = ""  # down has none
    ALPHA: float = 1.0
    BETA: float = 0.0
    LIMIT: float = 0.0
    DTYPE: str = ""  # what fused quantizing rounds to first
    FP8_MAX: float = 0.0
    PACKED: PackedConstants | str = ""
    ALTERNATE: bool = False  # gate and up rows, as in memory: a packed row is half a sector


@triton.jit
def _halves(tile):
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _weight_rows(first_column, lane, n, up_offset, C: tl.constexpr):
    """For lanes of a tile: their rows of the expert's matrix, and whether those exist."""
    if C.ALTERNATE:
        return 2 * first_column + lane, first_column + lane // 2 < n
    elif C.GATED:
        part = lane // (C.BLOCK_N // 2)
        column = first_column + lane - part * (C.BLOCK_N // 2)
        return column * C.ROW_STEP + part * up_offset, column < n
    else:
        return first_column + lane, first_column + lane < n


@triton.jit
def _block_scales(x_ptrs, sources, block, C: tl.constexpr):
    """The scales of one block of k: for the rows of x, and for the lanes or halves of the tile."""
    w_ptrs, w_valid, x_valid, strides = sources
    if x_ptrs is None:
        x_scales = tl.full(x_valid.shape, 1, tl.float32)
    else:
        x_scales = tl.load(x_ptrs + block * strides[0], x_valid, 0.0)
    left = tl.load(w_ptrs[0] + block * strides[1], w_valid[0], 0.0)
    if C.SCALING == "halves":
        return x_scales, left, tl.load(w_ptrs[1] + block * strides[1], w_valid[1], 0.0)
    else:
        return x_scales, left, left


@triton.jit
def _mainloop(x, w, scales, coords, x_rows, sizes, ROWS: tl.constexpr, C: tl.constexpr):
    """The tile [ROWS, BLOCK_N] in float32, scaled.

    fp8 products are promoted at each step: the matrix unit keeps too few bits for a long sum.
    """
    expert, first_row, count, first_column = coords
    n, k, up_offset, x_stride, w_expert_stride, w_row_stride, w_k_stride = sizes
    OFFSET: tl.constexpr = tl.int64 if C.INT64_OFFSETS else tl.int32
    lane, x_valid = tl.arange(0, C.BLOCK_N), tl.arange(0, ROWS) < count
    w_rows, w_valid = _weight_rows(first_column, lane, n, up_offset, C)
    if not C.X_TMA:
        x_ptrs = x + x_rows.to(tl.int64)[:, None] * x_stride
    if not C.W_TMA:
        w_ptrs = w + expert.to(tl.int64) * w_expert_stride
        w_ptrs += w_rows.to(OFFSET)[:, None] * w_row_stride
    if C.SCALING != "off":
        x_scale, w_scale, x_scale_stride, expert_stride, row_stride, k_strides = scales
        x_scale_ptrs = None if x_scale is None else x_scale + x_rows * x_scale_stride
        expert_scales = w_scale + expert * expert_stride
    BLOCK_SCALED: tl.constexpr = C.SCALING == "halves" or C.SCALING == "lanes"
    if C.SCALING == "halves":
        left_row, left_valid = _weight_rows(first_column, 0, n, up_offset, C)
        right_row, right_valid = _weight_rows(first_column, C.BLOCK_N // 2, n, up_offset, C)
        left_ptr = expert_scales + left_row // BLOCK * row_stride
        w_scale_ptrs = left_ptr, expert_scales + right_row // BLOCK * row_stride
        valid = left_valid, right_valid
    elif C.SCALING == "lanes":
        w_scale_ptrs, valid = (expert_scales + w_rows // BLOCK * row_stride,), (w_valid,)
    if BLOCK_SCALED:
        scale_sources = w_scale_ptrs, valid, x_valid, k_strides
        x_scales, left, right = _block_scales(x_scale_ptrs, scale_sources, 0, C)

    acc = tl.zeros((C.BLOCK_N, ROWS) if C.SWAP else (ROWS, C.BLOCK_N), tl.float32)
    for step in range(tl.cdiv(k, C.BLOCK_K)):
        first_k = step * C.BLOCK_K
        ks = (first_k + tl.arange(0, C.BLOCK_K))[None, :]
        if not C.W_TMA:
            w_mask = w_valid[:, None] if C.EVEN_K else w_valid[:, None] & (ks < k)
            w_tile = tl.load(w_ptrs + ks.to(OFFSET) * w_k_stride, w_mask, 0.0)
        elif C.GATED:
            w_tile = w.load([expert, 0, first_column, first_k]).reshape(C.BLOCK_N, C.BLOCK_K)
        else:
            w_tile = w.load([expert, first_column, first_k]).reshape(C.BLOCK_N, C.BLOCK_K)
        if C.X_TMA:
            x_tile = x.load([first_row + count, C.BLOCK_M - count, first_k])
            x_tile = x_tile.reshape(ROWS, C.BLOCK_K)
        else:
            x_mask = x_valid[:, None] if C.EVEN_K else x_valid[:, None] & (ks < k)
            x_tile = tl.load(x_ptrs + ks, x_mask, 0.0)
        if BLOCK_SCALED:
            # Prefetched by hand: Triton's pipeliner skips loads this small.
            block = tl.minimum(first_k + C.BLOCK_K, k - 1) // BLOCK
            prefetched = _block_scales(x_scale_ptrs, scale_sources, block, C)
        if w_tile.dtype == tl.uint8:
            w_tile = widen_fp8(w_tile, x_tile.dtype)
        PROMOTES: tl.constexpr = BLOCK_SCALED or x_tile.dtype.is_fp8()
        initial = tl.zeros_like(acc) if PROMOTES else acc
        product = dot(w_tile, x_tile.T, initial) if C.SWAP else dot(x_tile, w_tile.T, initial)
        if not PROMOTES:
            acc = product
            if C.REGISTER_WGMMA:  # before the next step overwrites those registers
                acc = await_wgmma(acc)
        elif BLOCK_SCALED:
            by_row = tl.expand_dims(x_scales, 0 if C.SWAP else 1)
            if C.SCALING == "halves":
                is_left = tl.expand_dims(lane, 1 if C.SWAP else 0) < C.BLOCK_N // 2
                acc += product * tl.where(is_left, by_row * left, by_row * right)
            else:
                acc += product * (by_row * tl.expand_dims(left, 1 if C.SWAP else 0))
            x_scales, left, right = prefetched
        else:
            acc += product
    if C.SWAP:
        acc = acc.T
    if C.SCALING == "epilogue":
        if x_scale is not None:
            acc *= tl.load(x_scale_ptrs, x_valid, 0.0)[:, None]
        acc *= tl.load(expert_scales + w_rows * row_stride, w_valid, 0.0)[None, :]
    return acc


@triton.jit
def _packed_mainloop(x, w, coords, x_rows, sizes, C: tl.constexpr):
    expert, _, count, first_column = coords
    n, k, up_offset, x_stride, w_expert_stride, _, _ = sizes
    w_rows, w_valid = _weight_rows(first_column, tl.arange(0, C.BLOCK_N), n, up_offset, C)
    w_rows = tl.where(w_valid, w_rows, 0).to(tl.int64 if C.INT64_OFFSETS else tl.int32)
    x_ptrs = x + x_rows.to(tl.int64)[:, None] * x_stride
    x_valid = tl.arange(0, x_rows.shape[0])[:, None] < count
    w += expert.to(tl.int64) * w_expert_stride
    acc = packed_mainloop(x_ptrs, x_valid, 1, w, w_rows, 2 * n if C.GATED else n, 0, k, k, C)
    return acc.T if C.SWAP else acc


@triton.jit
def _store(out, values, first_row, count, first_column, n, C: tl.constexpr):
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    if C.OUT_TMA:
        tile = narrow(values, out.dtype).reshape(1, ROWS, COLUMNS)
        out.store([first_row + count, C.BLOCK_M - count, first_column], tile)
    else:
        row, column = tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
        out_ptrs = out + first_row.to(tl.int64) * n + (row * n + column)
        tl.store(out_ptrs, narrow(values, out.dtype.element_ty), (row < count) & (column < n))


@triton.jit
def _compute_tile(x, out, shared, coords, members, ROWS: tl.constexpr, C: tl.constexpr):
    """One tile from start to end. `members` are the pairs in its rows, if nothing was sorted."""
    w, w_bias, tokens, weights, out_scale, scales, sizes, top_k, bias_strides = shared
    expert, first_row, count, first_column = coords
    n, up_offset, row = sizes[0], sizes[2], tl.arange(0, ROWS)
    if C.ACTIVATION == "":
        x_rows = first_row + row
    elif members is None:
        x_rows = tl.load(tokens + first_row + row, row < count, 0)
    else:
        x_rows = members // top_k
    if C.PACKED != "":
        acc = _packed_mainloop(x, w, coords, x_rows, sizes, C)
    else:
        acc = _mainloop(x, w, scales, coords, x_rows, sizes, ROWS, C)
    if weights is not None:
        index = first_row + row if members is None else members
        acc *= tl.load(weights + index, row < count, 0.0).to(tl.float32)[:, None]
    if w_bias is not None:
        w_rows, valid = _weight_rows(first_column, tl.arange(0, C.BLOCK_N), n, up_offset, C)
        bias_ptrs = w_bias + expert.to(tl.int64) * bias_strides[0] + w_rows * bias_strides[1]
        acc += tl.load(bias_ptrs, valid, 0.0).to(tl.float32)[None, :]
    if C.GATED:
        gate, up = acc.reshape(ROWS, C.BLOCK_N // 2, 2).split() if C.ALTERNATE else _halves(acc)
        acc = activate_gated(gate, up, C)
    elif C.ACTIVATION != "":
        acc = activate(acc, C)
    if out_scale is not None:  # the tile is one scale block wide, so quantizing is fused
        acc = narrow(acc, tl.dtype(C.DTYPE)).to(tl.float32)
        column = first_column + tl.arange(0, BLOCK)[None, :]
        scale, factor = scale_for(tl.max(tl.where(column < n, tl.abs(acc), 0.0), 1), C.FP8_MAX)
        scale_ptrs = out_scale + (first_row + row) * tl.cdiv(n, BLOCK)
        tl.store(scale_ptrs + first_column // BLOCK, scale, row < count)
        out_ptrs = out + first_row.to(tl.int64) * n + (row[:, None] * n + column)
        quantized = to_fp8(acc, factor[:, None], out.dtype.element_ty, C.FP8_MAX)
        tl.store(out_ptrs, quantized, (row[:, None] < count) & (column < n))
    elif C.EPILOGUE_SUBTILE:  # half the staging buffer leaves room for one more stage
        left, right = _halves(acc)
        _store(out, left, first_row, count, first_column, n, C)
        _store(out, right, first_row, count, first_column + C.BLOCK_N // 2, n, C)
    else:
        _store(out, acc, first_row, count, first_column, n, C)


@triton.jit(
    do_not_specialize=[
        "pairs", "experts", "global_experts", "top_k", "up_offset", "x_scale_stride",
        "w_scale_expert_stride", "w_scale_row_stride", "x_scale_k_stride", "w_scale_k_stride",
    ]
)  # fmt: skip
def grouped_gemm(
    x, short_x, w, w_bias, out, short_out, table, tokens, weights, x_scale, w_scale, out_scale,
    ids, expert_map, places, pairs, experts, global_experts, top_k,
    n, k, up_offset, x_stride, w_expert_stride, w_row_stride, w_k_stride,
    w_bias_expert_stride, w_bias_stride, x_scale_stride, w_scale_expert_stride, w_scale_row_stride,
    x_scale_k_stride, w_scale_k_stride, C: tl.constexpr,
):  # fmt: skip
    """One program for each tile, or persistent ones that overlap an epilogue with the next loads.

    With `short_x` and `short_out`, a tile that is at most half full runs at half the height.
    With `ids`, nothing was sorted beforehand.
    """
    await_previous_kernel(C.DEPENDENT)
    sizes = n, k, up_offset, x_stride, w_expert_stride, w_row_stride, w_k_stride
    k_strides = x_scale_k_stride, w_scale_k_stride
    scales = x_scale, w_scale, x_scale_stride, w_scale_expert_stride, w_scale_row_stride, k_strides
    bias_strides = w_bias_expert_stride, w_bias_stride
    shared = w, w_bias, tokens, weights, out_scale, scales, sizes, top_k, bias_strides
    COLUMNS: tl.constexpr = C.BLOCK_N // 2 if C.GATED else C.BLOCK_N
    columns, pid = tl.cdiv(n, COLUMNS), tl.program_id(0)
    if C.IS_PERSISTENT:
        pid = remap_xcd(pid, tl.num_programs(0), C.XCDS)
        for work in tl.range(pid, tl.load(table) * columns, tl.num_programs(0), flatten=True):
            expert, first_row, count, column, _ = locate(table, work, columns, C.BLOCK_M)
            coords = expert, first_row, count, column * COLUMNS
            _compute_tile(x, out, shared, coords, None, C.BLOCK_M, C)
    elif ids is not None:
        expert, first_row, count, column, members = locate_unsorted(
            ids, expert_map, places, table, pid, columns, pairs, experts, global_experts,
            C.BLOCK_M, C.BLOCK_PAIRS,
        )  # fmt: skip
        if count > 0:
            coords = expert, first_row, count, column * COLUMNS
            _compute_tile(x, out, shared, coords, members, C.BLOCK_M, C)
    else:
        if C.XCDS > 1:  # the tiles that exist: the grid's empty tail would leave the last XCDs idle
            pid = remap_xcd(pid, tl.load(table) * columns, C.XCDS)
        expert, first_row, count, column, _ = locate(table, pid, columns, C.BLOCK_M)
        coords = expert, first_row, count, column * COLUMNS
        if short_x is None:
            if count > 0:
                _compute_tile(x, out, shared, coords, None, C.BLOCK_M, C)
        elif count > C.BLOCK_M // 2:
            _compute_tile(x, out, shared, coords, None, C.BLOCK_M, C)
        elif count > 0:
            _compute_tile(short_x, short_out, shared, coords, None, C.BLOCK_M // 2, C)


def plan_grouped(chunk: Chunk, tiles: Tiles, x: Rows) -> Rows:
    """Adds both GEMMs. Returns each pair's result, in sorted order."""
    return _plan_down(chunk, tiles, _plan_up(chunk, tiles, x))


def _plan_up(chunk: Chunk, tiles: Tiles, x: Rows) -> Rows:
    layer, gemm, fp8 = chunk.layer, tiles.up, x.matrix.dtype
    constants, columns = activation_constants(layer), gemm.block_n // layer.activation.parts
    quantizes = columns == layer.scheme.block and layer.scheme.quantizes_activations
    hidden = chunk.sorted_rows("hidden", fp8 if quantizes else layer.dtype, layer.n)
    if quantizes:
        blocks = cdiv(layer.n, columns)
        scales = chunk.allocate("hidden_scale", "fp32", chunk.pairs, blocks)
        hidden = hidden._replace(scales=scales, scale_strides=(blocks, 1))
        constants |= {"DTYPE": layer.dtype, "FP8_MAX": FP8_MAX[fp8]}
    arguments = {"x": x.start, "out": hidden.start, "out_scale": hidden.scales}
    if chunk.is_sorted:
        arguments["tokens"], weights = Pointer("tokens"), Pointer("sorted_weights")
    else:
        arguments |= {**chunk.routing_arguments(), "places": Pointer("places")}
        constants["BLOCK_PAIRS"] = max(chunk.bucket_pairs, 32)
        weights = chunk.pointer("topk_weights")
    if layer.weights_on_input:
        arguments["weights"] = weights
    if tiles.short_tiles and not gemm.is_persistent:
        arguments |= {"short_x": x.start, "short_out": hidden.start}
    _launch(chunk, tiles, "w1", x, constants, **arguments, n=layer.n, top_k=layer.top_k)
    if quantizes or not layer.scheme.quantizes_activations:
        return hidden
    return chunk.quantize(hidden, "hidden8", "a2_scale", is_sorted=True)


def _plan_down(chunk: Chunk, tiles: Tiles, hidden: Rows) -> Rows:
    layer, gemm, block_m = chunk.layer, tiles.down, tiles.block_m
    results = chunk.sorted_rows("results", layer.dtype, layer.k)
    subtile = block_m * gemm.block_n >= 128 * 128 and not tiles.swap
    store_n = gemm.block_n // 2 if subtile else gemm.block_n

    def address(rows: Rows, *block: int) -> Pointer | Descriptor:
        return rows.ragged_descriptor(block_m, *block) if gemm.tma else rows.start

    arguments = {"x": address(hidden, block_m, gemm.block_k)}
    arguments["out"] = address(results, block_m, store_n)
    if tiles.short_tiles and not gemm.is_persistent:
        arguments["short_x"] = address(hidden, block_m // 2, gemm.block_k)
        arguments["short_out"] = address(results, block_m // 2, store_n)
    constants = {"X_TMA": gemm.tma, "OUT_TMA": gemm.tma, "EPILOGUE_SUBTILE": subtile}
    _launch(chunk, tiles, "w2", hidden, constants, **arguments, n=layer.k)
    return results


def _launch(
    chunk: Chunk, tiles: Tiles, name: str, x: Rows, extra: dict[str, Any], /, **own: Any
) -> None:
    """With the weights `name`. `extra` constants and `own` arguments are up's or down's alone."""
    layer, target, w = chunk.layer, chunk.target, chunk.call.operands[name]
    gemm, gated = (tiles.up, layer.activation.gated) if name == "w1" else (tiles.down, False)
    k, strides = weight_shape(chunk.call, name)[2], w.strides
    if packing := packing_of(chunk.call, name):
        extra = extra | {"PACKED": packed_constants(packing, tiles.packed(gemm), target)}
        extra["ALTERNATE"] = gated and layer.activation.interleaved
        strides = (strides[0], 0, 0)
    constants = Constants(
        target.has_dependent_launch, tiles.block_m, gemm.block_n, gemm.block_k, SWAP=tiles.swap,
        IS_PERSISTENT=gemm.is_persistent, EVEN_K=k % gemm.block_k == 0,
        INT64_OFFSETS=Operand(w.dtype, w.shape[1:], w.strides[1:]).span >= 2**31,
        SCALING=_scaling(layer, gemm, gated), W_TMA=gemm.tma, XCDS=xcd_count(target), **extra,
        REGISTER_WGMMA=target.chip.matrix == "wgmma" and tiles.swap and gemm.tma and gated,
    )  # fmt: skip
    programs = chunk.max_tiles * cdiv(own["n"], gemm.block_n // (2 if gated else 1))
    if gemm.is_persistent:
        programs = min(programs, gemm.programs_per_unit * target.units)
    pointer = Pointer(name, as_bytes=layer.scheme.is_widened)
    arguments = dict.fromkeys(grouped_gemm.arg_names) | own
    arguments.update(
        bias_and_scale_arguments(chunk.call, name, "w"),
        w=chunk.weight_descriptor(name, gemm, gated) if gemm.tma else pointer,
        w_expert_stride=strides[0], w_row_stride=strides[1], w_k_stride=strides[2],
        x_stride=x.matrix.strides[0], x_scale=x.scales,
        x_scale_stride=x.scale_strides[0], x_scale_k_stride=x.scale_strides[1],
        table=Pointer("table"), k=k, up_offset=layer.up_offset, C=constants,
    )  # fmt: skip
    k_bytes = nbytes(x.matrix.dtype, gemm.block_k)
    options = tiles.options(target, gemm.num_warps, gemm.num_stages, k_bytes)
    options |= packed_options(tiles.packed(gemm), target) if packing else {}
    chunk.launch(grouped_gemm, programs, options, **arguments)


def _scaling(layer: Layer, gemm: Gemm, gated: bool) -> str:
    """Scales are "off", or apply in the "epilogue" or at each step of the main loop.

    There it is by "halves" if each half of the tile lies in one scale block, else by "lanes".
    """
    if (block := layer.scheme.block) is None:
        return "epilogue" if isinstance(layer.scheme, Fp8Scheme) else "off"
    if not gated:
        return "halves"
    if layer.activation.interleaved:
        return "halves" if gemm.block_n <= block else "lanes"
    return "lanes" if layer.n % (gemm.block_n // 2) else "halves"
