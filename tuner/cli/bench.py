"""`tuner bench`."""

import json
import os
import signal
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from time import monotonic
from typing import Any

import click

import tuner
from tuner.benchmark import suite, tables
from tuner.benchmark.peers import PEERS, peers_for
from tuner.benchmark.results import Results
from tuner.benchmark.runner import Runner
from tuner.benchmark.suite import Case
from tuner.cli.arguments import (
    model_options,
    read_shape,
    refuse_model_options,
    shape_arguments,
    write_output,
)
from tuner.cli.output import json_option, print_json, print_table, say
from tuner.cli.progress import shown_progress
from tuner.cli.tune import unsupported
from tuner.client.hold import Hold
from tuner.core.build import triton_build
from tuner.core.durations import read_seconds
from tuner.core.errors import BadInput, TunerError
from tuner.core.home import Home
from tuner.core.target import CPU, Device
from tuner.daemon import foreground
from tuner.daemon.capabilities import Capabilities, chosen_devices
from tuner.db import Store
from tuner.db.queue import State
from tuner.devices import detect
from tuner.diagnosis.software import version_of
from tuner.report.comparison import HEADERS, Comparison
from tuner.settings import Settings


@click.command()
@shape_arguments(required=False)
@click.option(
    "--only", multiple=True, metavar="KERNEL|GROUP",
    help="Such as moe, moe-decode, mla, fp8, int4-linear or all. By default, all in 16 bits.",
)  # fmt: skip
@click.option(
    "--peer", "peers", multiple=True, type=click.Choice(list(PEERS), case_sensitive=False),
    help="Only beside this peer. By default, beside all that are installed.",
)  # fmt: skip
@model_options
@click.option(
    "--layers", type=int, metavar="N", help="Cut the model to N layers of random weights."
)
@click.option("--random-weights", is_flag=True, help="Read only the model's config.json.")
@click.option(
    "--engine-arg", multiple=True, metavar="NAME=VALUE", help="For vLLM's LLM(), in both engines."
)
@click.option("--tune", is_flag=True, help="First tune the shapes that have no winner.")
@click.option("--tune-budget", metavar="TIME", help="Stop tuning after this long, such as 5m.")
@click.option("--budget", metavar="TIME", help="Stop measuring after this long.")
@click.option(
    "--output", type=click.Path(path_type=Path), metavar="FILE", help="Save JSON after each case."
)
@click.option("--markdown", is_flag=True, help="Print the tables as Markdown.")
@json_option
def bench(
    kernel: str | None,
    fields: tuple[str, ...],
    only: tuple[str, ...],
    peers: tuple[str, ...],
    model: str | None,
    layers: int | None,
    random_weights: bool,
    engine_arg: tuple[str, ...],
    tune: bool,
    tune_budget: str | None,
    budget: str | None,
    output: Path | None,
    markdown: bool,
    as_json: bool,
    **model_options: Any,
) -> None:
    """Time tuner's kernels beside the peers that are installed, on the suite or on one shape.

    With --model, time the installed vLLM with and without tuner.

    --only, --peer and --engine-arg may be repeated. The first GPU is used.
    """
    if markdown and as_json:
        raise BadInput("give either --json or --markdown; --output saves JSON beside either")
    if tune_budget is not None and not tune:
        raise BadInput("--tune-budget goes with --tune")
    tuning_seconds = read_seconds("--tune-budget", tune_budget)
    seconds = read_seconds("--budget", budget)
    if output is not None:
        _require_writable(output)
    if model is not None:
        from tuner.cli import bench_model

        _refuse_with_model({"a shape": kernel, "--only": only, "--peer": peers, "--budget": budget})
        compared = bench_model.run(
            model, layers, random_weights, engine_arg, model_options, tune_budget, tune,
            _versions(), output,
        )  # fmt: skip
        _show_comparison(compared, markdown, as_json)
        return
    own = {"layers": layers, "random_weights": random_weights, "engine_arg": engine_arg or None}
    refuse_model_options(model_options | own)
    home = Home.from_environment()
    settings = Settings.load(home)
    devices = chosen_devices(detect(), settings)
    device = devices[0]
    cases = _cases(kernel, fields, only, device)
    wanted = [name for name in peers_for(cases) if name in (peers or PEERS)]

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results, ending = Results(device.name, str(device.target), _versions()), "the budget ran out"
    with closing(Runner(device, wanted, chosen=bool(peers))) as runner:
        if tune:
            twins = [other for other in devices if other.target == device.target]
            results.tuning = _tune(cases, home, settings, twins, tuning_seconds)
        hold = Hold(home)  # else a daemon would start on the very misses that the cases report
        try:
            hold.acquire()
            _measure(runner, cases, results, seconds, output)
        except KeyboardInterrupt:
            ending = "interrupted"
        except TunerError as error:  # no worker starts any more
            ending = str(error)
        finally:
            hold.release()
    if as_json:
        print_json(results.to_json())
    elif results.rows:
        _print(tables.tables(results), tables.notes(results), markdown)
        if kernel is None and not only:
            say(f"--only {suite.ALL} adds the fp8 and 4-bit groups", aside=True)
    _conclude(results, len(cases), ending)


