"""The calls of a quantized projection, as it tells them for tuning and compiling."""

from collections.abc import Callable
from typing import Any

from tuner.integrations.engines.served import Served, call_of, declare
from tuner.kernels.gemm.tunable import TUNABLE
from tuner.kernels.runtime.plan import Call, Operand
from tuner.kernels.runtime.tensors import dtype_name


def added_bias(layer: Any) -> Any:
    """What `apply` is given. A layer that is split by rows adds its bias on one rank only."""
    is_left_to_rank_0 = hasattr(layer, "input_is_parallel") and layer.tp_rank
    is_skipped = getattr(layer, "skip_bias_add", False) or is_left_to_rank_0
    return None if is_skipped else getattr(layer, "bias", None)


def projection(layer: Any, weights: Callable[[], dict[str, Any]]) -> Served:
    """`weights` gives the arguments of `linear` other than x and the bias."""

    def calls_at(rows: int) -> list[Call]:
        given = weights()
        x = Operand.dense(dtype_name(layer.params_dtype), rows, given["w"].shape[-1])
        return [call_of(TUNABLE, x=x, bias=added_bias(layer), **given)]

    return Served("linear", TUNABLE, calls_at)


def declare_projection(layer: Any, weights: Callable[[], dict[str, Any]]) -> None:
    declare(layer, projection(layer, weights))
