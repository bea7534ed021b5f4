"""The warps that multiply. Each worker takes 64 rows of every tile that the loader sends."""

# Tuples grow while the kernel compiles.
# mypy: disable-error-code=assignment

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tuner.kernels.attention.device.hopper_results import per_row, write_part, write_result
from tuner.kernels.attention.device.hopper_rings import (
    ROWS,
    await_filled,
    mark_emptied,
    read_note,
)
from tuner.kernels.attention.device.memory import descale
from tuner.kernels.attention.device.schedule import key_range
from tuner.kernels.attention.device.softmax import LOG2_E, NO_PEAK, advance, hide, logits
from tuner.kernels.runtime.device import await_previous_kernel


@gluon.constexpr_function
def _product_layout(width):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def _operand_layout(width):
    """Of the first operand of a product that has `width` columns."""
    return gl.DotOperandLayout(0, _product_layout(width), 2)


@gluon.jit
def work_on_tiles(shared, results, scoring, descales, WORKER: gl.constexpr, F: gl.constexpr):
    await_previous_kernel(True)
    queries, notes = shared[0], shared[3]
    rows_taken, count = gl.to_tensor(WORKER), gl.to_tensor(0)
    turn = gl.to_tensor(1 if WORKER == 0 else 0)  # a new barrier's phase 1 counts as past
    own = await_filled(queries, rows_taken)
    note = read_note(notes.index(own))
    while note[0] > 0:
        blocks, q_len, first_row = note[0], note[5], note[10]
        if WORKER == 0 or first_row < q_len * F.group:
            _attend(shared, results, scoring, descales, note, own, count, turn, WORKER, F)
        else:
            _sit_out(shared, blocks, own, count, turn, WORKER, F)
        count += blocks
        turn ^= (blocks - 1) & 1
        rows_taken += F.workers
        own = await_filled(queries, rows_taken)
        note = read_note(notes.index(own))


