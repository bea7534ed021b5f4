"""Each MoE kernel takes its many compile-time constants as one named tuple, `C`."""

from typing import Any

from tuner.kernels.moe.arguments import Layer


def activation_constants(layer: Layer) -> dict[str, Any]:
    """A LIMIT of zero means none."""
    activation = layer.activation
    return {
        "GATED": activation.gated,
        "ROW_STEP": layer.row_step,
        "FUNCTION": activation.function,
        "ALPHA": activation.alpha,
        "BETA": activation.beta,
        "LIMIT": activation.limit or 0.0,
    }
