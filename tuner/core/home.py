"""Where all state lives."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def from_environment(cls) -> "Home":
        state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        root = os.environ.get("TUNER_HOME") or f"{state}/tuner"
        # Unlike Path.expanduser, this does not raise for a user who has no home folder.
        return cls(Path(os.path.expanduser(root)).absolute())

    def folder(self, name: str) -> Path:
        """A private subfolder, made if need be."""
        self.root.mkdir(parents=True, exist_ok=True)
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
