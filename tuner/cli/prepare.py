"""The child process in which a starting server tunes and compiles. It reads one JSON request."""

import json
import os
import sys
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from tuner.cli.output import say
from tuner.core.children import die_with_parent
from tuner.core.errors import TunerError, summary
from tuner.core.home import Home, write_atomically
from tuner.core.key import Key, digest
from tuner.core.space import Config
from tuner.daemon.compilers import Compilers, pool_size
from tuner.integrations.engines.engine import SERVER_PID
from tuner.settings import Settings

_WATCH_SECONDS = 0.2


def compile_binaries(home: Home, requests: list[dict[str, Any]], folder: str) -> None:
    """Ranks take turns with all the cores, so the later ones find most of theirs done."""
    with (
        FileLock(Path(folder, "tuner-ready.lock")),
        closing(Compilers(Settings.load(home), Path(folder))) as compilers,
    ):
        work = [
            compilers.submit(Key(*each["key"]), Config(each["config"]), call=each["call"], kind=i)
            for i, each in enumerate(requests)
            if not all(map(os.path.exists, each["markers"]))
        ]
        for problem in {each.result().problem for each in work} - {None}:
            say(f"a config is passed over: {problem}")


def tune(
    home: Home, shapes: list[Any], index: int, budget: float, began: float, ranks: int
) -> None:
    """`budget` is for all starts of this workload together, so the next one need not wait."""
    from tuner.cli.progress import clock, name_problems, shown_progress
    from tuner.daemon import foreground
    from tuner.daemon.capabilities import Capabilities
    from tuner.db import Store
    from tuner.devices import detect

    settings, devices = Settings.load(home), [each for each in detect() if each.index == index]
    settings = replace(settings, compile_workers=max(pool_size(settings) // ranks, 1))
    sizes = {Key(*key): its_sizes for key, its_sizes in shapes}
    problem = Capabilities(devices).problem
    problems = {key: why for key in sizes if (why := problem(key))}
    name_problems(problems, "cannot be tuned")
    keys = [key for key in sizes if key not in problems]
    record = home.folder("budgets") / digest(sorted(keys))
    with Store(home) as store:
        needed = foreground.unfinished(store, keys)
        if needed and (seconds := budget - _spent(record, len(needed))) > 0:
            before = len(keys) - len(needed)
            say(f"tuning {len(needed)} shapes for at most {clock(seconds)}; {before} tuned before")
            with shown_progress(store, len(needed), logged=True) as show:
                foreground.tune(
                    store, settings, devices, needed, show, seconds=began + seconds - time.time(),
                    sizes={key: sizes[key] for key in needed if sizes[key]}, precompile=False,
                )  # fmt: skip
            needed = foreground.unfinished(store, keys)
            write_atomically(record, json.dumps([budget, len(needed)]))
        else:
            store.publisher.publish()  # a start that was killed has not
    rest = "; a longer time goes on with the others" if needed else ""
    say(f"{len(keys) - len(needed)} of {len(keys)} shapes are tuned{rest}")


def _spent(record: Path, untuned: int) -> float:
    """By earlier starts. It does not count once winners have been lost."""
    with suppress(OSError, ValueError, TypeError):
        seconds, left = json.loads(record.read_bytes())
        if untuned <= left:
            return float(seconds)
    return 0.0


def _end_with_server() -> None:
    """A rank outlives a front end that is killed, and would go on tuning for nobody."""
    pid = os.environ.get(SERVER_PID)

    def is_ancestor() -> bool:
        return any(str(each.pid) == pid for each in psutil.Process().parents())

    if is_ancestor():
        while is_ancestor():
            time.sleep(_WATCH_SECONDS)
        os._exit(1)


def main(task: str, parent: str) -> None:
    die_with_parent()
    if os.getppid() != int(parent):
        return
    threading.Thread(target=_end_with_server, daemon=True).start()
    try:
        run = tune if task == "tune" else compile_binaries
        run(Home.from_environment(), **json.load(sys.stdin))
    except (TunerError, OSError) as error:
        sys.exit(summary(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
