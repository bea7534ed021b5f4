"""`tuner lookup` and `tuner plan`: what an application would get for a shape, or a model."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import click

from tuner import client
from tuner.cli.arguments import (
    model_options,
    read_plan,
    read_shape,
    read_target,
    shape_arguments,
    target_option,
)
from tuner.cli.output import json_option, print_json, print_table, say
from tuner.client.session import mode_from_environment
from tuner.core.errors import BadInput
from tuner.core.fields import shape_text
from tuner.models import Launch
from tuner.models.layers import layer_text


@click.command()
@shape_arguments()
@target_option
@json_option
def lookup(kernel: str, fields: tuple[str, ...], target: str | None, as_json: bool) -> None:
    """Say which config an application would get for a shape. Queues nothing."""
    mode_from_environment()
    session = client.current()
    site = session.site(*read_shape(kernel, fields), read_target(target, session.home))
    key, choice = site.key, site.choice()
    if as_json:
        place = {"kernel": key.kernel, "target": key.target, "shape": key.bucket}
        print_json({**place, **choice._asdict()})
    else:
        say(f"{key} on {key.target}")
        say(f"{choice.source}: {shape_text(choice.config)}")


@click.command()
@model_options
@target_option
@click.option("--all", "every_shape", is_flag=True, help="One row a shape, not one a layer.")
@json_option
def plan(
    model: str | None, target: str | None, every_shape: bool, as_json: bool, **model_options: Any
) -> None:
    """List the shapes that serving a model needs, and which have winners. Queues nothing."""
    if model is None:
        raise BadInput("--model is needed: a config.json, a folder or a Hugging Face name")
    mode_from_environment()
    session = client.current()
    chip = read_target(target, session.home)
    model_plan = read_plan(model, [chip], **model_options)
    for warning in model_plan.warnings(chip):
        say(f"warning: {warning}", aside=True)
    launches = model_plan.launches
    sources = [session.site(each.tunable, each.shape, chip).choice().source for each in launches]
    rows = [
        {"kernel": each.tunable.name, "shape": each.shape, "source": source, "layers": each.layers}
        | {"served": not each.problem, "reason": each.problem}
        for each, source in zip(launches, sources, strict=True)
    ]
    if as_json:
        print_json(rows)
        return
    if every_shape:
        cells = (
            (", ".join(each.layers), each.tunable.name, each.shape, source, _served(each))
            for each, source in zip(launches, sources, strict=True)
        )
        print_table(("layer", "kernel", "shape", "source", "served"), cells)
    else:
        _print_layers(launches, sources)
    found = Counter(sources)
    counts = ", ".join(f"{found[source]} {source}" for source in ("tuned", "nearest", "default"))
    say(f"{len(launches)} shapes on {chip}: {counts}")
    for problem, count in model_plan.unserved.items():
        say(f"{count} are not served: {problem}")


def _served(launch: Launch) -> str:
    return "no" if launch.problem else "yes"


def _print_layers(launches: Sequence[Launch], sources: Sequence[str]) -> None:
    layers: dict[tuple[str, ...], list[str]] = {}
    for launch, source in zip(launches, sources, strict=True):
        name = (
            ", ".join(launch.layers),
            launch.tunable.name,
            layer_text(launch.tunable, launch.shape),
            _served(launch),
        )
        layers.setdefault(name, []).append(source)
    print_table(
        ("layer", "kernel", "sizes", "served", "shapes", "tuned"),
        ((*name, len(found), found.count("tuned")) for name, found in layers.items()),
    )
