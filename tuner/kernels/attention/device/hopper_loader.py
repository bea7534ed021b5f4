"""The warps that claim tiles and copy their queries, keys and values into shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from tuner.kernels.attention.device.hopper_claims import (
    close_queues,
    first_claim,
    next_claim,
    split_of,
)
from tuner.kernels.attention.device.hopper_rings import (
    ROWS,
    await_emptied,
    mark_filled,
    replicated,
    write_note,
)
from tuner.kernels.attention.device.memory import cells, inside, key_offsets, row_offsets
from tuner.kernels.attention.device.schedule import key_range, lengths
from tuner.kernels.runtime.device import await_previous_kernel

# Renamed after Triton 3.6.
_copy = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)

# Eight threads copy a row, 16 bytes each, and each of them looks up its page in one of 8 blocks.
_AHEAD = gl.constexpr(8)
_CELLS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_PAGES = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def load_tiles(shared, sources, work, paging, left, right, F: gl.constexpr):
    """Keys run one block ahead of values, as the workers need them.

    Pages are looked up many blocks ahead: a lookup is as slow as a copy, and would stop the stream.
    """
    await_previous_kernel(True)
    queries, keys, values, notes, _ = shared
    k, k_head_units, v, v_head_units = sources[3], sources[4], sources[5], sources[6]
    rows_sent, blocks_sent = 0, 0
    if F.page and F.shares:
        _warm_table(paging, work[0][3])
    cursor, claim = first_claim(work, F)
    note, span = _describe(claim, work[0], left, right, F)
    near = _look_up(paging, note, span, 0, F)
    while note[0] > 0:
        blocks, first, kv_head, k_start = note[0], note[1], note[3], span[2].to(gl.int64)
        own_k = k + kv_head.to(gl.int64) * k_head_units * F.unit
        own_v = v + kv_head.to(gl.int64) * v_head_units * F.unit
        if not F.page:
            own_k += k_start * F.k_slot_stride
            own_v += k_start * F.v_slot_stride
        far = _look_up(paging, note, span, _AHEAD, F)
        if F.hold_q:  # so their buffer has long been free
            _send_queries(shared, rows_sent, sources, note, F)
        pages = _pages_of(near, 0)
        _send_block(keys, blocks_sent, own_k, span, left, pages, first, True, F)
        if not F.hold_q:
            _send_queries(shared, rows_sent, sources, note, F)
        rows_sent += F.workers
        for block in range(1, blocks):
            if block % _AHEAD == 0:
                near = far
                far = _look_up(paging, note, span, block + _AHEAD, F)
            later = _pages_of(near, block % _AHEAD)
            _send_block(keys, blocks_sent + 1, own_k, span, left, later, first + F.block_n, True, F)
            _send_block(values, blocks_sent, own_v, span, left, pages, first, False, F)
            blocks_sent, first, pages = blocks_sent + 1, first + F.block_n, later
        # The last values must wait for room anyway, which hides the time that a claim takes.
        cursor, claim = next_claim(work, cursor, F)
        note, next_span = _describe(claim, work[0], left, right, F)
        near = _look_up(paging, note, next_span, 0, F)
        _send_block(values, blocks_sent, own_v, span, left, pages, first, False, F)
        blocks_sent, span = blocks_sent + 1, next_span

    for worker in range(F.workers):
        stage = await_emptied(queries, rows_sent + worker)
        write_note(notes.index(stage), (0,))  # no blocks: the end
        mark_filled(queries, stage)
    close_queues(work, F)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _warm_table(paging, seqs):
    """Together the programs bring the start of each row into L2, while they still read lengths."""
    table, seq_stride, page_stride, width = paging
    lanes = gl.arange(0, 128, replicated(1))
    seq = gl.program_id(1) + lanes % 8 * gl.num_programs(1)
    entry = (gl.program_id(0) + lanes // 8 * gl.num_programs(0)) * 32
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [
            (table + seq.to(gl.int64) * seq_stride + entry * page_stride).to(gl.int64),
            ((seq < seqs) & (entry < width)).to(gl.int32),
        ],
        gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def _describe(claim, batch, left, right, F: gl.constexpr):
    """A note but for its split, and the keys to read. A piece without keys gets a masked block."""
    found, seq, tile, kv_head, first_block, end_block = claim[:6]
    q_start, q_len, k_start, k_len = lengths(batch, gl.where(found, seq, batch[3]))
    first_row = ((q_len * F.group - 1) // F.block_m - tile) * F.block_m
    row_count = gl.minimum(q_len * F.group - first_row, F.block_m)
    low, end, _low, _high = key_range(first_row, row_count, q_len, k_len, left, right, F.group)
    start = low // F.key_alignment * F.key_alignment
    blocks = gl.minimum(gl.cdiv(end - start, F.block_n), end_block) - first_block
    note = (
        gl.where(found, gl.maximum(blocks, 1), 0), start + first_block * F.block_n, seq, kv_head,
        q_start, q_len, k_len, claim[6], claim[7], claim[8], first_row,
    )  # fmt: skip
    return note, (gl.to_tensor(low), gl.where(found, end, 0), gl.to_tensor(k_start))


@gluon.jit
def _look_up(paging, note, span, block, F: gl.constexpr):
    """[keys, blocks]: the pages of the piece's blocks from `block` on."""
    lanes = gl.arange(0, F.block_n, gl.SliceLayout(1, _PAGES))[:, None]
    blocks = block + gl.arange(0, _AHEAD, gl.SliceLayout(0, _PAGES))[None, :]
    firsts = note[1] + blocks * F.block_n
    if F.page:
        table, seq_stride, page_stride, _width = paging
        if F.block_n % F.page == 0:
            entries = (firsts.to(gl.uint32) // F.page).to(gl.int32) + lanes // F.page
        else:
            entries = ((firsts + lanes).to(gl.uint32) // F.page).to(gl.int32)
        own = table + note[2].to(gl.int64) * seq_stride
        return gl.load(own + entries * page_stride, lanes < span[1] - firsts, 0).to(gl.int32)
    else:
        return gl.zeros([F.block_n, _AHEAD], gl.int32, _PAGES)


@gluon.jit
def _pages_of(looked_up, block):
    column = gl.full([looked_up.shape[0], 1], block, gl.int32, _PAGES)
    pages = gl.sum(gl.gather(looked_up, column, 1), 1)
    return gl.convert_layout(pages, gl.SliceLayout(1, _CELLS), assert_trivial=True)


@gluon.jit
def _send_queries(shared, count, sources, note, F: gl.constexpr):
    queries, notes = shared[0], shared[3]
    q, token_units, head_units = sources[0], sources[1], sources[2]
    kv_head, q_start, q_len = note[3], note[4], note[5]
    split = split_of(note[7], note[8], note[9], F)
    for worker in range(F.workers):
        first_row = note[10] + worker * ROWS
        stage = await_emptied(queries, count + worker)
        write_note(notes.index(stage), note[:7] + split + (first_row,))
        rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, _CELLS))
        offsets = row_offsets(rows, q_start, kv_head, token_units, head_units, F.group) * F.unit
        _fill(queries, stage, q, offsets, rows < q_len * F.group, F.k_dim)


