"""`tuner tune`."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from tuner.cli.arguments import read_seconds, read_shape, shape_arguments
from tuner.cli.output import json_option, printable, say
from tuner.cli.winners import print_winners
from tuner.core.errors import BadInput, TunerError
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.settings import Settings
from tuner.core.target import CPU, Target
from tuner.daemon import foreground
from tuner.daemon.reach import Reach, chosen_devices
from tuner.db import Store
from tuner.db.queue import State
from tuner.devices import detect


@click.command()
@shape_arguments()
@click.option("--target", metavar="T", help="Only on GPUs of this target. By default, on all.")
@click.option("--force", is_flag=True, help="Tune again what has a winner already.")
@click.option("--budget", metavar="TIME", help="Stop after this long, such as 5m.")
@json_option
def tune(
    kernel: str,
    fields: tuple[str, ...],
    target: str | None,
    force: bool,
    budget: str | None,
    as_json: bool,
) -> None:
    """Tune a shape now, in the foreground. No daemon is needed."""
    tunable, shape = read_shape(kernel, fields)
    home, seconds = Home.from_environment(), read_seconds("--budget", budget)
    settings = Settings.load(home)
    devices = chosen_devices(detect(), settings)
    if target is not None:
        wanted = Target.parse(target)
        if not (devices := [device for device in devices if device.target == wanted]):
            raise BadInput(f"there is no {wanted} here; `tuner devices` lists what there is")
    targets = dict.fromkeys(device.target for device in devices)
    keys, reach = [Key.of(tunable, shape, each) for each in targets], Reach(devices)
    for key in keys:
        if obstacle := reach.obstacle(key):
            raise TunerError(f"{key} cannot be tuned: {obstacle}")
    if CPU in targets:
        say("no GPU was found, so this is tuned on Triton's interpreter", aside=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Store(home) as store:
        with progress_bar(len(keys)) as show:
            jobs = foreground.tune(
                store, settings, devices, keys, show, anew=force, seconds=seconds
            )
        winners = store.results.winners_of(keys)
    for job in jobs.values():
        if job.state is not State.DONE:
            raise TunerError(f"{job.key} was not tuned: {job.reason or 'the budget ran out'}")
    print_winners(list(winners.values()), as_json)


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[foreground.Progress], None]]:
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    console = Console(stderr=True)
    columns = (
        progress.BarColumn(24),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False, table_column=Column(ratio=1)),
    )
    with progress.Progress(*columns, console=console, expand=True) as bar:
        task = bar.add_task("", total=total)

        def show(now: foreground.Progress) -> None:
            bar.update(task, completed=now.done, description=printable(next(iter(now.running), "")))

        yield show
