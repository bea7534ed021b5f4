"""Counts which of a model's layers run on tuner's kernels, and on what kind of config."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from tuner import client
from tuner.integrations.vllm import linear, vision
from tuner.integrations.vllm.fallback import refusal_of


def describe(model: Any, parts: Collection[str]) -> Iterator[str]:
    reasons: dict[str, Counter[str | None]] = defaultdict(Counter)
    for layer in model.modules():
        if found := _judge(layer):
            reasons[found[0]][found[1]] += 1
    for kind, counts in sorted(reasons.items()):
        if kind.removeprefix("tower ") in parts:
            ours = counts.pop(None, 0)
            why = "; ".join(map(str, counts))
            line = f"{kind}: {ours} layers on tuner's kernel, {counts.total()} on vLLM's"
            yield f"{line} ({why})" if why else line
    yield from _configs()


def _judge(layer: Any) -> tuple[str, str | None] | None:
    """Its kind, and why it is not on tuner's kernel. By name, so nothing has to be imported."""
    classes = {each.__name__ for each in type(layer).__mro__}
    if classes & {"Attention", "MLAAttention"} and hasattr(layer, "impl"):
        return "attention", _unless_ours(layer.impl, "TunerAttentionImpl")
    if "MMEncoderAttention" in classes:
        backend = layer.attn_backend.name
        other = None if backend == vision.BACKEND else f"they use {backend}"
        return "tower attention", other or refusal_of(layer)
    if "RoutedExperts" in classes:
        kernel = getattr(layer.quant_method, "moe_kernel", None)
        return "moe", _unless_ours(kernel.fused_experts if kernel else layer.quant_method)
    if classes & {"LinearBase", "ParallelLMHead"}:
        return "linear", linear.objection(layer)
    return None


def _unless_ours(implementation: Any, ours: str = "TunerExperts") -> str | None:
    if not any(each.__name__ == ours for each in type(implementation).__mro__):
        return f"they use {type(implementation).__name__}"
    return refusal_of(implementation)


def _configs() -> Iterator[str]:
    session = client.current()
    is_stored: dict[str, Counter[bool]] = defaultdict(Counter)
    for key, config in session.running.copy().items():
        is_stored[key.kernel][session.snapshot().winner(key) == config] += 1
    for kernel, counts in sorted(is_stored.items()):
        line = f"{kernel}: {counts[True]} shapes on stored configs, {counts[False]} without"
        yield f"{line}, which the daemon tunes for the next start" if counts[False] else line
