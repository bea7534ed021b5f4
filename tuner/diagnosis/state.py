"""The doctor's checks of the home, and of the daemon that serves it."""

import os
from collections.abc import Iterator
from pathlib import Path

from tuner.core.errors import TunerError, summary
from tuner.core.home import Home
from tuner.core.key import triton_build
from tuner.core.settings import Settings
from tuner.daemon import presence
from tuner.db import Store
from tuner.diagnosis.finding import Finding

MOUNTS = Path("/proc/self/mounts")

_NETWORK_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "ceph", "gpfs", "beegfs", "fuse.sshfs")


def check_home(home: Home) -> Iterator[Finding]:
    existing = next(path for path in (home.root, *home.root.parents) if os.path.exists(path))  # noqa: PTH110
    elsewhere = "set TUNER_HOME to a folder of your own on a local disk"
    if (system := _file_system(existing.resolve())).startswith(_NETWORK_SYSTEMS):
        found = f"{home.root} is on {system}, where SQLite's write-ahead log is unsafe"
        yield Finding("home", "problem", found, elsewhere)
    elif not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        found = f"{home.root} cannot be written, so misses are not tuned"
        yield Finding("home", "warning", found, elsewhere)
    else:
        yield Finding("home", "ok", str(home.root))
    for check, read in (("settings", Settings.load), ("database", Store.existing)):
        try:
            read(home)
        except (TunerError, OSError) as error:
            yield Finding(check, "problem", summary(error), f"mend the {check} as that says")


def check_daemon(home: Home) -> Iterator[Finding]:
    theirs = presence.last_report(home).get("triton")
    if theirs is None:
        yield Finding("daemon", "warning", "none is running, so misses wait", "tuner daemon start")
    elif theirs != triton_build():
        found = f"the daemon runs on {theirs}, and this environment on {triton_build()}"
        remedy = "tuner daemon stop, then start it from the server's environment"
        yield Finding("daemon", "problem", found, remedy)
    else:
        yield Finding("daemon", "ok", f"it runs on {theirs}")


def _file_system(path: Path) -> str:
    """Of the deepest mount above `path`; of the latest, if several lie on top of each other."""
    try:
        rows = [line.split() for line in MOUNTS.read_text(errors="replace").splitlines()]
    except OSError:
        return ""
    systems = {Path(row[1].replace("\\040", " ")): row[2] for row in rows if len(row) > 2}
    return next((systems[above] for above in (path, *path.parents) if above in systems), "")
