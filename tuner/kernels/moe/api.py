"""`kernels.fused_moe`."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from torch import Tensor

from tuner.kernels.moe.tunable import TUNABLE
from tuner.kernels.quant.api import PackedWeights

_operator = TUNABLE.operator


def fused_moe(
    x: Tensor,
    w1: Tensor | PackedWeights,
    w2: Tensor | PackedWeights,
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
    w1 and w2 may both come from `pack_weights`.
    """
    w1_packing = w2_packing = None
    if isinstance(w1, PackedWeights):
        w1_packing, w1 = w1.packing, w1.data
    if isinstance(w2, PackedWeights):
        w2_packing, w2 = w2.packing, w2.data
    if isinstance(activation, Enum):
        activation = activation.value
    tensors = (
        x, w1, w2, topk_weights, topk_ids, out, expert_map, w1_bias, w2_bias,
        w1_scale, w2_scale, a1_scale, a2_scale,
    )  # fmt: skip
    options = (
        activation, bool(apply_router_weight_on_input), global_num_experts,
        gemm1_alpha, gemm1_beta, gemm1_clamp_limit, w1_packing, w2_packing,
    )  # fmt: skip
    result: Tensor = _operator(tensors, options, config)
    return result
