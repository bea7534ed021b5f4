"""Both GEMMs in one launch on Hopper, in Gluon, so that the weights stream without a pause.

One program stays on each unit. Its warps have four roles:

    scheduler  claims the next piece of work, waits for its inputs, and describes it in a note
    loader     copies that piece's rows and weights into a ring of stages in shared memory
    workers    each multiply 64 rows of every tile
    announcer  tells the other programs of hidden rows that the workers have stored

A piece of the second GEMM waits only for pieces that were claimed before it, by programs that are
running. So the launch ends however few of its programs the card runs at once.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tuner.kernels.moe.device.stream_loader import announce_pieces, load_pieces, schedule_pieces
from tuner.kernels.moe.device.stream_rings import make_notes, make_stages
from tuner.kernels.moe.device.stream_worker import multiply_pieces
from tuner.kernels.runtime.device import await_previous_kernel


@gluon.jit(
    do_not_specialize=[
        "lag", "span", "part_rows",
        "w1_scale_expert_stride", "w1_scale_row_stride", "w1_scale_k_stride",
        "w2_scale_expert_stride", "w2_scale_row_stride", "w2_scale_k_stride",
    ]
)  # fmt: skip
def stream_experts(
    x, w1, w2, hidden, hidden_tiles, results, table, tokens, progress, weights, w1_bias, w2_bias,
    x_scale, hidden_scale, w1_scale, w2_scale, n, k, lag, span, part_rows, x_stride,
    w1_bias_expert_stride, w1_bias_stride, w2_bias_expert_stride, w2_bias_stride,
    w1_scale_expert_stride, w1_scale_row_stride, w1_scale_k_stride,
    w2_scale_expert_stride, w2_scale_row_stride, w2_scale_k_stride,
    C: gl.constexpr, DEPENDENT: gl.constexpr,
):  # fmt: skip
    """progress[0] counts claims, and progress[1 + tile] a tile's finished pieces of hidden rows.

    w1 and w2 are descriptors. So are hidden_tiles and results, of the clipping kind that
    grouped.py describes. Offsets into x fit 32 bits.
    """
    stages, notes = make_stages(w1.dtype, C), make_notes(C)
    await_previous_kernel(DEPENDENT)
    plan = (notes, table, progress, n, k, lag, span)
    sources = (stages, notes, x, w1, w2, hidden_tiles, tokens, n, k, x_stride)
    up = (
        hidden, hidden_scale, x_scale, tokens, weights, part_rows,
        (w1_bias, w1_bias_expert_stride, w1_bias_stride),
        (w1_scale, w1_scale_expert_stride, w1_scale_row_stride, w1_scale_k_stride),
    )  # fmt: skip
    down = (
        results, hidden_scale, (w2_bias, w2_bias_expert_stride, w2_bias_stride),
        (w2_scale, w2_scale_expert_stride, w2_scale_row_stride, w2_scale_k_stride),
    )  # fmt: skip
    # The lists give the warps and registers of each role but the first, which has the 216 left.
    # A fourth group of four warps would leave too few registers for a 256-wide instruction.
    if C.WORKERS == 1:
        gl.warp_specialize([
            (multiply_pieces, (stages, notes, up, down, n, k, gl.constexpr(0), C)),
            (load_pieces, (sources, C)),
            (schedule_pieces, (plan, C)),
            (announce_pieces, (notes, progress)),
        ], [2, 1, 1], [120, 120, 120])  # fmt: skip
    else:
        gl.warp_specialize([
            (multiply_pieces, (stages, notes, up, down, n, k, gl.constexpr(0), C)),
            (multiply_pieces, (stages, notes, up, down, n, k, gl.constexpr(1), C)),
            (load_pieces, (sources, C)),
            (schedule_pieces, (plan, C)),
            (announce_pieces, (notes, progress)),
        ], [4, 2, 1, 1], [216, 72, 72, 72])  # fmt: skip
