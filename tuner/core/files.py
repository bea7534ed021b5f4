"""File operations that several parts need."""

import fcntl
from pathlib import Path

from tuner.core.errors import BadInput


def read_at_most(path: Path, max_bytes: int) -> bytes:
    """The whole file. Raises BadInput if it is larger, without reading the rest."""
    with path.open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        limit = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes} bytes"
        raise BadInput(f"it is too large: the limit is {limit}")
    return content


def try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
