"""Files that are locked for as long as one process wants, and never longer than it lives.

The locks are POSIX record locks, which a forked child does not inherit. A process loses such a lock
when it closes any descriptor of the file, so it never opens a token of its own again.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

_SUFFIX = ".token"

_ours: dict[str, int] = {}  # descriptors, by the token's name


def take(folder: Path) -> Path:
    """A new token. It is locked before it gets its name, so nobody takes it for a dead one."""
    token = folder / f"{os.getpid()}-{os.urandom(6).hex()}{_SUFFIX}"
    unnamed = token.with_suffix(".tmp")
    descriptor = os.open(unnamed, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _ours[token.name] = descriptor
        unnamed.replace(token)
    except OSError:
        _ours.pop(token.name, None)
        os.close(descriptor)
        unnamed.unlink(missing_ok=True)
        raise
    return token


def is_ours(token: Path) -> bool:
    """False in a forked child, and once it has been given up."""
    return token.name in _ours


def give_up(token: Path) -> None:
    if (descriptor := _ours.pop(token.name, None)) is not None:
        with suppress(OSError):
            token.unlink()
        with suppress(OSError):
            os.close(descriptor)


def live_in(folder: Path) -> list[Path]:
    """The tokens that are held. Those of dead processes are removed."""
    try:
        tokens = [path for path in folder.iterdir() if path.suffix == _SUFFIX]
    except OSError:
        return []
    return [token for token in tokens if is_ours(token) or _is_locked(token)]


def _is_locked(token: Path) -> bool:
    with suppress(OSError):
        descriptor = os.open(token, os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
        finally:
            os.close(descriptor)
        token.unlink()
    return False


os.register_at_fork(after_in_child=_ours.clear)
