"""Gives vLLM's own MoE and block-fp8 kernels their winners.

A config goes in where vLLM chooses one, never at the launch: the MoE's tokens are aligned to its
tile before that. What vLLM asks there does not tell the dtypes apart, so the shape is read one
call further out. Only a winner of that very shape is given; otherwise vLLM's own choice stands.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from time import monotonic
from typing import Any

from tuner import client
from tuner.client import reporter
from tuner.compat.triton import cache_folder
from tuner.core.errors import BadInput, summary
from tuner.core.space import INCUMBENT, Config
from tuner.integrations.vllm.tunables import VLLM_LINEAR, VLLM_MOE, VllmKernel
from tuner.kernels.quant.scheme import BLOCK
from tuner.kernels.runtime.tensors import dtype_name, target_of

Fields = dict[str, Any]

_MOST_ANSWERS = 65536
_REPORT_SECONDS = 1.0


class _InForce(threading.local):
    config: Config | None = None


class _Answer:
    """It holds for good, as a graph that was captured with it does."""

    def __init__(self, tunable: VllmKernel, fields: Fields, device: Any) -> None:
        self._site = client.current().site(tunable, tunable.shape(fields), target_of(device))
        choice = self._site.choice()
        self.config = choice.config if choice.source == "tuned" else None
        self._site.running = self.config or INCUMBENT
        self._uses, self._report_at = 0, 0.0

    def use(self) -> Config | None:
        if self.config is None:
            self._uses += 1
            if monotonic() > self._report_at:
                uses, self._uses, self._report_at = self._uses, 0, monotonic() + _REPORT_SECONDS
                variant = client.Variant(None, cache_folder(), None)
                reporter.submit(lambda: self._site.report(uses, variant))
        return self.config


_in_force = _InForce()
_answers: dict[tuple[Any, ...], _Answer | None] = {}


def serve_modular_moe(module: Any) -> None:
    experts, apply = module.TritonExperts, module.TritonExperts.apply
    names = list(inspect.signature(apply).parameters)

    def fields(given: Mapping[str, Any]) -> Fields | None:
        layer = given["self"]
        # Its subclasses emulate other formats, and LoRA launches with the same config.
        if type(layer) is not experts or layer.moe_config.is_lora_enabled:
            return None
        quantized = layer.block_shape, layer.per_act_token_quant
        return _moe_fields(given, given["activation"].value, given["output"].dtype, *quantized)

    module.try_get_optimal_moe_config = _yielding(module.try_get_optimal_moe_config, dict)
    experts.apply = _served(apply, names, VLLM_MOE, fields, "w1")


def serve_functional_moe(module: Any) -> None:
    def fields(given: Mapping[str, Any]) -> Fields | None:
        quantized = given.get("block_shape"), given.get("per_channel_quant", False)
        activation = given.get("activation", "silu")
        return _moe_fields(given, activation, given["hidden_states"].dtype, *quantized)

    names = list(inspect.signature(module.fused_experts_impl).parameters)
    module.try_get_optimal_moe_config = _yielding(module.try_get_optimal_moe_config, dict)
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

    module.get_w8a8_block_fp8_configs = _yielding(
        module.get_w8a8_block_fp8_configs, lambda config: {1: dict(config)}
    )
    module.w8a8_triton_block_scaled_mm = _served(
        multiply, list(parameters), VLLM_LINEAR, fields, "B"
    )


def _moe_fields(
    given: Mapping[str, Any], activation: str, dtype: Any, block: Any, by_channel: bool
) -> Fields | None:
    from vllm.model_executor.layers.fused_moe import get_config

    w2, (m, top_k) = given["w2"], given["topk_ids"].shape
    if get_config():  # the program has a config of its own in force
        return None
    if w2.dtype == dtype and block is None:
        quant = "none"
    elif _is_fp8(w2) and block is None:
        quant = "fp8_channel" if by_channel else "fp8_tensor"
    elif _is_fp8(w2) and list(block) == [BLOCK, BLOCK]:
        quant = "fp8_block"
    else:
        return None
    experts, k, n = w2.shape
    sizes = {"m": m, "experts": experts, "n": n, "k": k, "top_k": top_k}
    return {**sizes, "dtype": dtype, "quant": quant, "activation": activation}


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
            config = _winner(tunable, fields, given[weight].device) if fields else None
        except Exception as error:
            client.warn_once(f"{tunable.name} keeps vLLM's configs: {summary(error)}")
            config = None
        with _putting_in_force(config):
            return stock(*args, **kwargs)

    return serve


def _winner(tunable: VllmKernel, fields: Fields, device: Any) -> Config | None:
    question = (tunable.name, device, *fields.values())
    if question not in _answers:
        if len(_answers) >= _MOST_ANSWERS:
            _answers.clear()
        try:
            _answers[question] = _Answer(tunable, fields, device)
        except BadInput:  # such as an activation that tuner has no reference for
            _answers[question] = None
    answer = _answers.get(question)
    return answer.use() if answer else None


@contextmanager
def _putting_in_force(config: Config | None) -> Iterator[None]:
    before, _in_force.config = _in_force.config, config
    try:
        yield
    finally:
        _in_force.config = before


def _yielding(choose: Callable[..., Any], form: Callable[[Config], Any]) -> Callable[..., Any]:
    """vLLM's `choose`, which gives way to a winner that is in force."""

    @wraps(choose)
    def choose_unless_served(*args: Any, **kwargs: Any) -> Any:
        config = _in_force.config
        return choose(*args, **kwargs) if config is None else form(config)

    if hasattr(choose, "cache_clear"):
        vars(choose_unless_served)["cache_clear"] = choose.cache_clear
    return choose_unless_served
