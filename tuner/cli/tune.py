"""`tuner tune`."""

import signal
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import click

from tuner.cli.arguments import (
    model_options,
    named_target,
    read_plan,
    read_shapes,
    refuse_model_options,
    shape_arguments,
)
from tuner.cli.outdated import tune_outdated
from tuner.cli.output import json_option, say
from tuner.cli.progress import (
    conclude,
    name_problems,
    not_tuned,
    print_layers,
    shown_progress,
)
from tuner.cli.winners import print_winners
from tuner.core.durations import read_seconds
from tuner.core.errors import BadInput, TunerError
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.target import CPU, Device, Target
from tuner.daemon import control, foreground
from tuner.daemon.capabilities import Capabilities, chosen_devices
from tuner.db import Store
from tuner.db.queue import State
from tuner.devices import detect
from tuner.integrations.vllm import tunables
from tuner.kernels.quant.scheme import SCHEMES, Fp8Scheme
from tuner.models import Launch, ModelPlan
from tuner.settings import Settings


def tuning_options(command: Any) -> Any:
    """What `tuner tune` and `tuner fleet tune` both take."""
    options = (
        shape_arguments(required=False),
        model_options,
        click.option(
            "--unserved", is_flag=True, help="With --model, also the shapes that vLLM keeps."
        ),
        click.option("--force", is_flag=True, help="Tune again what has a winner already."),
        click.option("--budget", metavar="TIME", help="Stop after this long, such as 5m."),
        json_option,
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.command()
@tuning_options
@click.option("--queued", is_flag=True, help="Tune what is waiting in the queue or the spool.")
@click.option(
    "--outdated",
    "after_upgrade",
    is_flag=True,
    help="Check the winners of an earlier Triton or kernel again, then search for the most used.",
)
@click.option("--no-search", is_flag=True, help="With --outdated: only check them again.")
@click.option("--target", metavar="T", help="Only on GPUs of this target. By default, on all.")
def tune(
    kernel: str | None,
    fields: tuple[str, ...],
    model: str | None,
    queued: bool,
    after_upgrade: bool,
    no_search: bool,
    unserved: bool,
    target: str | None,
    force: bool,
    budget: str | None,
    as_json: bool,
    **model_options: Any,
) -> None:
    """Tune a shape or a whole model now, in the foreground. No daemon is needed.

    A run that is interrupted, or uses up its budget, goes on when it is started again.
    """
    if (kernel is not None) + (model is not None) + queued + after_upgrade != 1:
        raise BadInput("give one of KERNEL FIELD=VALUE..., --model, --queued and --outdated")
    if no_search and not after_upgrade:
        raise BadInput("--no-search goes with --outdated")
    if force and after_upgrade:
        raise BadInput("--force does not go with --outdated")
    if unserved and model is None:
        raise BadInput("--unserved goes with --model")
    home, seconds = Home.from_environment(), read_seconds("--budget", budget)
    settings = Settings.load(home)
    devices = _devices(settings, target)
    if after_upgrade:
        refuse_model_options(model_options)
        tune_outdated(home, settings, devices, seconds, not no_search, as_json)
        return
    targets = list(dict.fromkeys(device.target for device in devices))
    sizes: dict[Key, list[int]] = {}
    if model is not None:
        plan = read_plan(model, targets, **model_options)
        warn_of(plan, targets)
        launches = launches_to_tune(plan, unserved)
        layers = {Key.of(*each[:2], chip): each.label for each in launches for chip in targets}
    elif queued:
        refuse_model_options(model_options)
        layers = {key: key.kernel for key in _queued(home, settings, targets)}
    else:
        ((tunable, shape),) = read_shapes(kernel, fields, **model_options)
        layers = {Key.of(tunable, shape, chip): tunable.name for chip in targets}
        if (size := tunable.split_field_value(shape)) is not None:
            sizes = {key: [size] for key in layers}
    capabilities = Capabilities(devices)
    keys = tunable_keys({key: capabilities.problem(key) for key in layers})
    theirs = control.last_report(home).get("backends", settings.backends)
    if theirs != settings.backends:
        say(f"the daemon may take these jobs, and it has backends = {theirs}", aside=True)
    if CPU in targets and keys:
        say("no GPU was found, so this is tuned on Triton's interpreter", aside=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Store(home) as store:
        needed = keys if force else foreground.unfinished(store, keys)
        if kernel is None:
            say(f"{len(needed)} shapes to tune, {len(keys) - len(needed)} tuned before", aside=True)
        interrupted = False
        try:
            with shown_progress(store, len(needed), logged=kernel is None) as show:
                foreground.tune(
                    store,
                    settings,
                    devices,
                    needed,
                    show,
                    seconds=seconds,
                    also_compile=keys,
                    sizes=sizes,
                )
        except KeyboardInterrupt:
            interrupted = True
        jobs, winners = store.queue.find(needed), store.results.winners_of(keys)
    missed = [job for job in jobs.values() if job.state is not State.DONE]
    if kernel is not None and missed and not interrupted:
        raise not_tuned(missed[0])
    if model is not None and not as_json:
        print_layers(layers, winners)
    elif winners or kernel is None:
        print_winners([winners[key] for key in keys if key in winners], as_json)
    conclude(missed, interrupted, bool(winners))


def warn_of(plan: ModelPlan, targets: Sequence[Target]) -> None:
    for target in targets:
        for warning in plan.warnings(target):
            say(f"warning: {warning}", aside=True)


def launches_to_tune(plan: ModelPlan, unserved: bool) -> list[Launch]:
    if unserved:
        return plan.launches
    for problem, count in plan.unserved.items():
        say(f"{count} shapes are skipped: {problem}", aside=True)
    if not (served := [launch for launch in plan.launches if not launch.problem]):
        raise TunerError("the server sends tuner none of these shapes; --unserved tunes them too")
    return served


def _devices(settings: Settings, target: str | None) -> list[Device]:
    devices = chosen_devices(detect(), settings)
    if target is not None:
        wanted = named_target(target, lambda: (device.target for device in devices))
        if not (devices := [device for device in devices if device.target == wanted]):
            raise BadInput(f"there is no {wanted} here; `tuner devices` lists what there is")
    return devices


def _queued(home: Home, settings: Settings, targets: Sequence[Target]) -> list[Key]:
    """A miss that no GPU here can serve is named, and is no failure."""
    if not home.root.exists():
        return []
    devices, names = _devices(settings, None), set(map(str, targets))
    with Store(home) as store:
        jobs = [
            job for job in foreground.queued(store, settings, devices) if job.key.target in names
        ]
    problem = Capabilities(devices).problem
    problems = {job.key: why for job in jobs if (why := problem(job.key))}
    name_problems(problems, "cannot be tuned")
    return [job.key for job in jobs if job.key not in problems]


def tunable_keys(problems: Mapping[Key, str | None]) -> list[Key]:
    """Those without a problem. Names the others, and raises TunerError if there are only those."""
    keys, groups = [], defaultdict(list)
    for key, known in problems.items():
        if problem := known or unsupported(key):
            groups[key.target, problem].append(key)
        else:
            keys.append(key)
    for (target, problem), (first, *others) in groups.items():
        more = f" and {len(others)} more" if others else ""
        line = f"{first}{more} cannot be tuned: {problem}"
        line += f" (on {target})" * any(key.target != target for key in problems)
        if not keys:
            raise TunerError(line)
        say(line, aside=True)
    return keys


def unsupported(key: Key) -> str | None:
    if key.kernel not in tunables.TUNABLES:
        return None
    if tunables.vllm_folder() is None:
        return "vLLM is not installed here; run tuner from the server's environment"
    fp8 = isinstance(SCHEMES.get(key.bucket.get("quant", "")), Fp8Scheme)
    if fp8 and (target := Target.parse(key.target)).chip.fp8 == "none":
        return f"{target.arch} cannot multiply fp8"
    return None
