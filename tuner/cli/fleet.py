"""`tuner fleet ...`."""

import signal
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import tuner
from tuner.cli.arguments import model_options, read_plan, read_seconds, read_shapes, shape_arguments
from tuner.cli.output import json_option, print_json, print_table, say
from tuner.cli.tune import conclude, print_layers, shown_progress, unsupported
from tuner.cli.winners import print_winners
from tuner.core.errors import BadInput, TunerError
from tuner.core.fields import Shape
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.settings import Settings
from tuner.core.target import CPU
from tuner.daemon import foreground, presence
from tuner.db import Store
from tuner.db.engine import database_url
from tuner.db.merge import merge
from tuner.db.queue import State
from tuner.fleet import cluster

if TYPE_CHECKING:
    from tuner.fleet.actor import Greeting


@click.group()
def fleet() -> None:
    """Tune on a Ray cluster, or move a home's database into PostgreSQL."""


@fleet.command()
@shape_arguments(required=False)
@model_options
@click.option("--address", required=True, help="Of a running cluster: auto, HOST:PORT or ray://...")
@click.option("--gpus", type=click.IntRange(1), metavar="N", help="By default, all that are free.")
@click.option("--force", is_flag=True, help="Tune again what has a winner already.")
@click.option("--budget", metavar="TIME", help="Stop after this long, such as 5m.")
@json_option
def tune(
    kernel: str | None,
    fields: tuple[str, ...],
    address: str,
    gpus: int | None,
    force: bool,
    budget: str | None,
    as_json: bool,
    **model_options: Any,
) -> None:
    """Spread a model's shapes over the GPUs of a Ray cluster, for every target that it has."""
    address, seconds = cluster.read_address(address), read_seconds("--budget", budget)
    shapes, labels = _shapes(kernel, fields, **model_options)
    home, interrupted = Home.from_environment(), False
    settings = Settings.load(home)
    with Store(home) as store:
        with ExitStack() as stack:
            gpus_by_node = stack.enter_context(cluster.joined(address))
            from tuner.fleet.actor import Order  # only now is Ray known to be installed
            from tuner.fleet.driver import Driver

            signal.signal(signal.SIGTERM, signal.default_int_handler)
            order = Order(tuner.__version__, settings, shapes, gpus_by_node)
            count = cluster.free_gpus(gpus)
            driver = stack.enter_context(Driver(store, order, count, partial(say, aside=True)))
            greetings = driver.start()
            keys = _within_reach(greetings)
            needed = keys if force else foreground.unfinished(store, keys)
            _announce(greetings, len(needed), len(keys) - len(needed))
            try:
                with shown_progress(store, len(needed), logged=True) as show:
                    driver.tune(needed, show, seconds)
            except KeyboardInterrupt:
                interrupted = True
        jobs, winners = store.queue.find(needed), store.results.winners_of(keys)
    if kernel is None and not as_json:
        labelled = (zip(greeting.keys, labels, strict=True) for greeting in greetings)
        print_layers({key: label for pairs in labelled for key, label in pairs}, winners)
    elif winners or as_json:
        print_winners([winners[key] for key in keys if key in winners], as_json)
    missed = [job for job in jobs.values() if job.state is not State.DONE]
    conclude(missed, interrupted, bool(winners))


@fleet.command()
@click.argument("file", required=False, type=click.Path(path_type=Path))
@json_option
def move(file: Path | None, as_json: bool) -> None:
    """Merge this home's SQLite database, or FILE, into the one at TUNER_DATABASE_URL."""
    home = Home.from_environment()
    if database_url(home).get_backend_name() != "postgresql":
        raise BadInput("set TUNER_DATABASE_URL to the PostgreSQL database to move into")
    file = file or home.database
    if file.is_dir():
        file = Home(file).database
    if presence.is_running(Home(file.parent)):
        raise TunerError(f"a daemon is running in {file.parent}; `tuner daemon stop` comes first")
    with Store(home) as store:
        tallies = merge(file, store)
        store.publisher.publish()
    if as_json:
        print_json([tally._asdict() for tally in tallies])
        return
    print_table(("table", "rows", "copied"), tallies)
    if any(tally.copied < tally.rows for tally in tallies):
        say("for the rest, the fleet keeps its own rows, or has a ban")
    say(f"{file} is left in place, and is not used while TUNER_DATABASE_URL is set")


def _shapes(
    kernel: str | None, fields: Sequence[str], model: str | None, **options: Any
) -> tuple[list[tuple[str, Shape]], list[str]]:
    """Each with its kernel's name; and the layers that they belong to."""
    if kernel is None and model is not None:
        launches = read_plan(model, **options).launches
        return [(one.tunable.name, one.shape) for one in launches], [one.label for one in launches]
    ((tunable, shape),) = read_shapes(kernel, fields, model=model, **options)
    return [(tunable.name, shape)], [tunable.name]


def _within_reach(greetings: Sequence["Greeting"]) -> list[Key]:
    """The keys that some actor can tune. Names the others, and fails if there are only those."""
    reachable: dict[Key, None] = {}
    obstacles: dict[Key, str] = {}
    for greeting in greetings:
        for key in greeting.keys:
            if obstacle := greeting.obstacles.get(key) or unsupported(key):
                obstacles[key] = obstacle
            else:
                reachable[key] = None
    groups = defaultdict(list)
    for key in obstacles.keys() - reachable.keys():
        groups[key.target, obstacles[key]].append(key)
    for (target, obstacle), keys in sorted(groups.items()):
        more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
        line = f"{min(keys)}{more} cannot be tuned on {target}: {obstacle}"
        if not reachable:
            raise TunerError(line)
        say(line, aside=True)
    return list(reachable)


def _announce(greetings: Sequence["Greeting"], needed: int, tuned: int) -> None:
    targets = Counter(key.target for greeting in greetings for key in greeting.keys[:1])
    actors = ", ".join(f"{count} on {target}" for target, count in sorted(targets.items()))
    say(f"actors: {actors}; {needed} shapes to tune, {tuned} tuned before", aside=True)
    if str(CPU) in targets:
        say("actors that found no GPU tune on Triton's interpreter", aside=True)
