"""Runs a query in a child process, since vendor libraries print, crash, hang and break `fork`."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError

# The first call into a driver can take seconds for each card, and importing torch far longer.
SECONDS = {"amdsmi": 20.0, "nvidia": 30.0, "torch": 90.0}

_MARK = "tuner-answer:"
# The alarm ends a hung child whose parent was killed; _exit skips the libraries' exit handlers.
_PROGRAM = f"""
import importlib, json, os, signal, sys
signal.alarm(int(sys.argv[2]))
sys.path[:] = sys.argv[3:]
from tuner.core.errors import summary
try:
    reply = {{"answer": importlib.import_module(sys.argv[1]).query()}}
except Exception as error:
    reply = {{"error": summary(error)}}
print("\\n{_MARK}" + json.dumps(reply, default=str), flush=True)
os._exit(0)
"""


class ProbeFailed(TunerError):
    """A query gave no answer."""


def ask(library: str) -> Any:
    """What `query()` returns in the module `queries.ask_<library>`."""
    output, status = _run(library, SECONDS[library])
    for line in output.splitlines():
        if line.startswith(_MARK):
            reply = json.loads(line.removeprefix(_MARK))
            if "error" in reply:
                raise ProbeFailed(f"the {library} probe failed: {reply['error']}")
            return reply["answer"]
    ending = f"signal {-status}" if status < 0 else f"status {status}"
    raise ProbeFailed(f"the {library} probe ended with {ending} and no answer")


def _run(library: str, seconds: float) -> tuple[str, int]:
    paths = [*map(str, sys.path), str(Path(__file__).parents[2])]
    arguments = [f"tuner.devices.queries.ask_{library}", str(int(seconds) + 5), *paths]
    try:
        process = subprocess.Popen(
            [sys.executable or "python3", "-P", "-c", _PROGRAM, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    except OSError as error:
        raise ProbeFailed(f"the {library} probe could not start: {error}") from error
    try:
        return process.communicate(timeout=seconds)[0].decode(errors="replace"), process.returncode
    except subprocess.TimeoutExpired:
        raise ProbeFailed(f"the {library} probe gave no answer in {seconds:g} s") from None
    finally:
        process.kill()
        if process.stdout:
            process.stdout.close()
        # A process stuck inside a driver outlives SIGKILL, so this wait has a limit too.
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
