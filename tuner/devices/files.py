"""Reads sysfs and procfs, where any file may be missing, forbidden or gone a moment later."""

import os
from pathlib import Path


def text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def number(path: Path) -> int | None:
    content = text(path)
    return int(content) if _is_number(content) else None


def properties(path: Path) -> dict[str, int]:
    """A file of `name number` lines."""
    lines = (line.split() for line in text(path).splitlines())
    return {line[0]: int(line[1]) for line in lines if len(line) == 2 and _is_number(line[1])}


def names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except OSError:
        return []


def numbered(folder: Path) -> list[int]:
    """The entries whose names are numbers, sorted as numbers."""
    return sorted(int(name) for name in names(folder) if _is_number(name))


def _is_number(word: str) -> bool:
    return word.isascii() and word.isdigit() and len(word) <= 20
