"""The warp-specialized persistent kernel for Hopper, in Gluon, and its launch.

One program stays on each SM. Its producer warpgroup claims work and copies tiles into ring buffers
in shared memory. Each of its one to three consumer warpgroups takes 64 rows of every tile, or on
MLA's cache half of their columns. So copies, wgmma and softmax overlap. Each role waits for the
previous kernel by itself, so that the set-up is done before that one ends.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tuner.core.fields import Shape, cdiv
from tuner.core.target import Target
from tuner.kernels.attention.arguments import NO_LIMIT
from tuner.kernels.attention.config import CONSUMER_ROWS, Tiles, is_latent
from tuner.kernels.attention.kernel.hopper.consumer import consume
from tuner.kernels.attention.kernel.hopper.latent import make_handover
from tuner.kernels.attention.kernel.hopper.merge import RECORD_SIZE, merge_launch
from tuner.kernels.attention.kernel.hopper.producer import produce
from tuner.kernels.attention.kernel.hopper.queue import DESCRIPTOR_SIZE, ROWS, make_ring
from tuner.kernels.attention.kernel.parameters import (
    UNSPECIALIZED,
    common_arguments,
    constants,
    max_tiles,
)
from tuner.kernels.runtime.plan import COUNTERS, Call, Launch, Operand, Plan, Pointer, Unfit


@gluon.jit(do_not_specialize=[*UNSPECIALIZED, "table_width"])
def hopper_attention_kernel(
    q, k, v, out, lse, cu_q, cu_k, used_k, table, sinks, slopes, q_descale, k_descale, v_descale,
    partials, partial_lse, counters, records,
    seqs, kv_heads, max_splits, window, left, right, scale, softcap,
    q_token_units, q_head_units, out_token_units, out_head_units, k_head_units, v_head_units,
    lse_stride, table_width, table_seq_stride, table_page_stride,
    slopes_seq_stride, slopes_head_stride,
    q_descale_seq_stride, q_descale_head_stride, k_descale_seq_stride, k_descale_head_stride,
    v_descale_seq_stride, v_descale_head_stride, q_v, q_v_token_units, q_v_head_units,
    C: gl.constexpr,
):  # fmt: skip
    """The parameters mean what those of the portable kernel do."""
    dtype: gl.constexpr = q.dtype.element_ty
    Q_SLOTS: gl.constexpr = C.Q_STAGES * C.BLOCK_M // ROWS
    PARTS: gl.constexpr = C.CONSUMERS * ROWS // C.BLOCK_M  # consumers that have the same rows
    q_ring = make_ring(dtype, Q_SLOTS, ROWS, C.K_MAIN, C.K_REST, PARTS, PARTS)
    k_ring = make_ring(dtype, C.STAGES, C.BLOCK_N, C.K_MAIN, C.K_REST, C.CONSUMERS, PARTS)
    if C.V_IN_K:  # the values need no ring, and the handover takes its place
        v_ring = make_handover(dtype, C)
    else:
        v_ring = make_ring(dtype, C.STAGES, C.BLOCK_N, C.V_MAIN, C.V_REST, C.CONSUMERS)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    descriptors = gl.allocate_shared_memory(gl.int32, [Q_SLOTS, DESCRIPTOR_SIZE], plain)
    ping_pong = gl.allocate_shared_memory(gl.int64, [C.CONSUMERS, 1], mbarrier.MBarrierLayout())
    # Only two consumers ping-pong. Triton reuses the memory of a barrier that nobody waits on,
    # which is undefined behaviour once the barrier is initialized.
    if C.CONSUMERS == 2:
        for consumer in gl.static_range(C.CONSUMERS):
            mbarrier.init(ping_pong.index(consumer), count=1)

    shared = (q_ring, k_ring, v_ring, descriptors, ping_pong)
    queries = ((q, q_token_units, q_head_units), (q_v, q_v_token_units, q_v_head_units))
    sources = (queries, k, k_head_units, v, v_head_units)
    work = ((cu_q, cu_k, used_k, seqs), counters, kv_heads, (window, right), max_splits)
    paging = (table, table_seq_stride, table_page_stride, table_width)
    token_stride = out_token_units.to(gl.int64) * C.STRIDE_UNIT
    head_stride = out_head_units.to(gl.int64) * C.STRIDE_UNIT
    outputs = (out, token_stride, head_stride, 1, lse, lse_stride)
    epilogue = (outputs, sinks, (partials, partial_lse, counters, records))
    scoring = (scale, softcap, slopes, slopes_seq_stride, slopes_head_stride, left, right)
    descales = (
        (q_descale, q_descale_seq_stride, q_descale_head_stride),
        (k_descale, k_descale_seq_stride, k_descale_head_stride),
        (v_descale, v_descale_seq_stride, v_descale_head_stride),
    )
    # Constants stay constants only while they are written out in the call.
    if C.CONSUMERS == 1:
        gl.warp_specialize([
            (produce, (shared, sources, work, paging, left, right, C)),
            (consume, (shared, epilogue, scoring, descales, gl.constexpr(0), C)),
        ], [4], [C.REGISTERS])  # fmt: skip
    elif C.CONSUMERS == 2:
        gl.warp_specialize([
            (produce, (shared, sources, work, paging, left, right, C)),
            (consume, (shared, epilogue, scoring, descales, gl.constexpr(0), C)),
            (consume, (shared, epilogue, scoring, descales, gl.constexpr(1), C)),
        ], [4, 4], [C.REGISTERS, C.REGISTERS])  # fmt: skip
    else:
        gl.warp_specialize([
            (produce, (shared, sources, work, paging, left, right, C)),
            (consume, (shared, epilogue, scoring, descales, gl.constexpr(0), C)),
            (consume, (shared, epilogue, scoring, descales, gl.constexpr(1), C)),
            (consume, (shared, epilogue, scoring, descales, gl.constexpr(2), C)),
        ], [4, 4, 4], [C.REGISTERS, C.REGISTERS, C.REGISTERS])  # fmt: skip


def plan(call: Call, shape: Shape, tiles: Tiles, target: Target, row_filter: int) -> Plan:
    given = call.operands
    if not all(given[name].tileable for name in given.keys() & {"q", "q_v", "k", "v", "out"}):
        raise Unfit("the specialized schedule needs heads that are dense and aligned to 16 bytes")
    if (v_in_k := is_latent(shape)) and not call.options["v_in_k"]:
        raise Unfit("at this head size, the specialized schedule needs v to be a view of k")
    tile_count, kv_heads = max_tiles(call, shape, tiles), shape["kv_heads"]
    table_width = given["block_table"].shape[1] if shape["page"] else 0
    max_keys = table_width * shape["page"] if shape["page"] else given["k"].shape[0]
    fits_int32 = tile_count * (max_keys // tiles.block_n + 8) < NO_LIMIT
    max_splits = call.options["num_splits"]
    stream_k = bool(tiles.split) and fits_int32 and max_splits != 1
    whole_tiles = not stream_k or shape["batch"] != "decode"
    row_groups = tiles.block_m // CONSUMER_ROWS
    registers, average_registers = tiles.registers(shape, target)
    c = constants(call, shape, tiles, row_filter)._replace(
        BLOCK_SEQS=32 if shape["seqs"] <= 32 else 128,
        V_IN_K=v_in_k,
        CONSUMERS=row_groups + v_in_k,
        REGISTERS=registers,
        STAGES=tiles.num_stages,
        Q_STAGES=tiles.q_stages(shape, target),
        Q_IN_REGISTERS=tiles.q_in_registers(shape),
        MIXED=shape["batch"] == "mixed" and row_groups > 1 and not row_filter,
        WHOLE_TILES=whole_tiles,
        STREAM_K=stream_k,
        MERGE_LAUNCH=stream_k and tiles.merge_launch,
    )
    programs, scratch, counters = min(tile_count * kv_heads, target.units), {}, 4
    if stream_k:
        programs = max(tiles.split * target.units, kv_heads)
        if not whole_tiles:
            programs -= programs % kv_heads
        slots = 2 * programs * row_groups  # a share can end one tile and begin another
        dtype = shape["dtype"] if c.MERGE_LAUNCH else "fp32"
        scratch = {
            "partials": Operand.dense(dtype, slots, CONSUMER_ROWS, c.V_SPAN),
            "partial_lse": Operand.dense("fp32", slots, CONSUMER_ROWS),
        }
        if c.MERGE_LAUNCH:
            scratch["records"] = Operand.dense("i32", slots, RECORD_SIZE.value)
        else:
            c = c.with_merge(shape["q_len"], CONSUMER_ROWS, threads=128, registers=96)
            counters = 4 * cdiv(programs * row_groups, 4)
    arguments = {
        **common_arguments(call, shape),
        **dict.fromkeys(("partials", "partial_lse", "records")),
        **{name: Pointer(name) for name in scratch},
        "counters": Pointer(COUNTERS),
        "max_splits": min(max_splits, programs + 1) if stream_k and max_splits else None,
        "table_width": table_width,
        "C": c,
    }
    options = {**tiles.options(target, 4, 1), "maxnreg": average_registers}
    launches = [Launch(hopper_attention_kernel, (programs,), arguments, options)]
    if c.MERGE_LAUNCH:
        launches.append(merge_launch(launches[0], programs * row_groups, target))
    return Plan(launches, scratch, counters)
