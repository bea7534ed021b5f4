"""What one of the doctor's checks found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    level: Literal["ok", "warning", "problem"]
    found: str
    remedy: str | None = None