def _refuse_with_model(given: Mapping[str, Any]) -> None:
    if stray := next(filter(given.get, given), None):
        raise BadInput(f"{stray} does not go with --model")


def _show_comparison(found: Comparison, markdown: bool, as_json: bool) -> None:
    if as_json:
        print_json(found.to_json())
    else:
        _print([tables.Table(HEADERS, found.rows())], found.notes(), markdown)
    if found.problems:
        raise TunerError("; ".join(found.problems))


def _require_writable(path: Path) -> None:
    """Before the run, and without touching what an earlier run left there."""
    if str(path) == "-" or (path.exists() and not path.is_file()):
        raise BadInput(f"--output takes the name of an ordinary file, not {path}")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise BadInput(f"--output cannot be written: {folder} is not a writable folder")


def _cases(
    kernel: str | None, fields: Sequence[str], only: Sequence[str], device: Device
) -> list[Case]:
    if kernel is None:
        return suite.select(
            suite.tiny_suite() if device.target == CPU else suite.full_suite(), only
        )
    if only:
        raise BadInput("--only chooses from the suite, so it does not go with a shape")
    tunable, shape = read_shape(kernel, fields)
    case = suite.own_case(tunable.name, shape)
    key = case.key(device.target)
    if problem := Capabilities([device]).problem(key) or unsupported(key):
        raise TunerError(f"{key} cannot be timed: {problem}")
    return [case]


def _versions() -> dict[str, str]:
    found = {name: version_of(name) for name in ("torch", "vllm", "flash_attn")}
    triton = triton_build().partition(" ")[0].partition("-")[2]
    return {"tuner": tuner.__version__, "triton": triton} | {n: v for n, v in found.items() if v}


def _tune(
    cases: Sequence[Case], home: Home, settings: Settings, devices: Sequence[Device], seconds: float
) -> dict[str, float]:
    """The worker has made no lookup yet, so it starts on these winners, and finds them compiled."""
    keys, began = list(dict.fromkeys(case.key(devices[0].target) for case in cases)), monotonic()
    with Store(home) as store:
        needed = foreground.unfinished(store, keys)
        say(f"{len(needed)} shapes to tune, {len(keys) - len(needed)} tuned before", aside=True)
        with shown_progress(store, len(needed), logged=True) as show:
            jobs = foreground.tune(
                store, settings, devices, needed, show, seconds=seconds, also_compile=keys
            )
    tuned = sum(job.state is State.DONE for job in jobs.values())
    return {"shapes": len(needed), "tuned": tuned, "seconds": monotonic() - began}


def _measure(
    runner: Runner, cases: Sequence[Case], results: Results, seconds: float, output: Path | None
) -> None:
    runner.begin(seconds, cases)
    if "marlin_moe" in runner.present:
        say("on a new machine, the first call of Marlin MoE may compile for minutes", aside=True)
    results.limits, results.absent, began = runner.limits, runner.absent, monotonic()
    for count, case in enumerate(cases, 1):
        if not runner.has_time:
            return
        row = runner.measure(case)
        if row.failure and not runner.has_time:
            return
        results.rows.append(row)
        results.seconds = monotonic() - began
        say(f"[{count}/{len(cases)}] {tables.progress_line(row)}", aside=True)
        if output is not None:
            write_output(output, [json.dumps(results.to_json(), indent=2), "\n"])


def _print(found: Iterable[tables.Table], notes: Iterable[str], markdown: bool) -> None:
    for table in found:
        if markdown:
            click.echo(table.markdown())
        else:
            print_table(*table)
        click.echo()
    for note in notes:
        say(f"- {note}" if markdown else note)


def _conclude(results: Results, cases: int, ending: str) -> None:
    if len(results.rows) < cases:
        raise TunerError(f"{ending}, after {len(results.rows)} of {cases} cases")
    if failed := [row for row in results.rows if row.failure]:
        raise TunerError(
            f"{len(failed)} of {cases} cases failed; {tables.progress_line(failed[0])}"
        )
