"""Tuned configs for Triton kernels, at launch. docs/api.md says what is public."""

from typing import Any

from tuner.client.lookup import lookup
from tuner.client.session import Choice
from tuner.core.errors import BadInput, TunerError
from tuner.core.fields import Count, Flag, OneOf, Size, dtype_field
from tuner.core.space import Config, Space
from tuner.core.target import Target
from tuner.core.tunable import Cost, Tunable

__version__ = "0.1.0"
__all__ = [
    "BadInput",
    "Choice",
    "Config",
    "Cost",
    "Count",
    "Flag",
    "OneOf",
    "Size",
    "Space",
    "Target",
    "Tunable",
    "TunerError",
    "dtype_field",
    "lookup",
]


def __getattr__(name: str) -> Any:
    """`autotune` needs Triton and torch, so it is loaded on demand, and `import *` leaves it."""
    if name != "autotune":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return import_module("tuner.integrations.autotune.decorator").autotune