@gluon.jit
def _send_block(ring, count, cache, span, left, pages, first, KEYS: gl.constexpr, F: gl.constexpr):
    PAGE_STRIDE: gl.constexpr = F.k_page_stride if KEYS else F.v_page_stride
    SLOT_STRIDE: gl.constexpr = F.k_slot_stride if KEYS else F.v_slot_stride
    lanes = gl.arange(0, F.block_n, gl.SliceLayout(1, _CELLS))
    if F.page:  # with the page added last, an address takes one instruction
        slots = cache + key_offsets(pages, first, lanes, 0, SLOT_STRIDE, F.page)[:, None]
        offsets = pages.to(gl.int64) * PAGE_STRIDE
    else:
        slots, offsets = cache, key_offsets(pages, first, lanes, 0, SLOT_STRIDE, 0)
    read = inside(lanes, span[0] - first, span[1] - first, left)
    _fill(ring, await_emptied(ring, count), slots, offsets, read, F.k_dim if KEYS else F.v_dim)


@gluon.jit
def _fill(ring, stage, base, offsets, valid, DIM: gl.constexpr):
    """Rows that are not valid become zeros."""
    for i in gl.static_range(len(ring[0])):
        _fill_slice(ring[0][i].index(stage), base, offsets, valid, i * ring[0][0].shape[2], DIM)
    mark_filled(ring, stage)


@gluon.jit
def _fill_slice(buffer, base, offsets, valid, START: gl.constexpr, DIM: gl.constexpr):
    columns = START + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, _CELLS))
    pointers, mask = cells(base, offsets, valid, columns, 1, START + buffer.shape[1], DIM)
    _copy(buffer, pointers, mask)
