"""`tuner report`."""

import math
from pathlib import Path
from typing import Any

import click

from tuner.cli.arguments import (
    model_options,
    model_title,
    read_plan,
    read_target,
    refuse_model_options,
    write_output,
)
from tuner.cli.output import say
from tuner.core.errors import BadInput
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.db import Store
from tuner.devices import cached_devices
from tuner.report.comparison import latest
from tuner.report.findings import gather
from tuner.report.limits import peaks_of
from tuner.report.page import render

_DEFAULT_PATH = "tuner-report.html"


@click.command()
@click.argument("path", default=_DEFAULT_PATH, type=click.Path(path_type=Path, allow_dash=True))
@click.option("--target", metavar="T", help="Only this target's.")
@model_options
@click.option("--bandwidth", type=float, metavar="GB/S", help="The card's memory bandwidth.")
@click.option("--tflops", type=float, metavar="N", help="Its dense 16-bit peak.")
def report(
    path: Path,
    target: str | None,
    model: str | None,
    bandwidth: float | None,
    tflops: float | None,
    **model_options: Any,
) -> None:
    """Write one HTML page about what is tuned, to PATH (tuner-report.html) or with - to stdout."""
    for name, peak in (("--bandwidth", bandwidth), ("--tflops", tflops)):
        if peak is not None and not (math.isfinite(peak) and peak >= 1e-6):
            raise BadInput(f"{name} must be a positive number, not {peak}")
    home, planned, uncovered = Home.from_environment(), None, []
    store = Store.existing(home)
    if model is None:
        refuse_model_options(model_options)
        target = target and str(read_target(target, home, store))
    else:
        chip = read_target(target, home, store)
        plan = read_plan(model, [chip], **model_options)
        launches = {Key.of(each.tunable, each.shape, chip): each for each in plan.launches}
        tuned = store.results.winners_of(list(launches)) if store else {}
        planned = {key: it.label for key, it in launches.items() if key in tuned or not it.problem}
        target, uncovered = str(chip), plan.uncovered
    findings = gather(
        store,
        target,
        planned,
        lambda each: peaks_of(each, cached_devices(home), tflops, bandwidth),
    )
    title = model and model_title(model)
    write_output(path, render(findings, title, uncovered, latest(home, title, target)))
    if str(path) != "-":
        say(f"wrote {path}")
