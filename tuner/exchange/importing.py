"""An import reads every file first, and then stores all of them in one transaction."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import Connection, func, select, update

from tuner.core.errors import BadInput
from tuner.core.key import Key, triton_build
from tuner.core.snapshot import key_id
from tuner.core.target import Target
from tuner.core.trial import Winner
from tuner.db import Store, tables
from tuner.db.queue import State
from tuner.exchange import engine_files, files, vendor_tables, winners_file
from tuner.exchange.engine_files import Name, Table
from tuner.exchange.files import Content, NotApplicable
from tuner.exchange.keys import installed, is_current

MOST_SHAPES = 10_000  # buckets; tuning so many takes about six hours


@dataclass
class Changes:
    winners: Counter[str] = field(default_factory=Counter)  # by what became of them
    hints: int = 0
    queued: list[Key] = field(default_factory=list)


def read_files(paths: Iterable[Path], target: Target | None = None) -> list[Content]:
    """Raises BadInput, with the file's name, at the first fault. `target` is that of the hints."""
    contents = [Content(path) for path in files.expand(paths)]
    named: list[tuple[Content, Name]] = []
    folders: dict[Path, dict[Name, Table]] = {}
    for content in contents:
        with _blaming(content):
            if found := _read(content):
                name, table = found
                folders.setdefault(content.path.parent, {})[name] = table
                named.append((content, name))
    for content, name in named:
        with _blaming(content):
            engine_files.add_hints(name, folders[content.path.parent], target, content)
    return contents


@contextmanager
def _blaming(content: Content) -> Iterator[None]:
    try:
        yield
    except NotApplicable as reason:
        content.not_applicable = str(reason)
    except BadInput as error:
        raise BadInput(f"{content.path}: {error}") from None


def _read(content: Content) -> tuple[Name, Table] | None:
    """An engine's table is returned, as it may need its partner before it can be used."""
    text = files.read_text(content.path)
    if not text.lstrip().startswith(("{", "[")):
        vendor_tables.read(text, content)
        return None
    document = files.parse_json(text)
    if winners_file.recognises(document):
        winners_file.read(document, content)
        return None
    if name := Name.parse(content.path.name):
        return name, engine_files.read_table(document, content)
    if engine_files.looks_like_table(document):
        raise BadInput("an engine's file tells its layer by its name: E=8,N=7168,device_name=...")
    raise BadInput("it is not from `tuner export`, nor a config file of vLLM's or SGLang's")


def keys_to_queue(contents: Sequence[Content], targets: Sequence[Target]) -> list[Key]:
    keys: dict[Key, None] = {}
    for content in contents:
        keys |= dict.fromkeys(
            Key.of(*pair, target) for pair in content.shapes for target in targets
        )
        if len(keys) > MOST_SHAPES:
            raise BadInput(f"{content.path}: one import queues at most {MOST_SHAPES} shapes")
    return list(keys)


def store_all(
    store: Store, contents: Sequence[Content], keys: Sequence[Key], *, replace: bool = False
) -> Changes:
    """Without `replace`, a winner that is here stays: it was measured on this very card."""
    changes = Changes()
    offered = [pair for content in contents for pair in content.winners]
    offered.sort(key=lambda pair: -pair[0].time_us)  # of several for one key, the fastest stays
    winners = {winner.key: winner for winner, _ in offered}
    bucketed = {winner.key: names for winner, names in offered}
    with store.database.write() as connection:
        new = _sift(connection, winners, replace, changes.winners)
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


def _sift(
    connection: Connection, winners: dict[Key, Winner], replace: bool, fates: Counter[str]
) -> list[Winner]:
    held = {row.id: row.config for row in tables.rows_of(connection, tables.winners, winners)}
    banned = {(row.id, row.config) for row in tables.rows_of(connection, tables.bans, winners)}
    new = []
    for key, winner in winners.items():
        its_id, config = key_id(key), winner.config.text
        if (its_id, config) in banned:
            fates["banned"] += 1
        elif held.get(its_id) == config:
            fates["unchanged"] += 1
        elif its_id in held and not replace:
            fates["kept"] += 1
        else:
            fates[_standing(key)] += 1
            new.append(winner)
    return new


def _standing(key: Key) -> str:
    if installed(key.kernel) is None and key.build == triton_build():
        return "unknown_kernel"
    return "tuned" if is_current(key) else "nearest"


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
