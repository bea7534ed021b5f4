"""The activations. activations.py says what the constants mean."""

import triton
import triton.language as tl


@triton.jit
def _sigmoid(values):
    return tl.fdiv(1.0, 1.0 + tl.exp2(values * -1.4426950408889634))


@triton.jit
def activate(values, FUNCTION: tl.constexpr, ALPHA: tl.constexpr):
    if FUNCTION == "silu":
        return values * _sigmoid(ALPHA * values)
    elif FUNCTION == "gelu":
        return 0.5 * values * (1.0 + tl.erf(values * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(z)) / 2 = sigmoid(2z)
        return values * _sigmoid(1.5957691216057308 * values * (1.0 + 0.044715 * values * values))
    else:
        positive = tl.where(values < 0.0, 0.0, values)
        return positive * positive


@triton.jit
def activate_gated(
    gate, up, FUNCTION: tl.constexpr, ALPHA: tl.constexpr, BETA: tl.constexpr, LIMIT: tl.constexpr
):
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    if BETA != 0.0:
        up += BETA
    return activate(gate, FUNCTION, ALPHA) * up
