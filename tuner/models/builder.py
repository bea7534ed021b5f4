"""Starts the build process (meta_device.py) and asks it. It is reused until it has been idle."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

MAX_CPU_SECONDS = 30.0  # for one build

# Some model classes fetch kernels or backbones from the Hub as they are built.
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "TRANSFORMERS_OFFLINE": "1",
    "USE_HUB_KERNELS": "0",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
}
_TIMEOUTS = (-signal.SIGPROF, -signal.SIGALRM)


def build(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The description of the model that a config stands for, or {"problem": why there is none}."""
    try:
        request = json.dumps([fields, MAX_CPU_SECONDS])
        return _builder(os.getpid()).ask(f"{request}\n".encode())
    except (OSError, RecursionError) as error:
        return {"problem": f"transformers cannot be asked ({error})"}


class _Builder:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def ask(self, request: bytes) -> dict[str, Any]:
        with self._lock:
            was_started = self._process is not None
            reply, status = self._exchange(request)
            if not reply and was_started and status not in _TIMEOUTS:  # it ended while idle
                reply, status = self._exchange(request)
        if reply:
            return dict(json.loads(reply))
        if status in _TIMEOUTS:
            return {"problem": "transformers takes too long to build it"}
        return {"problem": f"transformers' process ended with status {status}"}

    def _exchange(self, request: bytes) -> tuple[bytes, int | None]:
        process = self._process = self._process or _start()
        assert process.stdin and process.stdout
        reply = b""
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(request)
                process.stdin.flush()
            reply = process.stdout.readline()
        finally:
            if not reply.endswith(b"\n"):  # after an interrupt too, or the next reply is this one
                reply = b""
                self._stop()
        return reply, process.returncode

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


@cache
def _builder(pid: int) -> _Builder:
    """One for each process, so that a forked child does not share its parent's pipes."""
    return _Builder()


def _start() -> subprocess.Popen[bytes]:
    # With -P neither the script's folder nor the current one, a checkpoint's perhaps, is imported.
    return subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("meta_device.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | _ENVIRONMENT,
    )
