"""Lengths of time, as commands and variables spell them."""

import math
import re

from tuner.core.errors import BadInput, quoted

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}


def read_seconds(name: str, text: str | None) -> float:
    """`90`, `90s`, `5m` or `1.5h`. Without a text, there is no limit."""
    if text is None:
        return math.inf
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS:
        raise BadInput(f"{name} must be a time such as 90, 90s, 5m or 2h, not {quoted(text)}")
    return float(match[1]) * _UNITS[match[2]]
