"""The workers of stream.py. A tile leaves their registers in strips of STRIP columns."""
# mypy: disable-error-code="assignment"

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tuner.kernels.moe.device.activation import activate_gated
from tuner.kernels.moe.device.stream_products import (
    STRIP,
    multiply,
    multiply_scaled,
    product_layout,
    sit_out,
)
from tuner.kernels.moe.device.stream_rings import (
    END,
    ROWS,
    UP,
    mark_stored,
    read_note,
    row_layout,
    store_tile,
    swizzled,
)
from tuner.kernels.quant.kernel import BLOCK, scale_for, to_fp8


@gluon.jit
def multiply_pieces(stages, notes, up, down, n, k, WORKER: gl.constexpr, C: gl.constexpr):
    buffers = gl.allocate_shared_memory(down[0].dtype, [2, ROWS, STRIP], swizzled(16, 2))
    stage, phase, number = 0, 0, 0
    kind, expert, first_row, count, first, end, _tile = read_note(notes, number)
    while kind != END:
        own = expert, first_row + WORKER * ROWS, gl.minimum(count - WORKER * ROWS, ROWS)
        if WORKER > 0 and count <= WORKER * ROWS:
            downs = gl.cdiv(end - first, C.WIDTH) * gl.cdiv(n, C.DEPTH)
            steps = gl.where(kind == UP, gl.cdiv(k, C.DEPTH), downs)
            stage, phase = sit_out(stages, stage, phase, steps, C)
        elif kind == UP:
            stage, phase = _up((stages, stage, phase), buffers, up, own, first, n, k, WORKER, C)
        else:
            for column in range(first, end, C.WIDTH):
                ring = stages, stage, phase
                stage, phase = _down(ring, buffers, down, own, column, n, k, WORKER, C)
        mark_stored(notes, number)
        number += 1
        kind, expert, first_row, count, first, end, _tile = read_note(notes, number)
    tma.store_wait(0)


@gluon.jit
def _rows(first_row, count):
    """The worker's rows of the sorted order. Those that it lacks repeat its last."""
    row = gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(STRIP, 16)))
    return first_row + gl.minimum(row, count - 1), row < count


@gluon.jit
def _up(ring, buffers, up, own, first, n, k, WORKER: gl.constexpr, C: gl.constexpr):
    hidden, hidden_scale, x_scale, tokens, weights, part_rows, bias, w_scale = up
    expert, first_row, count = own
    rows, exist = _rows(first_row, count)
    place = hidden + first_row.to(gl.int64) * n, count, first, n
    if x_scale is None:
        strips, stage, phase = multiply(ring, k, WORKER, C)
    else:
        of_rows = x_scale + gl.load(tokens + rows) * gl.cdiv(k, BLOCK)
        halves = expert, first, n + first
        strips, stage, phase = multiply_scaled(ring, k, of_rows, w_scale, halves, WORKER, C)
    factor = None if weights is None else gl.load(weights + rows)[:, None]
    values = _activated(strips, factor, bias, expert, first, n, part_rows, C)
    if x_scale is None:
        tma.store_wait(0)
        tl.debug_barrier()
        for index in gl.static_range(len(values)):
            _store_hidden(buffers.index(index % 2), values[index], place, index * STRIP)
    else:
        scale = _store_quantized(values, place, buffers.dtype, C)
        gl.store(hidden_scale + rows * (n // BLOCK) + first // BLOCK, scale, exist)
    return stage, phase


@gluon.jit
def _down(ring, buffers, down, own, first, n, k, WORKER: gl.constexpr, C: gl.constexpr):
    results, hidden_scale, bias, w_scale = down
    expert, first_row, count = own
    if hidden_scale is None:
        strips, stage, phase = multiply(ring, n, WORKER, C)
    else:
        of_rows = hidden_scale + _rows(first_row, count)[0] * (n // BLOCK)
        halves = expert, first, gl.minimum(first + BLOCK, k - 1)
        strips, stage, phase = multiply_scaled(ring, n, of_rows, w_scale, halves, WORKER, C)
    for index in gl.static_range(len(strips)):
        strip, column = strips[index], first + index * STRIP
        if bias[0] is not None:
            strip += _bias(bias, expert, column, k, 0, 1)
        _store_results(buffers.index(index % 2), strip, results, first_row, count, column)
    return stage, phase


@gluon.jit
def _bias(bias, expert, first, end, skipped, ROW_STEP: gl.constexpr):
    """For a strip whose weights begin `skipped` rows into the expert's."""
    start, expert_stride, stride = bias
    column = first + gl.arange(0, STRIP, gl.SliceLayout(0, product_layout(STRIP, 16)))
    cells = start + expert.to(gl.int64) * expert_stride + (skipped + column * ROW_STEP) * stride
    return gl.load(cells, column < end, 0.0).to(gl.float32)[None, :]


@gluon.jit
def _activated(strips, factor, bias, expert, first, n, part_rows, C: gl.constexpr):
    """The strips of hidden values. The strips of gates come first."""
    COUNT: gl.constexpr = C.COLUMNS // STRIP
    values = ()
    for index in gl.static_range(COUNT):
        gate, up = strips[index], strips[COUNT + index]
        if factor is not None:
            gate, up = gate * factor, up * factor
        if bias[0] is not None:
            gate += _bias(bias, expert, first + index * STRIP, n, 0, C.ROW_STEP)
            up += _bias(bias, expert, first + index * STRIP, n, part_rows, C.ROW_STEP)
        values += (activate_gated(gate, up, C),)
    return values


@gluon.jit
def _store_quantized(strips, place, wide: gl.constexpr, C: gl.constexpr):
    """Two strips, which make one block, rounded to `wide` and then to fp8. Returns their scales."""
    start, count, first, n = place
    left, right = strips[0].to(wide).to(gl.float32), strips[1].to(wide).to(gl.float32)
    scale, factor = scale_for(gl.max(gl.maximum(gl.abs(left), gl.abs(right)), 1), C.FP8_MAX)
    row = gl.arange(0, ROWS, gl.SliceLayout(1, left.type.layout))[:, None]
    column = first // STRIP * STRIP + gl.arange(0, STRIP, gl.SliceLayout(0, left.type.layout))
    cells = start + (row * n + column[None, :])
    dtype: gl.constexpr = start.dtype.element_ty
    gl.store(cells, to_fp8(left, factor[:, None], dtype, C.FP8_MAX), row < count)
    gl.store(cells + STRIP, to_fp8(right, factor[:, None], dtype, C.FP8_MAX), row < count)
    return scale


@gluon.jit
def _store_hidden(buffer, strip, place, OFFSET: gl.constexpr):
    """By ordinary stores, which the release that follows them covers."""
    start, count, first, n = place
    row = gl.arange(0, ROWS, gl.SliceLayout(1, row_layout(16, 4)))[:, None]
    column = first // STRIP * STRIP + OFFSET  # which shows Triton that it is aligned
    column += gl.arange(0, STRIP, gl.SliceLayout(0, row_layout(16, 4)))[None, :]
    buffer.store(strip.to(buffer.dtype))
    gl.store(
        start + (row * n + column), buffer.load(row_layout(16, 4)), (row < count) & (column < n)
    )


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
