"""Online softmax in base 2. A row keeps its `peak` score and its `total` of 2^(score - peak)."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# The peak of a row that has seen no key. Being finite, it never meets a masked score in inf - inf.
NO_PEAK = tl.constexpr(-1e30)


@triton.jit
def logits(products, scale, softcap, slopes, positions, keys):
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
def hide(scores, positions, first, lanes, k_len, left, right):
    """Minus infinity where a row does not see the key, `first` + `lanes`.

    On NVIDIA, bits 1 and 2 of a lane tell the thread and the others the register. Kept apart, they
    leave one comparison with a constant for each score.
    """
    fixed, own = (lanes & ~6)[None, :], first + (lanes & 6)[None, :]
    visible = fixed <= tl.minimum(positions + right, k_len - 1)[:, None] - own
    if left is not None:
        visible &= fixed >= (positions - left)[:, None] - own
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def advance(scores, scale, peak):
    """The block's weights, the new peak, and the factor by which all earlier sums shrink.

    `scale` is positive. Applied here, it shares an instruction with the subtraction.
    """
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    return tl.exp2(scores * scale - new_peak[:, None]), new_peak, tl.exp2(peak - new_peak)


@triton.jit
def conclude(peak, total, sinks, heads, valid):
    """The factor that turns a row's sum of values into its result, and its log-sum-exp in base 2.

    A sink is one more score, whose value is zero.
    """
    shrink = 1.0
    if sinks is not None:
        sink = tl.load(sinks + heads, valid, 0.0).to(tl.float32) * LOG2_E
        new_peak = tl.maximum(peak, sink)
        shrink = tl.exp2(peak - new_peak)
        peak, total = new_peak, total * shrink + tl.exp2(sink - new_peak)
    divisor = tl.where(total == 0, 1.0, total)
    return shrink / divisor, tl.where(total == 0, float("-inf"), peak + tl.log2(divisor))
