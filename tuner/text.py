"""The one place where the bytes of a user's file become text. Not for the launch path."""

import math
from pathlib import Path

from charset_normalizer import from_bytes

from tuner.core.errors import BadInput
from tuner.core.files import read_at_most

# All that tuner reads in these files is ASCII, which every code page shares, so Latin-1 stands in
# for the other code pages. Given more choices, the detector takes some short files for UTF-16.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def read_text(path: Path, max_bytes: int) -> str:
    """Raises OSError, or BadInput if the file is too large or is not text."""
    match = from_bytes(
        read_at_most(path, max_bytes),
        cp_isolation=_ENCODINGS,
        threshold=math.inf,  # tables and JSON do not look like prose
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise BadInput("it is not text in a known encoding; save it as UTF-8")
    return str(match)
