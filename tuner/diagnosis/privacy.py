"""Takes what could tell whose machine this is out of messages from drivers and libraries."""

import getpass
import re
import socket
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from tuner.core.home import Home

_PATTERNS = (
    ("<path>", r"""(?<=')[~/][^']*(?=')|(?<=")[~/][^"]*(?=")"""),  # it may hold spaces
    ("<path>", r"""(?<![^\s'"(\[=,])(?!/dev/(?:kfd|dri)\b)[^\s'"(\[=,]*/[\w.][^\s'")\],]*"""),
    ("<uuid>", r"\b(?:GPU|MIG)-[0-9a-f-]{8,}|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"),
    (r"\1<pid>", r"\b((?:process|pid)\W{1,3})\d+"),
    ("<address>", r"(?<![\w.+-])\d{1,3}(?:\.\d{1,3}){3}\b"),
)


def scrubbed(text: str) -> str:
    folders, names = _of_this_machine()
    for folder in folders:  # their spaces would hide the rest from the pattern
        text = text.replace(folder, folder.replace(" ", "_"))
    for stand_in, pattern in _PATTERNS:
        text = re.sub(pattern, stand_in, text, flags=re.IGNORECASE)
    for name in names:
        text = re.sub(rf"(?<![a-z0-9<]){re.escape(name)}(?![a-z0-9])", "<name>", text, flags=re.I)
    return text


@cache
def _of_this_machine() -> tuple[list[str], list[str]]:
    """Its folders, and the names of the host and the user. Each comes before its prefixes."""
    host = socket.gethostname()
    folders, names = {sys.prefix, str(Home.from_environment().root)}, {host, host.partition(".")[0]}
    for ask in (Path.home, Path.cwd, tempfile.gettempdir):
        with suppress(OSError, RuntimeError):
            folders.add(str(ask()))
    with suppress(OSError, KeyError):  # a user may have no passwd entry
        names.add(getpass.getuser())
    return sorted(folders, reverse=True), sorted(names - {""}, reverse=True)
