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
        return cls(Path(os.path.expanduser(root)).absolute())  # noqa: PTH111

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


def write_atomically(path: Path, text: str, mode: int = 0o666) -> None:
    """Readers see the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.tmp")
    try:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
