"""Attention on Hopper, in Gluon, which lets copies, products and the softmax all overlap.

One program stays on each unit. Four of its warps, the loader, claim tile after tile and copy them
into rings in shared memory. Each further four, a worker, take 64 rows of every tile.
Each of them waits for the previous kernel by itself, so that they are set up before it ends.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tuner.kernels.attention.device.hopper_loader import load_tiles
from tuner.kernels.attention.device.hopper_rings import NOTE_SIZE, ROWS, form_of, make_ring
from tuner.kernels.attention.device.hopper_worker import work_on_tiles
from tuner.kernels.attention.device.portable import VARYING


@gluon.jit(do_not_specialize=[*VARYING, "table_width"])
def attend_specialized(
    q, k, v, out, lse, cu_q, cu_k, used_k, table, sinks, slopes, q_descale, k_descale, v_descale,
    partials, partial_logs, counters, seqs, kv_heads, reach, left, right, scale, softcap,
    q_token_units, q_head_units, out_token_units, out_head_units, k_head_units, v_head_units,
    lse_stride, table_width, table_seq_stride, table_page_stride,
    slopes_seq_stride, slopes_head_stride,
    q_descale_seq_stride, q_descale_head_stride, k_descale_seq_stride, k_descale_head_stride,
    v_descale_seq_stride, v_descale_head_stride,
    K_PAGE_STRIDE: gl.constexpr, K_SLOT_STRIDE: gl.constexpr,
    V_PAGE_STRIDE: gl.constexpr, V_SLOT_STRIDE: gl.constexpr, UNIT: gl.constexpr,
    GROUP: gl.constexpr, PAGE: gl.constexpr, KEY_ALIGNMENT: gl.constexpr,
    K_DIM: gl.constexpr, K_MAIN: gl.constexpr, K_REST: gl.constexpr,
    V_DIM: gl.constexpr, V_MAIN: gl.constexpr, V_REST: gl.constexpr, PLAIN_SCORES: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_SEQS: gl.constexpr, TAKES: gl.constexpr,
    STAGES: gl.constexpr, Q_STAGES: gl.constexpr, HOLD_Q: gl.constexpr, MIXED: gl.constexpr,
    V_SPAN: gl.constexpr, MERGE_ROWS: gl.constexpr, MERGE_SPLITS: gl.constexpr,
    REGISTERS: gl.constexpr,
):  # fmt: skip
    """The arguments mean what those of `portable.attend` do. A worker's thread has REGISTERS."""
    WORKERS: gl.constexpr = BLOCK_M // ROWS
    FORM: gl.constexpr = form_of(
        K_PAGE_STRIDE, K_SLOT_STRIDE, V_PAGE_STRIDE, V_SLOT_STRIDE, UNIT, GROUP, PAGE,
        KEY_ALIGNMENT, K_DIM, V_DIM, V_SPAN, PLAIN_SCORES, WORKERS, BLOCK_M, BLOCK_N, BLOCK_SEQS,
        TAKES, MIXED, partials is not None, MERGE_ROWS, MERGE_SPLITS, HOLD_Q,
    )  # fmt: skip
    dtype: gl.constexpr = q.dtype.element_ty
    queries = make_ring(dtype, Q_STAGES * WORKERS, ROWS, K_MAIN, K_REST, 1)
    keys = make_ring(dtype, STAGES, BLOCK_N, K_MAIN, K_REST, WORKERS)
    values = make_ring(dtype, STAGES, BLOCK_N, V_MAIN, V_REST, WORKERS)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    notes = gl.allocate_shared_memory(gl.int32, [Q_STAGES * WORKERS, NOTE_SIZE], plain)
    turns = gl.allocate_shared_memory(gl.int64, [WORKERS, 1], mbarrier.MBarrierLayout())
    # Only two workers take turns. Triton reuses the memory of a barrier that nobody waits on,
    # which is undefined once it has been set up.
    if WORKERS == 2:
        for worker in gl.static_range(WORKERS):
            mbarrier.init(turns.index(worker), count=1)

    shared = (queries, keys, values, notes, turns)
    sources = (q, q_token_units, q_head_units, k, k_head_units, v, v_head_units)
    work = ((cu_q, cu_k, used_k, seqs), counters, kv_heads, reach)
    paging = (table, table_seq_stride, table_page_stride, table_width)
    out_strides = out_token_units.to(gl.int64) * UNIT, out_head_units.to(gl.int64) * UNIT
    outputs = (out, out_strides[0], out_strides[1], 1, lse, lse_stride)
    results = (outputs, sinks, (partials, partial_logs, counters))
    scoring = (scale, softcap, slopes, slopes_seq_stride, slopes_head_stride, left, right)
    descales = (
        (q_descale, q_descale_seq_stride, q_descale_head_stride),
        (k_descale, k_descale_seq_stride, k_descale_head_stride),
        (v_descale, v_descale_seq_stride, v_descale_head_stride),
    )
    # Constants stay constants only while they are written out in the call.
    if WORKERS == 1:
        gl.warp_specialize([
            (load_tiles, (shared, sources, work, paging, left, right, FORM)),
            (work_on_tiles, (shared, results, scoring, descales, gl.constexpr(0), FORM)),
        ], [4], [REGISTERS])  # fmt: skip
    elif WORKERS == 2:
        gl.warp_specialize([
            (load_tiles, (shared, sources, work, paging, left, right, FORM)),
            (work_on_tiles, (shared, results, scoring, descales, gl.constexpr(0), FORM)),
            (work_on_tiles, (shared, results, scoring, descales, gl.constexpr(1), FORM)),
        ], [4, 4], [REGISTERS, REGISTERS])  # fmt: skip
    else:
        gl.warp_specialize([
            (load_tiles, (shared, sources, work, paging, left, right, FORM)),
            (work_on_tiles, (shared, results, scoring, descales, gl.constexpr(0), FORM)),
            (work_on_tiles, (shared, results, scoring, descales, gl.constexpr(1), FORM)),
            (work_on_tiles, (shared, results, scoring, descales, gl.constexpr(2), FORM)),
        ], [4, 4, 4], [REGISTERS, REGISTERS, REGISTERS])  # fmt: skip
