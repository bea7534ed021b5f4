"""What several commands take: a kernel and its fields, a target, a span of time."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import click

from tuner.client.lookup import target_of
from tuner.core import registry
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Shape
from tuner.core.home import Home
from tuner.core.target import Target
from tuner.core.tunable import Tunable

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}

target_option = click.option(
    "--target", metavar="T", help="Such as gfx942:304. By default, that of the first GPU."
)


def shape_arguments(*, required: bool = True) -> Callable[[Any], Any]:
    kernel = click.argument("kernel", required=required)
    fields = click.argument("fields", nargs=-1, metavar="FIELD=VALUE...")
    return lambda command: kernel(fields(command))


def read_shape(kernel: str, fields: Sequence[str]) -> tuple[Tunable, Shape]:
    tunable, given = registry.find(kernel), {}
    for field in fields:
        name, equals, value = field.partition("=")
        if not equals:
            raise BadInput(f"{quoted(field)} is not FIELD=VALUE")
        if name in given:
            raise BadInput(f"{quoted(name)} is given twice")
        given[name] = value
    return tunable, tunable.shape(given)


def read_target(text: str | None, home: Home) -> Target:
    return target_of(None, home) if text is None else Target.parse(text)


def read_seconds(name: str, text: str | None) -> float:
    """`90`, `90s`, `5m` or `1.5h`. Without a text, there is no limit."""
    if text is None:
        return math.inf
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS:
        raise BadInput(f"{name} must be a time such as 90, 90s, 5m or 2h, not {quoted(text)}")
    return float(match[1]) * _UNITS[match[2]]
