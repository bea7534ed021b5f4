"""vLLM's quantization methods for 4-bit linears and experts on tuner's kernels.

The parameters have the checkpoint's names and layouts, so vLLM's loaders fill and shard them. Once
loaded they are packed, and only the packed copy is kept.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import (
    PackedColumnParameter,
    PackedvLLMParameter,
    PerTensorScaleParameter,
)

from tuner.core.errors import BadInput
from tuner.core.fields import cdiv
from tuner.integrations.engines.served import Served, call_of, declare
from tuner.integrations.vllm import experts
from tuner.integrations.vllm.checkpoints import GPT_OSS, MODELOPT, Format, Stored
from tuner.integrations.vllm.configs import top_k_of
from tuner.integrations.vllm.projection import declare_projection
from tuner.kernels.gemm.api import linear
from tuner.kernels.moe.api import fused_moe
from tuner.kernels.moe.tunable import TUNABLE
from tuner.kernels.quant.api import PackedWeights
from tuner.kernels.runtime.plan import Call, Operand
from tuner.kernels.runtime.tensors import dtype_name

Loader = Callable[..., Any]

_MX_GROUP = 32


@register_weight_loader_v2_supported_method
class TunerPackedLinearMethod(LinearMethodBase):  # type: ignore[misc]
    def __init__(self, stored: Format, n: int, k: int) -> None:
        self.format, self.n, self.k = stored.for_rows(k), n, k
        # vLLM takes a layer's `weight` for a matrix, and casts activations to its dtype.
        self._name = "qweight" if stored.codes.name == "qweight" else "weight_packed"

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int],
        input_size: int, output_size: int, params_dtype: torch.dtype, **attributes: Any,
    ) -> None:  # fmt: skip
        form, loader = self.format, attributes["weight_loader"]
        self._widths, k = list(output_partition_sizes), input_size_per_partition
        layer.input_size_per_partition, layer.output_size_per_partition = k, sum(self._widths)
        n_dim, k_dim = (1, 0) if form.is_transposed else (0, 1)
        for stored in form.tensors:
            shared = {
                "data": _allocate(form, stored, params_dtype, sum(self._widths), k),
                "weight_loader": _regrouping(form, stored, loader),
                "output_dim": n_dim, "packed_dim": n_dim, "packed_factor": stored.rows,
            }  # fmt: skip
            if stored.columns:
                setattr(layer, stored.name, PackedvLLMParameter(input_dim=k_dim, **shared))
            else:  # each rank needs all of it
                setattr(layer, stored.name, PackedColumnParameter(**shared))
        if form.global_scale:
            factors = torch.ones(len(self._widths), dtype=torch.float32)
            setattr(
                layer,
                form.global_scale,
                PerTensorScaleParameter(data=factors, weight_loader=loader),
            )
        _accept_unused(layer, form)

    def process_weights_after_loading(self, layer: Any) -> None:
        packed = _pack(layer, self.format, self._widths)
        setattr(layer, self._name, Parameter(packed.data, requires_grad=False))
        self._packing = packed.packing
        if self.format.scheme != "int4":  # MLA tells an fp4 projection by this dtype
            layer.weight = Parameter(packed.data.new_empty(0, dtype=torch.uint8), False)
        declare_projection(layer, lambda: {"w": self.weights(layer)})

    def weights(self, layer: Any) -> PackedWeights:
        return PackedWeights(getattr(layer, self._name), self._packing)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, self.weights(layer), bias)


class TunerPackedMoEMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """It has no modular kernel, so vLLM's runner does the routing and the communication."""

    def __init__(self, stored: Format, moe: Any) -> None:
        super().__init__(moe)
        parallel = moe.moe_parallel_config
        if parallel.use_all2all_kernels or getattr(parallel, "use_passthrough_all2all", False):
            raise BadInput("tuner's 4-bit experts have no all-to-all")
        if parallel.enable_eplb:
            raise BadInput("tuner's 4-bit experts have no load balancing")
        if moe.has_bias and stored is not GPT_OSS:
            raise BadInput("vLLM loads these experts' biases for its own kernels only")
        if problem := experts.problem(moe, quantized=False):
            raise BadInput(problem)
        self.n, self.k = moe.intermediate_size_per_partition, moe.hidden_dim
        if stored is GPT_OSS:  # its loader gives each rank whole groups, and knows it by this name
            self.n, self.weight_dtype = cdiv(self.n, _MX_GROUP) * _MX_GROUP, "gpt_oss_mxfp4"
        self.format = stored.for_rows(self.k, self.n)

    def maybe_roundup_sizes(self, hidden_size: int, *_: Any, **__: Any) -> tuple[int, int]:
        return hidden_size, self.n

    def create_weights(
        self, layer: Any, num_experts: int, hidden_size: int, intermediate_size_per_partition: int,
        params_dtype: torch.dtype, **attributes: Any,
    ) -> None:  # fmt: skip
        form, loader, n = self.format, attributes["weight_loader"], intermediate_size_per_partition
        self._widths = {"w13_": [n] * (1 + self.moe.is_act_and_mul), "w2_": [hidden_size]}
        for (prefix, widths), k in zip(self._widths.items(), (hidden_size, n), strict=True):
            for stored in form.tensors:
                data = _allocate(form, stored, params_dtype, num_experts, sum(widths), k)
                _register(
                    layer, prefix + stored.name, data, _regrouping(form, stored, loader),
                    quant_method="group" if stored.columns else "channel",
                    is_transposed=form.is_transposed,
                )  # fmt: skip
            if form.global_scale:
                factors = torch.ones(num_experts, len(widths), dtype=torch.float32)
                _register(layer, prefix + form.global_scale, factors, loader, quant_method="tensor")
            if self.moe.has_bias:
                bias = torch.zeros(num_experts, sum(widths), dtype=params_dtype)
                _register(layer, prefix + "bias", bias, loader)
            _accept_unused(layer, form, prefix)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._packings = {}
        for prefix, widths in self._widths.items():
            packed, name = _pack(layer, self.format, widths, prefix), self.format.codes.name
            setattr(layer, prefix + name, Parameter(packed.data, requires_grad=False))
            self._packings[prefix + name] = packed.packing

        def calls_at(rows: int) -> list[Call]:
            w1, w2 = self.weights(layer)
            x = Operand.dense(dtype_name(layer.params_dtype), rows, self.k)
            top_k = top_k_of(layer)
            weights, ids = (Operand.dense(each, rows, top_k) for each in ("fp32", "i32"))
            routed = {"x": x, "w1": w1, "w2": w2, "topk_weights": weights, "topk_ids": ids}
            return [call_of(TUNABLE, **routed, **self.keywords(layer))]

        declare(layer, Served("moe", TUNABLE, calls_at))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def weights(self, layer: Any) -> list[PackedWeights]:
        return [PackedWeights(getattr(layer, name), how) for name, how in self._packings.items()]

    def keywords(self, layer: Any) -> dict[str, Any]:
        """Of `fused_moe`. vLLM's kernels heed the clamp for two activations only."""
        found = {
            "activation": layer.activation.value,
            "expert_map": layer.expert_map,
            "apply_router_weight_on_input": layer.apply_router_weight_on_input,
        }
        if self.moe.has_bias:
            found |= {"w1_bias": layer.w13_bias, "w2_bias": layer.w2_bias}
        if found["activation"] in ("silu", "swigluoai_uninterleave"):
            found["gemm1_clamp_limit"] = layer.swiglu_limit
        if found["activation"] == "swigluoai_uninterleave":
            found |= {"gemm1_alpha": layer.swiglu_alpha, "gemm1_beta": layer.swiglu_beta}
        return found

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        w1, w2 = self.weights(layer)
        return fused_moe(x, w1, w2, topk_weights, topk_ids, **self.keywords(layer))


