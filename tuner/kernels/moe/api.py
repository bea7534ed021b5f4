"""`kernels.fused_moe`."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from tuner.core.errors import BadInput
from tuner.kernels.moe.arguments import DEFAULT_OPTIONS, TENSORS
from tuner.kernels.moe.reference import reference
from tuner.kernels.moe.tunable import TUNABLE
from tuner.kernels.runtime.dispatch import Dispatcher, needs_operator
from tuner.kernels.runtime.tensors import config_from_text, config_to_text


def fused_moe(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    out: Tensor | None = None,
    config: Mapping[str, Any] | None = None,
    activation: str | Enum = "silu",
    expert_map: Tensor | None = None,
    global_num_experts: int = -1,
    apply_router_weight_on_input: bool = False,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    gemm1_alpha: float | None = None,
    gemm1_beta: float | None = None,
    gemm1_clamp_limit: float | None = None,
) -> Tensor:
    """A mixture-of-experts layer: each token's experts applied to it, weighted and summed.

    x is [tokens, k], w1 [experts, 2n, k] with the gate rows first, w2 [experts, k, n], and
    topk_weights and topk_ids are [tokens, top_k]. An id that names no expert here, such as -1,
    contributes nothing. The result is written to `out` if that is given, which may be x.
    `config` is used in place of the lookup. The other keywords mean what they do in vLLM.
    """
    if isinstance(activation, Enum):
        activation = activation.value
    optional = (expert_map, w1_bias, w2_bias, w1_scale, w2_scale, a1_scale, a2_scale)
    options = (
        activation, apply_router_weight_on_input, global_num_experts,
        gemm1_alpha, gemm1_beta, gemm1_clamp_limit,
    )  # fmt: skip
    if not needs_operator(x, w1, w2, topk_weights):
        return _run(x, w1, w2, topk_weights, topk_ids, out, optional, options, config)
    text = config_to_text(config)
    result: Tensor = _operator(x, w1, w2, topk_weights, topk_ids, *optional, *options, text)
    return result if out is None else _fill(out, result)


def _run(
    x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, out: Tensor | None,
    optional: Sequence[Tensor | None], options: tuple[Any, ...], config: Any,
) -> Tensor:  # fmt: skip
    direct = _has_dense_rows(out)
    tensors = (
        x if _has_dense_rows(x) else x.contiguous(), w1, w2, _dense(weights), _dense(ids),
        out if direct else None, _dense(optional[0]), *optional[1:],
    )  # fmt: skip
    result: Tensor = _dispatch(tensors, options, config)
    return result if out is None or direct else _fill(out, result)


def _has_dense_rows(tensor: Any) -> bool:
    """What is no tensor, or no matrix, is refused further on."""
    return not isinstance(tensor, Tensor) or tensor.ndim != 2 or tensor.stride(1) == 1


def _dense(tensor: Any) -> Any:
    return tensor.contiguous() if isinstance(tensor, Tensor) else tensor


def _fill(out: Tensor, result: Tensor) -> Tensor:
    if (out.dtype, out.shape) != (result.dtype, result.shape):
        raise BadInput(
            f"out must be {result.dtype} {list(result.shape)}, not {out.dtype} {list(out.shape)}"
        )
    return out.copy_(result)


def _reference(tensors: Any, options: tuple[Any, ...]) -> Tensor:
    given = dict(zip((*TENSORS, *DEFAULT_OPTIONS), (*tensors, *options), strict=True))
    out = given.pop("out")
    result = reference(**given).to(given["x"].dtype)
    return result if out is None else _fill(out, result)


_dispatch = Dispatcher(TUNABLE, {"reference": _reference})


@torch.library.custom_op("tuner::fused_moe", mutates_args=())
def _operator(
    x: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor,
    expert_map: Tensor | None, w1_bias: Tensor | None, w2_bias: Tensor | None,
    w1_scale: Tensor | None, w2_scale: Tensor | None,
    a1_scale: Tensor | None, a2_scale: Tensor | None,
    activation: str, apply_router_weight_on_input: bool, global_num_experts: int,
    gemm1_alpha: float | None, gemm1_beta: float | None, gemm1_clamp_limit: float | None,
    config: str,
) -> Tensor:  # fmt: skip
    optional = (expert_map, w1_bias, w2_bias, w1_scale, w2_scale, a1_scale, a2_scale)
    options = (
        activation, apply_router_weight_on_input, global_num_experts,
        gemm1_alpha, gemm1_beta, gemm1_clamp_limit,
    )  # fmt: skip
    chosen = config_from_text(config)
    return _run(x, w1, w2, topk_weights, topk_ids, None, optional, options, chosen)


@_operator.register_fake
def _result_like(x: Tensor, *_others: Any) -> Tensor:
    return x.new_empty(x.shape)
