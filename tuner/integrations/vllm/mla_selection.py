"""Gives MLA's decodes and prompts to tuner where it is forced, or vLLM has nothing that runs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from tuner import client
from tuner.core.errors import BadInput, summary
from tuner.integrations.engines import lifecycle
from tuner.integrations.engines.incumbent import replaces
from tuner.integrations.vllm import ENGINE

# Flags of vLLM's selector. Its Triton backend may take these, and tuner's does not.
_UNSUPPORTED = {"use_sparse": "sparse MLA", "has_sliding_window": "MLA with a window"}


def decode_backend(stock: Callable[[], Any], wanted: Any) -> Any:
    def ours() -> Any:
        from vllm.config import get_current_vllm_config_or_none
        from vllm.platforms import current_platform

        from tuner.integrations.vllm.mla import TunerMLABackend

        for flag, feature in _UNSUPPORTED.items():
            if getattr(wanted, flag, False):
                raise BadInput(f"tuner's backend has no {feature}")
        if config := get_current_vllm_config_or_none():
            _check(config)
        capability = current_platform.get_device_capability()
        if problems := TunerMLABackend.validate_configuration(
            device_capability=capability, **wanted._asdict()
        ):
            raise BadInput(", ".join(problems))
        return TunerMLABackend

    return _choose(stock, ours)


def serve_prefill(selector: Any) -> None:
    stock = selector.get_mla_prefill_backend

    @wraps(stock)
    def get_mla_prefill_backend(vllm_config: Any) -> Any:
        def ours() -> Any:
            from tuner.integrations.vllm.mla import TunerMLAPrefill

            if hasattr(vllm_config.model_config.hf_text_config, "index_topk"):
                raise BadInput("tuner's backend has no sparse MLA")
            _check(vllm_config)
            return TunerMLAPrefill

        return _choose(lambda: stock(vllm_config), ours)

    selector.get_mla_prefill_backend = get_mla_prefill_backend


def declare_layers(module: Any) -> None:
    """The two backends are made without their layer."""
    stock = module.MLAAttention.__init__

    @wraps(stock)
    def init(layer: Any, *args: Any, **kwargs: Any) -> None:
        stock(layer, *args, **kwargs)
        lifecycle.call_or_warn(_declare, layer)

    module.MLAAttention.__init__ = init


def _declare(layer: Any) -> None:
    from tuner.integrations.vllm.mla import declare_layer

    declare_layer(layer)


def _check(config: Any) -> None:
    from vllm import envs

    if envs.VLLM_BATCH_INVARIANT:
        raise BadInput("tuner's backend has no batch invariance")
    parallel = config.parallel_config
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        raise BadInput("tuner's backend has no context parallelism")
    if config.attention_config.use_prefill_query_quantization:
        raise BadInput("tuner's backend takes no prompts in fp8")


def _choose(stock: Callable[[], Any], ours: Callable[[], Any]) -> Any:
    if "attention" in ENGINE.forced:  # vLLM's choice can change its settings, or fail
        return _if_it_replaces("vLLM's", ours) or stock()
    try:
        theirs = stock()
        is_available = getattr(theirs, "is_available", lambda: True)()
    except Exception:  # as on ROCm without flash_attn
        if backend := _if_it_replaces(None, ours):
            return backend
        raise
    return _if_it_replaces(theirs.__name__ if is_available else None, ours) or theirs


def _if_it_replaces(incumbent: str | None, ours: Callable[[], Any]) -> Any:
    try:
        backend = ours()
        return backend if replaces(ENGINE, "attention", incumbent) else None
    except Exception as error:
        client.warn_once(f"some MLA layers stay on vLLM's kernels: {summary(error)}")
        return None