class TunerModelOptMoEMethod(TunerPackedMoEMethod):
    """vLLM's loader takes ModelOpt's fused scales only for a class with that word in its name."""

    def uses_weight_scale_2_pattern(self) -> bool:
        return True


def moe_method(stored: Format, moe: Any) -> TunerPackedMoEMethod:
    return (TunerModelOptMoEMethod if stored is MODELOPT else TunerPackedMoEMethod)(stored, moe)


def _allocate(form: Format, stored: Stored, dtype: torch.dtype, *shape: int) -> Tensor:
    """Zeroed, since padding is never loaded."""
    *leading, n, k = shape
    sizes = stored.shape(n, k)[:: -1 if form.is_transposed else 1]
    return torch.zeros(*leading, *sizes, dtype=stored.dtype or dtype)


def _regrouping(form: Format, stored: Stored, loader: Loader) -> Loader:
    if form.repeats == 1 or stored is form.codes:
        return loader

    @wraps(loader)
    def load(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        repeated = loaded_weight.repeat_interleave(form.repeats, -2 if form.is_transposed else -1)
        return loader(param, repeated, *args, **kwargs)

    return load


def _register(layer: Any, name: str, data: Tensor, loader: Loader, **attributes: Any) -> None:
    parameter = Parameter(data, requires_grad=False)
    vars(parameter).update(attributes, weight_loader=loader)
    setattr(layer, name, parameter)


def _accept_unused(layer: Any, form: Format, prefix: str = "") -> None:
    """A model's loader refuses a tensor that has no parameter."""
    for name in form.unused:
        _register(layer, prefix + name, torch.empty(0), _discard)


def _discard(param: Tensor, loaded_weight: Tensor, *args: Any, **kwargs: Any) -> bool:
    return True


vars(_discard)["supports_moe_loading"] = True


def _pack(layer: Any, form: Format, widths: list[int], prefix: str = "") -> PackedWeights:
    def take(name: str) -> Tensor:
        parameter = getattr(layer, prefix + name)
        delattr(layer, prefix + name)
        # vLLM may still hold the parameter itself, so that is emptied.
        data: Tensor = parameter.data
        parameter.data = data.new_empty(0)
        return data

    for name in form.unused:
        take(name)
    return form.pack(take, widths)
