"""`experts_implementation="tuner"`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import grouped_mm_experts_forward

from tuner import kernels
from tuner.client import warn_once
from tuner.integrations.transformers.attention import DTYPES
from tuner.kernels.moe.activations import ACTIVATIONS
from tuner.kernels.moe.reference import reference

_OPTIONS = "_tuner_options"
_PROBE_WIDTH = 64


def experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    up = "gate_up_proj" if module.has_gate else "up_proj"
    w1, w2 = getattr(module, up), module.down_proj
    if problem := _problem(module, hidden_states, w1):
        if not torch.compiler.is_compiling():
            warn_once(f"{type(module).__name__} runs on grouped_mm because of {problem}")
        out: Tensor = grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)
        return out
    if module.is_transposed:
        w1, w2 = w1.mT, w2.mT
    options = _options(module) or {}
    if module.has_bias:
        options = {
            **options, "w1_bias": getattr(module, f"{up}_bias"), "w2_bias": module.down_proj_bias
        }  # fmt: skip
    x = hidden_states.to(w1.dtype)
    return kernels.fused_moe(x, w1, w2, top_k_weights, top_k_index, **options).to(hidden_states)


def _problem(module: Any, x: Tensor, w1: Tensor) -> str | None:
    if module.training and torch.is_grad_enabled():
        return "training"
    if getattr(module, "has_post_expert_norm", False):
        return "a norm after each expert"
    if w1.dtype not in DTYPES or type(w1) not in (Tensor, torch.nn.Parameter):
        return "its weights' type"
    return None if _options(module) else "an activation that fused_moe lacks"


def _options(module: Any) -> dict[str, Any] | None:
    """Those under which `fused_moe` computes the module's activation."""
    if not hasattr(module, _OPTIONS):
        setattr(module, _OPTIONS, _recognize(module))
    found: dict[str, Any] | None = getattr(module, _OPTIONS)
    return found


@torch.compiler.disable
def _recognize(module: Any) -> dict[str, Any] | None:
    """The activation is a method, and may be anything. So it is held against each that we have."""
    with suppress(RuntimeError, TypeError), torch.autocast("cpu", enabled=False):
        return next((options for options in _guesses(module) if _fits(module, options)), None)
    return None


def _guesses(module: Any) -> Iterator[dict[str, Any]]:
    alpha, limit = (
        next((n for name in names if isinstance(n := getattr(module, name, None), int | float)), 0)
        for names in (("alpha", "swiglu_alpha"), ("limit", "swiglu_limit"))
    )
    for name, activation in ACTIVATIONS.items():
        if activation.gated != module.has_gate:
            continue
        if activation.gated and activation.function == "silu" and 0 < limit < float("inf"):
            yield {"activation": name, "gemm1_alpha": alpha or None, "gemm1_clamp_limit": limit}
        yield {"activation": name}


def _fits(module: Any, options: dict[str, Any]) -> bool:
    """One expert whose matrices are identities leaves nothing but the activation."""
    width = _PROBE_WIDTH // (2 if module.has_gate else 1)
    ramp = torch.logspace(-2, 4, _PROBE_WIDTH, dtype=torch.float32, device="cpu")
    x = torch.stack([sign * ramp.roll(shift) for sign in (1, -1) for shift in (0, 7, 20, 41)])
    wanted = module._apply_gate(x.clone()) if module.has_gate else module.act_fn(x.clone())
    identity = torch.diag(torch.ones_like(ramp))[None]
    weights = torch.ones_like(x[:, :1])
    found = reference(x, identity, identity[..., :width], weights, 0 * weights.int(), **options)
    return torch.allclose(found[:, :width], wanted, rtol=1e-5, atol=1e-5)
