"""Finds and opens the files of an import, within limits, and collects what each one holds."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuner.core.errors import BadInput
from tuner.core.fields import Shape
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.core.trial import Winner
from tuner.core.tunable import Tunable
from tuner.text import read_text

MAX_FILE_BYTES = 128 * 2**20  # an export of 100,000 winners has about 70 MiB
MAX_FILES = 10_000
MAX_NAMED_FAULTS = 100  # in one file; the rest are only counted

_SUFFIXES = (".json", ".csv", ".tsv")
_CONTAINER_COST = 4  # a dict or a list takes the memory of about this many scalars


class NotApplicable(Exception):
    """A file or an entry that is sound, but describes something that tuner does not tune."""


@dataclass
class Content:
    """What one file holds."""

    path: Path
    winners: list[tuple[Winner, list[str]]] = field(default_factory=list)  # with bucketed fields
    hints: list[tuple[Key, Config]] = field(default_factory=list)  # warm-start configs
    shapes: list[tuple[Tunable, Shape]] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # entries, by reason
    faults: list[str] = field(default_factory=list)  # the first malformed entries
    not_applicable: str | None = None  # why a sound file was passed over
    problem: str | None = None  # why the file cannot be read

    @contextmanager
    def entry(self, where: str) -> Iterator[None]:
        """Confines an error to one entry or row, which is counted in `skipped`."""
        try:
            yield
        except NotApplicable as reason:
            self.skipped[str(reason)] += 1
        except BadInput as error:
            if len(self.faults) < MAX_NAMED_FAULTS:
                self.faults.append(fault := f"{where}: {error}")
            else:
                fault = "further malformed entries"
            self.skipped[fault] += 1

    @contextmanager
    def whole_file(self) -> Iterator[None]:
        """Confines an error to this file, of which nothing is then imported."""
        try:
            yield
        except NotApplicable as reason:
            self.not_applicable = str(reason)
        except BadInput as error:
            self.reject(str(error))
        except OSError as error:
            self.reject(f"it cannot be read: {error.strerror}")
        except MemoryError:  # the limits keep this from happening with an ordinary ulimit
            self.reject("there is not enough memory to read it")

    def reject(self, problem: str) -> None:
        self.winners, self.hints, self.shapes, self.problem = [], [], [], problem
        self.skipped = Counter({f"the whole file: {problem}": 1})


def expand(paths: Iterable[Path]) -> list[Content]:
    """A folder stands for the JSON and CSV files anywhere below it, but for hidden ones."""
    contents: dict[Path, Content] = {}
    for path in paths:
        try:
            path.stat()
        except OSError as error:  # a mistyped argument, so nothing is imported
            raise BadInput(f"{path}: it cannot be read: {error.strerror}") from None
        for content in _below(path) if path.is_dir() else [Content(path)]:
            contents[content.path] = content
            if len(contents) > MAX_FILES:
                raise BadInput(f"{path}: one import takes at most {MAX_FILES} files")
    return [contents[path] for path in sorted(contents)]


def _below(folder: Path) -> Iterator[Content]:
    errors: list[OSError] = []
    is_empty = True
    for parent, folders, names in os.walk(folder, onerror=errors.append):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in names:
            if name.lower().endswith(_SUFFIXES) and not name.startswith("."):
                content, is_empty = Content(Path(parent, name)), False
                with content.whole_file():
                    if not content.path.is_file():  # opening a FIFO would block
                        raise BadInput("it is a broken link, or not a regular file")
                yield content
    problems = {Path(error.filename): f"it cannot be read: {error.strerror}" for error in errors}
    if is_empty and not problems:
        problems[folder] = "this folder holds no JSON or CSV file"
    for path, problem in problems.items():
        content = Content(path)
        content.reject(problem)
        yield content


def read(path: Path) -> str:
    text = read_text(path, MAX_FILE_BYTES).rstrip("\x1a")  # DOS's end-of-file mark
    if not text or text.isspace():
        raise BadInput("it is empty")
    return text


def parse_json(text: str, max_values: int) -> Any:
    """Parsed JSON can take 25 times the memory of its text, so its values are counted first."""
    if text.count(",") + _CONTAINER_COST * (text.count("{") + text.count("[")) > max_values:
        raise BadInput("it is too large: it has more values than a file of tuning results can")
    try:
        return json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        if "\0" in text[:4]:  # UTF-16 that is cut, or has no byte order mark
            raise BadInput("it is not text in a known encoding; save it as UTF-8") from None
        body = text.rstrip()
        is_cut = error.pos >= len(body) or (error.pos > 0 and not body.endswith(("}", "]")))
        cause = "it is truncated" if is_cut else "it is not valid JSON"
        raise BadInput(f"{cause}: {error.msg} (line {error.lineno})") from None
    except (ValueError, RecursionError):
        raise BadInput("its JSON is nested too deeply, or holds a huge number") from None


class _Conflict:
    """The value of a key that is repeated with another value. No reader accepts it."""

    def __repr__(self) -> str:
        return "two values under a repeated key"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        found |= {name: _Conflict() for name, value in pairs if value != found[name]}
    return found
