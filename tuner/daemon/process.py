"""The daemon's side of a worker: a child process that answers within a time limit, or is killed."""

import json
import os
import re
import select
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic
from typing import Any

import psutil

from tuner.core.children import python_command
from tuner.core.errors import TunerError
from tuner.core.trial import Outcome

_START_SECONDS = 180.0
_STDERR_TAIL_BYTES = 2048
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# As torch, the drivers and the BLAS libraries say it.
OUT_OF_MEMORY = re.compile("out of memory|OutOfMemory|ALLOC_FAILED", re.IGNORECASE)

# Linux kills a worker when the thread that started it ends, so one lasting thread starts all.
_starter = ThreadPoolExecutor(1, thread_name_prefix="starter")


class WorkerLost(Exception):
    """It crashed or hung on this request."""

    def __init__(self, outcome: Outcome, detail: str) -> None:
        super().__init__(detail)
        self.outcome = outcome


class DidNotStart(TunerError):
    """No request is at fault: the worker was lost before its first."""


class Postponed(Exception):
    """The job must stop for now, through no fault of its own."""

    def __init__(self, reason: str | None = None, seconds: float = 0) -> None:
        super().__init__(reason)
        self.reason, self.seconds = reason, seconds


class MachineFault(Postponed, TunerError):
    """The machine failed a worker, not the config: a full disk, say. See `faults`."""

    # Set for a fault that a config can cause too: how it is recorded once that is the only cause.
    outcome: Outcome | None = None


class Killed(MachineFault):
    """By an operator, or by the kernel when the host is short of memory."""

    outcome = Outcome.NO_MEMORY


class Starved(MachineFault):
    """It missed its time limit while it was waiting for a core."""

    outcome = Outcome.UNFIT


class Worker:
    """One thread at a time may call it. Any thread may stop it.

    One that is late while runnable, with under `min_cpu_share` of that time on a core, was starved.
    """

    def __init__(
        self,
        module: str,
        *arguments: str,
        environment: Mapping[str, str],
        descriptors: Sequence[int] = (),
        min_cpu_share: float = 0.1,
    ) -> None:
        self.calls, self._min_cpu_share = 0, min_cpu_share
        self._module, self._ready, self._stopped = module, False, False
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        inherited = {n: value for n, value in os.environ.items() if n != "TUNER_DATABASE_URL"}
        self._process = _starter.submit(
            lambda: subprocess.Popen(
                python_command(module, *arguments),
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors,
                env={**inherited, **one_thread, "TUNER_MODE": "off", **environment},
                start_new_session=True, pass_fds=descriptors,
            )
        ).result()  # fmt: skip

    @property
    def is_alive(self) -> bool:
        return not self._stopped and not self.has_ended

    @property
    def is_spent(self) -> bool:
        """One that ended as it started is not, until a call has raised the cause."""
        return self._stopped or (self._ready and self.has_ended)

    @property
    def has_ended(self) -> bool:
        """One that has been stopped may take a while yet, in the GPU's driver."""
        return self._process.poll() is not None

    def call(self, method: str, seconds: float, **arguments: Any) -> dict[str, Any]:
        assert self._process.stdin is not None
        if not self._ready:
            try:
                self._reply(_START_SECONDS)
            except WorkerLost as lost:
                raise DidNotStart(f"{self._module} did not start: {lost}") from None
            self._ready = True
        self.calls += 1
        with suppress(BrokenPipeError):  # reading the reply tells how it ended
            self._process.stdin.write(json.dumps({"method": method, **arguments}).encode() + b"\n")
            self._process.stdin.flush()
        return self._reply(seconds)

    def stop(self) -> None:
        self._stopped = True
        self._kill()

    def _reply(self, seconds: float) -> dict[str, Any]:
        assert self._process.stdout is not None
        pipe, line, deadline = self._process.stdout.fileno(), b"", monotonic() + seconds
        cpu_before, _ = self._cpu_use()
        readable = select.poll()
        readable.register(pipe, select.POLLIN)
        while not line.endswith(b"\n"):
            if not readable.poll(1000 * max(deadline - monotonic(), 0)):
                raise self._timeout(seconds, cpu_before)
            if not (chunk := os.read(pipe, 1 << 16)):
                raise self._ending()
            line += chunk
        reply: dict[str, Any] = json.loads(line)
        return reply

    def _timeout(self, seconds: float, cpu_before: float) -> Exception:
        cpu_after, is_runnable = self._cpu_use(with_children=True)
        self.stop()
        late, used = f"no answer within {seconds:g} s", max(cpu_after - cpu_before, 0)
        if is_runnable and used < self._min_cpu_share * seconds:
            return Starved(f"{self._module} was starved: {late}, after {used:.1f} s of CPU time")
        return WorkerLost(Outcome.HUNG, late)

    def _cpu_use(self, with_children: bool = False) -> tuple[float, bool]:
        """Its CPU seconds so far, and whether it would run now if it were let."""
        seconds, is_runnable = 0.0, False
        with suppress(psutil.Error):
            worker = psutil.Process(self._process.pid)
            for process in [worker, *(worker.children(recursive=True) if with_children else ())]:
                seconds += sum(process.cpu_times()[:4])  # with that of the children it has reaped
                is_runnable |= process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_STOPPED)
        return seconds, is_runnable

    def _ending(self) -> Exception:
        if self._stopped:
            return Postponed()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.stop()
        status = self._process.returncode or 0
        if -status in _OUTSIDE_SIGNALS:
            return Killed(f"{self._module} was killed from outside")
        size = os.fstat(self._errors.fileno()).st_size
        tail = os.pread(
            self._errors.fileno(), _STDERR_TAIL_BYTES, max(size - _STDERR_TAIL_BYTES, 0)
        )
        lines = tail.decode(errors="replace").replace("\0", "").strip().split("\n")
        # Lines of advice follow the error of a GPU context that found no memory.
        causes = [] if self._ready else list(filter(OUT_OF_MEMORY.search, lines))
        cause = causes[-1][:300] if causes else lines[-1][-300:]
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return WorkerLost(Outcome.CRASHED, f"{how}: {cause}".rstrip(": "))

    def _kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with the assemblers it has started
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