@gluon.jit
def _attend(
    shared, results, scoring, descales, note, own, count, turn,
    WORKER: gl.constexpr, F: gl.constexpr,
):  # fmt: skip
    """A step starts this block's scores and the last block's values, then does this one's softmax.

    Two workers start their products one after the other, so that one's softmax falls
    into the other's time on the matrix unit. `hold_q` keeps the queries in registers.
    """
    queries, keys, values, _notes, turns = shared
    scale, _softcap, slopes, slopes_seq_stride, slopes_head_stride, left, right = scoring
    blocks, first, seq, kv_head = note[:4]
    q_len, k_len, first_row = note[5], note[6], note[10]
    of_rows: gl.constexpr = gl.SliceLayout(1, _product_layout(F.block_n))
    rows = first_row + gl.arange(0, ROWS, of_rows)
    _low, _end, common_low, common_high = key_range(
        first_row, ROWS, q_len, k_len, left, right, F.group
    )
    scale *= LOG2_E * _descale(descales[0], seq, kv_head) * _descale(descales[1], seq, kv_head)
    if slopes is not None:
        heads = kv_head * F.group + rows % F.group
        slopes = gl.load(slopes + seq * slopes_seq_stride + heads * slopes_head_stride)
        slopes = slopes.to(gl.float32) * LOG2_E
    rules = (scale, k_len - q_len + rows // F.group, k_len, common_low, common_high)

    q = [_query_slice(buffers, own, F) for buffers in queries[0]]
    if F.hold_q:
        mark_emptied(queries, own)
    k_stage = await_filled(keys, count)
    scores = warpgroup_mma_wait(0, deps=[_start_scores(q, keys, k_stage, F)])
    mark_emptied(keys, k_stage)
    peak = gl.full([ROWS], NO_PEAK, gl.float32, of_rows)
    weights, peak, shrink = _weigh(scores, peak, first, scoring, rules, slopes, F)
    total = _thread_sums(weights)
    narrowed = _narrow(weights, keys[0][0].dtype)
    sums = [_no_sums(buffers) for buffers in values[0]]

    for _block in range(1, blocks):
        first += F.block_n
        k_stage = await_filled(keys, count + 1)
        if F.workers == 2:
            mbarrier.wait(turns.index(WORKER), turn)
            turn ^= 1
        pending_scores = _start_scores(q, keys, k_stage, F)
        v_stage = await_filled(values, count)
        pending_sums = _start_sums(narrowed, values, v_stage, sums)
        if F.workers == 2:
            mbarrier.arrive(turns.index(1 - WORKER))
        scores = warpgroup_mma_wait(len(sums), deps=[pending_scores])
        mark_emptied(keys, k_stage)
        weights, peak, shrink = _weigh(scores, peak, first, scoring, rules, slopes, F)
        total = total * per_row(shrink, total) + _thread_sums(weights)
        # This passes at once, but it is a branch. Without one, the assembler moves the next wait
        # ahead of the softmax, and nothing overlaps.
        await_filled(values, count)
        sums = _await_sums(pending_sums)
        mark_emptied(values, v_stage)
        narrowed = _narrow(weights, narrowed.dtype)
        sums = [part * per_row(shrink, part) for part in sums]
        count += 1

    if not F.hold_q:
        mark_emptied(queries, own)
    v_stage = await_filled(values, count)
    pending_sums = _start_sums(narrowed, values, v_stage, sums)
    row_total = gl.convert_layout(gl.sum(total, 1), of_rows, assert_trivial=True)
    v_scale = _descale(descales[2], seq, kv_head)
    sums = _await_sums(pending_sums)
    mark_emptied(values, v_stage)
    if F.shares and note[8] > 1:
        write_part(*results, note, sums, peak, row_total, v_scale, WORKER, F)
    else:
        write_result(results[0], results[1], note, sums, peak, row_total, v_scale, F)


@gluon.jit
def _sit_out(shared, blocks, own, count, turn, WORKER: gl.constexpr, F: gl.constexpr):
    """The tile has no rows for this worker, which leaves the matrix unit to the others."""
    queries, keys, values, _notes, turns = shared
    mark_emptied(queries, own)
    mark_emptied(keys, await_filled(keys, count))
    for _block in range(1, blocks):
        mark_emptied(keys, await_filled(keys, count + 1))
        if F.workers == 2:
            mbarrier.wait(turns.index(WORKER), turn)
            turn ^= 1
        mark_emptied(values, await_filled(values, count))
        if F.workers == 2:
            mbarrier.arrive(turns.index(1 - WORKER))
        count += 1
    mark_emptied(values, await_filled(values, count))


@gluon.jit
def _descale(scales, seq, kv_head):
    return descale(scales[0], seq, kv_head, scales[1], scales[2])


@gluon.jit
def _query_slice(buffers, stage, F: gl.constexpr):
    if F.hold_q:
        return buffers.index(stage).load(_operand_layout(F.block_n))
    else:
        return buffers.index(stage)


@gluon.jit
def _no_sums(buffers):
    WIDTH: gl.constexpr = buffers.shape[2]
    return gl.zeros([ROWS, WIDTH], gl.float32, _product_layout(WIDTH))


@gluon.jit
def _thread_sums(weights):
    """[rows, 4]: four threads share a row, and need not exchange their sums until the end."""
    by_thread = gl.reshape(weights, [ROWS, weights.shape[1] // 8, 4, 2])
    return gl.sum(gl.sum(by_thread, 3), 1)


@gluon.jit
def _start_scores(q, keys, stage, F: gl.constexpr):
    scores = gl.zeros([ROWS, F.block_n], gl.float32, _product_layout(F.block_n))
    for i in gl.static_range(len(q)):
        k = keys[0][i].index(stage).permute((1, 0))
        scores = warpgroup_mma(q[i], k, scores, use_acc=i > 0, is_async=True)
    return scores


@gluon.jit
def _weigh(scores, peak, first, scoring, rules, slopes, F: gl.constexpr):
    scale, positions, k_len, common_low, common_high = rules
    lanes = gl.arange(0, F.block_n, gl.SliceLayout(0, scores.type.layout))
    if not F.plain_scores:
        scores = logits(scores, scale, scoring[1], slopes, positions, first + lanes)
    if (first < common_low) | (first + F.block_n > common_high):
        scores = hide(scores, positions, first, lanes, k_len, scoring[5], scoring[6])
    return advance(scores, scale if F.plain_scores else 1.0, peak)


@gluon.jit
def _narrow(weights, dtype: gl.constexpr):
    """Impure, so that it stays ahead of the product that needs the weights' registers."""
    KIND: gl.constexpr = "bf16x2" if dtype == gl.bfloat16 else "f16x2"
    return gl.inline_asm_elementwise(
        "cvt.rn." + KIND + ".f32 $0, $2, $1;", "=r,r,r", [weights], dtype.value, False, pack=2
    )


@gluon.jit
def _start_sums(weights, values, stage, sums):
    pending = ()
    for i in gl.static_range(len(sums)):
        operand = gl.convert_layout(weights, _operand_layout(sums[i].shape[1]), assert_trivial=True)
        pending += (warpgroup_mma(operand, values[0][i].index(stage), sums[i], is_async=True),)
    return pending + (operand,)  # noqa: RUF005


@gluon.jit
def _await_sums(pending):
    """The weights are among `pending`, so that their registers stay theirs while they are read."""
    done = warpgroup_mma_wait(0, deps=pending)
    if len(pending) == 3:
        return done[0], done[1]
    else:
        return (done[0],)
