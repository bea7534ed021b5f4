"""Child processes that run this copy of tuner, and do not outlive their parent."""

import ctypes
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def python_command(module: str, *arguments: str) -> list[str]:
    """Runs this very copy of tuner, whatever the child's working folder holds."""
    root = str(Path(__file__).parents[2])
    start = (
        f"import runpy, sys; {root!r} in sys.path or sys.path.insert(0, {root!r}); "
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    return [sys.executable, "-P", "-c", start, *arguments]


def die_with_parent() -> None:
    """A closed pipe is not enough: a hung compiler or kernel would never notice it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
