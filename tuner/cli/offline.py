"""`tuner check` and `tuner compile`, which compile for a GPU that need not be here."""

import json
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import click

from tuner.cli.arguments import model_options, read_plan, read_shapes, read_target, shape_arguments
from tuner.cli.output import json_option, print_json, print_table, say
from tuner.client.session import mode_from_environment
from tuner.core.build import own_cache
from tuner.core.errors import BadInput, TunerError, quoted
from tuner.core.fields import shape_text
from tuner.core.home import Home
from tuner.core.space import TRITON, Config
from tuner.core.target import CPU, Target
from tuner.daemon.cleanup import trim_cache
from tuner.daemon.compilers import Compilers
from tuner.devices import cached_devices
from tuner.diagnosis.fit import Fit, check_fit, compile_steps
from tuner.exchange.gpus import resolve_target
from tuner.settings import Settings


@click.command()
@shape_arguments(required=False)
@model_options
@click.option("--target", required=True, metavar="T", help="Such as gfx942:304, gfx942 or mi300x.")
@click.option("--config", metavar="JSON", help="Check this config in place of the lookup's.")
@json_option
def check(
    kernel: str | None,
    fields: tuple[str, ...],
    target: str,
    config: str | None,
    as_json: bool,
    **model: Any,
) -> None:
    """Compile what lookups give on a GPU that need not be here, and say whether it fits."""
    mode_from_environment()
    home = Home.from_environment()
    try:  # as a lookup takes it, since winners and defaults follow the compute units
        chip = resolve_target(target, lambda: (each.target for each in cached_devices(home)))
    except BadInput:
        chip = resolve_target(target, tuple, need_units=False)
    _require_gpu(chip)
    if config is not None and model.get("model") is not None:
        raise BadInput("--config goes with one kernel, not with --model")
    given = None if config is None else _read_config(config)
    shapes, settings = read_shapes(kernel, fields, **model), Settings.load(home)
    with closing(Compilers(settings, home.folder("cache"))) as compilers:
        fits = check_fit(shapes, chip, compilers, given)
    trim_cache(compilers.cache, settings.cache_mib * 2**20)
    if as_json:
        print_json([fit._asdict() for fit in fits])
    else:
        print_table(
            (
                "shape", "fits", "shared bytes", "registers", "spills", "waves/SIMD",
                "matrix unit", "source", "config",
            ),
            (
                (
                    f"{fit.kernel} {shape_text(fit.shape)}", _yes(fit.fits), fit.shared_bytes,
                    fit.registers, fit.spills, fit.waves_per_simd, _yes(fit.matrix_unit),
                    fit.source, fit.config,
                )
                for fit in fits
            ),
        )  # fmt: skip
    _require_fit(fits, chip)


@click.command("compile")
@shape_arguments(required=False)
@model_options
@click.option("--target", required=True, metavar="T", help="Such as gfx942:304 or mi300x.")
@json_option
def compile_ahead(
    kernel: str | None, fields: tuple[str, ...], target: str, as_json: bool, **model: Any
) -> None:
    """Fill the Triton cache with what lookups give, so that a server need not compile it."""
    mode_from_environment()
    home = Home.from_environment()
    _require_gpu(chip := read_target(target, home))
    plan = read_plan(**model) if kernel is None and model["model"] is not None else None
    shapes = plan.shapes if plan else read_shapes(kernel, fields, **model)
    with closing(Compilers(Settings.load(home), own_cache())) as compilers:
        fits = check_fit(shapes, chip, compilers, every_binary=True)
        fits += compile_steps(plan.attention_steps() if plan else (), chip, compilers)
    if as_json:
        print_json([fit._asdict() for fit in fits])
    else:
        ready = sum(fit.fits and fit.config.backend == TRITON for fit in fits)
        say(f"{ready} configs of {len(shapes)} shapes are compiled for {chip} in {compilers.cache}")
    _require_fit(fits, chip)


def _require_gpu(target: Target) -> None:
    if target == CPU:
        raise BadInput("nothing is compiled for cpu; name a GPU, such as gfx942 or sm_90")


def _require_fit(fits: Sequence[Fit], chip: Target) -> None:
    if unfit := [fit for fit in fits if not fit.fits]:
        first = f"{unfit[0].kernel} {shape_text(unfit[0].shape)}: {unfit[0].problem}"
        raise TunerError(f"{len(unfit)} of {len(fits)} failed for {chip.arch}; {first}")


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
