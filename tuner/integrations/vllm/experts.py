"""`kernels.fused_moe` as experts of vLLM's modular MoE, which keeps routing and communication."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

from tuner.integrations.engines.fallback import fall_back, problem_of, set_problem
from tuner.integrations.engines.served import Served, call_of, with_rows
from tuner.kernels.moe.activations import ACTIVATIONS
from tuner.kernels.moe.api import fused_moe
from tuner.kernels.moe.tunable import TUNABLE
from tuner.kernels.quant.scheme import BLOCK
from tuner.kernels.runtime.plan import Call, Operand
from tuner.kernels.runtime.tensors import dtype_name, operand_of

__all__ = ["TritonExperts", "TunerExperts", "problem"]

_NOTHING = (0,)


def problem(config: Any, quantized: bool) -> str | None:
    """Why tuner's experts cannot serve a layer of this FusedMoEConfig."""
    if envs.VLLM_BATCH_INVARIANT:
        return "tuner's kernel has no batch invariance"
    if config.is_lora_enabled:
        return "tuner's kernel has no LoRA"
    if config.activation.value not in ACTIVATIONS:
        return f"tuner's kernel has no {config.activation.value}"
    if config.rocm_aiter_fmoe_enabled and config.moe_parallel_config.use_ep:
        return "with AITER turned on, vLLM gives expert parallelism a mask in the place of a map"
    if quantized and config.moe_parallel_config.use_all2all_kernels:
        return "tuner's kernel takes no tokens that were quantized for sending"
    return None


class TunerExperts(TritonExperts):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._routing: list[Operand] = []  # x, the weights and the ids, as first seen
        if self.block_shape is not None and list(self.block_shape) != [BLOCK, BLOCK]:
            set_problem(self, f"tuner's kernel has no fp8 in blocks of {self.block_shape}")

    @property
    def expects_unquantized_inputs(self) -> bool:
        """The kernel quantizes as it goes. Told so, vLLM's does too, should it have to step in."""
        return self.quant_dtype is not None

    def workspace_shapes(self, *args: Any, **kwargs: Any) -> Any:
        """The kernel brings its own scratch, so that memory goes to the KV cache."""
        *self._stock_workspaces, output = super().workspace_shapes(*args, **kwargs)
        return _NOTHING, _NOTHING, output

    def apply(
        self, output: Tensor, hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor,
        topk_ids: Tensor, activation: Any, global_num_experts: int, expert_map: Tensor | None,
        **others: Any,
    ) -> Any:  # fmt: skip
        if getattr(self, "post_gemm2_hook", None) is not None:
            set_problem(self, "the model wants each expert's result apart")
        if not problem_of(self):
            # By now vLLM has put such weights on the input.
            weighed = others["apply_router_weight_on_input"]
            weights = torch.ones_like(topk_weights) if weighed else topk_weights
            try:
                if not self._routing:
                    self._routing = list(map(operand_of, (hidden_states, weights, topk_ids)))
                fused_moe(
                    hidden_states, w1, w2, weights, topk_ids, out=output, activation=activation,
                    expert_map=expert_map, **self._scales_and_biases(), **self._clamp(activation),
                )  # fmt: skip
            except Exception as error:
                fall_back(self, error)
            else:
                return None
        others["workspace13"], others["workspace2"] = map(output.new_empty, self._stock_workspaces)
        return super().apply(
            output, hidden_states, w1, w2, topk_weights, topk_ids, activation, global_num_experts,
            expert_map, **others,
        )  # fmt: skip

    def served(self, layer: Any) -> Served:
        def calls_at(rows: int) -> list[Call]:
            x, weights, ids = self._routing or (
                Operand.dense(dtype_name(self.moe_config.in_dtype), 1, layer.w2_weight.shape[1]),
                Operand.dense("fp32", 1, layer.top_k),
                Operand.dense("i32", 1, layer.top_k),
            )
            call = call_of(
                TUNABLE, x=with_rows(x, rows), w1=layer.w13_weight, w2=layer.w2_weight,
                topk_weights=with_rows(weights, rows), topk_ids=with_rows(ids, rows),
                activation=layer.activation.value, expert_map=layer.expert_map,
                **self._scales_and_biases(), **self._clamp(layer.activation),
            )  # fmt: skip
            return [call]

        return Served("moe", TUNABLE, calls_at)

    def _scales_and_biases(self) -> dict[str, Any]:
        names = ("w1_bias", "w2_bias", "w1_scale", "w2_scale", "a1_scale", "a2_scale")
        return {name: getattr(self.quant_config, name) for name in names}

    def _clamp(self, activation: Any) -> dict[str, Any]:
        """vLLM's kernel heeds these settings for two activations only."""
        if (newer := getattr(self, "activation_config", None)) is not None:
            limit, alpha, beta = newer.clamp_limit, newer.alpha, newer.beta
        else:
            limit, alpha, beta = self.gemm1_clamp_limit, self.gemm1_alpha, self.gemm1_beta
        if activation.value == "swigluoai_uninterleave":
            return {"gemm1_clamp_limit": limit, "gemm1_alpha": alpha, "gemm1_beta": beta}
        return {"gemm1_clamp_limit": limit} if activation.value == "silu" else {}
