"""How a consumer writes its 64 rows: as the result, or as a partial result of split-KV."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tuner.kernels.attention.kernel.epilogue import finish_rows, merge_splits
from tuner.kernels.attention.kernel.hopper.merge import (
    FP16_PARTIAL_SCALE,
    in_thread_order,
    vector_width,
    write_record,
)
from tuner.kernels.attention.kernel.hopper.queue import ROWS
from tuner.kernels.attention.kernel.memory import row_offsets, slice_pointers
from tuner.kernels.attention.kernel.softmax import normalizer
from tuner.kernels.runtime.device import arrives_last


@gluon.constexpr_function
def _row_layout(width, each):
    """Neighbouring threads take `each` columns of one row."""
    across = min(width // each, 32)
    return gl.BlockedLayout([1, each], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def per_row(vector, like):
    layout: gl.constexpr = gl.SliceLayout(1, like.type.layout)
    return gl.convert_layout(vector, layout, assert_trivial=True)[:, None]


@gluon.jit
def write_rows(
    epilogue, desc, acc, row_max, row_sum, v_scale,
    ROW_GROUP: gl.constexpr, COLUMN: gl.constexpr, C: gl.constexpr,
):  # fmt: skip
    """`acc` has the columns from COLUMN on, of the tile's 64 rows with the number ROW_GROUP."""
    if C.STREAM_K and desc.splits > 1:
        _write_partial(*epilogue, desc, acc, row_max, row_sum, v_scale, ROW_GROUP, COLUMN, C)
    else:
        _write_result(epilogue[0], epilogue[1], desc, acc, row_max, row_sum, v_scale, COLUMN, C)


@gluon.jit
def _write_result(
    outputs, sinks, desc, acc, row_max, row_sum, v_scale, COLUMN: gl.constexpr, C: gl.constexpr
):
    kv_head, q_start, q_len, first_row = desc.kv_head, desc.q_start, desc.q_len, desc.first_row
    rows = first_row + gl.arange(0, ROWS, row_max.type.layout)
    valid = rows < q_len * C.GROUP
    factor = finish_rows(outputs, sinks, rows, valid, q_start, kv_head, row_max, row_sum, C)
    for i in gl.static_range(len(acc)):
        values = (acc[i] * per_row(factor * v_scale, acc[i])).to(outputs[0].dtype.element_ty)
        if C.BLOCK_M > ROWS:  # coalesced into whole sectors, through shared memory
            values = gl.convert_layout(values, _row_layout(min(values.shape[1], 64), 8))
        rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, values.type.layout))
        offsets = row_offsets(rows, q_start, kv_head, outputs[1], outputs[2], C.GROUP)
        _store(outputs[0], offsets, rows < q_len * C.GROUP, values, COLUMN + i * C.V_MAIN, C.V_DIM)


@gluon.jit
def _write_partial(
    outputs, sinks, scratch, desc, acc, row_max, row_sum, v_scale,
    ROW_GROUP: gl.constexpr, COLUMN: gl.constexpr, C: gl.constexpr,
):  # fmt: skip
    """No two split tiles begin in one program, so its number gives their slots and counter."""
    partials, partial_lse, counters, records = scratch
    kv_head, q_start, q_len = desc.kv_head, desc.q_start, desc.q_len
    split, splits = desc.split, desc.splits
    counter = ROW_GROUP * gl.num_programs(0) + desc.first_program
    partials += counter * (2 * ROWS * C.V_SPAN)
    partial_lse += counter * (2 * ROWS)
    row_count = gl.minimum(q_len * C.GROUP - desc.first_row, ROWS)
    inverse, row_lse = normalizer(row_max, row_sum, None, None, None)
    offs_m = gl.arange(0, ROWS, row_max.type.layout)
    gl.store(partial_lse + split * ROWS + offs_m, row_lse, offs_m < row_count)
    if partials.dtype.element_ty == gl.float16:
        inverse *= FP16_PARTIAL_SCALE
    for i in gl.static_range(len(acc)):
        part = (acc[i] * per_row(inverse, acc[i])).to(partials.dtype.element_ty)
        if C.MERGE_LAUNCH:
            part = in_thread_order(part, vector_width(C.V_MAIN, C.V_REST))
        offs_m = gl.arange(0, ROWS, gl.SliceLayout(1, part.type.layout))
        offsets = (split * ROWS + offs_m) * C.V_SPAN
        _store(
            partials, offsets, offs_m < row_count, part,
            COLUMN + i * C.V_MAIN, C.V_SPAN if C.MERGE_LAUNCH else C.V_DIM,
        )  # fmt: skip
    if C.MERGE_LAUNCH:
        if COLUMN == 0:
            write_record(
                records, ROW_GROUP, (split > 0).to(gl.int32),
                (splits, split, 2 * counter, desc.seq, kv_head, q_start, desc.first_row, row_count),
            )  # fmt: skip
    elif arrives_last(counters + counter, splits):
        layout: gl.constexpr = _row_layout(C.V_SPAN, 4)
        merge_splits(
            (outputs[0], outputs[1], outputs[2], 1, outputs[4], outputs[5]),  # 1 as a constant
            sinks, partials, partial_lse, splits, desc.first_row, row_count,
            q_start, kv_head, v_scale, gl.arange(0, C.MERGE_ROWS, gl.SliceLayout(1, layout)),
            gl.arange(0, C.V_SPAN, gl.SliceLayout(0, layout)), ROWS, C,
        )  # fmt: skip


@gluon.jit
def clear_records(scratch, ROW_GROUP: gl.constexpr):
    for is_continued in gl.static_range(2):
        write_record(scratch[3], ROW_GROUP, is_continued, (0,))


@gluon.jit
def _store(base, offsets, valid, values, START: gl.constexpr, DIM: gl.constexpr):
    columns = START + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
    pointers, mask = slice_pointers(base, offsets, valid, columns, 1, START + values.shape[1], DIM)
    gl.store(pointers, values, mask)
