"""The warps that claim tiles and copy their queries, keys and values into shared memory."""

# Tuples grow while the kernel compiles.
# mypy: disable-error-code=assignment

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

# Renamed after Triton 3.6.
_copy = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)


@gluon.jit
def load_tiles(shared, sources, batch, paging, counters, kv_heads, left, right, F: gl.constexpr):
    """Keys run one block ahead of values, as the workers need them.

    Pages are looked up one copy before they are needed. counters[0] and counters[1] count the
    tiles claimed from each queue, and counters[2] the programs that have found no more.
    """
    queries, keys, values, notes, _ = shared
    q, q_token_units, q_head_units, k, k_head_units, v, v_head_units = sources
    BLOCK_M: gl.constexpr = F.workers * ROWS
    rows_sent, blocks_sent, short = 0, 0, gl.program_id(0) % 2
    if F.mixed:
        seq, tile, kv_head, found = _claim(batch, counters, kv_heads, short, F)
    else:
        seq, tile, kv_head, found = _locate(batch, gl.program_id(0), kv_heads, F.takes, F)
    while found:
        q_start, q_len, k_start, k_len = lengths(batch, seq)
        first_row = ((q_len * F.group - 1) // BLOCK_M - tile) * BLOCK_M
        row_count = gl.minimum(q_len * F.group - first_row, BLOCK_M)
        low, end, _low, _high = key_range(first_row, row_count, q_len, k_len, left, right, F.group)
        start = gl.to_tensor(low // F.key_alignment * F.key_alignment)
        blocks = gl.maximum(gl.cdiv(end - start, F.block_n), 1)
        own_k = k + kv_head.to(gl.int64) * k_head_units * F.unit
        own_v = v + kv_head.to(gl.int64) * v_head_units * F.unit
        if F.page:
            span = (paging[0] + seq.to(gl.int64) * paging[1], paging[2], low, end, left)
        else:
            span = (paging[0], paging[2], low, end, left)
            own_k += k_start.to(gl.int64) * F.k_slot_stride
            own_v += k_start.to(gl.int64) * F.v_slot_stride

        k_pages = _find_pages(keys, span, start, F)
        _send_block(keys, blocks_sent, own_k, span, k_pages, start, True, F)
        k_pages = _find_pages(keys, span, start + F.block_n, F)
        for worker in range(F.workers):
            own_row = first_row + worker * ROWS
            stage = await_emptied(queries, rows_sent)
            note = (blocks, start, seq, kv_head, q_start, q_len, k_len, own_row)
            write_note(notes.index(stage), note)
            rows = (own_row, q_len, q_start, kv_head, q_token_units, q_head_units)
            for i in gl.static_range(len(queries[0])):
                _copy_rows(queries[0][i].index(stage), q, rows, i * queries[0][0].shape[2], F)
            mark_filled(queries, stage)
            rows_sent += 1
        for _block in range(1, blocks):
            v_pages = _find_pages(values, span, start, F)
            _send_block(keys, blocks_sent + 1, own_k, span, k_pages, start + F.block_n, True, F)
            k_pages = _find_pages(keys, span, start + 2 * F.block_n, F)
            _send_block(values, blocks_sent, own_v, span, v_pages, start, False, F)
            blocks_sent += 1
            start += F.block_n
        # The last values must wait for room anyway, which hides the time that a claim takes.
        v_pages = _find_pages(values, span, start, F)
        short = (q_len * F.group > ROWS).to(gl.int32)
        seq, tile, kv_head, found = _claim(batch, counters, kv_heads, short, F)
        _send_block(values, blocks_sent, own_v, span, v_pages, start, False, F)
        blocks_sent += 1

    for worker in range(F.workers):
        stage = await_emptied(queries, rows_sent + worker)
        write_note(notes.index(stage), (0,))  # no blocks: the end
        mark_filled(queries, stage)
    if gl.atomic_add(counters + 2, 1, sem="acq_rel") == gl.num_programs(0) - 1:
        for i in gl.static_range(3):
            gl.store(counters + i, 0)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _claim(batch, counters, kv_heads, short, F: gl.constexpr):
    """The next tile's sequence, rank and KV head, and whether there is one.

    A mixed batch has two queues. Decodes wait for memory and prompts for the matrix unit, so a
    program draws from them in turn, and the two kinds overlap across the card.
    """
    if F.mixed:
        seq, tile, kv_head, found, tries = 0, 0, 0, False, 0
        while (tries < 2) & ~found:
            queue = short ^ tries
            claimed = gl.atomic_add(counters + queue, 1, sem="relaxed")
            takes = gl.where(queue == 0, ROWS, -ROWS)
            seq, tile, kv_head, found = _locate(batch, claimed, kv_heads, takes, F)
            tries += 1
        return seq, tile, kv_head, found
    else:
        claimed = gl.num_programs(0) + gl.atomic_add(counters, 1, sem="relaxed")
        return _locate(batch, claimed, kv_heads, F.takes, F)


@gluon.jit
def _locate(batch, claimed, kv_heads, takes, F: gl.constexpr):
    lanes = gl.arange(0, F.block_seqs, replicated(F.block_seqs // 32))
    BLOCK_M: gl.constexpr = F.workers * ROWS
    item = claimed // kv_heads
    seq, tile, splits, _ = locate(batch, item, lanes, 0, 0, 0, takes, F.group, BLOCK_M, False)
    return seq, tile, claimed % kv_heads, splits != 0


@gluon.jit
def _indices(buffer, START: gl.constexpr):
    layout: gl.constexpr = copy_layout(buffer.shape[-1])
    lanes = gl.arange(0, buffer.shape[-2], gl.SliceLayout(1, layout))
    return lanes, START + gl.arange(0, buffer.shape[-1], gl.SliceLayout(0, layout))


@gluon.jit
def _copy_rows(buffer, q, rows, START: gl.constexpr, F: gl.constexpr):
    first_row, q_len, q_start, kv_head, token_units, head_units = rows
    lanes, columns = _indices(buffer, START)
    packed = first_row + lanes
    offsets = row_offsets(packed, q_start, kv_head, token_units, head_units, F.group) * F.unit
    valid = packed < q_len * F.group
    pointers, mask = cells(q, offsets, valid, columns, 1, START + buffer.shape[1], F.k_dim)
    _copy(buffer, pointers, mask)


@gluon.jit
def _find_pages(ring, span, first, F: gl.constexpr):
    """Once for each slice, in the layout in which that is copied."""
    pages = ()
    for i in gl.static_range(len(ring[0])):
        lanes, _ = _indices(ring[0][i], 0)
        if F.page:
            pages += (find_pages(span[0], span[1], first, lanes, span[3], F.page),)
        else:
            pages += (gl.zeros_like(lanes),)
    return pages


@gluon.jit
def _send_block(ring, count, cache, span, pages, first, OF_KEYS: gl.constexpr, F: gl.constexpr):
    _table, _stride, low, end, left = span
    PAGE_STRIDE: gl.constexpr = F.k_page_stride if OF_KEYS else F.v_page_stride
    SLOT_STRIDE: gl.constexpr = F.k_slot_stride if OF_KEYS else F.v_slot_stride
    DIM: gl.constexpr = F.k_dim if OF_KEYS else F.v_dim
    stage = await_emptied(ring, count)
    for i in gl.static_range(len(ring[0])):
        buffer = ring[0][i].index(stage)
        lanes, columns = _indices(buffer, i * ring[0][0].shape[2])
        offsets = key_offsets(pages[i], first, lanes, PAGE_STRIDE, SLOT_STRIDE, F.page)
        read = inside(lanes, low - first, end - first, left)
        pointers, mask = cells(
            cache, offsets, read, columns, 1, i * ring[0][0].shape[2] + buffer.shape[1], DIM
        )
        _copy(buffer, pointers, mask)
    mark_filled(ring, stage)
