"""`kernels.linear` in vLLM's unquantized projections and output heads."""

from functools import wraps
from typing import Any

import torch
from torch import Tensor
from vllm import envs

from tuner.compat.torch import is_autocasting
from tuner.integrations.engines.fallback import fall_back, problem_of
from tuner.integrations.engines.served import Served, call_of
from tuner.kernels.gemm.api import linear
from tuner.kernels.gemm.tunable import TUNABLE
from tuner.kernels.runtime.plan import Call, Operand
from tuner.kernels.runtime.tensors import dtype_name

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MARK = "is_tuners"
_batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)


def replace_projections(module: Any) -> None:
    _replace(module.UnquantizedLinearMethod)


def replace_heads(module: Any) -> None:
    _replace(module.UnquantizedEmbeddingMethod)


def served(layer: Any) -> Served | str:
    """Or why the layer does not run on tuner's kernel."""
    if not hasattr(getattr(layer.quant_method, "apply", None), _MARK):
        return f"they use {type(layer.quant_method).__name__}"
    if not _is_matrix(w := layer.weight.data):
        return "their weight is no plain matrix"
    # A layer that is split by rows adds its bias on one rank only.
    is_added = not getattr(layer, "skip_bias_add", False) and not (
        hasattr(layer, "input_is_parallel") and layer.tp_rank
    )
    bias = getattr(layer, "bias", None) if is_added else None

    def calls_at(rows: int) -> list[Call]:
        x = Operand.dense(dtype_name(w.dtype), rows, w.shape[1])
        return [call_of(TUNABLE, x=x, w=w, bias=bias)]

    return problem_of(layer) or Served("linear", TUNABLE, calls_at)


def _is_matrix(weight: Tensor) -> bool:
    return weight.ndim == 2 and weight.dtype in _DTYPES


def _replace(method: Any) -> None:
    stock = method.apply

    @wraps(stock)
    def apply(self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        if torch.compiler.is_compiling():
            w = layer.weight
            if _is_matrix(w) and x.dtype == w.dtype and (bias is None or bias.dtype == w.dtype):
                return linear(x, w, bias)
        elif not problem_of(layer):
            w = layer.weight.data  # vLLM's parameters run Python code on every attribute
            if _is_matrix(w) and not is_autocasting():
                try:
                    return linear(x, w, bias)
                except Exception as error:
                    fall_back(layer, error)
        return stock(self, layer, x, bias)

    vars(apply)[_MARK] = True
    if not _batch_invariant:
        method.apply = apply
