"""Sends a layer back to vLLM's kernel for good, once tuner's has turned it down."""

from typing import Any

import torch

from tuner import client
from tuner.core.errors import summary

_REASON = "tuner_refusal"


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
