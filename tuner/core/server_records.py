"""Which configs a server's processes run on: a file for each, beside a lock file while it lives.

A server is known by its name alone. A process that announces itself removes the records of that
name's stopped processes, so those that are left are of its last run.
"""

import json
import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tuner.core import lockfiles
from tuner.core.files import read_regular
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.space import Config

RECORD_FORMAT = 1
FOLDER = "servers"

_MAX_RECORD_BYTES = 32 * 2**20
_KEPT_SECONDS = 30 * 86_400
_MAX_STOPPED = 256


class Server(NamedTuple):
    name: str
    running: bool
    ranks: int
    configs: dict[Key, set[Config]]  # more than one only if its ranks disagree
    verdicts: list[str]  # whose kernel serves which layers, and why


def record_of(lock_file: Path) -> Path:
    return lock_file.with_suffix(".json")


def encode(name: str, configs: Mapping[Key, Config], verdicts: Sequence[str] = ()) -> str:
    rows = [[*key, config] for key, config in configs.items()]
    return json.dumps(
        {"format": RECORD_FORMAT, "name": name, "configs": rows, "verdicts": verdicts}
    )


def servers_in(home: Home) -> list[Server]:
    """By name: the processes that are running, or else those of the last run."""
    servers: dict[str, Server] = {}
    for running, paths in zip((True, False), _records(home), strict=True):
        ranks = defaultdict(list)
        verdicts: dict[str, dict[str, None]] = defaultdict(dict)
        for name, configs, lines in filter(None, map(read_record, paths)):
            ranks[name].append(configs)
            verdicts[name] |= dict.fromkeys(lines)
        for name in ranks.keys() - servers.keys():
            merged = defaultdict(set)
            for key, config in (pair for configs in ranks[name] for pair in configs.items()):
                merged[key].add(config)
            servers[name] = Server(name, running, len(ranks[name]), dict(merged), [*verdicts[name]])
    return [servers[name] for name in sorted(servers)]


def any_running(home: Home) -> bool:
    return bool(lockfiles.live_in(home.root / FOLDER))


def prune(home: Home, restarted: str | None = None) -> None:
    """Remove the records of processes that stopped long ago, or that had the name `restarted`."""
    running, stopped = _records(home)
    with suppress(OSError):  # another process is pruning too
        for path in running:
            os.utime(path)  # a record's age counts from when it was last seen running
        stopped.sort(key=os.path.getmtime, reverse=True)
    for place, path in enumerate(stopped):
        with suppress(OSError):
            old = place >= _MAX_STOPPED or path.stat().st_mtime < time.time() - _KEPT_SECONDS
            if old or (restarted is not None and (read_record(path) or [None])[0] == restarted):
                path.unlink()


def _records(home: Home) -> tuple[list[Path], list[Path]]:
    """Running and stopped. A lock file is older than its record, so records are listed first."""
    folder, paths = home.root / FOLDER, []
    with suppress(OSError):
        paths = [path for path in folder.glob("[!.]*.json") if path.is_file()]
    live = set(map(record_of, lockfiles.live_in(folder)))
    return [path for path in paths if path in live], [path for path in paths if path not in live]


def read_record(path: Path) -> tuple[str, dict[Key, Config], list[str]] | None:
    """None if it is damaged, or from a later release."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        record = json.loads(read_regular(path, _MAX_RECORD_BYTES))
        if record["format"] == RECORD_FORMAT:
            configs = {Key(*map(str, key)): Config(config) for *key, config in record["configs"]}
            return str(record["name"]), configs, list(map(str, record.get("verdicts", ())))
    return None
