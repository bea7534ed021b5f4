"""The command's side of an engine's process."""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from time import monotonic
from typing import Any

from tuner.benchmark.offline import OFFLINE
from tuner.core.errors import TunerError
from tuner.daemon.process import OUT_OF_MEMORY, DidNotStart, Killed, Worker, WorkerLost

IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # so that every run makes the same batches

_HUNG_SECONDS, _POLL_SECONDS, _QUIET_SECONDS = 3600.0, 0.5, 30.0
_NO_ROOM = re.compile(
    f"{OUT_OF_MEMORY.pattern}|No available memory for the cache|larger than the available KV"
    "|less than desired GPU memory|exceeds available Mamba cache",
    re.IGNORECASE,
)
_ERROR = re.compile(r"\b\w+(?:Error|Exception): .*")
_OWN_LINE = re.compile(r"(?:^|\] )(tuner: .*)")


class NoRoom(TunerError):
    """An engine lacked GPU memory."""


def _without_needless_compiles() -> dict[str, str]:
    """Each would take nvcc minutes at the start, or fail without it. The user's values stand."""
    settings = {
        "VLLM_USE_FLASHINFER_SAMPLER": "0",  # for top-k and top-p, and the requests are greedy
        "VLLM_DEEP_GEMM_WARMUP": "skip",  # of every batch size: the first round compiles its own
    }
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    if not any(map(shutil.which, ("nvcc", f"{toolkit}/bin/nvcc"))):
        settings["VLLM_USE_DEEP_GEMM"] = "0"  # vLLM 0.24 would choose it all the same
    return {name: value for name, value in settings.items() if name not in os.environ}


class Engine:
    def __init__(
        self, name: str, folder: Path, environment: Mapping[str, str], say: Callable[[str], None]
    ) -> None:
        """`say` gets tuner's lines of the engine's log as they come, and else its latest."""
        self.name, self._say, self._log = name, say, folder / f"{name}.log"
        self._log.touch()
        self._reader = self._log.open(errors="replace")
        self._reader.seek(0, os.SEEK_END)  # past an earlier attempt
        self._said, self._latest = 0.0, "importing vLLM"
        self._caller = ThreadPoolExecutor(1)
        own = OFFLINE | IN_PROCESS | _without_needless_compiles() | {"PYTHONUNBUFFERED": "1"}
        self._worker = Worker(
            "tuner.benchmark.serving.worker", str(self._log), environment={**own, **environment}
        )

    def close(self) -> None:
        """Ends its ranks, compilers and tuning too."""
        self._worker.stop()
        self._caller.shutdown(wait=False)
        self._reader.close()

    def call(self, method: str, doing: str, grace: float = 0.0, **arguments: Any) -> dict[str, Any]:
        pending = self._caller.submit(self._worker.call, method, _HUNG_SECONDS + grace, **arguments)
        lines: list[str] = []
        began = self._said = monotonic()
        while not wait([pending], _POLL_SECONDS).done:
            lines += self._follow()
            if monotonic() - self._said > _QUIET_SECONDS:
                self._tell(f"the {self.name} engine, {monotonic() - began:.0f} s: {self._latest}")
        lines += self._follow()
        try:
            reply = pending.result()
        except DidNotStart as error:
            cause = str(error).partition("did not start: ")[2]
            raise TunerError(f"vLLM cannot be imported: {cause}") from None
        except Killed:
            raise self._failure(f"was killed {doing}", "from outside, or for host memory") from None
        except WorkerLost as lost:
            raise self._failure(f"{lost.outcome} {doing}", str(lost), *_errors(lines)) from None
        if "failure" in reply:
            # A rank's own error is only in the log.
            causes = [each for each in _errors(lines) if each[:40] != reply["failure"][:40]]
            raise self._failure(f"failed {doing}", reply["failure"], *causes)
        return reply

    def _follow(self) -> list[str]:
        lines = self._reader.readlines()
        for found in filter(None, map(_OWN_LINE.search, lines)):
            self._tell(found[1])
        if written := [line.strip() for line in lines if line.strip()]:
            self._latest = written[-1].split("] ", 1)[-1][:120]
        return lines

    def _tell(self, line: str) -> None:
        self._said = monotonic()
        self._say(line)

    def _failure(self, what: str, *causes: str) -> TunerError:
        where = f"Its log is {self._log}"
        if cause := next(filter(_NO_ROOM.search, causes), None):
            return NoRoom(
                "the GPU lacks room for two engines: stop what else runs there, or lower --layers, "
                f"--max-model-len or --max-num-seqs. The {self.name} engine said: {cause}. {where}"
            )
        cause = "; ".join(dict.fromkeys((causes[0], causes[-1])))
        return TunerError(f"the {self.name} engine {what}: {cause}. {where}")


def _errors(lines: list[str]) -> list[str]:
    return [found[0][:300] for found in map(_ERROR.search, lines) if found]
