"""File operations that several parts need."""

import fcntl
import os
import stat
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


def read_regular(path: Path, max_bytes: int, flags: int = 0) -> bytes:
    """`read_at_most` for tuner's own files. A pipe in their place would block the reader."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | flags)
    try:
        facts = os.fstat(descriptor)
        if not stat.S_ISREG(facts.st_mode):
            raise BadInput("it is not a file")
        if facts.st_size > max_bytes:
            raise BadInput(f"it is too large: the limit is {max_bytes} bytes")
        return os.read(descriptor, facts.st_size)
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
