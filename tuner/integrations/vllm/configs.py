"""Gives vLLM's own MoE and block-fp8 kernels their winners.

A config goes in where vLLM chooses one, never at the launch: the MoE's tokens are aligned to its
tile before that. What vLLM asks there does not tell the dtypes apart, so the shape is read one
call further out. Only a winner of that very shape is given; otherwise vLLM's own choice stands.
"""

import inspect
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from types import SimpleNamespace
from typing import Any

from tuner import client
from tuner.core.errors import BadInput, summary
from tuner.core.fields import Shape
from tuner.core.space import Config
from tuner.integrations.engines.winners import own_winner
from tuner.integrations.vllm.tunables import VLLM_LINEAR, VLLM_MOE, VllmKernel
from tuner.kernels.quant.scheme import BLOCK, FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, UNQUANTIZED
from tuner.kernels.runtime.tensors import dtype_name

Fields = dict[str, Any]


class _Override(threading.local):
    config: Config | None = None  # the winner for the call that this thread is in


_override = _Override()


def serve_modular_moe(module: Any) -> None:
    experts, apply = module.TritonExperts, module.TritonExperts.apply
    names = list(inspect.signature(apply).parameters)

    def fields(given: Mapping[str, Any]) -> Fields | None:
        layer = given["self"]
        # Its subclasses emulate other formats, and LoRA launches with the same config.
        is_plain = type(layer) is experts or hasattr(layer, "contest")
        if not is_plain or layer.moe_config.is_lora_enabled:
            return None
        quantized = layer.block_shape, layer.per_act_token_quant
        return _moe_fields(given, given["activation"].value, given["output"].dtype, *quantized)

    module.try_get_optimal_moe_config = _overridable(module.try_get_optimal_moe_config, dict)
    experts.apply = _served(apply, names, VLLM_MOE, fields, "w1")


def serve_functional_moe(module: Any) -> None:
    def fields(given: Mapping[str, Any]) -> Fields | None:
        quantized = given.get("block_shape"), given.get("per_channel_quant", False)
        activation = given.get("activation", "silu")
        return _moe_fields(given, activation, given["hidden_states"].dtype, *quantized)

    names = list(inspect.signature(module.fused_experts_impl).parameters)
    module.try_get_optimal_moe_config = _overridable(module.try_get_optimal_moe_config, dict)
    module.fused_experts_impl = _served(module.fused_experts_impl, names, VLLM_MOE, fields, "w1")


def serve_block_gemm(module: Any) -> None:
    multiply = module.w8a8_triton_block_scaled_mm
    parameters = inspect.signature(multiply).parameters

    def fields(given: Mapping[str, Any]) -> Fields | None:
        x, (n, k) = given["A"], given["B"].shape
        if list(given["block_size"]) != [BLOCK, BLOCK] or not _is_fp8(x):
            return None
        dtype = given.get("output_dtype", parameters["output_dtype"].default)
        return {"m": x.numel() // k, "n": n, "k": k, "dtype": dtype}

    module.get_w8a8_block_fp8_configs = _overridable(
        module.get_w8a8_block_fp8_configs, lambda config: {1: dict(config)}
    )
    module.w8a8_triton_block_scaled_mm = _served(
        multiply, list(parameters), VLLM_LINEAR, fields, "B"
    )


def moe_shape(experts: Any, layer: Any, rows: int) -> Shape | None:
    """What a call of this layer will look up."""
    given = {"w2": layer.w2_weight, "topk_ids": SimpleNamespace(shape=(rows, layer.top_k))}
    quantized = experts.block_shape, experts.per_act_token_quant
    fields = _moe_fields(given, layer.activation.value, layer.moe_config.in_dtype, *quantized)
    with suppress(BadInput):
        return VLLM_MOE.shape(fields) if fields and not layer.moe_config.is_lora_enabled else None
    return None


def _moe_fields(
    given: Mapping[str, Any], activation: str, dtype: Any, block: Any, by_channel: bool
) -> Fields | None:
    from vllm.model_executor.layers.fused_moe import get_config

    w2, (m, top_k) = given["w2"], given["topk_ids"].shape
    if get_config():  # the program has a config of its own in force
        return None
    if w2.dtype == dtype and block is None:
        scheme = UNQUANTIZED
    elif _is_fp8(w2) and block is None:
        scheme = FP8_CHANNEL if by_channel else FP8_TENSOR
    elif _is_fp8(w2) and list(block) == [BLOCK, BLOCK]:
        scheme = FP8_BLOCK
    else:
        return None
    experts, k, n = w2.shape
    sizes = {"m": m, "experts": experts, "n": n, "k": k, "top_k": top_k}
    return {**sizes, "dtype": dtype, "quant": scheme.name, "activation": activation}


def _is_fp8(tensor: Any) -> bool:
    return tensor.element_size() == 1 and dtype_name(tensor.dtype).startswith("fp8")


def _served(
    stock: Callable[..., Any],
    names: list[str],
    tunable: VllmKernel,
    fields_of: Callable[[Mapping[str, Any]], Fields | None],
    weight: str,
) -> Callable[..., Any]:
    """`stock`, with the winner for its call in force."""
    from vllm import envs

    if envs.VLLM_BATCH_INVARIANT:  # which needs one config for every batch
        return stock

    @wraps(stock)
    def serve(*args: Any, **kwargs: Any) -> Any:
        try:
            given = dict(zip(names, args, strict=False), **kwargs)
            fields = fields_of(given)
            config = own_winner(tunable, fields, given[weight].device) if fields else None
        except Exception as error:
            client.warn_once(f"{tunable.name} keeps vLLM's configs: {summary(error)}")
            config = None
        before, _override.config = _override.config, config
        try:
            return stock(*args, **kwargs)
        finally:
            _override.config = before

    return serve


def _overridable(choose: Callable[..., Any], form: Callable[[Config], Any]) -> Callable[..., Any]:
    """vLLM's `choose`, which gives way to a winner that is in force."""

    @wraps(choose)
    def choose_unless_served(*args: Any, **kwargs: Any) -> Any:
        config = _override.config
        return choose(*args, **kwargs) if config is None else form(config)

    if hasattr(choose, "cache_clear"):
        vars(choose_unless_served)["cache_clear"] = choose.cache_clear
    return choose_unless_served
