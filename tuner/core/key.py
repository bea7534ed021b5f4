"""The key of a winner. Applications and the daemon both compute it here, without torch."""

import hashlib
import json
import os
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tuner.core.fields import Shape, shape_text
from tuner.core.source import code_digest
from tuner.core.target import Target
from tuner.core.tunable import Tunable

# Every distribution that installs the package `triton`, as a folder name spells it.
_TRITON_DISTRIBUTIONS = ("triton", "triton_rocm", "pytorch_triton", "pytorch_triton_rocm")
NO_TRITON = "none"

_compact = json.JSONEncoder(separators=(",", ":")).encode


class Key(NamedTuple):
    target: str
    kernel: str
    shape: str  # the bucket, as JSON in field order
    source: str  # digest of the kernel's code
    build: str  # Triton's distribution and version

    @classmethod
    def of(cls, tunable: Tunable, shape: Shape, target: Target) -> "Key":
        bucket = _compact(tunable.bucket(shape))
        return cls(str(target), tunable.name, bucket, source_digest(tunable), triton_build())

    @property
    def bucket(self) -> Shape:
        shape: Shape = json.loads(self.shape)
        return shape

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


@cache
def triton_build() -> str:
    """Such as `triton-3.6.0`, from the metadata folder beside the `triton` that would be imported.

    importlib.metadata would take ten times as long as the rest of a first lookup.
    """
    for folder in sys.path:
        if not Path(folder, "triton", "__init__.py").is_file():
            continue
        installed = (entry.name.lower().rpartition(".") for entry in os.scandir(folder or "."))
        builds = sorted(
            stem
            for stem, _, suffix in installed
            if suffix == "dist-info" and stem.partition("-")[0] in _TRITON_DISTRIBUTIONS
        )
        if builds:
            return "+".join(builds)
        break
    return _build_from_metadata()


def _build_from_metadata() -> str:
    """For editable and other unusual installs."""
    from importlib import metadata

    for name in _TRITON_DISTRIBUTIONS:
        try:
            return f"{name}-{metadata.version(name)}"
        except metadata.PackageNotFoundError:
            continue
    return NO_TRITON
