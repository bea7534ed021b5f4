"""The calls of a quantized projection, as it tells them for tuning and compiling."""

from collections.abc import Callable
from typing import Any

from tuner.integrations.engines.served import Served, call_of, declare
from tuner.kernels.gemm.tunable import TUNABLE
from tuner.kernels.runtime.plan import Call, Operand
from tuner.kernels.runtime.tensors import dtype_name


def declare_projection(layer: Any, weights: Callable[[], dict[str, Any]]) -> None:
    """`weights` gives the arguments of `linear` other than x and the bias."""
    is_row_parallel = hasattr(layer, "input_is_parallel")  # then one rank adds the bias
    adds_bias = not (getattr(layer, "skip_bias_add", False) or (is_row_parallel and layer.tp_rank))

    def calls_at(rows: int) -> list[Call]:
        given = weights()
        x = Operand.dense(dtype_name(layer.params_dtype), rows, given["w"].shape[-1])
        bias = getattr(layer, "bias", None) if adds_bias else None
        return [call_of(TUNABLE, x=x, bias=bias, **given)]

    declare(layer, Served("linear", TUNABLE, calls_at))
