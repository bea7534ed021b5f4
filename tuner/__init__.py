"""Tuned configs for Triton kernels, at launch. docs/api.md says what is public."""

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
