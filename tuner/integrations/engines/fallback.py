"""Keeps a layer on the engine's kernel for good, once tuner's has turned it down."""

from typing import Any

import torch

from tuner import client
from tuner.core.errors import summary

_PROBLEM = "tuner_problem"


def problem_of(layer: Any) -> str | None:
    """Why this layer runs on the engine's kernel, if it does."""
    problem: str | None = vars(layer).get(_PROBLEM)
    return problem


def set_problem(layer: Any, problem: str) -> None:
    vars(layer)[_PROBLEM] = problem


def fall_back(layer: Any, error: Exception) -> None:
    """Running out of memory is no fault of the kernel, and engines handle that themselves."""
    if isinstance(error, torch.OutOfMemoryError):
        raise error
    set_problem(layer, summary(error))
    client.warn_once(f"a layer stays on the engine's kernel: {summary(error)}")
