"""The activations in Triton, which every path applies in its first GEMM's epilogue."""

from typing import Any

import triton
import triton.language as tl

from tuner.kernels.moe.arguments import Layer


def activation_constants(layer: Layer) -> dict[str, Any]:
    """Fields of a kernel's `C`, with the meanings of `Activation`'s. A LIMIT of zero means none."""
    activation = layer.activation
    return {
        "GATED": activation.gated,
        "ROW_STEP": layer.row_step,
        "ACTIVATION": activation.function,
        "ALPHA": activation.alpha,
        "BETA": activation.beta,
        "LIMIT": activation.limit or 0.0,
    }


@triton.jit
def _sigmoid(values):
    return tl.fdiv(1.0, 1.0 + tl.exp2(values * -1.4426950408889634))


@triton.jit
def activate(values, C: tl.constexpr):
    if C.ACTIVATION == "silu":
        return values * _sigmoid(C.ALPHA * values)
    elif C.ACTIVATION == "gelu":
        return 0.5 * values * (1.0 + tl.erf(values * 0.7071067811865476))
    elif C.ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 = sigmoid(2z)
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
