"""Online softmax in base 2: `row_max` is the running maximum, `row_sum` sums 2^(score - max)."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# Finite, so that a row with only masked scores never computes inf - inf.
INITIAL_MAX = tl.constexpr(-1e30)


@triton.jit
def adjust_scores(products, scale, softcap, slopes, positions, keys):
    """Scaled, capped and biased scores. `scale` and `slopes` are in base 2, as the result is."""
    scores = products * scale
    if softcap is not None:
        scores = _tanh(scores * (LN_2 / softcap)) * (softcap * LOG2_E)
    if slopes is not None:
        scores -= slopes[:, None] * tl.abs(positions[:, None] - keys[None, :]).to(tl.float32)
    return scores


@triton.jit
def _tanh(x):
    """Near zero the quotient cancels, and a cap far above the scores would magnify that."""
    square = x * x
    series = x * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0))))
    return tl.where(square < 0.04, series, 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2_E)) + 1.0))


@triton.jit
def apply_mask(scores, positions, first, offs_n, k_len, left, right):
    """Minus infinity where a row does not see the key, `first` + `offs_n`.

    In NVIDIA's accumulator layout, bits 1 and 2 of a column select the thread and the others the
    register. Keeping them apart leaves one comparison with a constant for each score.
    """
    register_bits, thread_key = (offs_n & ~6)[None, :], first + (offs_n & 6)[None, :]
    visible = register_bits <= tl.minimum(positions + right, k_len - 1)[:, None] - thread_key
    if left is not None:
        visible &= register_bits >= (positions - left)[:, None] - thread_key
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def apply_mask_in_ptx(scores, positions, first, offs_n, k_len, left, right):
    """`apply_mask`, hidden from LLVM.

    With four rows to a thread it vectorizes the comparisons, and then packs and unpacks their
    bits: three more instructions for each score.
    """
    register_bits, thread_key = (offs_n & ~6)[None, :], first + (offs_n & 6)[None, :]
    last = tl.minimum(positions + right, k_len - 1)[:, None] - thread_key
    if left is None:
        return tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.le.s32 p, $2, $3; selp.f32 $0, $1, 0fFF800000, p; }",
            "=f,f,r,r", [scores, register_bits, last], tl.float32, True, 1,
        )  # fmt: skip
    else:
        return tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.le.s32 p, $2, $3; setp.ge.and.s32 p, $2, $4, p; "
            "selp.f32 $0, $1, 0fFF800000, p; }",
            "=f,f,r,r,r", [scores, register_bits, last, (positions - left)[:, None] - thread_key],
            tl.float32, True, 1,
        )  # fmt: skip


@triton.jit
def softmax_step(scores, scale, row_max):
    """The block's unnormalized probabilities, the new maximum, and the factor for earlier sums.

    `scale` is positive. Applied here, it fuses with the subtraction into one FMA.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    return tl.exp2(scores * scale - new_max[:, None]), new_max, tl.exp2(row_max - new_max)


@triton.jit
def normalizer(row_max, row_sum, sinks, heads, valid):
    """The factor that turns a row's accumulator into its result, and its log-sum-exp in base 2.

    A sink is one more score, whose value is zero.
    """
    alpha = 1.0
    if sinks is not None:
        sink = tl.load(sinks + heads, valid, 0.0).to(tl.float32) * LOG2_E
        new_max = tl.maximum(row_max, sink)
        alpha = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * alpha + tl.exp2(sink - new_max)
    divisor = tl.where(row_sum == 0, 1.0, row_sum)
    return alpha / divisor, tl.where(row_sum == 0, float("-inf"), row_max + tl.log2(divisor))
