"""Both GEMMs of the layer, for tiles of pairs that share an expert.

The first gathers its rows of x by token and applies the activation. The second reads those
results, which lie in sorted order. `n` counts this GEMM's result columns, and `k` its depth.

A gated tile multiplies WIDTH / 2 gate rows and as many up rows in one dot. `part_rows` is how
many rows of w lie between a gate row and its up row, and ROW_STEP between two gate rows.

A descriptor of sorted rows has the shape [rows, BLOCK_M, columns], with one stride for both of its
first axes. Starting `BLOCK_M - count` into the second axis makes the hardware clip a tile to
`count` rows. Such buffers have BLOCK_M spare rows in front, where the descriptor begins.
"""
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tuner.kernels.moe.device.activation import activate, activate_gated
from tuner.kernels.moe.device.routing import locate, locate_unsorted
from tuner.kernels.quant.kernel import BLOCK, scale_for, to_fp8
from tuner.kernels.runtime.device import await_previous_kernel, dot, narrow


@triton.jit
def _halves(tile):
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _weight_rows(first_column, lane, n, part_rows, C: tl.constexpr):
    """For lanes of a tile: their rows of the expert's matrix, and whether those exist."""
    if C.GATED:
        part = lane // (C.WIDTH // 2)
        column = first_column + lane - part * (C.WIDTH // 2)
        return column * C.ROW_STEP + part * part_rows, column < n
    else:
        return first_column + lane, first_column + lane < n


@triton.jit
def _block_scales(of_x, of_w, w_inside, x_inside, block, strides, C: tl.constexpr):
    """The scales of one block of k: for the rows of x, and for the lanes or halves of the tile."""
    x_scales = tl.load(of_x + block * strides[0], x_inside, 0.0)
    left = tl.load(of_w[0] + block * strides[1], w_inside[0], 0.0)
    if C.SCALED == "halves":
        return x_scales, left, tl.load(of_w[1] + block * strides[1], w_inside[1], 0.0)
    else:
        return x_scales, left, left


@triton.jit
def _multiply(x, w, scales, place, sources, sizes, ROWS: tl.constexpr, C: tl.constexpr):
    """The tile [ROWS, WIDTH] in float32, scaled. `sources` are its rows of x.

    fp8 products are added up outside the matrix unit, which keeps too few bits for a long sum.
    """
    expert, first_row, count, first_column = place
    n, k, part_rows, x_stride, w_expert_stride, w_row_stride, w_k_stride = sizes
    offset: tl.constexpr = tl.int64 if C.OFFSET == 64 else tl.int32
    lane, x_inside = tl.arange(0, C.WIDTH), tl.arange(0, ROWS) < count
    w_rows, w_inside = _weight_rows(first_column, lane, n, part_rows, C)
    if not C.X_TMA:
        x_starts = x + sources.to(tl.int64)[:, None] * x_stride
    if not C.W_TMA:
        w_starts = w + expert.to(tl.int64) * w_expert_stride
        w_starts += w_rows.to(offset)[:, None] * w_row_stride
    if C.SCALED != "no":
        x_scale, w_scale, x_scale_stride, scale_expert_stride, scale_row_stride, k_strides = scales
        of_x, of_expert = x_scale + sources * x_scale_stride, w_scale + expert * scale_expert_stride
    BLOCKED: tl.constexpr = C.SCALED == "halves" or C.SCALED == "lanes"
    if C.SCALED == "halves":
        left_row, left_exists = _weight_rows(first_column, 0, n, part_rows, C)
        right_row, right_exists = _weight_rows(first_column, C.WIDTH // 2, n, part_rows, C)
        of_left = of_expert + left_row // BLOCK * scale_row_stride
        of_w = of_left, of_expert + right_row // BLOCK * scale_row_stride
        exist = left_exists, right_exists
    elif C.SCALED == "lanes":
        of_w, exist = (of_expert + w_rows // BLOCK * scale_row_stride,), (w_inside,)
    if BLOCKED:
        x_scales, left, right = _block_scales(of_x, of_w, exist, x_inside, 0, k_strides, C)

    total = tl.zeros((C.WIDTH, ROWS) if C.SWAP else (ROWS, C.WIDTH), tl.float32)
    for step in range(tl.cdiv(k, C.DEPTH)):
        first_k = step * C.DEPTH
        ks = (first_k + tl.arange(0, C.DEPTH))[None, :]
        if not C.W_TMA:
            w_mask = w_inside[:, None] if C.EVEN_K else w_inside[:, None] & (ks < k)
            w_tile = tl.load(w_starts + ks.to(offset) * w_k_stride, w_mask, 0.0)
        elif C.GATED:
            w_tile = w.load([expert, 0, first_column, first_k]).reshape(C.WIDTH, C.DEPTH)
        else:
            w_tile = w.load([expert, first_column, first_k]).reshape(C.WIDTH, C.DEPTH)
        if C.X_TMA:
            x_tile = x.load([first_row + count, C.BLOCK_M - count, first_k]).reshape(ROWS, C.DEPTH)
        else:
            x_mask = x_inside[:, None] if C.EVEN_K else x_inside[:, None] & (ks < k)
            x_tile = tl.load(x_starts + ks, x_mask, 0.0)
        if BLOCKED:
            # A step ahead, since the pipeliner leaves such small loads where they are.
            block = tl.minimum(first_k + C.DEPTH, k - 1) // BLOCK
            coming = _block_scales(of_x, of_w, exist, x_inside, block, k_strides, C)
        before = total if C.SCALED == "no" else tl.zeros_like(total)
        product = dot(w_tile, x_tile.T, before) if C.SWAP else dot(x_tile, w_tile.T, before)
        if C.SCALED == "no":
            total = product
        elif BLOCKED:
            by_row = tl.expand_dims(x_scales, 0 if C.SWAP else 1)
            if C.SCALED == "halves":
                is_left = tl.expand_dims(lane, 1 if C.SWAP else 0) < C.WIDTH // 2
                total += product * tl.where(is_left, by_row * left, by_row * right)
            else:
                total += product * (by_row * tl.expand_dims(left, 1 if C.SWAP else 0))
            x_scales, left, right = coming
        else:
            total += product
    if C.SWAP:
        total = total.T
    if C.SCALED == "after":
        total *= tl.load(of_x, x_inside, 0.0)[:, None]
        total *= tl.load(of_expert + w_rows * scale_row_stride, w_inside, 0.0)[None, :]
    return total


@triton.jit
def _store(out, values, first_row, count, first_column, n, C: tl.constexpr):
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    if C.OUT_TMA:
        tile = narrow(values, out.dtype).reshape(1, ROWS, COLUMNS)
        out.store([first_row + count, C.BLOCK_M - count, first_column], tile)
    else:
        row, column = tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
        cells = out + first_row.to(tl.int64) * n + (row * n + column)
        tl.store(cells, narrow(values, out.dtype.element_ty), (row < count) & (column < n))


@triton.jit
def _tile(x, out, shared, place, members, ROWS: tl.constexpr, C: tl.constexpr):
    """One tile from start to end. `members` are the pairs in its rows, if nothing was sorted."""
    w, bias, tokens, weights, out_scale, scales, sizes, top_k, bias_strides = shared
    expert, first_row, count, first_column = place
    n, part_rows, row = sizes[0], sizes[2], tl.arange(0, ROWS)
    if C.FUNCTION == "":
        sources = first_row + row
    elif members is None:
        sources = tl.load(tokens + first_row + row, row < count, 0)
    else:
        sources = members // top_k
    total = _multiply(x, w, scales, place, sources, sizes, ROWS, C)
    if weights is not None:
        index = first_row + row if members is None else members
        total *= tl.load(weights + index, row < count, 0.0).to(tl.float32)[:, None]
    if bias is not None:
        w_rows, exists = _weight_rows(first_column, tl.arange(0, C.WIDTH), n, part_rows, C)
        of_rows = bias + expert.to(tl.int64) * bias_strides[0] + w_rows * bias_strides[1]
        total += tl.load(of_rows, exists, 0.0).to(tl.float32)[None, :]
    if C.GATED:
        gate, up = _halves(total)
        total = activate_gated(gate, up, C)
    elif C.FUNCTION != "":
        total = activate(total, C)
    if out_scale is not None:  # the tile is one block wide, so it can quantize itself
        total = narrow(total, tl.dtype(C.DTYPE)).to(tl.float32)
        column = first_column + tl.arange(0, BLOCK)[None, :]
        scale, factor = scale_for(tl.max(tl.where(column < n, tl.abs(total), 0.0), 1), C.FP8_MAX)
        of_row = out_scale + (first_row + row) * tl.cdiv(n, BLOCK)
        tl.store(of_row + first_column // BLOCK, scale, row < count)
        cells = out + first_row.to(tl.int64) * n + (row[:, None] * n + column)
        quantized = to_fp8(total, factor[:, None], out.dtype.element_ty, C.FP8_MAX)
        tl.store(cells, quantized, (row[:, None] < count) & (column < n))
    elif C.HALVED_STORE:  # which leaves shared memory for one more stage
        left, right = _halves(total)
        _store(out, left, first_row, count, first_column, n, C)
        _store(out, right, first_row, count, first_column + C.WIDTH // 2, n, C)
    else:
        _store(out, total, first_row, count, first_column, n, C)


@triton.jit(
    do_not_specialize=[
        "pairs", "experts", "global_experts", "top_k", "part_rows", "x_scale_stride",
        "scale_expert_stride", "scale_row_stride", "x_scale_k_stride", "scale_k_stride",
    ]
)  # fmt: skip
def expert_gemm(
    x, short_x, w, bias, out, short_out, table, tokens, weights, x_scale, w_scale, out_scale,
    ids, expert_map, places, pairs, experts, global_experts, top_k,
    n, k, part_rows, x_stride, w_expert_stride, w_row_stride, w_k_stride,
    bias_expert_stride, bias_stride,
    x_scale_stride, scale_expert_stride, scale_row_stride, x_scale_k_stride, scale_k_stride,
    C: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """One program for each tile, or PERSISTENT ones that load a tile while they store the last.

    With `short_x` and `short_out`, a tile that is at most half full runs at half the height.
    With `ids`, nothing was sorted beforehand.
    """
    await_previous_kernel(DEPENDENT)
    sizes = n, k, part_rows, x_stride, w_expert_stride, w_row_stride, w_k_stride
    k_strides = x_scale_k_stride, scale_k_stride
    scales = x_scale, w_scale, x_scale_stride, scale_expert_stride, scale_row_stride, k_strides
    bias_strides = bias_expert_stride, bias_stride
    shared = w, bias, tokens, weights, out_scale, scales, sizes, top_k, bias_strides
    COLUMNS: tl.constexpr = C.WIDTH // 2 if C.GATED else C.WIDTH
    columns, own = tl.cdiv(n, COLUMNS), tl.program_id(0)
    if C.PERSISTENT:
        for work in tl.range(own, tl.load(table) * columns, tl.num_programs(0), flatten=True):
            expert, first_row, count, column, _ = locate(table, work, columns, C.BLOCK_M)
            _tile(x, out, shared, (expert, first_row, count, column * COLUMNS), None, C.BLOCK_M, C)
    elif ids is not None:
        expert, first_row, count, column, members = locate_unsorted(
            ids, expert_map, places, table, own, columns, pairs, experts, global_experts,
            C.BLOCK_M, C.PAIRS,
        )  # fmt: skip
        if count > 0:
            place = expert, first_row, count, column * COLUMNS
            _tile(x, out, shared, place, members, C.BLOCK_M, C)
    else:
        expert, first_row, count, column, _ = locate(table, own, columns, C.BLOCK_M)
        place = expert, first_row, count, column * COLUMNS
        if short_x is None:
            if count > 0:
                _tile(x, out, shared, place, None, C.BLOCK_M, C)
        elif count > C.BLOCK_M // 2:
            _tile(x, out, shared, place, None, C.BLOCK_M, C)
        elif count > 0:
            _tile(short_x, short_out, shared, place, None, C.BLOCK_M // 2, C)
