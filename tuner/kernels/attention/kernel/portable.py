"""The kernel that runs on every target and on the interpreter, and its launch."""

# Tuples grow while the kernel compiles.
# mypy: disable-error-code=assignment

import math

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tuner.core.dtypes import nbytes
from tuner.core.fields import Shape, cdiv
from tuner.core.target import Target
from tuner.kernels.attention.config import Tiles, is_hopper_mla, is_latent
from tuner.kernels.attention.kernel.epilogue import finish_rows, merge_splits, store_rows
from tuner.kernels.attention.kernel.mainloop import attend
from tuner.kernels.attention.kernel.memory import (
    descale,
    load_pages,
    load_slice,
    row_offsets,
    store_slice,
)
from tuner.kernels.attention.kernel.merge import RECORD_SIZE, merge_launch, write_record
from tuner.kernels.attention.kernel.parameters import (
    UNSPECIALIZED,
    Constants,
    common_arguments,
    constants,
    max_tiles,
)
from tuner.kernels.attention.kernel.schedule import key_range, lengths, locate
from tuner.kernels.attention.kernel.softmax import LOG2_E, normalizer
from tuner.kernels.runtime.device import arrives_last, await_previous_kernel
from tuner.kernels.runtime.options import is_rdna
from tuner.kernels.runtime.plan import COUNTERS, Call, Launch, Operand, Plan, Pointer, Unfit

_MAX_CACHE_BYTES = 2**39  # more than any card holds, so that one binary serves every size


