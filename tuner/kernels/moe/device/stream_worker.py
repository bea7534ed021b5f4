"""The workers of stream.py. A tile leaves their registers in strips of STRIP columns."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tuner.kernels.fp8.device import BLOCK, scale_for, to_fp8
from tuner.kernels.moe.device.activation import activate, activate_gated
from tuner.kernels.moe.device.stream_products import (
    STRIP,
    multiply,
    multiply_scaled,
    product_layout,
    sit_out,
)
from tuner.kernels.moe.device.stream_rings import END, ROWS, UP, mark_stored, read_note, row_layout, store_tile, swizzled


@gluon.jit
def multiply_pieces(
    targets, weights, w1_bias, w2_bias, bias_strides, x_scale, hidden_scale, w1_scale, w2_scale,
    scale_strides, WORKER: gl.constexpr, C: gl.constexpr,
):  # fmt: skip
    stages, notes, hidden, results, tokens, n, k, part_rows = targets
    buffers = gl.allocate_shared_memory(results.dtype, [2, ROWS, STRIP], swizzled(16, 2))
    row = gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(STRIP, 16)))
    stage, phase, number = 0, 0, 0
    kind, expert, first_row, count, first, end, _tile = read_note(notes, number)
    while kind != END:
        first_row += WORKER * ROWS
        count = gl.minimum(count - WORKER * ROWS, ROWS)
        if WORKER > 0 and count <= 0:
            downs = gl.cdiv(end - first, C.WIDTH) * gl.cdiv(n, C.DEPTH)
            steps = gl.where(kind == UP, gl.cdiv(k, C.DEPTH), downs)
            stage, phase = sit_out(stages, stage, phase, steps, C)
        elif kind == UP:
            if w1_scale is None:
                strips, stage, phase = multiply(stages, stage, phase, k, WORKER, C)
            else:
                token = gl.load(tokens + first_row + row, row < count, 0)
                of_expert = w1_scale + expert * scale_strides[0]
                strips, stage, phase = multiply_scaled(
                    stages, stage, phase, k, x_scale + token * gl.cdiv(k, BLOCK),
                    of_expert + first // BLOCK * scale_strides[1],
                    of_expert + (n + first) // BLOCK * scale_strides[1], scale_strides[2], WORKER, C,
                )  # fmt: skip
            if weights is None:
                factor: gl.constexpr = None
            else:
                factor = gl.load(weights + first_row + row, row < count, 0.0)[:, None]
            values = _activated(strips, factor, w1_bias, bias_strides, expert, first, n, part_rows, C)
            tma.store_wait(0)
            tl.debug_barrier()
            place = hidden + first_row.to(gl.int64) * n, count, first, n
            if w1_scale is None:
                for index in gl.static_range(len(values)):
                    narrowed = values[index].to(results.dtype)
                    _store_hidden(buffers.index(index % 2), narrowed, place, index * STRIP)
            else:
                scale, quantized = _quantized(values, results.dtype, hidden.dtype.element_ty, C)
                gl.store(hidden_scale + (first_row + row) * (n // BLOCK) + first // BLOCK, scale, row < count)
                _store_quantized(quantized, place)
        else:
            for column in range(first, end, C.WIDTH):
                if w2_scale is None:
                    parts, stage, phase = multiply(stages, stage, phase, n, WORKER, C)
                else:
                    of_w = w2_scale + expert * scale_strides[3]
                    parts, stage, phase = multiply_scaled(
                        stages, stage, phase, n,
                        hidden_scale + (first_row + gl.minimum(row, count - 1)) * (n // BLOCK),
                        of_w + column // BLOCK * scale_strides[4],
                        of_w + gl.minimum(column + BLOCK, k - 1) // BLOCK * scale_strides[4],
                        scale_strides[5], WORKER, C,
                    )  # fmt: skip
                for index in gl.static_range(len(parts)):
                    part, start = parts[index], column + index * STRIP
                    if w2_bias is not None:
                        of_bias = w2_bias + expert.to(gl.int64) * bias_strides[2]
                        part += _bias(of_bias, bias_strides[3], start, k)
                    _store_results(buffers.index(index % 2), part, results, first_row, count, start)
        mark_stored(notes, number)
        number += 1
        kind, expert, first_row, count, first, end, _tile = read_note(notes, number)
    tma.store_wait(0)


@gluon.jit
def _bias(start, stride, first, end):
    column = first + gl.arange(0, STRIP, gl.SliceLayout(0, product_layout(STRIP, 16)))
    return gl.load(start + column * stride, column < end, 0.0).to(gl.float32)[None, :]


@gluon.jit
def _activated(strips, factor, bias, strides, expert, first, n, part_rows, C: gl.constexpr):
    """The strips of hidden values. In a gated tile the strips of gates come first."""
    COUNT: gl.constexpr = C.COLUMNS // STRIP
    values = ()
    for index in gl.static_range(COUNT):
        gate, up = strips[index], strips[len(strips) - COUNT + index]
        if factor is not None:
            gate, up = gate * factor, up * factor
        if bias is not None:
            of_gate, step = bias + expert.to(gl.int64) * strides[0], C.ROW_STEP * strides[1]
            gate += _bias(of_gate, step, first + index * STRIP, n)
            if C.GATED:
                up += _bias(of_gate + part_rows * strides[1], step, first + index * STRIP, n)
        if C.GATED:
            values += (activate_gated(gate, up, C),)
        else:
            values += (activate(gate, C),)
    return values


@gluon.jit
def _quantized(values, wide: gl.constexpr, narrow: gl.constexpr, C: gl.constexpr):
    """Two strips, which are one block: their rows' scales, and the strips in fp8."""
    left, right = values[0].to(wide).to(gl.float32), values[1].to(wide).to(gl.float32)
    scale, factor = scale_for(gl.max(gl.maximum(gl.abs(left), gl.abs(right)), 1), C.LARGEST)
    factor = factor[:, None]
    return scale, (to_fp8(left, factor, narrow, C.LARGEST), to_fp8(right, factor, narrow, C.LARGEST))


@gluon.jit
def _store_quantized(strips, place):
    start, count, first, n = place
    layout: gl.constexpr = strips[0].type.layout
    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    column = first + gl.arange(0, STRIP, gl.SliceLayout(0, layout))[None, :]
    for index in gl.static_range(2):
        gl.store(start + (row * n + column + index * STRIP), strips[index], row < count)


@gluon.jit
def _store_hidden(buffer, strip, place, OFFSET: gl.constexpr):
    """By ordinary stores, which the release that follows them covers."""
    start, count, first, n = place
    row = gl.arange(0, ROWS, gl.SliceLayout(1, row_layout(16, 4)))[:, None]
    column = gl.multiple_of(first, STRIP) + OFFSET
    column += gl.arange(0, STRIP, gl.SliceLayout(0, row_layout(16, 4)))[None, :]
    buffer.store(strip)
    gl.store(start + (row * n + column), buffer.load(row_layout(16, 4)), (row < count) & (column < n))


@gluon.jit
def _store_results(buffer, strip, results, first_row, count, column):
    narrowed = strip.to(results.dtype)
    tma.store_wait(1)
    tl.debug_barrier()
    buffer.store(narrowed)
    fence_async_shared()
    tl.debug_barrier()
    tile = buffer.reshape(results.block_shape)
    store_tile(results, [first_row + count, ROWS - count, column], tile)
