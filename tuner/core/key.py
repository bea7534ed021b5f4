"""The key of a winner. Applications and the daemon both compute it here, without torch."""

import hashlib
import json
from copy import copy
from functools import cache, lru_cache
from typing import NamedTuple

from tuner.core.build import triton_build
from tuner.core.fields import Shape, shape_text
from tuner.core.source import code_digest
from tuner.core.target import Target
from tuner.core.tunable import Tunable

_compact = json.JSONEncoder(separators=(",", ":")).encode
_loads = lru_cache(64)(json.loads)  # a miss asks several times


class Key(NamedTuple):
    target: str
    kernel: str
    shape: str  # the bucket, as JSON in field order
    source: str  # digest of the kernel's code
    build: str  # Triton's version, build and switches

    @classmethod
    def of(cls, tunable: Tunable, shape: Shape, target: Target) -> "Key":
        bucket = _compact(tunable.bucket(shape))
        return cls(str(target), tunable.name, bucket, source_digest(tunable), triton_build())

    @property
    def bucket(self) -> Shape:
        shape: Shape = copy(_loads(self.shape))
        return shape

    @property
    def unversioned(self) -> "Key":
        """It holds the bans that follow a shape to other versions of its kernel and of Triton."""
        return Key(self.target, self.kernel, self.shape, "", "")

    def __str__(self) -> str:
        """As the command line takes it. The key may come from a spool, so its shape may be junk."""
        try:
            return f"{self.kernel} {shape_text(self.bucket)}"
        except (ValueError, AttributeError, RecursionError):
            return f"{self.kernel} {self.shape}"


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()


@cache
def source_digest(tunable: Tunable) -> str:
    return code_digest(tunable.sources())
