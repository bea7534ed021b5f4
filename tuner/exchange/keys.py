"""What this installation knows of a stored key. Its kernel may have changed, or be missing."""

from contextlib import suppress
from enum import StrEnum
from functools import cache

from tuner.core import registry
from tuner.core.build import triton_build
from tuner.core.errors import TunerError, summary
from tuner.core.key import Key, source_digest
from tuner.core.target import Target
from tuner.core.tunable import Tunable
from tuner.db.results import Results


class Standing(StrEnum):
    TUNED = "tuned"
    OUTDATED = "outdated"  # measured on another version of the kernel, or another build of Triton
    SUPERSEDED = "superseded"  # likewise, but its shape has a current winner too


def installed(kernel: str) -> Tunable | None:
    try:
        return registry.find(kernel)
    except (TunerError, OSError):
        return None


class Versions:
    """Compares stored keys with what is installed.

    It keeps its answers, since finding a kernel may scan the installed packages. So one serves
    one pass over the winners. Without `results`, none is known to be superseded.
    """

    def __init__(self, results: Results | None = None) -> None:
        self._results, self._build = results, triton_build()
        self.installed = cache(installed)
        self._source = cache(self._find_source)
        self._current_shapes = cache(self._find_current_shapes)

    def is_current(self, key: Key) -> bool:
        return key.build == self._build and key.source == self._source(key.kernel)

    def has_current(self, key: Key) -> bool:
        """Whether any shape of its kernel and target has a current winner."""
        return bool(self._current_shapes(key.target, key.kernel))

    def standing(self, key: Key) -> Standing:
        if self.is_current(key):
            return Standing.TUNED
        if current := self._current_shapes(key.target, key.kernel):
            with suppress(TunerError):
                if key.shape in current or self.successor(key).shape in current:
                    return Standing.SUPERSEDED
        return Standing.OUTDATED

    def successor(self, key: Key) -> Key:
        """The key that its calls have today. The kernel may have gained a field since."""
        if (tunable := self.installed(key.kernel)) is None:
            raise TunerError(f"{key.kernel} is not installed here")
        if key.source == self._source(key.kernel):
            return key._replace(build=self._build)
        try:
            return Key.of(tunable, tunable.shape(key.bucket), Target.parse(key.target))
        except Exception as error:  # the key may be imported, and the kernel anyone's
            raise TunerError(f"{key.kernel} no longer takes it: {summary(error)}") from None

    def _find_source(self, kernel: str) -> str | None:
        tunable = self.installed(kernel)
        return None if tunable is None else source_digest(tunable)

    def _find_current_shapes(self, target: str, kernel: str) -> set[str]:
        if self._results is None or (source := self._source(kernel)) is None:
            return set()
        return self._results.shapes(target=target, kernel=kernel, source=source, build=self._build)