@triton.jit(do_not_specialize=UNSPECIALIZED)
def attention_kernel(
    q, k, v, out, lse, cu_q, cu_k, used_k, table, sinks, slopes, q_descale, k_descale, v_descale,
    partials, partial_lse, counters, records,
    seqs, kv_heads, programs, max_splits, slots, window, left, right, scale, softcap,
    q_token_units, q_head_units, q_dim_stride, out_token_units, out_head_units, out_dim_stride,
    k_head_units, k_dim_stride, v_head_units, v_dim_stride,
    lse_stride, table_seq_stride, table_page_stride, slopes_seq_stride, slopes_head_stride,
    q_descale_seq_stride, q_descale_head_stride, k_descale_seq_stride, k_descale_head_stride,
    v_descale_seq_stride, v_descale_head_stride, head_dim,
    q_v, q_v_token_units, q_v_head_units, q_v_dim_stride,
    C: tl.constexpr,
):  # fmt: skip
    """One program for each work item and KV head. Heads are adjacent, because they share pages."""
    if C.DEPENDENT and C.ROW_FILTER < 0:
        _overlap_prompts()
    else:
        await_previous_kernel(C.DEPENDENT)
    dtype: tl.constexpr = out.dtype.element_ty
    SPLIT_KV: tl.constexpr = partials is not None
    item, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    batch = (cu_q, cu_k, used_k, seqs)
    seq, rank, splits, slot = locate(
        batch, item, tl.arange(0, C.BLOCK_SEQS), programs, max_splits, window, C.ROW_FILTER,
        SPLIT_KV, C,
    )  # fmt: skip
    if C.MERGE_LAUNCH:
        write_record(records, (splits,))
    if splits == 0:
        return
    q_start, q_len, k_start, k_len = lengths(batch, seq)
    # Under a causal mask the last tile reads most keys, so it goes first.
    tile, split = (rank // splits, rank % splits) if SPLIT_KV else (rank, 0)
    first_row = ((q_len * C.GROUP - 1) // C.BLOCK_M - tile) * C.BLOCK_M
    row_count = tl.minimum(q_len * C.GROUP - first_row, C.BLOCK_M)
    low, end, common_low, common_high = key_range(
        first_row, row_count, q_len, k_len, left, right, C.GROUP
    )
    start = low // C.KEY_ALIGNMENT * C.KEY_ALIGNMENT
    if SPLIT_KV:
        blocks = tl.cdiv(end - start, C.BLOCK_N)
        end = tl.minimum(start + blocks * (split + 1) // splits * C.BLOCK_N, end)
        start += blocks * split // splits * C.BLOCK_N

    k += kv_head.to(tl.int64) * k_head_units * C.STRIDE_UNIT
    v += kv_head.to(tl.int64) * v_head_units * C.STRIDE_UNIT
    if C.PAGE:
        table += seq.to(tl.int64) * table_seq_stride
    else:
        k += k_start.to(tl.int64) * C.K_SLOT_STRIDE
        v += k_start.to(tl.int64) * C.V_SLOT_STRIDE
    pages = None
    if C.PAGE and not C.RELOAD_PAGES:
        pages = load_pages(table, table_page_stride, start, tl.arange(0, C.BLOCK_N), end, C)

    rows, valid = first_row + tl.arange(0, C.BLOCK_M), tl.arange(0, C.BLOCK_M) < row_count
    positions = k_len - q_len + rows // C.GROUP
    q_offsets = row_offsets(rows, q_start, kv_head, q_token_units, q_head_units, C.GROUP)
    q_offsets *= C.STRIDE_UNIT
    queries = (q, q_offsets, valid, q_dim_stride)
    q_slices = ()
    if q_v is not None:  # it is the main slice, and q the rest
        q_offsets = row_offsets(rows, q_start, kv_head, q_v_token_units, q_v_head_units, C.GROUP)
        queries = ((q_v, q_offsets * C.STRIDE_UNIT, valid, q_v_dim_stride), queries)
        if not C.BLOCK_D:
            q_slices += (load_slice(*queries[0], dtype, 0, C.K_MAIN, C.K_MAIN),)
            q_slices += (load_slice(*queries[1], dtype, 0, C.K_REST, C.K_DIM - C.K_MAIN),)
    elif not C.BLOCK_D:
        q_slices += (load_slice(*queries, dtype, 0, C.K_MAIN, C.K_DIM),)
        if C.K_REST:
            q_slices += (load_slice(*queries, dtype, C.K_MAIN, C.K_REST, C.K_DIM),)
    scale *= LOG2_E * descale(q_descale, seq, kv_head, q_descale_seq_stride, q_descale_head_stride)
    scale *= descale(k_descale, seq, kv_head, k_descale_seq_stride, k_descale_head_stride)
    v_scale = descale(v_descale, seq, kv_head, v_descale_seq_stride, v_descale_head_stride)
    if slopes is not None:
        slope_offsets = seq * slopes_seq_stride
        slope_offsets += (kv_head * C.GROUP + rows % C.GROUP) * slopes_head_stride
        slopes = tl.load(slopes + slope_offsets).to(tl.float32) * LOG2_E

    acc, row_max, row_sum = attend(
        q_slices, queries, (k, v, k_dim_stride, v_dim_stride, table, table_page_stride),
        (scale, softcap, slopes, positions, k_len, left, right),
        (start, low, end, common_low, common_high), pages, head_dim, dtype, C,
    )  # fmt: skip

    if C.RECOMPUTE_ROWS:  # an opaque copy, or LLVM reuses what it computed for the queries
        first_row = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [first_row], tl.int32, is_pure=False, pack=1
        )
        rows = first_row + tl.arange(0, C.BLOCK_M)
        valid = rows < first_row + row_count
    token_stride = out_token_units.to(tl.int64) * C.STRIDE_UNIT
    head_stride = out_head_units.to(tl.int64) * C.STRIDE_UNIT
    outputs = (out, token_stride, head_stride, out_dim_stride, lse, lse_stride)
    if SPLIT_KV:
        if splits > 1:
            slot += kv_head * slots
            slot_rows = slot * C.BLOCK_M + tl.arange(0, C.BLOCK_M)
            inverse, row_lse = normalizer(row_max, row_sum, None, None, None)
            tl.store(partial_lse + slot_rows, row_lse, valid)
            for i in tl.static_range(len(acc)):
                part = acc[i] * inverse[:, None]
                store_slice(partials, slot_rows * C.V_SPAN, valid, 1, part, i * C.V_MAIN, C.V_DIM)
            slot -= split
            if C.MERGE_LAUNCH:
                write_record(
                    records + 1, (split, slot, seq, kv_head, q_start, first_row, row_count)
                )
            # A split tile has two slots or more, so half as many counters are enough.
            elif arrives_last(counters + slot // 2, splits):
                merge_splits(
                    outputs, sinks, partials + slot * (C.BLOCK_M * C.V_SPAN),
                    partial_lse + slot * C.BLOCK_M, splits, first_row, row_count, q_start, kv_head,
                    v_scale, tl.arange(0, C.MERGE_ROWS), tl.arange(0, C.V_SPAN), C.BLOCK_M, C,
                )  # fmt: skip
            return
    factor = finish_rows(outputs, sinks, rows, valid, q_start, kv_head, row_max, row_sum, C)
    factor = (factor * v_scale)[:, None]
    for i in tl.static_range(len(acc)):
        store_rows(outputs, rows, valid, q_start, kv_head, acc[i] * factor, i * C.V_MAIN, C)


@triton.jit
def _overlap_prompts():
    """Lets a mixed batch's decodes, which are memory-bound, run beside its prompts' launch.

    The two share nothing that either writes. That launch starts this one only after its own wait,
    so the inputs are complete, and the fence drops stale copies of them from L1. One program does
    wait, so that a kernel which waits for this launch waits for both.
    """
    if tl.program_id(0) == tl.num_programs(0) - 1:  # the grid's bound leaves it no work
        gdc_wait()
    tl.inline_asm_elementwise("fence.acq_rel.gpu; // $0", "=r", [], tl.int32, is_pure=False, pack=1)
    gdc_launch_dependents()


def plan(
    call: Call, shape: Shape, tiles: Tiles, target: Target, row_filter: int, first_counter: int = 0
) -> Plan:
    """With a negative `row_filter` this is the second launch of a mixed batch: its decodes."""
    seqs, kv_heads, decodes = shape["seqs"], shape["kv_heads"], row_filter < 0
    threads = tiles.num_warps * target.chip.wave
    programs = tiles.split * target.units / kv_heads
    slots = 4 * cdiv(math.ceil(programs * 5 / 4) + 1, 4)  # see ROUND_UP in schedule.py
    prefix, split_kv = "decode_" if decodes else "", programs > 1
    c = _constants(call, shape, tiles, target, row_filter)
    v_apart = is_hopper_mla(shape, target) and not c.V_IN_K
    if v_apart and tiles.shared_bytes(shape, target, v_apart) > target.chip.shared_bytes:
        raise Unfit("these stages fit shared memory only if v is a view of k")
    if split_kv and tiles.merge_launch:
        c = c._replace(MERGE_LAUNCH=True)
    elif split_kv:
        registers = 32 if is_rdna(target) else 64
        c = c.with_merge(1 if decodes else shape["q_len"], tiles.block_m, threads, registers)
    arguments = {
        **common_arguments(call, shape),
        **{f"{n}_dim_stride": call.operands[n].strides[-1] for n in ("q", "k", "v", "out")},
        "q_v_dim_stride": call.operands["q_v"].strides[-1] if "q_v" in call.operands else None,
        "partials": Pointer(f"{prefix}partials") if split_kv else None,
        "partial_lse": Pointer(f"{prefix}partial_lse") if split_kv else None,
        "counters": Pointer(COUNTERS, first_counter) if split_kv and not c.MERGE_LAUNCH else None,
        "records": Pointer(f"{prefix}records") if c.MERGE_LAUNCH else None,
        "programs": programs,
        "max_splits": min(call.options["num_splits"] or slots, slots),
        "slots": slots,
        "head_dim": shape["head_dim"] if c.BLOCK_D else None,
        "C": c,
    }
    items = seqs if decodes else max_tiles(call, shape, tiles)
    grid = ((items + (math.ceil(programs) if split_kv else 0)) * kv_heads,)
    k_bytes = nbytes(shape["dtype"], min(tiles.block_n, c.K_REST or c.K_MAIN))
    options = tiles.options(target, tiles.num_warps, tiles.num_stages, k_bytes)
    launch = Launch(attention_kernel, grid, arguments, options)
    if not split_kv:
        return Plan([launch])
    scratch = {
        f"{prefix}partials": Operand.dense("fp32", kv_heads, slots, tiles.block_m, c.V_SPAN),
        f"{prefix}partial_lse": Operand.dense("fp32", kv_heads, slots, tiles.block_m),
    }
    if not c.MERGE_LAUNCH:
        return Plan([launch], scratch, 4 * cdiv(kv_heads * slots, 8))
    scratch[f"{prefix}records"] = Operand.dense("i32", *grid, RECORD_SIZE.value)
    return Plan([launch, merge_launch(launch, *grid, target)], scratch)


def _constants(
    call: Call, shape: Shape, tiles: Tiles, target: Target, row_filter: int
) -> Constants:
    c, seqs = constants(call, shape, tiles, row_filter), shape["seqs"]
    block_d, threads = tiles.block_d(shape, target), tiles.num_warps * target.chip.wave
    v_main, v_rest = tiles.v_slices(shape, target)
    in_ptx = target.vendor == "nvidia" and tiles.peel
    is_lean = in_ptx and v_main + v_rest <= 128  # wider heads would spill in sm_80's loop
    has_range = shape["dtype"] == "bf16" and "alibi_slopes" not in call.operands  # for 2^score
    return c._replace(
        V_MAIN=v_main,
        V_REST=v_rest,
        BLOCK_SEQS=32 if seqs <= 64 else 256 if seqs <= 512 else 1024,
        DEPENDENT=target.has_dependent_launch,
        V_IN_K=call.options["v_in_k"] and c.K_MAIN == c.V_DIM == v_main and not block_d,
        DEFER_ROW_SUM=tiles.block_m < 64 and tiles.block_m * tiles.block_n <= 32 * threads,
        ALWAYS_MASK=target.chip.matrix == "mfma" or tiles.peel,
        BLOCK_D=block_d,
        SCALAR_PAGES=_scalar_pages(shape, tiles.block_n),
        KEY_UNIT=_key_unit(call, c) if is_lean else 0,
        PTX_MASK=in_ptx,
        RECOMPUTE_ROWS=is_lean,
        RELOAD_PAGES=tiles.peel and not is_rdna(target),
        PEEL=tiles.peel,
        FIXED_MAX=tiles.peel and has_range and not is_rdna(target),  # where it costs a wave
        SWAP=tiles.swap,
    )


def _key_unit(call: Call, c: Constants) -> int:
    """The elements that a paged key's 32-bit offset counts in, or 0 if it could overflow."""
    k, v = call.operands["k"], call.operands["v"]
    unit = math.gcd(c.K_PAGE_STRIDE, c.K_SLOT_STRIDE, c.V_PAGE_STRIDE, c.V_SLOT_STRIDE)
    reach = nbytes(k.dtype, unit) * 2**32
    return unit if c.PAGE and reach >= max(_MAX_CACHE_BYTES, k.nbytes, v.nbytes) else 0


def _scalar_pages(shape: Shape, block_n: int) -> int:
    """Several pay only for wide heads, where a thread loads parts of many keys."""
    page: int = shape["page"]
    if page and page % block_n == 0:
        return 1
    is_few = page and block_n % page == 0 and block_n <= 4 * page
    return block_n // page if is_few and is_latent(shape) else 0
