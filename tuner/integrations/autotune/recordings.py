"""Recordings on disk: `recordings/<key>/` under the home, private to its user.

`call.json` describes one call, and `integers.bin` holds its integer tensors. Neither ever leaves
the node. The daemon deletes a recording once its key is tuned.
"""

import json
import os
import shutil
import stat
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError, summary
from tuner.core.home import Home, write_atomically
from tuner.core.key import Key
from tuner.core.miss import RECORDED_MISS, Miss, recording_folder
from tuner.integrations.autotune.declaration import (
    FORMAT,
    Declaration,
    Unreplayable,
    declarations_of,
)
from tuner.integrations.autotune.files import find_code

Recording = Mapping[str, Any]

CALL, INTEGERS = "call.json", "integers.bin"
MAX_CALL_BYTES = 2**20
MAX_INTEGER_BYTES = 16 * 2**20
_MAX_RECORDINGS, _MAX_BYTES = 1024, 256 * 2**20
_KEPT_VERSIONS = 64


def declare(home: Home, declaration: Declaration) -> None:
    """The version that was declared last is the one that commands mean by the kernel's name."""
    home.folder("autotuned")
    folder = declarations_of(home, declaration.name)
    folder.mkdir(exist_ok=True)
    write_atomically(folder / f"{declaration.source}.json", declaration.text, 0o600)
    with suppress(FileNotFoundError):
        for old in versions(folder)[_KEPT_VERSIONS:]:
            old.unlink()


def versions(folder: Path) -> list[Path]:
    """The newest first."""
    return sorted(folder.glob("[!.]*.json"), key=lambda path: -path.stat().st_mtime_ns)


def is_needed(home: Home, key: Key) -> bool:
    """False if a sound recording is waiting already, as when several ranks meet one miss."""
    try:
        load(home, key)
    except TunerError:
        return True
    return False


def require_space(home: Home) -> None:
    folders = list(home.folder("recordings").iterdir())
    size = 0
    for file in (folder / name for folder in folders for name in (CALL, INTEGERS)):
        with suppress(OSError):
            size += file.stat().st_size
    if len(folders) >= _MAX_RECORDINGS or size >= _MAX_BYTES:
        raise TunerError(f"{home.root / 'recordings'} is full; `tuner daemon start` works it off")


def save(home: Home, key: Key, recording: Recording, integers: bytes = b"") -> None:
    """Readers see all of a recording or none of it."""
    text = json.dumps({"format": FORMAT, **recording})
    if len(text) > MAX_CALL_BYTES:
        save(home, key, {"problem": f"its description is larger than {MAX_CALL_BYTES >> 20} MiB"})
        return
    partial = Path(tempfile.mkdtemp(prefix=".", dir=home.folder("recordings")))
    try:
        (partial / RECORDED_MISS).write_text(Miss(key, 0).encode())
        (partial / CALL).write_text(text)
        (partial / INTEGERS).write_bytes(integers)
        if is_needed(home, key):
            shutil.rmtree(recording_folder(home, key), ignore_errors=True)
            with suppress(OSError):  # another process has just been quicker
                partial.rename(recording_folder(home, key))
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def load(home: Home, key: Key) -> Recording:
    try:
        recording = read(recording_folder(home, key) / CALL)
    except FileNotFoundError:
        raise TunerError("no call of it is recorded on this node; the next miss will be") from None
    if "problem" in recording:
        raise Unreplayable(f"it cannot be replayed: {recording['problem']}")
    try:
        for function in recording["code"]["functions"]:
            find_code(function)
    except (KeyError, TypeError):
        raise TunerError("its recording is damaged") from None
    except Unreplayable as error:
        raise Unreplayable(f"it cannot be replayed: {error}") from None
    return recording


def read(path: Path) -> Recording:
    """A recording or a declaration. Raises FileNotFoundError, or else TunerError."""
    try:
        facts = path.lstat()
        require_own(path)
        if not stat.S_ISREG(facts.st_mode) or facts.st_size > MAX_CALL_BYTES:
            raise ValueError(f"not a file of at most {MAX_CALL_BYTES} bytes")
        data = _parsed(path, facts.st_ino, facts.st_mtime_ns)
    except FileNotFoundError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise TunerError(f"{path} is unreadable: {summary(error)}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise TunerError(f"{path} is not in format {FORMAT}, which this release reads")
    return data


def require_own(path: Path) -> None:
    """These files name code to run, so a daemon takes them from its own user only."""
    if path.lstat().st_uid != os.geteuid():
        raise TunerError(f"{path} belongs to another user than the daemon's")


@lru_cache(maxsize=64)
def _parsed(path: Path, *_version: int) -> Any:
    return json.loads(path.read_bytes())
