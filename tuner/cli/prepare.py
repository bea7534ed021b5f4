"""The child process in which a starting server tunes and compiles. It reads one JSON request."""

import json
import os
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from tuner.cli.output import say
from tuner.core.children import die_with_parent
from tuner.core.errors import TunerError, summary
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.daemon.compilers import Compilers, pool_size
from tuner.integrations.engines.budget import MORE_TIME, Budget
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
    home: Home, shapes: list[Any], index: int, ranks: int, began: float, limit: list[float]
) -> None:
    """Every shape gets a winner first. Then those that were hurried are searched in full."""
    from tuner.cli.progress import clock, name_problems, shown_progress
    from tuner.daemon.capabilities import Capabilities
    from tuner.daemon.foreground import failed_searches, unfinished
    from tuner.daemon.timebox import timebox
    from tuner.db import Store
    from tuner.devices import detect

    settings, devices = Settings.load(home), [each for each in detect() if each.index == index]
    settings = replace(settings, compile_workers=max(pool_size(settings) // ranks, 1))
    sizes = {Key(*key): its_sizes for key, its_sizes, _ in shapes}
    calls = {Key(*key): call for key, _, call in shapes}
    problem = Capabilities(devices).problem
    problems = {key: why for key in sizes if (why := problem(key))}
    name_problems(problems, "cannot be tuned")
    keys = [key for key in sizes if key not in problems]
    total, deadline, spare = limit
    budget = Budget(home, sizes, total)
    with Store(home) as store:

        def left() -> tuple[list[Key], list[Key]]:
            """The unfinished keys without a winner, and those with one."""
            needed = unfinished(store, keys)
            won = store.results.winners_of(needed)
            return [key for key in needed if key not in won], [key for key in needed if key in won]

        untuned, hurried = left()
        needed = untuned + hurried
        seconds = min(budget.seconds_left(len(needed)), deadline - began)
        if needed and seconds > 0:
            budget.begin(len(needed))
            before, first_end = len(keys) - len(needed), began + seconds
            second_end = min(first_end, deadline - spare)
            say(f"tuning {len(needed)} shapes for at most {clock(seconds)}; {before} tuned before")
            with timebox(store, settings, devices, needed, calls, seconds) as box:
                with shown_progress(store, len(untuned), logged=True) as show:
                    box.cover(untuned, sizes, untuned[index % ranks :: ranks], first_end, show)
                _, hurried = left()
                if hurried and time.monotonic() < second_end:
                    say(f"searching further for {len(hurried)} shapes, the most costly first")
                with shown_progress(store, len(hurried), logged=True) as show:
                    box.refine(hurried, second_end, show)
                failed = failed_searches(store, needed)  # before hurried ones are queued again
            untuned, hurried = left()
        else:
            store.publisher.publish()  # a start that was killed has not
            failed = failed_searches(store, needed)
    needs_time = any(key not in failed for key in untuned + hurried)
    if seconds > 0 or not needed:
        budget.spend(len(untuned + hurried), is_stuck=bool(failed or problems) and not needs_time)
    line = f"{len(keys) - len(untuned)} of {len(keys)} shapes are tuned"
    if count := sum(key not in failed for key in hurried):
        line += f", {count} of them without a full search"
    if failed:
        key, cause = next(iter(failed.items()))
        line += f"; {len(failed)} searches failed, which more time does not mend ({key}: {cause})"
    say(line + f"; {MORE_TIME}" * needs_time)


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
