"""`tuner lookup`."""

import click

from tuner import client
from tuner.cli.arguments import read_shape, read_target, shape_arguments, target_option
from tuner.cli.output import json_option, print_json, say
from tuner.client.session import mode_from_environment
from tuner.core.fields import shape_text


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
