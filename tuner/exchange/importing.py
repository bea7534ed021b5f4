"""An import reads every file first, and then stores what was sound in one transaction."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import Connection, func, select, update

from tuner.core.build import triton_build
from tuner.core.errors import BadInput
from tuner.core.key import Key
from tuner.core.snapshot import key_id
from tuner.core.target import Target
from tuner.core.trial import Winner
from tuner.db import Store, tables
from tuner.db.queue import State
from tuner.db.results import REVOCATIONS
from tuner.exchange import engine_files, files, vendor_csv, warm_start, winners_file
from tuner.exchange.engine_files import FileName, Table
from tuner.exchange.files import Content
from tuner.exchange.keys import Versions

MAX_SHAPES = 10_000  # buckets; tuning so many takes about six hours


@dataclass
class Changes:
    winners: Counter[str] = field(default_factory=Counter)  # by outcome
    hints: int = 0
    queued: list[Key] = field(default_factory=list)


def read_files(paths: Iterable[Path], target: Target | None = None) -> list[Content]:
    """Raises BadInput only if no file can be read. `target` is that of the warm starts."""
    contents = files.expand(paths)
    named: list[tuple[Content, FileName]] = []
    folders: dict[Path, dict[FileName, Table]] = {}
    for content in contents:
        with content.whole_file():
            if not content.problem and (found := _read(content)):
                name, table = found
                folders.setdefault(content.path.parent, {})[name] = table
                named.append((content, name))
    for content, name in named:
        with content.whole_file():
            warm_start.translate(name, folders[content.path.parent], target, content)
    _require_readable(contents)
    return contents


def _read(content: Content) -> tuple[FileName, Table] | None:
    """An engine's table is returned, as it may need its partner before it can be used."""
    text = files.read(content.path)
    is_named_json = content.path.suffix.lower() == ".json" and "{" in text
    if not (is_named_json or re.match(r"\s*[{\[]", text)):
        vendor_csv.read(text, content)
        return None
    likely_format = winners_file if winners_file.FORMAT in text else engine_files
    document = files.parse_json(text, likely_format.MAX_JSON_VALUES)
    del text  # up to 128 MiB
    if winners_file.recognises(document):
        winners_file.read(document, content)
        return None
    if name := FileName.parse(content.path.name):
        return name, engine_files.read_table(document, name, content)
    if engine_files.looks_like_table(document):
        raise BadInput("an engine's file tells its layer by its name: E=8,N=7168,device_name=...")
    raise BadInput("it is not from `tuner export`, nor a config file of vLLM's or SGLang's")


def _require_readable(contents: Sequence[Content]) -> None:
    if contents and all(content.problem for content in contents):
        others = f" (none of the {len(contents)} files can be read)" if contents[1:] else ""
        raise BadInput(f"{contents[0].path}: {contents[0].problem}{others}")


def keys_to_queue(contents: Sequence[Content], targets: Sequence[Target]) -> list[Key]:
    """A file that would take them past the limit is rejected."""
    keys: dict[Key, None] = {}
    for content in contents:
        its = dict.fromkeys(Key.of(*pair, target) for pair in content.shapes for target in targets)
        if len(keys) + sum(key not in keys for key in its) > MAX_SHAPES:
            content.reject(f"one import queues at most {MAX_SHAPES} shapes")
        else:
            keys |= its
    _require_readable(contents)
    return list(keys)


def store_all(
    store: Store, contents: Sequence[Content], keys: Sequence[Key], *, replace: bool = False
) -> Changes:
    """Without `replace`, a winner that is here stays: it was measured on this very GPU."""
    changes = Changes()
    offered = [pair for content in contents for pair in content.winners]
    offered.sort(key=lambda pair: -pair[0].time_us)  # of several for one key, the fastest stays
    winners = {winner.key: winner for winner, _ in offered}
    bucketed = {winner.key: names for winner, names in offered}
    with store.database.write() as connection:
        new = _new_winners(connection, winners, replace, changes.winners)
        # Jobs go before winners, as everywhere else, so that no two transactions deadlock.
        changes.queued = _unknown(connection, [key for key in keys if key not in winners])
        for key in changes.queued:
            store.queue.reopen(connection, key, anew=False)
        _close_jobs(connection, new)
        if new:
            store.results.put(connection, ((each, bucketed[each.key]) for each in new))
        before = _count_hints(connection)
        store.results.add_hints(
            connection, ((*hint, _origin(each)) for each in contents for hint in each.hints)
        )
        changes.hints = _count_hints(connection) - before
    store.publisher.publish()
    return changes


def _new_winners(
    connection: Connection, winners: dict[Key, Winner], replace: bool, outcomes: Counter[str]
) -> list[Winner]:
    held = {row.id: row.config for row in tables.rows_of(connection, tables.winners, winners)}
    banned = {(row.id, row.config) for row in tables.rows_of(connection, tables.bans, winners)}
    of_shapes = tables.rows_of(connection, tables.bans, {key.unversioned for key in winners})
    banned |= {(row.id, row.config) for row in of_shapes if row.reason in REVOCATIONS}
    new, versions = [], Versions()
    for key, winner in winners.items():
        its_id, config = key_id(key), winner.config.text
        ids = its_id, key_id(key.unversioned)
        if any((its, each.text) in banned for its in ids for each in winner.configs):
            outcomes["banned"] += 1
        elif held.get(its_id) == config:
            outcomes["unchanged"] += 1
        elif its_id in held and not replace:
            outcomes["kept"] += 1
        else:
            outcomes[_fate(key, versions)] += 1
            new.append(winner)
    return new


def _fate(key: Key, versions: Versions) -> str:
    if versions.installed(key.kernel) is None and key.build == triton_build():
        return "unknown_kernel"
    return "tuned" if versions.is_current(key) else "nearest"


def _unknown(connection: Connection, keys: Sequence[Key]) -> list[Key]:
    both = (tables.jobs, tables.winners)
    known = {row.id for table in both for row in tables.rows_of(connection, table, keys)}
    return [key for key in keys if key_id(key) not in known]


def _close_jobs(connection: Connection, winners: Sequence[Winner]) -> None:
    """A job that is running is left to finish."""
    jobs = tables.jobs
    for row in list(tables.rows_of(connection, jobs, (winner.key for winner in winners))):
        idle = update(jobs).where(jobs.c.id == row.id, jobs.c.state != State.RUNNING)
        connection.execute(idle.values(state=State.DONE, reason=None))


def _count_hints(connection: Connection) -> int:
    return connection.scalar(select(func.count()).select_from(tables.hints)) or 0


def _origin(content: Content) -> str:
    return content.path.name.encode(errors="replace").decode()
