"""Finds a function's code in its file. The file is parsed, and none of it is run."""

import inspect
import linecache
import re
import textwrap
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

from tuner.core.key import digest
from tuner.integrations.autotune.declaration import Unreplayable


def source_of(code: CodeType) -> str:
    """From `def` on, as its file has it."""
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    text = "".join(inspect.getblock(lines)) if lines else ""
    start = re.search(r"^[ \t]*def\s+\w+\s*\(", text, re.MULTILINE)
    return textwrap.dedent(text[start.start() :] if start else text)


def text_digest(source: str) -> str:
    lines = map(str.rstrip, textwrap.dedent(source).splitlines())
    return digest(*(line for line in lines if line and not line.lstrip().startswith("#")))


def bytecode_digest(code: CodeType) -> str:
    """Tells apart lambdas that share a line."""
    constants = [each for each in code.co_consts if isinstance(each, int | float | str)]
    return digest(code.co_code, code.co_names, constants)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def find_code(function: Mapping[str, Any]) -> CodeType:
    """Of a described function. It may have moved within its file, but not have changed."""
    file, name = Path(function["file"]), function["name"]
    if not file.is_file():
        raise Unreplayable(f"{file} is not there")
    found = _versions(file, file.stat().st_mtime_ns, name).get(function["source"])
    if not found:
        raise Unreplayable(f"{name} in {file} is not what the application ran")
    return max(found, key=lambda code: bytecode_digest(code) == function["bytecode"])


@lru_cache(maxsize=512)
def _versions(file: Path, _changed: int, name: str) -> dict[str, list[CodeType]]:
    """The functions of that name, by the digest of their source."""
    try:
        module = compile(file.read_bytes(), str(file), "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError):
        return {}
    versions: dict[str, list[CodeType]] = {}
    for code in codes_in(module):
        if code.co_qualname == name:
            versions.setdefault(text_digest(source_of(code)), []).append(code)
    return versions
