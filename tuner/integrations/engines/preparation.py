"""Tunes and compiles a workload while its server starts.

Both happen in a child process, `cli/prepare.py`, so the server opens no database and runs no
candidate.
"""

import json
import math
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from tuner import client
from tuner.client.pinning import pin_snapshot
from tuner.core.children import python_command
from tuner.core.errors import TunerError
from tuner.integrations.engines.budget import MORE_TIME, Budget
from tuner.integrations.engines.workload import Wanted
from tuner.kernels.runtime.binaries import binary_folder
from tuner.kernels.runtime.binding import StandIns
from tuner.kernels.runtime.plan import Call
from tuner.kernels.runtime.planned import PlannedTunable
from tuner.kernels.runtime.preload import Preload

Log = Callable[[str], None]
Calls = Iterable[tuple[PlannedTunable, Call]]

_GRACE_SECONDS = 60.0  # after its deadline, for a tuning that does not end by itself
_COMPILE_SECONDS = 900.0
_ROUNDS = 4  # a winner, the default and two fallbacks


class Limit(NamedTuple):
    budget: float  # seconds, for all starts together
    deadline: float  # of this start, on the monotonic clock
    spare: float = 0.0  # seconds before it, which only shapes without any winner may use


class _Child:
    def __init__(self, task: str, seconds: float, **request: Any) -> None:
        with tempfile.TemporaryFile("w+") as file:
            json.dump(request, file)
            file.seek(0)
            self._process = subprocess.Popen(
                python_command("tuner.cli.prepare", task, str(os.getpid())),
                stdin=file, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                text=True, errors="replace", env={**os.environ, "TUNER_MODE": "off"},
            )  # fmt: skip
        self._deadline = time.monotonic() + seconds
        self._limit = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._process.kill)
        self._limit.daemon = True
        self._limit.start()

    def wait(self, log: Log) -> None:
        """Passes on what it prints."""
        line = ""
        with self._process:
            try:
                for line in self._process.stdout or ():
                    log(line.rstrip())
                status, is_late = self._process.wait(), time.monotonic() >= self._deadline
            finally:
                self._limit.cancel()
                self._process.kill()
        if status and is_late:
            raise TunerError("its time was up")
        if status:
            raise TunerError(f"its process ended with status {status}: {line.strip()}")


def tune(
    shapes: Sequence[Wanted], device: torch.device, limit: Limit, ranks: int, log: Log
) -> None:
    """Each of the host's `ranks` calls this, and the queue shares the work among them."""
    session, began = client.current(), time.monotonic()
    budget = Budget(session.home, (each.key for each in shapes), limit.budget)
    untuned = sum(session.snapshot().winner(each.key) is None for each in shapes)
    if not untuned and not (budget.unfinished and budget.seconds_left(0) > 0):
        log(f"all {len(shapes)} shapes were tuned before")
    elif began >= limit.deadline or budget.seconds_left(untuned) <= 0:
        budget.spend(max(untuned, budget.unfinished), budget.is_stuck)
        outlook = "more time does not mend what is left" if budget.is_stuck else MORE_TIME
        log(f"{len(shapes) - untuned} of {len(shapes)} shapes are tuned; {outlook}")
    else:
        _Child(
            "tune", limit.deadline - began + _GRACE_SECONDS, shapes=shapes,
            index=device.index or 0, ranks=ranks, began=began, limit=limit,
        ).wait(log)  # fmt: skip


def pin_new_winners() -> None:
    """Once all ranks have tuned and hold their GPUs, so that all of them get the same."""
    os.environ["TUNER_SNAPSHOT"] = pin_snapshot(client.current().home)


class Compilation:
    """`start` compiles in the background, beside the engine's own start. `finish` has the rest."""

    def __init__(self, device: torch.device, log: Log) -> None:
        self._device, self._log = device, log
        self._child: _Child | None = None
        self._compiled: set[str] = set()

    def start(self, calls: Calls) -> None:
        self._start(Preload(calls, self._device))

    def finish(self, calls: Calls, deadline: float = math.inf) -> StandIns:
        """At `deadline` the compilers are stopped. What they have made stays in the cache."""
        began = time.monotonic()
        preload = Preload(calls, self._device)
        self._wait()
        for _ in range(_ROUNDS):
            if not preload.is_done and time.monotonic() < deadline:
                self._start(preload, deadline)
                self._wait()
                if time.monotonic() < deadline:  # or else a missing binary would count as a failure
                    preload.load()
        self._log(
            f"{len(preload.loaded)} binaries are loaded, {len(self._compiled)} were compiled; "
            f"the start waited {time.monotonic() - began:.1f} s for that"
        )
        return preload.stand_ins()

    def _start(self, preload: Preload, deadline: float = math.inf) -> None:
        if requests := preload.missing():
            self._compiled.update(marker for each in requests for marker in each["markers"])
            folder, seconds = binary_folder(), min(_COMPILE_SECONDS, deadline - time.monotonic())
            self._child = _Child("compile", seconds, requests=requests, folder=folder)

    def _wait(self) -> None:
        child, self._child = self._child, None
        try:
            if child is not None:
                child.wait(self._log)
        except TunerError as error:  # what it did compile is still loaded
            self._log(f"compiling ended early, since {error}")
