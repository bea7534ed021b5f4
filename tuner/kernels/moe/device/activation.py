"""The activations. activations.py says what the constants mean."""

import triton
import triton.language as tl


@triton.jit
def _sigmoid(values):
    return tl.fdiv(1.0, 1.0 + tl.exp2(values * -1.4426950408889634))


@triton.jit
def activate(values, C: tl.constexpr):
    if C.FUNCTION == "silu":
        return values * _sigmoid(C.ALPHA * values)
    elif C.FUNCTION == "gelu":
        return 0.5 * values * (1.0 + tl.erf(values * 0.7071067811865476))
    elif C.FUNCTION == "gelu_tanh":  # (1 + tanh(z)) / 2 = sigmoid(2z)
        return values * _sigmoid(1.5957691216057308 * values * (1.0 + 0.044715 * values * values))
    else:
        positive = tl.where(values < 0.0, 0.0, values)
        return positive * positive


@triton.jit
def activate_gated(gate, up, C: tl.constexpr):
    if C.LIMIT != 0.0:
        gate = tl.minimum(gate, C.LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -C.LIMIT, C.LIMIT, propagate_nan=tl.PropagateNan.ALL)
    if C.BETA != 0.0:
        up += C.BETA
    return activate(gate, C) * up
