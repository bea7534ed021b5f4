"""The compile worker. It sees no GPU: it fills a Triton cache for a target that it is told."""

import os
from dataclasses import asdict
from typing import Any

from tuner.core.key import Key
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.worker.serve import Reply, serve, tunable_of

_NICENESS = 15


class Compiler:
    def __init__(self) -> None:
        os.nice(_NICENESS)

    def compile(
        self, key: list[str], shape: dict[str, Any], config: dict[str, Any], call: Any, cache: str
    ) -> Reply:
        os.environ["TRITON_CACHE_DIR"] = cache
        known = Key(*key)
        target = Target.parse(known.target)
        binaries = tunable_of(known).compile(shape, Config(config), target, call)
        return {"binaries": [asdict(binary) for binary in binaries]}


if __name__ == "__main__":
    serve(Compiler)
