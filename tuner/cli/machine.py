"""`tuner devices`, `doctor`, `health` and `check`. Each imports what only it needs."""

import json
from contextlib import closing
from typing import Any

import click

from tuner.cli.arguments import model_options, read_seconds, read_shapes, shape_arguments
from tuner.cli.output import json_option, print_json, print_table, say
from tuner.core.errors import BadInput, TunerError, quoted
from tuner.core.fields import shape_text
from tuner.core.home import Home
from tuner.core.space import Config
from tuner.core.target import CPU
from tuner.devices.detection import survey
from tuner.exchange.gpus import resolve_target
from tuner.settings import Settings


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


@click.command()
@shape_arguments(required=False)
@model_options
@click.option("--target", required=True, metavar="T", help="Such as gfx942:304, gfx942 or mi300x.")
@click.option("--config", metavar="JSON", help="Check this config in place of the default.")
@json_option
def check(
    kernel: str | None,
    fields: tuple[str, ...],
    target: str,
    config: str | None,
    as_json: bool,
    **model: Any,
) -> None:
    """Compile the kernels for a GPU that need not be here, and say whether they fit it."""
    from tuner.daemon.cleanup import trim_cache
    from tuner.daemon.compilers import Compilers
    from tuner.diagnosis.fit import check_fit

    chip = resolve_target(target, tuple, need_units=False)
    if chip == CPU:
        raise BadInput("nothing is compiled for cpu; name a GPU, such as gfx942 or sm_90")
    if config is not None and model.get("model") is not None:
        raise BadInput("--config goes with one kernel, not with --model")
    given = None if config is None else _read_config(config)
    shapes, home = read_shapes(kernel, fields, **model), Home.from_environment()
    settings = Settings.load(home)
    with closing(Compilers(settings, home.folder("cache"))) as compilers:
        fits = check_fit(shapes, chip, compilers, given)
    trim_cache(compilers.cache, settings.cache_mib * 2**20)
    if as_json:
        print_json([fit._asdict() for fit in fits])
    else:
        print_table(
            (
                "shape", "fits", "shared bytes", "registers", "spills", "waves/SIMD",
                "matrix unit", "config",
            ),
            (
                (
                    f"{fit.kernel} {shape_text(fit.shape)}", _yes(fit.fits), fit.shared_bytes,
                    fit.registers, fit.spills, fit.waves_per_simd, _yes(fit.matrix_unit),
                    fit.config,
                )
                for fit in fits
            ),
        )  # fmt: skip
    if unfit := [fit for fit in fits if not fit.fits]:
        first = f"{unfit[0].kernel} {shape_text(unfit[0].shape)}: {unfit[0].problem}"
        raise TunerError(f"{len(unfit)} of {len(fits)} would not launch on {chip.arch}; {first}")


def _read_config(text: str) -> Config:
    try:
        config = json.loads(text)
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict) or any(isinstance(v, dict | list) for v in config.values()):
        raise BadInput(f"--config must be a JSON object of numbers and words, not {quoted(text)}")
    return Config(config)


def _yes(truth: bool) -> str:
    return "yes" if truth else "no"
