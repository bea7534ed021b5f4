"""A consumer's arithmetic on one block of keys: Q·K, the softmax and P·V, for 64 rows."""

# Tuples grow while the kernel compiles.
# mypy: disable-error-code=assignment

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tuner.kernels.attention.kernel.hopper.queue import ROWS
from tuner.kernels.attention.kernel.memory import descale
from tuner.kernels.attention.kernel.schedule import key_range
from tuner.kernels.attention.kernel.softmax import LOG2_E, adjust_scores, apply_mask, softmax_step


@gluon.constexpr_function
def mma_layout(width):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.constexpr_function
def row_layout(width):
    """Of one value for each row of such a result."""
    return gl.SliceLayout(1, mma_layout(width))


@gluon.constexpr_function
def operand_layout(width):
    """Of the first operand of a wgmma whose result has `width` columns."""
    return gl.DotOperandLayout(0, mma_layout(width), 2)


@gluon.jit
def descale_of(scales, desc):
    return descale(scales[0], desc.seq, desc.kv_head, scales[1], scales[2])


@gluon.jit
def prepare_rows(desc, scoring, descales, C: gl.constexpr):
    """What `softmax` takes as `masking` and as `slopes`."""
    scale, _softcap, slopes, slopes_seq_stride, slopes_head_stride, left, right = scoring
    q_len, k_len, first_row = desc.q_len, desc.k_len, desc.first_row
    rows = first_row + gl.arange(0, ROWS, row_layout(C.BLOCK_N))
    _low, _end, common_low, common_high = key_range(
        first_row, ROWS, q_len, k_len, left, right, C.GROUP
    )
    scale *= LOG2_E * descale_of(descales[0], desc) * descale_of(descales[1], desc)
    if slopes is not None:
        heads = desc.kv_head * C.GROUP + rows % C.GROUP
        slopes = gl.load(slopes + desc.seq * slopes_seq_stride + heads * slopes_head_stride)
        biases = (slopes.to(gl.float32) * LOG2_E,)
    else:
        biases = ()
    return (scale, k_len - q_len + rows // C.GROUP, k_len, common_low, common_high), biases


@gluon.jit
def zero_acc(buffers):
    WIDTH: gl.constexpr = buffers.shape[2]
    return gl.zeros([ROWS, WIDTH], gl.float32, mma_layout(WIDTH))


@gluon.jit
def sum_in_threads(probs):
    """[rows, 4]: four threads share a row, and need not exchange their sums until the end."""
    by_thread = gl.reshape(probs, [ROWS, probs.shape[1] // 8, 4, 2])
    return gl.sum(gl.sum(by_thread, 3), 1)


@gluon.jit
def issue_qk(q, k_ring, stage, C: gl.constexpr):
    scores = gl.zeros([ROWS, C.BLOCK_N], gl.float32, mma_layout(C.BLOCK_N))
    for i in gl.static_range(len(q)):
        k = k_ring[0][i].index(stage).permute((1, 0))
        scores = warpgroup_mma(q[i], k, scores, use_acc=i > 0, is_async=True)
    return scores


@gluon.jit
def softmax(scores, row_max, first, scoring, masking, slopes, C: gl.constexpr):
    scale, positions, k_len, common_low, common_high = masking
    offs_n = gl.arange(0, C.BLOCK_N, gl.SliceLayout(0, scores.type.layout))
    if not C.PLAIN_SCORES:
        slope = slopes[0] if len(slopes) else None
        scores = adjust_scores(scores, scale, scoring[1], slope, positions, first + offs_n)
    if (first < common_low) | (first + C.BLOCK_N > common_high):
        scores = apply_mask(scores, positions, first, offs_n, k_len, scoring[5], scoring[6])
    return softmax_step(scores, scale if C.PLAIN_SCORES else 1.0, row_max)


@gluon.jit
def narrow_probs(probs, dtype: gl.constexpr):
    """Impure, so that it stays ahead of the wgmma that needs the registers of `probs`."""
    KIND: gl.constexpr = "bf16x2" if dtype == gl.bfloat16 else "f16x2"
    return gl.inline_asm_elementwise(
        "cvt.rn." + KIND + ".f32 $0, $2, $1;", "=r,r,r", [probs], dtype.value, False, pack=2
    )


@gluon.jit
def issue_pv(probs, values, stage, acc):
    pending = ()
    for i in gl.static_range(len(acc)):
        operand = gl.convert_layout(probs, operand_layout(acc[i].shape[1]), assert_trivial=True)
        pending += (warpgroup_mma(operand, values[i].index(stage), acc[i], is_async=True),)
    return pending + (operand,)  # noqa: RUF005


@gluon.jit
def wait_pv(pending):
    """The operand is among `pending`, so that its registers are not reused while wgmma reads."""
    done = warpgroup_mma_wait(0, deps=pending)
    if len(pending) == 3:
        return done[0], done[1]
    else:
        return (done[0],)
