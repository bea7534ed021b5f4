"""`tuner devices`, `doctor` and `health`. Each imports what only it needs."""

import click

from tuner.cli.output import json_option, print_json, print_table, say
from tuner.core.durations import read_seconds
from tuner.core.errors import BadInput, TunerError
from tuner.core.home import Home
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


@click.command()
@click.option(
    "--self-test", is_flag=True,
    help="Check every kernel and scheme on the GPU, race the peers, and print a report to send.",
)  # fmt: skip
@click.option("--only", multiple=True, metavar="KERNEL", help="Self-test only this kernel.")
@json_option
def doctor(self_test: bool, only: tuple[str, ...], as_json: bool) -> None:
    """Find what would keep kernels from launching or being tuned, and say how to mend it."""
    if self_test:
        from tuner.cli.self_test import run

        run(only, as_json)
        return
    if only:
        raise BadInput("--only goes with --self-test")
    from tuner.diagnosis.doctor import examine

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


@click.command()
@click.option("--timeout", metavar="S", default="5", help="How long to listen; 5 seconds.")
def health(timeout: str) -> None:
    """Fail unless the daemon is running, and is not stuck. For a liveness probe."""
    from tuner.daemon.health import problem

    if found := problem(Home.from_environment(), read_seconds("--timeout", timeout)):
        raise TunerError(found)
    say("the daemon is healthy")
