"""Tells a fault of the machine from a fault of the config, for compiles and timings alike.

A failed trial excludes its config for good. If a full disk counted as one, the winner would be
whichever config needs no compiler.
"""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

from tuner.core.errors import summary
from tuner.core.trial import Outcome
from tuner.daemon.process import MachineFault, Worker, WorkerLost

_PROBE_BYTES = 2**20  # about what one compile writes
_SIGNS = re.compile(
    "|".join(
        [
            r"\[Errno \d+\]",  # any failed system call; no config makes one
            "No space left on device|Disk quota exceeded|Read-only file system|File too large",
            "Too many open files|Input/output error|Stale file handle|can't start new thread",
            r"\bMemoryError|bad_alloc|(?:Cannot|can't) allocate memory|Memory allocation failure",
            "LLVM ERROR: out of memory|failed to map segment",
            # An assembler or linker that was ended from outside: by SIGHUP, INT, KILL or TERM.
            r"error code -(?:1|2|9|15)\b|Signals\.SIG(?:HUP|INT|KILL|TERM)",
            # Triton builds its launchers with the host's C compiler.
            r"Failed to find C compiler|Python\.h|Command '\['\S*(?:cc|clang)[-\d.]*'",
            r"Cannot find (?:ptxas|cuobjdump|nvdisasm)|ld\.lld not found|libcuda\.so cannot found",
            "has changed on disk",
        ]
    )
)


def checked_call(
    worker: Worker, cache: Path, method: str, seconds: float, /, **arguments: Any
) -> dict[str, Any]:
    """`worker.call`, but a failure that is the machine's raises MachineFault."""
    try:
        reply = worker.call(method, seconds, **arguments)
    except WorkerLost as lost:
        _raise_if_machine_fault(str(lost), cache)
        raise
    if "failure" in reply or reply.get("outcome") in (Outcome.UNFIT, Outcome.CRASHED):
        try:
            _raise_if_machine_fault(reply.get("failure") or reply.get("detail", ""), cache)
        except MachineFault:
            worker.stop()  # it may be the one that has run out of descriptors or memory
            raise
    return reply


def _raise_if_machine_fault(failure: str, cache: Path) -> None:
    """Tools often hide why a write failed, so the folders that they write to are probed too."""
    if cause := failure if _SIGNS.search(failure) else _write_problem(cache):
        raise MachineFault(f"a fault of this machine: {cause}")


def _write_problem(cache: Path) -> str | None:
    for folder in (cache, Path(tempfile.gettempdir())):
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(os.urandom(_PROBE_BYTES))  # zeros could be compressed away
        except OSError as error:
            return f"{folder} cannot be written: {summary(error)}"
    return None
