"""The producer warpgroup: it claims work, and copies queries, keys and values to shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from tuner.kernels.attention.kernel.hopper.queue import (
    ROWS,
    WorkDescriptor,
    producer_acquire,
    producer_commit,
    replicated,
    write_descriptor,
)
from tuner.kernels.attention.kernel.hopper.scheduler import (
    first_item,
    next_item,
    reset_counters,
    stream_k_program,
)
from tuner.kernels.attention.kernel.memory import (
    in_bounds,
    key_offsets,
    row_offsets,
    slice_pointers,
)
from tuner.kernels.attention.kernel.schedule import key_range, lengths
from tuner.kernels.runtime.device import await_previous_kernel
from tuner.kernels.runtime.hopper import cp_async

# Eight threads copy a row, 16 bytes each, and each of them loads its page for one of 8 blocks.
_PREFETCH_BLOCKS = gl.constexpr(8)
_COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_PAGE_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def produce(shared, sources, work, paging, left, right, C: gl.constexpr):
    """Keys run one block ahead of values, in the order that consumers need them.

    Page numbers are prefetched many blocks ahead: loading one takes as long as a copy, and would
    stall the copies behind it.
    """
    await_previous_kernel(True)
    q_ring, k_ring, v_ring, descriptors, _ = shared
    k, k_head_units, v, v_head_units = sources[1], sources[2], sources[3], sources[4]
    q_count, kv_count = 0, 0
    if C.PAGE and C.STREAM_K:
        _prefetch_table(paging, work)
    cursor, item = first_item(work, C)
    tile, span = _resolve(item, work[0], left, right, C)
    current_pages = _load_pages(paging, tile, span, 0, C)
    while tile.blocks > 0:
        blocks, first, kv_head = tile.blocks, tile.first_key, tile.kv_head
        k_start = span[2].to(gl.int64)
        k_base = k + kv_head.to(gl.int64) * k_head_units * C.STRIDE_UNIT
        v_base = v + kv_head.to(gl.int64) * v_head_units * C.STRIDE_UNIT
        if not C.PAGE:
            k_base += k_start * C.K_SLOT_STRIDE
            v_base += k_start * C.V_SLOT_STRIDE
        next_pages = _load_pages(paging, tile, span, _PREFETCH_BLOCKS, C)
        # Queries go first, while page numbers load, if their buffer is free already. Only MLA's are
        # large enough to be worth a second copy of that code.
        if C.Q_IN_REGISTERS or (C.V_IN_K and q_count == 0):
            _copy_queries(shared, q_count, sources[0], tile, C)
        pages = _pages_of(current_pages, 0)
        _copy_block(k_ring, kv_count, k_base, span, left, pages, first, True, C)
        if not C.Q_IN_REGISTERS and (not C.V_IN_K or q_count > 0):
            _copy_queries(shared, q_count, sources[0], tile, C)
        q_count += C.BLOCK_M // ROWS
        for block in range(1, blocks):
            if block % _PREFETCH_BLOCKS == 0:
                current_pages = next_pages
                next_pages = _load_pages(paging, tile, span, block + _PREFETCH_BLOCKS, C)
            k_pages = _pages_of(current_pages, block % _PREFETCH_BLOCKS)
            _copy_block(
                k_ring, kv_count + 1, k_base, span, left, k_pages, first + C.BLOCK_N, True, C
            )
            if not C.V_IN_K:
                _copy_block(v_ring, kv_count, v_base, span, left, pages, first, False, C)
            kv_count, first, pages = kv_count + 1, first + C.BLOCK_N, k_pages
        # The last values must wait for a free stage anyway, which hides the scheduler's latency.
        cursor, item = next_item(work, cursor, C)
        tile, next_span = _resolve(item, work[0], left, right, C)
        current_pages = _load_pages(paging, tile, next_span, 0, C)
        if not C.V_IN_K:
            _copy_block(v_ring, kv_count, v_base, span, left, pages, first, False, C)
        kv_count, span = kv_count + 1, next_span

    for group in range(C.BLOCK_M // ROWS):
        stage = producer_acquire(q_ring, q_count + group)
        write_descriptor(descriptors.index(stage), (0,))  # no blocks: exit
        producer_commit(q_ring, stage)
    reset_counters(work, cursor, C)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _prefetch_table(paging, work):
    """Together the programs bring the start of each row into L2, while they still read lengths."""
    table, seq_stride, page_stride, width = paging
    threads = gl.arange(0, 128, replicated(1))
    kv_head, number, programs = stream_k_program(work)
    seq, seqs = number + threads % 8 * programs, work[0][3]
    entry = (kv_head + threads // 8 * work[2]) * 32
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
def _resolve(item, batch, left, right, C: gl.constexpr):
    """Consumer 0's descriptor, and (first key, end, k_start). No keys make one masked block."""
    found, seq, first_block = item.found, item.seq, item.first_block
    q_start, q_len, k_start, k_len = lengths(batch, gl.where(found, seq, batch[3]))
    first_row = ((q_len * C.GROUP - 1) // C.BLOCK_M - item.tile) * C.BLOCK_M
    row_count = gl.minimum(q_len * C.GROUP - first_row, C.BLOCK_M)
    low, end, _low, _high = key_range(first_row, row_count, q_len, k_len, left, right, C.GROUP)
    start = low // C.KEY_ALIGNMENT * C.KEY_ALIGNMENT
    blocks = gl.minimum(gl.cdiv(end - start, C.BLOCK_N), item.end_block) - first_block
    tile = WorkDescriptor(
        gl.where(found, gl.maximum(blocks, 1), 0), start + first_block * C.BLOCK_N, seq,
        item.kv_head, q_start, q_len, k_len, item.split, item.splits, item.first_program, first_row,
    )  # fmt: skip
    return tile, (gl.to_tensor(low), gl.where(found, end, 0), gl.to_tensor(k_start))


@gluon.jit
def _load_pages(paging, tile, span, block, C: gl.constexpr):
    """[keys, blocks]: the pages of the item's blocks from `block` on."""
    offs_n = gl.arange(0, C.BLOCK_N, gl.SliceLayout(1, _PAGE_LAYOUT))[:, None]
    blocks = block + gl.arange(0, _PREFETCH_BLOCKS, gl.SliceLayout(0, _PAGE_LAYOUT))[None, :]
    firsts = tile.first_key + blocks * C.BLOCK_N
    if C.PAGE:
        table, seq_stride, page_stride, _width = paging
        if C.BLOCK_N % C.PAGE == 0:
            entries = (firsts.to(gl.uint32) // C.PAGE).to(gl.int32) + offs_n // C.PAGE
        else:
            entries = ((firsts + offs_n).to(gl.uint32) // C.PAGE).to(gl.int32)
        table_row = table + tile.seq.to(gl.int64) * seq_stride
        return gl.load(table_row + entries * page_stride, offs_n < span[1] - firsts, 0).to(gl.int32)
    else:
        return gl.zeros([C.BLOCK_N, _PREFETCH_BLOCKS], gl.int32, _PAGE_LAYOUT)


@gluon.jit
def _pages_of(prefetched, block):
    column = gl.full([prefetched.shape[0], 1], block, gl.int32, _PAGE_LAYOUT)
    pages = gl.sum(gl.gather(prefetched, column, 1), 1)
    return gl.convert_layout(pages, gl.SliceLayout(1, _COPY_LAYOUT), assert_trivial=True)


@gluon.jit
def _copy_queries(shared, count, queries, tile, C: gl.constexpr):
    """`queries` has q and q_v, each with its strides. q_v is the main slice, if there is one."""
    q_ring, descriptors = shared[0], shared[3]
    q, q_v = queries[0][0], queries[1][0]
    kv_head, q_start, q_len = tile.kv_head, tile.q_start, tile.q_len
    for group in range(C.BLOCK_M // ROWS):
        first_row = tile.first_row + group * ROWS
        stage = producer_acquire(q_ring, count + group)
        desc = WorkDescriptor(
            tile.blocks, tile.first_key, tile.seq, kv_head, q_start, q_len, tile.k_len,
            tile.split, tile.splits, tile.first_program, first_row,
        )  # fmt: skip
        write_descriptor(descriptors.index(stage), desc)
        rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, _COPY_LAYOUT))
        offsets, valid = _query_offsets(queries[0], rows, tile, C), rows < q_len * C.GROUP
        if q_v is None:
            _fill(q_ring, stage, q, offsets, valid, C.K_DIM)
        else:
            PARTS: gl.constexpr = len(q_ring[0]) - 1
            _fill_slice(q_ring[0][PARTS].index(stage), q, offsets, valid, 0, C.K_DIM - C.K_MAIN)
            offsets = _query_offsets(queries[1], rows, tile, C)
            for i in gl.static_range(PARTS):
                buffer = q_ring[0][i].index(stage)
                _fill_slice(buffer, q_v, offsets, valid, i * C.K_MAIN // PARTS, C.K_MAIN)
            producer_commit(q_ring, stage)


@gluon.jit
def _query_offsets(part, rows, tile, C: gl.constexpr):
    return row_offsets(rows, tile.q_start, tile.kv_head, part[1], part[2], C.GROUP) * C.STRIDE_UNIT


@gluon.jit
def _copy_block(ring, count, cache, span, left, pages, first, IS_K: gl.constexpr, C: gl.constexpr):
    PAGE_STRIDE: gl.constexpr = C.K_PAGE_STRIDE if IS_K else C.V_PAGE_STRIDE
    SLOT_STRIDE: gl.constexpr = C.K_SLOT_STRIDE if IS_K else C.V_SLOT_STRIDE
    offs_n = gl.arange(0, C.BLOCK_N, gl.SliceLayout(1, _COPY_LAYOUT))
    if C.PAGE:  # with the page added last, an address takes one instruction
        slots = cache + key_offsets(pages, first, offs_n, 0, SLOT_STRIDE, C.PAGE)[:, None]
        offsets = pages.to(gl.int64) * PAGE_STRIDE
    else:
        slots, offsets = cache, key_offsets(pages, first, offs_n, 0, SLOT_STRIDE, 0)
    mask_n = in_bounds(offs_n, span[0] - first, span[1] - first, left)
    _fill(ring, producer_acquire(ring, count), slots, offsets, mask_n, C.K_DIM if IS_K else C.V_DIM)


@gluon.jit
def _fill(ring, stage, base, offsets, valid, DIM: gl.constexpr):
    """Rows that are not valid become zeros."""
    for i in gl.static_range(len(ring[0])):
        _fill_slice(ring[0][i].index(stage), base, offsets, valid, i * ring[0][0].shape[2], DIM)
    producer_commit(ring, stage)


@gluon.jit
def _fill_slice(buffer, base, offsets, valid, START: gl.constexpr, DIM: gl.constexpr):
    columns = START + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, _COPY_LAYOUT))
    pointers, mask = slice_pointers(base, offsets, valid, columns, 1, START + buffer.shape[1], DIM)
    cp_async(buffer, pointers, mask)
