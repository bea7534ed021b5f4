"""The warps that multiply. Each worker takes 64 rows of every tile that the loader sends."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tuner.kernels.attention.device.hopper_rings import (
    ROWS,
    await_filled,
    copy_layout,
    mark_emptied,
    read_note,
)
from tuner.kernels.attention.device.memory import cells, descale, row_offsets
from tuner.kernels.attention.device.results import finish_rows
from tuner.kernels.attention.device.schedule import key_range
from tuner.kernels.attention.device.softmax import LOG2_E, NO_PEAK, advance, hide, logits


@gluon.constexpr_function
def _product_layout(width):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def _operand_layout(width):
    """Of the first operand of a product that has `width` columns."""
    return gl.DotOperandLayout(0, _product_layout(width), 2)


@gluon.jit
def work_on_tiles(
    shared, results, scoring, descales, WORKER: gl.constexpr, UNIT: gl.constexpr,
    GROUP: gl.constexpr, V_DIM: gl.constexpr, PLAIN_SCORES: gl.constexpr,
    TURNS: gl.constexpr, HOLD_Q: gl.constexpr,
):  # fmt: skip
    """A step starts this block's scores and the last block's values, then does this one's softmax.

    With TURNS the workers start their products one after the other, so that one's softmax falls
    into the other's time on the matrix unit. HOLD_Q keeps the queries in registers.
    """
    queries, keys, values, notes, turns = shared
    scale, _softcap, slopes, slopes_seq_stride, slopes_head_stride, left, right = scoring
    WORKERS: gl.constexpr = notes.shape[0]
    BLOCK_N: gl.constexpr = keys[0].shape[1]
    dtype: gl.constexpr = keys[0].dtype
    of_rows: gl.constexpr = gl.SliceLayout(1, _product_layout(BLOCK_N))
    row_count, count = gl.to_tensor(WORKER), 0
    turn = gl.to_tensor(1 if WORKER == 0 else 0)  # a new barrier's phase 1 counts as past
    own = await_filled(queries, row_count)
    blocks, first, seq, kv_head, q_start, q_len, k_len, first_row = read_note(notes.index(own))
    while blocks > 0:
        rows = first_row + gl.arange(0, ROWS, of_rows)
        _low, _end, common_low, common_high = key_range(
            first_row, ROWS, q_len, k_len, left, right, GROUP
        )
        own_scale = scale * LOG2_E * _descale(descales[0], seq, kv_head)
        own_scale *= _descale(descales[1], seq, kv_head)
        if slopes is None:
            own_slopes = slopes
        else:
            heads = kv_head * GROUP + rows % GROUP
            own_slopes = gl.load(slopes + seq * slopes_seq_stride + heads * slopes_head_stride)
            own_slopes = own_slopes.to(gl.float32) * LOG2_E
        positions = k_len - q_len + rows // GROUP
        rules = (own_scale, positions, k_len, common_low, common_high)

        q_main = _query_slice(queries[0], WORKER, BLOCK_N, HOLD_Q)
        q_rest = _query_slice(queries[1], WORKER, BLOCK_N, HOLD_Q)
        if HOLD_Q:
            mark_emptied(queries, WORKER)
        k_stage = await_filled(keys, count)
        scores = warpgroup_mma_wait(0, deps=[_start_scores(q_main, q_rest, keys, k_stage)])
        mark_emptied(keys, k_stage)
        peak = gl.full([ROWS], NO_PEAK, gl.float32, of_rows)
        weights, peak, shrink = _weigh(scores, peak, first, scoring, rules, own_slopes, PLAIN_SCORES)
        total = _thread_sums(weights)
        narrowed = weights.to(dtype)
        main, rest = _no_sums(values[0]), _no_sums(values[1])

        for _block in range(1, blocks):
            first += BLOCK_N
            k_stage = await_filled(keys, count + 1)
            if TURNS:
                mbarrier.wait(turns.index(WORKER), turn)
                turn ^= 1
            pending = _start_scores(q_main, q_rest, keys, k_stage)
            v_stage = await_filled(values, count)
            sums = _start_sums(narrowed, values, v_stage, main, rest)
            if TURNS:
                mbarrier.arrive(turns.index((WORKER + 1) % WORKERS))
            scores = warpgroup_mma_wait(2 if len(rest.shape) else 1, deps=[pending])
            mark_emptied(keys, k_stage)
            weights, peak, shrink = _weigh(scores, peak, first, scoring, rules, own_slopes, PLAIN_SCORES)
            total = total * _per_row(shrink, total) + _thread_sums(weights)
            main, rest = _await_sums(sums)
            mark_emptied(values, v_stage)
            narrowed = weights.to(dtype)
            main *= _per_row(shrink, main)
            if len(rest.shape):
                rest *= _per_row(shrink, rest)
            count += 1

        if not HOLD_Q:
            mark_emptied(queries, WORKER)
        v_stage = await_filled(values, count)
        sums = _start_sums(narrowed, values, v_stage, main, rest)
        logs = (results[0], 0, 0, 1, results[3], results[4])
        row_total = gl.convert_layout(gl.sum(total, 1), of_rows, assert_trivial=True)
        valid = rows < q_len * GROUP
        factor = finish_rows(logs, results[5], rows, valid, q_start, kv_head, peak, row_total, GROUP)
        factor *= _descale(descales[2], seq, kv_head)
        main, rest = _await_sums(sums)
        mark_emptied(values, v_stage)
        count += 1
        place = (first_row, q_len, q_start, kv_head)
        _store(results, place, main * _per_row(factor, main), 0, UNIT, GROUP, V_DIM)
        if len(rest.shape):
            _store(results, place, rest * _per_row(factor, rest), main.shape[1], UNIT, GROUP, V_DIM)

        row_count += WORKERS
        own = await_filled(queries, row_count)
        blocks, first, seq, kv_head, q_start, q_len, k_len, first_row = read_note(notes.index(own))


@gluon.jit
def _descale(scales, seq, kv_head):
    return descale(scales[0], seq, kv_head, scales[1], scales[2])


@gluon.jit
def _query_slice(buffers, WORKER: gl.constexpr, BLOCK_N: gl.constexpr, HOLD_Q: gl.constexpr):
    if len(buffers.shape) == 0:
        return buffers
    elif HOLD_Q:
        return buffers.index(WORKER).load(_operand_layout(BLOCK_N))
    else:
        return buffers.index(WORKER)


@gluon.jit
def _no_sums(buffers):
    if len(buffers.shape) == 0:
        return buffers
    else:
        return gl.zeros([ROWS, buffers.shape[2]], gl.float32, _product_layout(buffers.shape[2]))


@gluon.jit
def _per_row(vector, like):
    return gl.convert_layout(vector, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _thread_sums(weights):
    """[rows, 4]: four threads share a row, and need not exchange their sums until the end."""
    by_thread = gl.reshape(weights, [ROWS, weights.shape[1] // 8, 4, 2])
    return gl.sum(gl.sum(by_thread, 3), 1)


@gluon.jit
def _start_scores(q_main, q_rest, keys, stage):
    BLOCK_N: gl.constexpr = keys[0].shape[1]
    unused = gl.zeros([ROWS, BLOCK_N], gl.float32, _product_layout(BLOCK_N))
    k_main = keys[0].index(stage).permute((1, 0))
    scores = warpgroup_mma(q_main, k_main, unused, use_acc=False, is_async=True)
    if len(q_rest.shape):
        scores = warpgroup_mma(q_rest, keys[1].index(stage).permute((1, 0)), scores, is_async=True)
    return scores


@gluon.jit
def _weigh(scores, peak, first, scoring, rules, slopes, PLAIN_SCORES: gl.constexpr):
    scale, positions, k_len, common_low, common_high = rules
    BLOCK_N: gl.constexpr = scores.shape[1]
    keys = first + gl.arange(0, BLOCK_N, gl.SliceLayout(0, scores.type.layout))
    if not PLAIN_SCORES:
        scores = logits(scores, scale, scoring[1], slopes, positions, keys)
    if (first < common_low) | (first + BLOCK_N > common_high):
        scores = hide(scores, positions, keys, k_len, scoring[5], scoring[6])
    return advance(scores, scale if PLAIN_SCORES else 1.0, peak)


@gluon.jit
def _start_sums(weights, values, stage, main, rest):
    operand = gl.convert_layout(weights, _operand_layout(main.shape[1]), assert_trivial=True)
    pending = warpgroup_mma(operand, values[0].index(stage), main, is_async=True)
    if len(rest.shape):
        again = gl.convert_layout(weights, _operand_layout(rest.shape[1]), assert_trivial=True)
        return operand, pending, warpgroup_mma(again, values[1].index(stage), rest, is_async=True)
    else:
        return operand, pending


@gluon.jit
def _await_sums(sums):
    """The weights are among `sums`, so that their registers stay theirs while they are read."""
    done = warpgroup_mma_wait(0, deps=sums)
    if len(sums) == 3:
        return done[1], done[2]
    else:
        return done[1], 0


@gluon.jit
def _store(
    results, place, sums,
    START: gl.constexpr, UNIT: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr,
):  # fmt: skip
    first_row, q_len, q_start, kv_head = place
    WIDTH: gl.constexpr = sums.shape[1]
    layout: gl.constexpr = copy_layout(WIDTH)
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    columns = START + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))
    offsets = row_offsets(rows, q_start, kv_head, results[1], results[2], GROUP) * UNIT
    valid = rows < q_len * GROUP
    pointers, mask = cells(results[0], offsets, valid, columns, 1, START + WIDTH, DIM)
    gl.store(pointers, gl.convert_layout(sums.to(results[0].dtype.element_ty), layout), mask)
