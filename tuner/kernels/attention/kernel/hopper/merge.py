"""Stream-K's reduction as a second launch, in which a tile's splits share out its elements.

It is bound by latency. Explicit layouts let a program have all its loads in flight at once, however
many ways a tile was split, and sum them with no barrier.

Partial results have the result's dtype, which halves their traffic. They are in thread order: wgmma
gives a thread two of every eight columns, and it stores a vector of such pairs.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tuner.core.target import Target
from tuner.kernels.attention.kernel.epilogue import finish_rows
from tuner.kernels.attention.kernel.hopper.queue import ROWS
from tuner.kernels.attention.kernel.memory import descale, row_offsets
from tuner.kernels.attention.kernel.parameters import UNSPECIALIZED, Constants
from tuner.kernels.attention.kernel.softmax import INITIAL_MAX
from tuner.kernels.runtime.device import await_previous_kernel
from tuner.kernels.runtime.options import launch_options
from tuner.kernels.runtime.plan import Launch

# A share continues at most one tile, and leaves at most one to be continued. So each consumer has
# two records, with 0 `splits` in one that it does not use.
RECORD_SIZE = gl.constexpr(8)
# Consecutive programs fill each SM as the first launch leaves it. With this many for a consumer,
# the work is spread over all SMs, whose bandwidth to L2 is the limit.
_PARTS = gl.constexpr(4)
_THREADS, _MAX_SPLIT_BITS = gl.constexpr(128), gl.constexpr(7)
# Probabilities are rounded for P·V but not for their sum, so a mean can exceed its largest value.
FP16_PARTIAL_SCALE, _FP16_MAX = gl.constexpr(0.5), gl.constexpr(65504.0)


class _Constants(NamedTuple):
    """Fewer than the first launch's, so that many configs share one binary."""

    GROUP: int
    V_DIM: int
    V_SPAN: int
    STRIDE_UNIT: int
    VECTOR: int


