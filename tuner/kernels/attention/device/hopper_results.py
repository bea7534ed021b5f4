"""How a worker writes its 64 rows: as the result, or as one split's part of it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tuner.kernels.attention.device.hopper_rings import ROWS
from tuner.kernels.attention.device.memory import cells, row_offsets
from tuner.kernels.attention.device.results import finish_rows, merge
from tuner.kernels.attention.device.softmax import conclude
from tuner.kernels.runtime.device import arrives_last


@gluon.constexpr_function
def _row_layout(width, each):
    """Neighbouring threads take `each` columns of one row."""
    across = min(width // each, 32)
    return gl.BlockedLayout([1, each], [32 // across, across], [4, 1], [1, 0])


@gluon.jit
def per_row(vector, like):
    of_rows: gl.constexpr = gl.SliceLayout(1, like.type.layout)
    return gl.convert_layout(vector, of_rows, assert_trivial=True)[:, None]


@gluon.jit
def write_result(results, sinks, note, sums, peak, total, v_scale, F: gl.constexpr):
    kv_head, q_start, q_len, first_row = note[3], note[4], note[5], note[10]
    rows = first_row + gl.arange(0, ROWS, peak.type.layout)
    valid = rows < q_len * F.group
    factor = finish_rows(results, sinks, rows, valid, q_start, kv_head, peak, total, F.group)
    for i in gl.static_range(len(sums)):
        values = (sums[i] * per_row(factor * v_scale, sums[i])).to(results[0].dtype.element_ty)
        if F.workers > 1:  # whole sectors at a time, at the price of shared memory
            values = gl.convert_layout(values, _row_layout(min(values.shape[1], 64), 8))
        rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, values.type.layout))
        offsets = row_offsets(rows, q_start, kv_head, results[1], results[2], F.group)
        _store(results[0], offsets, rows < q_len * F.group, values, i * sums[0].shape[1], F)


@gluon.jit
def write_part(
    results, sinks, splitting, note, sums, peak, total, v_scale,
    WORKER: gl.constexpr, F: gl.constexpr,
):  # fmt: skip
    """No two split tiles begin in one program, so its number gives their slots and counter."""
    partials, partial_logs, counters = splitting
    kv_head, q_start, q_len, split, splits = note[3], note[4], note[5], note[7], note[8]
    counter = (kv_head * F.workers + WORKER) * gl.num_programs(1) + note[9]
    partials += counter * (2 * ROWS * F.v_span)
    partial_logs += counter * (2 * ROWS)
    row_count = gl.minimum(q_len * F.group - note[10], ROWS)
    share, log_total = conclude(peak, total, None, None, None)
    lanes = gl.arange(0, ROWS, peak.type.layout)
    gl.store(partial_logs + split * ROWS + lanes, log_total, lanes < row_count)
    for i in gl.static_range(len(sums)):
        lanes = gl.arange(0, ROWS, gl.SliceLayout(1, sums[i].type.layout))
        offsets, part = (split * ROWS + lanes) * F.v_span, sums[i] * per_row(share, sums[i])
        _store(partials, offsets, lanes < row_count, part, i * sums[0].shape[1], F)
    if arrives_last(counters + counter, splits):
        layout: gl.constexpr = _row_layout(F.v_span, 4)
        merge(
            (results[0], results[1], results[2], 1, results[4], results[5]),  # 1 as a constant
            sinks, partials, partial_logs, splits, note[10], row_count,
            q_start, kv_head, v_scale, gl.arange(0, F.merge_rows, gl.SliceLayout(1, layout)),
            gl.arange(0, F.v_span, gl.SliceLayout(0, layout)), F.group, ROWS, F.v_dim,
            F.merge_splits,
        )  # fmt: skip


@gluon.jit
def _store(base, offsets, valid, values, START: gl.constexpr, F: gl.constexpr):
    columns = START + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
    pointers, mask = cells(base, offsets, valid, columns, 1, START + values.shape[1], F.v_dim)
    gl.store(pointers, values, mask)
