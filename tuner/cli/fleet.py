"""`tuner fleet ...`."""

import signal
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import tuner
from tuner.cli.arguments import read_plan, read_shapes
from tuner.cli.output import json_option, print_json, print_table, say
from tuner.cli.progress import conclude, print_layers, shown_progress
from tuner.cli.tune import launches_to_tune, tunable_keys, tuning_options, warn_of
from tuner.cli.winners import print_winners
from tuner.core.durations import read_seconds
from tuner.core.errors import BadInput, TunerError
from tuner.core.fields import Shape
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.target import CPU, Target
from tuner.core.tunable import Tunable
from tuner.daemon import control, foreground
from tuner.db import Store
from tuner.db.engine import database_url
from tuner.db.merge import merge
from tuner.db.queue import State
from tuner.fleet import cluster
from tuner.models import ModelPlan
from tuner.settings import Settings

if TYPE_CHECKING:
    from tuner.fleet.actor import ActorInfo


@click.group()
def fleet() -> None:
    """Tune on a Ray cluster, or move a home's database into PostgreSQL."""


@fleet.command()
@tuning_options
@click.option("--address", required=True, help="Of a running cluster: auto, HOST:PORT or ray://...")
@click.option("--gpus", type=click.IntRange(1), metavar="N", help="By default, all that are free.")
def tune(
    kernel: str | None,
    fields: tuple[str, ...],
    address: str,
    gpus: int | None,
    unserved: bool,
    force: bool,
    budget: str | None,
    as_json: bool,
    **model_options: Any,
) -> None:
    """Spread a model's shapes over the GPUs of a Ray cluster, for every target that it has."""
    address, seconds = cluster.read_address(address), read_seconds("--budget", budget)
    plan, shapes = _read(kernel, fields, unserved, **model_options)
    home, interrupted = Home.from_environment(), False
    settings = Settings.load(home)
    with Store(home) as store:
        with ExitStack() as stack:
            gpus_by_node = stack.enter_context(cluster.joined(address))
            from tuner.fleet.actor import ActorSpec  # only now is Ray known to be installed
            from tuner.fleet.driver import Driver

            signal.signal(signal.SIGTERM, signal.default_int_handler)
            named = [(tunable.name, shape) for tunable, shape in shapes]
            spec = ActorSpec(tuner.__version__, settings, named, gpus_by_node)
            count = cluster.free_gpus(gpus)
            driver = stack.enter_context(Driver(store, spec, count, partial(say, aside=True)))
            infos = driver.start()
            if plan is None:
                layers = {key: key.kernel for info in infos for key in info.keys}
            else:
                layers = _layers(plan, infos, unserved)
            keys = tunable_keys(_problems(layers, infos))
            needed = keys if force else foreground.unfinished(store, keys)
            _announce(infos, len(needed), len(keys) - len(needed))
            try:
                with shown_progress(store, len(needed), logged=True) as show:
                    driver.tune(needed, show, seconds)
            except KeyboardInterrupt:
                interrupted = True
        jobs, winners = store.queue.find(needed), store.results.winners_of(keys)
    if kernel is None and not as_json:
        print_layers(layers, winners)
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
    if control.is_running(Home(file.parent)):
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


def _read(
    kernel: str | None, fields: Sequence[str], unserved: bool, model: str | None, **options: Any
) -> tuple[ModelPlan | None, list[tuple[Tunable, Shape]]]:
    """All of a model's shapes, since what is served is known only once the actors have started."""
    if kernel is None and model is not None:
        plan = read_plan(model, **options)
        return plan, plan.shapes
    if unserved:
        raise BadInput("--unserved goes with --model")
    return None, read_shapes(kernel, fields, model=model, **options)


def _layers(plan: ModelPlan, infos: Sequence["ActorInfo"], unserved: bool) -> dict[Key, str]:
    """The keys that a server on their own target would look up, in order, with their labels."""
    names = sorted({key.target for info in infos for key in info.keys})
    targets = {name: Target.parse(name) for name in names}
    warn_of(plan, list(targets.values()))
    places = {(each.name, *shape.values()): i for i, (each, shape) in enumerate(plan.shapes)}
    layers = {}
    for launch in launches_to_tune(plan.on(targets.values()), unserved):
        place = places[launch.tunable.name, *launch.shape.values()]
        for key in (info.keys[place] for info in infos):
            if unserved or not plan.launches[place].on([targets[key.target]]).problem:
                layers[key] = launch.label
    return layers


def _problems(keys: Iterable[Key], infos: Sequence["ActorInfo"]) -> dict[Key, str | None]:
    """A key has none if any actor can tune it."""
    problems: dict[Key, str | None] = {}
    for info in infos:
        for key in info.keys:
            if problems.get(key, "") is not None:
                problems[key] = info.problems.get(key)
    return {key: problems[key] for key in keys}


def _announce(infos: Sequence["ActorInfo"], needed: int, tuned: int) -> None:
    targets = Counter(key.target for info in infos for key in info.keys[:1])
    actors = ", ".join(f"{count} on {target}" for target, count in sorted(targets.items()))
    say(f"actors: {actors}; {needed} shapes to tune, {tuned} tuned before", aside=True)
    if str(CPU) in targets:
        say("actors that found no GPU tune on Triton's interpreter", aside=True)
