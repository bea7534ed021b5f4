"""Steers vLLM's choice of attention backend and of experts to tuner's, where those should serve."""

from collections.abc import Callable
from copy import copy
from functools import cache, partial, wraps
from typing import Any

from tuner import client
from tuner.core.errors import summary
from tuner.integrations.engines.incumbent import replaces
from tuner.integrations.vllm import ENGINE, mla_selection, weight_cache

_MEASURED_HEADS = 128  # the widest on which docs/benchmarks.md has FlashAttention-3


def prefer_our_attention(selector: Any) -> None:
    stock = selector._cached_get_attn_backend

    @wraps(stock)
    def select(backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any) -> Any:
        choose = partial(stock, backend, attn_selector_config, *args, **kwargs)
        if getattr(attn_selector_config, "use_mla", False):
            return mla_selection.decode_backend(choose, attn_selector_config)
        return _our_attention(attn_selector_config, choose) or choose()

    vars(select)["cache_clear"] = stock.cache_clear
    selector._cached_get_attn_backend = select


def _our_attention(wanted: Any, choose: Callable[[], Any]) -> Any:
    try:
        from tuner.integrations.vllm import attention

        if (problem := attention.problem(wanted)) is None:
            return attention.TunerAttentionBackend if _replaces_attention(wanted, choose) else None
    except Exception as error:
        problem = summary(error)
    _warn_fallback("attention", problem)
    return None


def _replaces_attention(wanted: Any, choose: Callable[[], Any]) -> bool:
    """A backend decides the cache's layout, so it is chosen once for all sizes."""
    name = _incumbent("attention", lambda: choose().get_name())
    has_fp8_cache = str(wanted.kv_cache_dtype).startswith("fp8")
    is_measured = name == "FLASH_ATTN" and wanted.head_size <= _MEASURED_HEADS and not has_fp8_cache
    return replaces(
        ENGINE, "attention", name, beaten_on=["sm_90"] * is_measured,
        is_slow_triton=name == "TRITON_ATTN",
    )  # fmt: skip


def _incumbent(part: str, name: Callable[[], str]) -> str | None:
    """vLLM is not asked about a part that is forced, since its choice can change its settings."""
    if part in ENGINE.forced:
        return "vLLM's"
    try:
        return name()
    except Exception:  # it has nothing, or what it has does not import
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
                choose = cache(partial(select, *args, **kwargs))
                name = _incumbent("moe", lambda: getattr(choose()[1], "__name__", "vLLM's"))
                if name == experts.TritonExperts.__name__:
                    return choose()[0], experts.ContestedExperts
                if not replaces(ENGINE, "moe", name):
                    return choose()
                is_cached = name is not None and weight_cache.is_in_use()
                backend, chosen = choose() if is_cached else select(config, *args[1:], **others)
                if chosen is experts.TritonExperts:
                    return backend, experts.TunerExperts
                problem = f"they need {getattr(chosen, '__name__', backend)}"
                problem += ", for which `vllm preload` lays out their weights" * is_cached
        except Exception as error:
            problem = summary(error)
        _warn_fallback("experts", problem)
        return select(*args, **kwargs)

    return steer


def _warn_fallback(layers: str, problem: str) -> None:
    client.warn_once(f"some {layers} layers stay on vLLM's kernels: {problem}")
