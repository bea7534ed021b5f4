"""Keeps a layer on vLLM's kernel for good, if tuner's or the model turns the other down."""

from typing import Any

import torch

from tuner import client
from tuner.core.errors import summary

_REASON = "tuner_refusal"
# These raise under any backend named TRITON_ATTN, by the kind of layer that they check.
_INSISTING = {
    "attention": {"DFlash2BeamDraftModel"},
    "tower": {"OpenPanguVLForConditionalGeneration"},
}


def insisting_model(config: Any, layers: str) -> str | None:
    """The model or draft model of this VllmConfig that takes only backends of its own choice."""
    draft = getattr(getattr(config, "speculative_config", None), "draft_model_config", None)
    models = filter(None, (getattr(config, "model_config", None), draft))
    names: set[str] = {name for model in models for name in model.architectures or ()}
    return min(names & _INSISTING[layers], default=None)


def refusal_of(layer: Any) -> str | None:
    reason: str | None = vars(layer).get(_REASON)
    return reason


def refuse(layer: Any, reason: str | None) -> None:
    vars(layer)[_REASON] = reason


def give_up(layer: Any, error: Exception) -> None:
    """Running out of memory is no fault of the kernel, and vLLM has its own answer to that."""
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    refuse(layer, summary(error))
    client.warn_once(f"a layer stays on vLLM's kernel: {summary(error)}")
