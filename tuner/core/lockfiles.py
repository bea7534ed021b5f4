"""Files that are locked for as long as one process wants, and never longer than it lives.

The locks are POSIX record locks, which a forked child does not inherit. A process loses such a lock
when it closes any descriptor of the file, so it never opens a lock file of its own again.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

_SUFFIX = ".token"  # as the first release names them, whose servers may still be running

_held: dict[str, int] = {}  # descriptors, by file name


def take(folder: Path) -> Path:
    """A new lock file. It is locked before it gets its name, so nobody takes it for a dead one."""
    lock_file = folder / f"{os.getpid()}-{os.urandom(6).hex()}{_SUFFIX}"
    unnamed = lock_file.with_suffix(".tmp")
    descriptor = os.open(unnamed, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _held[lock_file.name] = descriptor
        unnamed.replace(lock_file)
    except OSError:
        _held.pop(lock_file.name, None)
        os.close(descriptor)
        unnamed.unlink(missing_ok=True)
        raise
    return lock_file


def is_ours(lock_file: Path) -> bool:
    """False in a forked child, and once it has been released."""
    return lock_file.name in _held


def release(lock_file: Path) -> None:
    if (descriptor := _held.pop(lock_file.name, None)) is not None:
        with suppress(OSError):
            lock_file.unlink()
        with suppress(OSError):
            os.close(descriptor)


def live_in(folder: Path) -> list[Path]:
    """The lock files that are held. Those of dead processes are removed."""
    try:
        lock_files = [path for path in folder.iterdir() if path.suffix == _SUFFIX]
    except OSError:
        return []
    return [lock_file for lock_file in lock_files if is_ours(lock_file) or _is_locked(lock_file)]


def _is_locked(lock_file: Path) -> bool:
    with suppress(OSError):
        descriptor = os.open(lock_file, os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
        finally:
            os.close(descriptor)
        lock_file.unlink()
    return False


os.register_at_fork(after_in_child=_held.clear)
