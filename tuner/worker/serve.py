"""A worker's side of the pipe: one JSON request on a line, then one JSON reply on a line."""

import json
import os
import resource
import sys
from collections.abc import Callable
from typing import Any

from tuner.core import registry
from tuner.core.build import triton_build
from tuner.core.children import die_with_parent
from tuner.core.errors import TunerError, summary
from tuner.core.key import Key, source_digest
from tuner.core.tunable import Tunable

Reply = dict[str, Any]


def serve(start: Callable[[], Any]) -> None:
    """Each request calls a method of what `start` returns. An exception is replied as `failure`."""
    die_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected here
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # compilers and kernels print

    def answer(reply: Reply) -> None:
        replies.write(json.dumps(reply) + "\n")
        replies.flush()

    worker = start()
    answer({})
    for line in sys.stdin:
        request = json.loads(line)
        try:
            answer(getattr(worker, request.pop("method"))(**request))
        except Exception as error:
            answer({"failure": _failure(error)})


def tunable_of(key: Key) -> Tunable:
    """A worker is younger than its daemon, and may have started after an upgrade."""
    tunable = registry.of(key)
    if (source_digest(tunable), triton_build()) != (key.source, key.build):
        raise TunerError(f"{key.kernel} or Triton has changed on disk; restart the daemon")
    return tunable


def _failure(error: BaseException) -> str:
    """Triton wraps whatever goes wrong while it compiles, a failed system call too."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    return summary(next((e for e in chain if isinstance(e, OSError | MemoryError)), error))
