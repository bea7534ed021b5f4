"""Split-KV's reduction as a launch of its own, in which a tile's splits share out its rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from tuner.core.fields import cdiv
from tuner.core.target import Target
from tuner.kernels.attention.kernel.epilogue import merge_splits
from tuner.kernels.attention.kernel.memory import descale
from tuner.kernels.attention.kernel.parameters import UNSPECIALIZED, Constants
from tuner.kernels.runtime.device import await_previous_kernel
from tuner.kernels.runtime.options import launch_options
from tuner.kernels.runtime.plan import Launch

# The first launch leaves a record of each split, and 0 `splits` in those that it does not use.
# Scheduling again would not do: its sums of floats depend on the number of warps.
RECORD_SIZE = tl.constexpr(8)
_WARPS = 4
# A program waits for each load of a few rows in turn, so a large tile's split gets several.
_ELEMENTS_PER_PROGRAM, _MAX_PROGRAMS_PER_SPLIT = 4096, 8


class _Constants(NamedTuple):
    """Fewer than the first launch's, so that many configs share one binary."""

    BLOCK_M: int
    GROUP: int
    V_DIM: int
    V_SPAN: int
    STRIDE_UNIT: int
    DEPENDENT: bool
    MERGE_ROWS: int
    MERGE_SPLITS: int = 16


@triton.jit
def write_record(records, fields):
    for i in tl.static_range(len(fields)):
        tl.store(records + tl.program_id(0) * RECORD_SIZE + i, fields[i])


@triton.jit(do_not_specialize=UNSPECIALIZED)
def attention_merge_kernel(
    out, lse, sinks, v_descale, partials, partial_lse, records,
    out_token_units, out_head_units, out_dim_stride, lse_stride,
    v_descale_seq_stride, v_descale_head_stride,
    C: tl.constexpr,
):  # fmt: skip
    await_previous_kernel(C.DEPENDENT)
    records += tl.program_id(0) * RECORD_SIZE
    splits = tl.load(records)
    if splits < 2:
        return
    split, slot = tl.load(records + 1), tl.load(records + 2)
    seq, kv_head, q_start = tl.load(records + 3), tl.load(records + 4), tl.load(records + 5)
    first_row, row_count = tl.load(records + 6), tl.load(records + 7)
    token_stride = out_token_units.to(tl.int64) * C.STRIDE_UNIT
    head_stride = out_head_units.to(tl.int64) * C.STRIDE_UNIT
    merge_splits(
        (out, token_stride, head_stride, out_dim_stride, lse, lse_stride), sinks,
        partials + slot * (C.BLOCK_M * C.V_SPAN), partial_lse + slot * C.BLOCK_M, splits,
        first_row, row_count, q_start, kv_head,
        descale(v_descale, seq, kv_head, v_descale_seq_stride, v_descale_head_stride),
        tl.arange(0, C.MERGE_ROWS), tl.arange(0, C.V_SPAN), C.BLOCK_M, C,
        tl.program_id(1) * splits + split, tl.num_programs(1) * splits,
    )  # fmt: skip


def merge_launch(first: Launch, records: int, target: Target) -> Launch:
    c: Constants = first.arguments["C"]
    rows = min(max(4 * _WARPS * target.chip.wave // c.V_SPAN, 1), c.BLOCK_M)  # 16 bytes a thread
    arguments = {name: first.arguments[name] for name in attention_merge_kernel.arg_names}
    arguments["C"] = _Constants(
        c.BLOCK_M, c.GROUP, c.V_DIM, c.V_SPAN, c.STRIDE_UNIT, target.has_dependent_launch, rows
    )
    grid = records, min(cdiv(c.BLOCK_M * c.V_SPAN, _ELEMENTS_PER_PROGRAM), _MAX_PROGRAMS_PER_SPLIT)
    return Launch(attention_merge_kernel, grid, arguments, launch_options(target, _WARPS))
