"""Repairs that were made to a home, kept so that a user hears of those made by a daemon.

Each is one line in a file of `incidents/`. One that lost something ends in `.new` until a command
has shown it.
"""

import logging
import time
from contextlib import suppress
from pathlib import Path

from tuner.core.errors import BadInput
from tuner.core.files import read_regular
from tuner.core.home import Home, write_atomically

log = logging.getLogger(__name__)

FOLDER = "incidents"
_MAX_KEPT, _KEPT_SECONDS = 16, 7 * 86_400
_MAX_BYTES = 16 * 1024


def record(home: Home, text: str, *, is_loss: bool) -> None:
    log.warning("%s", text)
    with suppress(OSError):
        name = f"{time.time_ns()}.{'new' if is_loss else 'txt'}"
        write_atomically(home.folder(FOLDER) / name, text.encode(errors="replace").decode())
        for suffix in ("new", "txt"):
            for old in sorted((home.root / FOLDER).glob(f"*.{suffix}"))[:-_MAX_KEPT]:
                old.unlink()


def recent(home: Home) -> list[str]:
    """Those of the last week, oldest first."""
    return list(_read(home).values())


def take_losses(home: Home) -> list[str]:
    """Those that no command has shown yet. The caller shows them."""
    losses = {path: text for path, text in _read(home).items() if path.suffix == ".new"}
    for path in losses:
        with suppress(OSError):
            path.rename(path.with_suffix(".txt"))
    return list(losses.values())


def _read(home: Home) -> dict[Path, str]:
    found, paths = {}, []
    with suppress(OSError):
        paths = sorted((home.root / FOLDER).glob("[0-9]*"))
    for path in paths:
        with suppress(OSError, BadInput):
            if (when := path.stat().st_mtime) > time.time() - _KEPT_SECONDS:
                text = read_regular(path, _MAX_BYTES).decode(errors="replace")
                found[path] = f"{time.strftime('%F %T', time.localtime(when))}: {text}"
    return found
