"""The warps that claim tiles and copy their queries, keys and values into shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from tuner.kernels.attention.device.hopper_rings import (
    ROWS,
    await_emptied,
    copy_layout,
    mark_filled,
    replicated,
    write_note,
)
from tuner.kernels.attention.device.memory import (
    cells,
    find_pages,
    inside,
    key_offsets,
    row_offsets,
)
from tuner.kernels.attention.device.schedule import key_range, lengths, locate


@gluon.jit
def load_tiles(
    shared, sources, batch, paging, counters, kv_heads, left, right,
    K_PAGE_STRIDE: gl.constexpr, K_SLOT_STRIDE: gl.constexpr,
    V_PAGE_STRIDE: gl.constexpr, V_SLOT_STRIDE: gl.constexpr, UNIT: gl.constexpr,
    GROUP: gl.constexpr, PAGE: gl.constexpr, KEY_ALIGNMENT: gl.constexpr,
    K_DIM: gl.constexpr, V_DIM: gl.constexpr, BLOCK_SEQS: gl.constexpr, TAKES: gl.constexpr,
):  # fmt: skip
    """Keys run one block ahead of values, as the workers need them.

    counters[0] counts the tiles claimed after each program's first, and counters[1] the programs
    that have found no more.
    """
    queries, keys, values, notes, _ = shared
    q, q_token_units, q_head_units, k, k_head_units, v, v_head_units = sources
    WORKERS: gl.constexpr = notes.shape[0]
    BLOCK_M: gl.constexpr = WORKERS * ROWS
    BLOCK_N: gl.constexpr = keys[0].shape[1]
    rows_sent, blocks_sent, claimed = 0, 0, gl.program_id(0)
    seq, tile, found = _locate(batch, claimed // kv_heads, GROUP, BLOCK_M, BLOCK_SEQS, TAKES)
    while found:
        kv_head = claimed % kv_heads
        q_start, q_len, k_start, k_len = lengths(batch, seq)
        first_row = ((q_len * GROUP - 1) // BLOCK_M - tile) * BLOCK_M
        row_count = gl.minimum(q_len * GROUP - first_row, BLOCK_M)
        low, end, _low, _high = key_range(first_row, row_count, q_len, k_len, left, right, GROUP)
        start = gl.to_tensor(low // KEY_ALIGNMENT * KEY_ALIGNMENT)
        blocks = gl.maximum(gl.cdiv(end - start, BLOCK_N), 1)
        own_k = k + kv_head.to(gl.int64) * k_head_units * UNIT
        own_v = v + kv_head.to(gl.int64) * v_head_units * UNIT
        if PAGE:
            span = (paging[0] + seq.to(gl.int64) * paging[1], paging[2], low, end, left)
        else:
            span = (paging[0], paging[2], low, end, left)
            own_k += k_start.to(gl.int64) * K_SLOT_STRIDE
            own_v += k_start.to(gl.int64) * V_SLOT_STRIDE

        _send_block(keys, blocks_sent, own_k, span, start, K_PAGE_STRIDE, K_SLOT_STRIDE, PAGE, K_DIM)
        for worker in range(WORKERS):
            own_row = first_row + worker * ROWS
            stage = await_emptied(queries, rows_sent)
            note = (blocks, start, seq, kv_head, q_start, q_len, k_len, own_row)
            write_note(notes.index(stage), note)
            rows = (own_row, q_len, q_start, kv_head, q_token_units, q_head_units)
            _copy_rows(queries[0].index(stage), q, rows, 0, UNIT, GROUP, K_DIM)
            if len(queries[1].shape):
                MAIN: gl.constexpr = queries[0].shape[2]
                _copy_rows(queries[1].index(stage), q, rows, MAIN, UNIT, GROUP, K_DIM)
            mark_filled(queries, stage)
            rows_sent += 1
        for _block in range(1, blocks):
            _send_block(
                keys, blocks_sent + 1, own_k, span, start + BLOCK_N,
                K_PAGE_STRIDE, K_SLOT_STRIDE, PAGE, K_DIM,
            )  # fmt: skip
            _send_block(
                values, blocks_sent, own_v, span, start, V_PAGE_STRIDE, V_SLOT_STRIDE, PAGE, V_DIM
            )
            blocks_sent += 1
            start += BLOCK_N
        # The last values must wait for room anyway, which hides the time that a claim takes.
        claimed = gl.num_programs(0) + gl.atomic_add(counters, 1, sem="relaxed")
        _send_block(values, blocks_sent, own_v, span, start, V_PAGE_STRIDE, V_SLOT_STRIDE, PAGE, V_DIM)
        blocks_sent += 1
        seq, tile, found = _locate(batch, claimed // kv_heads, GROUP, BLOCK_M, BLOCK_SEQS, TAKES)

    for worker in range(WORKERS):
        stage = await_emptied(queries, rows_sent + worker)
        write_note(notes.index(stage), (0,))  # no blocks: the end
        mark_filled(queries, stage)
    if gl.atomic_add(counters + 1, 1, sem="acq_rel") == gl.num_programs(0) - 1:
        gl.store(counters, 0)
        gl.store(counters + 1, 0)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _locate(
    batch, item,
    GROUP: gl.constexpr, BLOCK_M: gl.constexpr, BLOCK_SEQS: gl.constexpr, TAKES: gl.constexpr,
):  # fmt: skip
    lanes = gl.arange(0, BLOCK_SEQS, replicated(BLOCK_SEQS // 32))
    seq, tile, splits, _ = locate(batch, item, lanes, 0, 0, 0, GROUP, BLOCK_M, TAKES, False)
    return seq, tile, splits != 0


@gluon.jit
def _indices(buffer, START: gl.constexpr):
    layout: gl.constexpr = copy_layout(buffer.shape[-1])
    lanes = gl.arange(0, buffer.shape[-2], gl.SliceLayout(1, layout))
    return lanes, START + gl.arange(0, buffer.shape[-1], gl.SliceLayout(0, layout))


@gluon.jit
def _copy_rows(
    buffer, q, rows, START: gl.constexpr, UNIT: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr
):
    first_row, q_len, q_start, kv_head, token_units, head_units = rows
    lanes, columns = _indices(buffer, START)
    packed = first_row + lanes
    offsets = row_offsets(packed, q_start, kv_head, token_units, head_units, GROUP) * UNIT
    valid = packed < q_len * GROUP
    pointers, mask = cells(q, offsets, valid, columns, 1, START + buffer.shape[1], DIM)
    async_copy.async_copy_global_to_shared(buffer, pointers, mask)


@gluon.jit
def _send_block(
    ring, count, cache, span, first,
    PAGE_STRIDE: gl.constexpr, SLOT_STRIDE: gl.constexpr, PAGE: gl.constexpr, DIM: gl.constexpr,
):  # fmt: skip
    """Pages are looked up before the wait for room, and are there when it ends."""
    MAIN: gl.constexpr = ring[0].shape[2]
    main = _block_cells(ring[0], cache, span, first, 0, PAGE_STRIDE, SLOT_STRIDE, PAGE, DIM)
    if len(ring[1].shape):
        rest = _block_cells(ring[1], cache, span, first, MAIN, PAGE_STRIDE, SLOT_STRIDE, PAGE, DIM)
    stage = await_emptied(ring, count)
    async_copy.async_copy_global_to_shared(ring[0].index(stage), main[0], main[1])
    if len(ring[1].shape):
        async_copy.async_copy_global_to_shared(ring[1].index(stage), rest[0], rest[1])
    mark_filled(ring, stage)


@gluon.jit
def _block_cells(
    buffers, cache, span, first, START: gl.constexpr,
    PAGE_STRIDE: gl.constexpr, SLOT_STRIDE: gl.constexpr, PAGE: gl.constexpr, DIM: gl.constexpr,
):  # fmt: skip
    table, table_stride, low, end, left = span
    lanes, columns = _indices(buffers, START)
    pages = find_pages(table, table_stride, first, lanes, end, PAGE) if PAGE else 0
    offsets = key_offsets(pages, first, lanes, PAGE_STRIDE, SLOT_STRIDE, PAGE)
    read = inside(lanes, low - first, end - first, left)
    return cells(cache, offsets, read, columns, 1, START + buffers.shape[2], DIM)
