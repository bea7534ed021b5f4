"""Digests of source code: what a winner's key and a binary's key both depend on.

Files are scanned with regular expressions and never imported. A first lookup waits for this, and
`ast` would take ten times as long.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

_KERNELS = Path(__file__).resolve().parents[1] / "kernels"
_DTYPES = Path(__file__).resolve().with_name("dtypes.py")

_LONG_STRING = r'"""(?:[^"\\]+|\\.|"(?!""))*+"""'
_LITERAL_OR_COMMENT = re.compile(
    rf""":(?<!["'\s]:)(?:[ \t]*(?:\#[^\n]*)?\n)++[ \t]*{_LONG_STRING}(?=[ \t]*\n)  # a docstring
    |{_LONG_STRING}|'''.*?'''|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'
    |\#[^\n]*""".encode(),
    re.VERBOSE | re.DOTALL,
)
_IMPORT = re.compile(rb"\n *(?:from +(\.*)([\w.]*) +)?import +(\([^)]*\)|[^\n]*)")


def code_digest(files: Iterable[Path]) -> str:
    """In Python files, comments, docstrings and blank lines do not count."""
    return hashlib.blake2b(b"\0".join(map(_code, files)), digest_size=12).hexdigest()


@cache
def import_closure(module: str, file: Path) -> tuple[Path, ...]:
    """The module's file, and all kernel code that it imports, however indirectly.

    Kernel code is that of the module's own package, of `tuner.kernels`, and the dtype table.
    """
    file, top = file.resolve(), module.partition(".")[0]
    root = file.parents[module.count(".") + (file.name == "__init__.py")]
    roots = {top: root, "tuner": _KERNELS.parents[1]}
    found = [file]
    for importer in found:
        for path in _imports(importer, roots):
            is_kernel_code = _KERNELS in path.parents or _KERNELS.parent not in path.parents
            if path not in found and (is_kernel_code or path == _DTYPES):
                found.append(path)
    return tuple(found)


def _imports(importer: Path, roots: dict[str, Path]) -> Iterator[Path]:
    for dots, package, listed in _IMPORT.findall(_code(importer)):
        for name in re.findall(r"([\w.]+)(?: +as +\w+)?", listed.decode()):
            parts = [*filter(None, package.decode().split(".")), *name.split(".")]
            if folder := importer.parents[len(dots) - 1] if dots else roots.get(parts[0]):
                # The name is a submodule, or else something in the module before it.
                yield from _module_file(folder, *parts) or _module_file(folder, *parts[:-1])


@cache
def _module_file(folder: Path, *parts: str) -> list[Path]:
    stem = folder.joinpath(*parts)
    return [path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()]


@cache
def _code(file: Path) -> bytes:
    content = file.read_bytes()
    if file.suffix != ".py":
        return content
    # The colon lets a module's docstring look like any other.
    text = b"module:\n" + content.replace(b"\r\n", b"\n") + b"\n"
    lines = _LITERAL_OR_COMMENT.sub(_without_prose, text).split(b"\n")
    return b"\n".join(filter(None, map(bytes.rstrip, lines)))


def _without_prose(match: re.Match[bytes]) -> bytes:
    text = match[0]
    return b"" if text.startswith(b"#") else b":" if text.startswith(b":") else text
