"""Steers vLLM's choice of attention backend and of experts to tuner's, where those can serve."""

from collections.abc import Callable
from copy import copy
from functools import wraps
from typing import Any

from tuner import client
from tuner.core.errors import summary


def prefer_our_attention(selector: Any) -> None:
    stock = selector._cached_get_attn_backend

    @wraps(stock)
    def select(backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any) -> Any:
        ours = _our_attention(attn_selector_config)
        return ours or stock(backend, attn_selector_config, *args, **kwargs)

    vars(select)["cache_clear"] = stock.cache_clear
    selector._cached_get_attn_backend = select


def _our_attention(wanted: Any) -> Any:
    try:
        from tuner.integrations.vllm import attention

        problem = attention.problem(wanted)
    except Exception as error:
        problem = summary(error)
    if problem is None:
        return attention.TunerAttentionBackend
    _warn_fallback("attention", problem)
    return None


def prefer_our_experts(oracle: Any) -> None:
    oracle.select_unquantized_moe_backend = _steered(oracle.select_unquantized_moe_backend, False)


def prefer_our_fp8_experts(oracle: Any) -> None:
    oracle.select_fp8_moe_backend = _steered(oracle.select_fp8_moe_backend, True)


def _steered(select: Callable[..., Any], quantized: bool) -> Callable[..., Any]:
    """tuner's experts take the weights as vLLM lays them out for its Triton backend."""
    parameter = select.__code__.co_varnames[0]

    @wraps(select)
    def steer(*args: Any, **kwargs: Any) -> Any:
        try:
            from tuner.integrations.vllm import experts

            others = dict(kwargs)
            config = copy(args[0] if args else others.pop(parameter))
            config.moe_backend = "triton"
            if (problem := experts.problem(config, quantized)) is None:
                backend, chosen = select(config, *args[1:], **others)
                if chosen is experts.TritonExperts:
                    return backend, experts.TunerExperts
                problem = f"they need {getattr(chosen, '__name__', backend)}"
        except Exception as error:
            problem = summary(error)
        _warn_fallback("experts", problem)
        return select(*args, **kwargs)

    return steer


def _warn_fallback(layers: str, problem: str) -> None:
    client.warn_once(f"some {layers} layers stay on vLLM's kernels: {problem}")
