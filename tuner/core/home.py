"""Where all state lives."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path

# Stands in where the environment names no folder. Nothing can be made under it, even by root.
_NOWHERE = Path(os.devnull, "tuner")
_NO_HOME = "this user has no home folder, or the working folder is gone; set TUNER_HOME"


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def from_environment(cls) -> "Home":
        """Never raises: without a usable path, the home reads as empty and cannot be written."""
        state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        root = os.path.expanduser(os.environ.get("TUNER_HOME") or f"{state}/tuner")
        try:
            return cls(_NOWHERE if root.startswith("~") else Path(root).absolute())
        except OSError:
            return cls(_NOWHERE)

    @property
    def problem(self) -> str | None:
        return _NO_HOME if self.root == _NOWHERE else None

    def create(self) -> None:
        if self.problem:
            raise OSError(self.problem)
        self.root.mkdir(parents=True, exist_ok=True)

    def folder(self, name: str) -> Path:
        """A private subfolder, made if need be."""
        self.create()
        (self.root / name).mkdir(mode=0o700, exist_ok=True)
        return self.root / name

    @property
    def spool(self) -> Path:
        return self.root / "spool"

    @property
    def snapshots(self) -> Path:
        return self.root / "snapshots"

    @property
    def database(self) -> Path:
        return self.root / "tuner.db"

    @property
    def settings(self) -> Path:
        return self.root / "settings.toml"

    @property
    def paused(self) -> Path:
        return self.root / "paused"

    @property
    def log(self) -> Path:
        return self.root / "logs" / "daemon.log"


def write_atomically(path: Path | str, text: str, mode: int = 0o666) -> None:
    """Readers see the old content or the new, never a part.

    A miss is written with this, so it makes as few calls as it can.
    """
    folder, name = os.path.split(path)
    partial = os.path.join(folder, f".{name}.{os.getpid()}.{threading.get_ident()}.tmp")
    content = memoryview(text.encode())
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    try:
        try:
            while content:
                content = content[os.write(descriptor, content) :]
        finally:
            os.close(descriptor)
        os.replace(partial, path)
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise
