"""The built-in kernels. Each loads torch and Triton when it is first asked for."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tuner.client import fork_guard

if TYPE_CHECKING:
    from tuner.kernels.attention.api import flash_attn_varlen_func
    from tuner.kernels.gemm.api import linear
    from tuner.kernels.moe.api import fused_moe
    from tuner.kernels.quant.api import PackedWeights, pack_weights

__all__ = ["PackedWeights", "flash_attn_varlen_func", "fused_moe", "linear", "pack_weights"]

_PACKAGES = {
    "PackedWeights": "quant",
    "flash_attn_varlen_func": "attention",
    "fused_moe": "moe",
    "linear": "gemm",
    "pack_weights": "quant",
}


def __getattr__(name: str) -> Any:
    if name not in _PACKAGES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with fork_guard():  # a child would wait for ever for a module half imported
        function = getattr(import_module(f"{__name__}.{_PACKAGES[name]}.api"), name)
    globals()[name] = function
    return function
