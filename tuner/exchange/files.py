"""Reads files as people save them, within limits, and collects what an import has found."""

import codecs
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Shape
from tuner.core.files import read_at_most
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.core.trial import Winner
from tuner.core.tunable import Tunable

LARGEST_FILE = 64 * 2**20
MOST_FILES = 10_000

_SUFFIXES = (".json", ".csv", ".tsv")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class NotApplicable(Exception):
    """A file or a row that is sound, but describes something that tuner does not tune."""


@dataclass
class Content:
    """What one file holds."""

    path: Path
    winners: list[tuple[Winner, list[str]]] = field(default_factory=list)  # with bucketed fields
    hints: list[tuple[Key, Config]] = field(default_factory=list)
    shapes: list[tuple[Tunable, Shape]] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # entries, by reason
    not_applicable: str | None = None  # why the whole file was passed over


def expand(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for the JSON and CSV files anywhere below it, but for hidden ones."""
    files: dict[Path, None] = {}
    for path in paths:
        found = False
        for file in _below(path) if path.is_dir() else [path]:
            files[file], found = None, True
            if len(files) > MOST_FILES:
                raise BadInput(f"{path}: one import takes at most {MOST_FILES} files")
        if not found:
            raise BadInput(f"{path}: this folder holds no JSON or CSV file")
    return sorted(files)


def _below(folder: Path) -> Iterable[Path]:
    for path in folder.rglob("*"):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.suffix.lower() in _SUFFIXES and not hidden and path.is_file():
            yield path


def read_text(path: Path) -> str:
    try:
        content = read_at_most(path, LARGEST_FILE)
    except OSError as error:
        raise BadInput(f"it cannot be read: {error.strerror}") from None
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8-sig":
            raise BadInput(f"it is truncated, or is not valid {encoding.upper()}") from None
        text = content.decode("cp1252", errors="replace")
    if "\0" in text:
        raise BadInput("it is not text")
    if not (text := text.rstrip("\x1a")).strip():
        raise BadInput("it is empty")
    return text


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or not text.rstrip().endswith(("}", "]"))
        cause = "it is truncated" if cut else "it is not valid JSON"
        raise BadInput(f"{cause}: {error.msg} (line {error.lineno})") from None
    except BadInput:
        raise
    except (ValueError, RecursionError):
        raise BadInput("its JSON is nested too deeply, or holds a huge number") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise BadInput(f"an object has the key {quoted(name)} twice")
    return found
