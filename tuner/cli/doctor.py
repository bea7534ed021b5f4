"""`tuner doctor`."""

import click

from tuner.cli.output import json_option, print_json, say
from tuner.core.errors import TunerError
from tuner.core.home import Home
from tuner.diagnosis.doctor import examine


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Find what would keep kernels from launching or being tuned, and say how to mend it."""
    result = examine(Home.from_environment())
    if as_json:
        print_json(result)
    else:
        for finding in result["findings"]:
            say(f"{finding['level']:8}{finding['check']:10}{finding['found']}")
            if finding["remedy"]:
                say(f"{'':18}to mend: {finding['remedy']}")
    if problems := [f["check"] for f in result["findings"] if f["level"] == "problem"]:
        raise TunerError(f"problems found: {', '.join(dict.fromkeys(problems))}")
