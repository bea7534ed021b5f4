"""The activations, under vLLM's names, and how each lays out the rows of w1."""

from typing import NamedTuple

from tuner.core.fields import OneOf


class Activation(NamedTuple):
    """Gated: f(min(gate, limit)) * (clamp(up, limit) + beta). `alpha` scales SiLU's sigmoid."""

    function: str
    gated: bool = True
    interleaved: bool = False  # gate and up rows alternate; else all gate rows come first
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None

    @property
    def parts(self) -> int:
        """Rows of w1 for each column of w2."""
        return 2 if self.gated else 1


_GPT_OSS = Activation("silu", alpha=1.702, beta=1.0, limit=7.0)

ACTIVATIONS = {
    "silu": Activation("silu"),
    "gelu": Activation("gelu"),
    "gelu_tanh": Activation("gelu_tanh"),
    "swigluoai": _GPT_OSS._replace(interleaved=True),
    "swigluoai_uninterleave": _GPT_OSS,
    "silu_no_mul": Activation("silu", gated=False),
    "gelu_no_mul": Activation("gelu", gated=False),
    "gelu_tanh_no_mul": Activation("gelu_tanh", gated=False),
    "relu2_no_mul": Activation("relu2", gated=False),
}

ACTIVATION = OneOf(
    "activation",
    words=tuple(ACTIVATIONS),
    default="silu",
    aliases={
        "swiglu": "silu",
        "swish": "silu",
        "geglu": "gelu",
        "gelu_pytorch_tanh": "gelu_tanh",
        "gelu_new": "gelu_tanh",
        "swiglu_oai": "swigluoai",
        "relu2": "relu2_no_mul",
    },
)
