"""`tuner devices`."""

import click

from tuner.cli.output import json_option, print_json, print_table, say
from tuner.devices.detection import survey


@click.command()
@json_option
def devices(as_json: bool) -> None:
    """List the GPUs, each with the target that its winners are stored by."""
    found = survey()
    rows = [device.to_json() for device in found.devices]
    for problem in found.problems:
        say(problem, aside=True)
    if as_json:
        print_json(rows)
    else:
        print_table(list(rows[0]), (list(row.values()) for row in rows))