@gluon.constexpr_function
def vector_width(v_main, v_rest):
    """16 bytes, unless a thread has fewer in a row of the narrowest slice."""
    return min((v_rest or v_main) // 4, 8)


@gluon.constexpr_function
def _thread_order_layout(width, vector):
    columns = [[0, 1 << bit] for bit in range(width.bit_length() - 1)]
    lanes = [[0, vector], [0, 2 * vector], [1, 0], [2, 0], [4, 0]]
    registers = [*(basis for basis in columns if basis not in lanes), [8, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def in_thread_order(values, VECTOR: gl.constexpr):
    """Renumbers the columns of a wgmma's result. No value leaves its register."""
    WIDTH: gl.constexpr = values.shape[1]
    by_pair = gl.reshape(values, [ROWS, WIDTH // (4 * VECTOR), VECTOR // 2, 4, 2])
    values = gl.reshape(gl.permute(by_pair, (0, 1, 3, 2, 4)), [ROWS, WIDTH])
    return gl.convert_layout(values, _thread_order_layout(WIDTH, VECTOR), assert_trivial=True)


@gluon.jit
def write_record(records, ROW_GROUP: gl.constexpr, is_continued, fields):
    consumer = ROW_GROUP * gl.num_programs(0) + gl.program_id(0)
    for i in gl.static_range(len(fields)):
        gl.store(records + (2 * consumer + is_continued) * RECORD_SIZE + i, fields[i])


@gluon.jit(do_not_specialize=UNSPECIALIZED)
def hopper_merge_kernel(
    out, lse, sinks, v_descale, partials, partial_lse, records,
    out_token_units, out_head_units, lse_stride, v_descale_seq_stride, v_descale_head_stride,
    C: gl.constexpr,
):  # fmt: skip
    await_previous_kernel(True)
    consumer, part = gl.program_id(0) // _PARTS, gl.program_id(0) % _PARTS
    records += 2 * consumer * RECORD_SIZE
    begins, continues = gl.load(records) > 0, gl.load(records + RECORD_SIZE) > 0
    if not (begins | continues):
        return
    parts = gl.where(begins & continues, _PARTS // 2, _PARTS)  # for each record in use
    records += gl.where(~begins | (part >= parts), RECORD_SIZE, 0)
    splits, split, slot = gl.load(records), gl.load(records + 1), gl.load(records + 2)
    seq, kv_head, q_start = gl.load(records + 3), gl.load(records + 4), gl.load(records + 5)
    first_row, row_count = gl.load(records + 6), gl.load(records + 7)
    token_stride = out_token_units.to(gl.int64) * C.STRIDE_UNIT
    head_stride = out_head_units.to(gl.int64) * C.STRIDE_UNIT
    outputs = (out, token_stride, head_stride, 1, lse, lse_stride)
    scratch = (partials + slot * (ROWS * C.V_SPAN), partial_lse + slot * ROWS)
    v_scale = descale(v_descale, seq, kv_head, v_descale_seq_stride, v_descale_head_stride)
    tile = (first_row, row_count, q_start, kv_head, v_scale)
    # A split owns every `splits`-th patch, however many programs share those out.
    patches = ((part & (parts - 1)) * splits + split, parts * splits)  # first, and step
    for bits in gl.static_range(1, _MAX_SPLIT_BITS + 1):
        if (2 * splits > 2**bits) & ((splits <= 2**bits) | (bits == _MAX_SPLIT_BITS)):
            _merge(outputs, sinks, scratch, tile, patches, splits, 2**bits, C)


@gluon.constexpr_function
def _patch_layout(splits, loads, vector):
    """Of [splits, vectors, vector]. Splits that a thread cannot hold go to other lanes."""
    lanes = max(splits // loads, 1)
    return gl.BlockedLayout([1, 1, vector], [lanes, 32 // lanes, 1], [1, 4, 1], [2, 1, 0])


@gluon.jit
def _merge(outputs, sinks, scratch, tile, patches, splits, SPLITS: gl.constexpr, C: gl.constexpr):
    """A program loads a patch of the tile from SPLITS at once: the more, the smaller the patch."""
    first_row, row_count, q_start, kv_head, v_scale = tile
    LOADS: gl.constexpr = 4 if SPLITS < 32 else 8  # vectors, for each thread
    VECTORS: gl.constexpr = _THREADS * LOADS // SPLITS
    ACROSS: gl.constexpr = C.V_SPAN // C.VECTOR
    layout: gl.constexpr = _patch_layout(SPLITS, LOADS, C.VECTOR)
    numbers = gl.arange(0, SPLITS, gl.SliceLayout(1, gl.SliceLayout(2, layout)))
    offs = gl.arange(0, VECTORS, gl.SliceLayout(0, gl.SliceLayout(2, layout)))
    first = patches[0] * VECTORS
    while first < row_count * ACROSS:
        vectors = first + offs
        offs_m, across = (vectors.to(gl.uint32) // ACROSS).to(gl.int32), vectors & (ACROSS - 1)
        # This, and `within` below, undo `in_thread_order`.
        column = (across & ~3) * C.VECTOR + (across & 3) * 2
        valid = (offs_m < row_count) & (column < C.V_DIM)
        patch = (vectors, offs_m, valid)
        acc, row_max, row_sum = _load_sum(scratch, numbers, splits, patch, layout, C)
        if SPLITS == 2**_MAX_SPLIT_BITS:
            for more in range(SPLITS, splits, SPLITS):
                other = _load_sum(scratch, more + numbers, splits, patch, layout, C)
                new_max = gl.maximum(row_max, other[1])
                alpha, beta = gl.exp2(row_max - new_max), gl.exp2(other[1] - new_max)
                acc = acc * _per_vector(alpha, acc) + other[0] * _per_vector(beta, acc)
                row_max, row_sum = new_max, row_sum * alpha + other[2] * beta
        rows = first_row + offs_m
        factor = finish_rows(outputs, sinks, rows, valid, q_start, kv_head, row_max, row_sum, C)
        if scratch[0].dtype.element_ty == gl.float16:
            factor *= 1 / FP16_PARTIAL_SCALE
            values = _within_fp16(acc * _per_vector(factor, acc)) * v_scale
        else:
            values = acc * _per_vector(factor * v_scale, acc)
        values = values.to(outputs[0].dtype.element_ty)
        offsets = row_offsets(rows, q_start, kv_head, outputs[1], outputs[2], C.GROUP)
        within = gl.arange(0, C.VECTOR, gl.SliceLayout(0, acc.type.layout))[None, :]
        within = within // 2 * 8 + within % 2
        mask = _per_vector(valid, acc)
        if C.V_DIM % (4 * C.VECTOR):
            mask &= _per_vector(column, acc) + within < C.V_DIM
        gl.store(outputs[0] + _per_vector(offsets + column, acc) + within, values, mask)
        first += patches[1] * VECTORS


@gluon.jit
def _within_fp16(mean):
    """Only rounding takes a mean of finite values past the limit."""
    within = gl.minimum(gl.maximum(mean, -_FP16_MAX), _FP16_MAX)
    return gl.where(gl.abs(mean) < float("inf"), within, mean)


@gluon.jit
def _per_vector(values, like):
    layout: gl.constexpr = gl.SliceLayout(1, like.type.layout)
    return gl.convert_layout(values, layout, assert_trivial=True)[:, None]


@gluon.jit
def _load_sum(scratch, numbers, splits, patch, layout: gl.constexpr, C: gl.constexpr):
    """The weighted sum of these splits, and each vector's maximum and sum of weights."""
    partials, partial_lse = scratch
    vectors, offs_m, valid = patch
    exists = (numbers < splits)[:, None] & valid[None, :]
    starts = partials + vectors[None, :] * C.VECTOR + numbers[:, None] * (ROWS * C.V_SPAN)
    within = gl.arange(0, C.VECTOR, gl.SliceLayout(0, gl.SliceLayout(1, layout)))
    lses = gl.load(partial_lse + offs_m[None, :] + numbers[:, None] * ROWS, exists, float("-inf"))
    values = gl.load(starts[:, :, None] + within[None, :][:, None, :], exists[:, :, None], 0.0)
    row_max = gl.maximum(gl.max(lses, 0), INITIAL_MAX)
    weights = gl.exp2(lses - row_max[None, :])
    return gl.sum(values.to(gl.float32) * weights[:, :, None], 0), row_max, gl.sum(weights, 0)


def merge_launch(first: Launch, consumers: int, target: Target) -> Launch:
    c: Constants = first.arguments["C"]
    arguments = {name: first.arguments[name] for name in hopper_merge_kernel.arg_names}
    vector = vector_width(c.V_MAIN, c.V_REST)
    arguments["C"] = _Constants(c.GROUP, c.V_DIM, c.V_SPAN, c.STRIDE_UNIT, vector)
    options = {**launch_options(target), "maxnreg": 128}  # else ptxas serializes the loads
    return Launch(hopper_merge_kernel, (consumers * _PARTS.value,), arguments, options)
