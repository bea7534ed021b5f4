"""`tuner export` and `tuner import`."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import click

from tuner.cli.arguments import (
    model_options,
    read_plan,
    read_target,
    refuse_model_options,
    write_output,
)
from tuner.cli.output import json_option, print_json, say
from tuner.core.errors import BadInput, TunerError, quoted
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.target import Device, Target
from tuner.core.trial import Winner
from tuner.daemon.capabilities import Capabilities
from tuner.db import Store
from tuner.devices import cached_devices
from tuner.exchange import exporting, importing, winners_file
from tuner.exchange.engine_files import BUCKETS, MOE_KERNELS
from tuner.exchange.files import Content
from tuner.models.layers import layer_text

_VARIABLES = {"vllm": "VLLM_TUNED_CONFIG_FOLDER", "sglang": "SGLANG_MOE_CONFIG_DIR"}
_FATES = {
    "tuned": "were imported",
    "nearest": "are for another Triton or kernel version, so they serve only as nearest configs",
    "unknown_kernel": "were imported for kernels that are not installed or launched here yet",
    "unchanged": "were here already",
    "kept": "differ from the winners here, which stay (--replace takes the imported ones)",
    "banned": "are revoked or known to be wrong here, and were left out",
}


@click.command()
@click.argument("path", type=click.Path(path_type=Path, allow_dash=True))
@click.option(
    "--format",
    "form",
    type=click.Choice(["json", *_VARIABLES], case_sensitive=False),
    default="json",
    help="json writes a file, or with - to stdout. The engines' formats fill a folder.",
)
@click.option("--target", metavar="T", help="Only this target's winners.")
@model_options
@click.option("--device-name", metavar="NAME", help="The card's name in an engine's file names.")
@click.option("--triton-version", metavar="V", help="The engine's. By default, the winners'.")
@click.option("--force", is_flag=True, help="Replace an engine's files that tuner did not write.")
def export(
    path: Path,
    form: str,
    target: str | None,
    model: str | None,
    device_name: str | None,
    triton_version: str | None,
    force: bool,
    **model_options: Any,
) -> None:
    """Write winners to PATH, for `tuner import` or for an engine. --model narrows them down."""
    home = Home.from_environment()
    if triton_version and not re.fullmatch(r"[0-9]+\.[0-9]+\.[0-9]+[\w.+]*", triton_version):
        raise BadInput(f"--triton-version must be such as 3.6.0, not {quoted(triton_version)}")
    store = Store.existing(home)
    target = target and str(read_target(target, home, store))
    kernels = [None] if form == "json" else MOE_KERNELS
    stored = (store.results.stream(target=target, kernel=each) for each in kernels if store)
    winners = _of_model(chain.from_iterable(stored), model, model_options)
    if form == "json":
        _export_json(path, winners, store)
        return
    engine: exporting.Engine = "vllm" if form == "vllm" else "sglang"
    if not store or not (layers := exporting.moe_layers(winners, engine)):
        raise TunerError(
            f"there is no winner of moe, which is all that {form} reads files for; "
            "of 4-bit experts, only int4 from `tuner tune --for vllm` is exported, and only to vLLM"
        )

    def names_of(chip: Target) -> list[str]:
        if device_name is not None:
            return [exporting.spelled_for(engine, device_name)]
        return exporting.device_names(engine, chip, cached_devices(home))

    version = triton_version or exporting.triton_version_of(layers)
    files, clashes = exporting.engine_files(engine, layers, store.results, names_of, version)
    exporting.write(engine, files, path, force=force)
    for clash in clashes:
        say(f"{clash}; --model or --target chooses", aside=True)
    for file in files:
        say(f"{path / file.path}: {file.measured} buckets measured, {file.borrowed} borrowed")
    for stand_in in sorted({file.layer.stand_in for file in files if file.measured < len(BUCKETS)}):
        cure = "; `tuner tune --model M --for vllm` measures them" * (engine == "vllm")
        say(f"The configs of the buckets that are not measured are {stand_in}{cure}.")
    say("The files take the place of those that the engine ships.")
    say(f"Serve with {_VARIABLES[engine]}={path.absolute()}")


def _export_json(path: Path, winners: Iterable[Winner], store: Store | None) -> None:
    count = 0

    def counted() -> Iterator[Winner]:
        nonlocal count
        for count, winner in enumerate(winners, 1):
            if count == winners_file.MAX_SORTED + 1 and str(path) != "-":
                say(f"exporting over {winners_file.MAX_SORTED} winners to {path}", aside=True)
            yield winner

    write_output(path, winners_file.pieces(counted(), store))
    say(f"exported {count} winners", aside=True)


def _of_model(
    winners: Iterable[Winner], model: str | None, options: dict[str, Any]
) -> Iterable[Winner]:
    """Every batch size of the model's layers, and not only those in its plan."""
    if model is None:
        refuse_model_options(options)
        return winners
    shapes = read_plan(model, **options).shapes
    tunables = {tunable.name: tunable for tunable, _ in shapes}
    tunables |= {f"vllm-{name}": tunable for name, tunable in tunables.items()}  # the same fields
    layers = {(tunable.name, layer_text(tunable, shape)) for tunable, shape in shapes}
    return (
        winner
        for winner in winners
        if (tunable := tunables.get(winner.key.kernel))
        and (tunable.name, layer_text(tunable, winner.key.bucket)) in layers
    )


@click.command("import")
@click.argument(
    "paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@click.option("--target", metavar="T", help="What other tuners' files are taken for.")
@click.option("--replace", is_flag=True, help="Let imported winners replace those that are here.")
@click.option("--strict", is_flag=True, help="Store nothing if a file or an entry has a fault.")
@json_option
def import_files(
    paths: tuple[Path, ...], target: str | None, replace: bool, strict: bool, as_json: bool
) -> None:
    """Take in files or folders. A fault costs only the entry or the file that has it.

    tuner's JSON gives winners, vLLM's and SGLang's files give warm starts for the search, and
    AITER's and TunableOp's CSVs give shapes to queue.
    """
    home = Home.from_environment()
    chosen = None if target is None else read_target(target, home)
    contents = importing.read_files(paths, chosen)
    for content in contents if strict else ():
        if content.problem or content.faults:
            raise BadInput(f"{content.path}: {_describe(content)}")
    local = not chosen and any(content.shapes for content in contents)
    devices = cached_devices(home) if local else []
    targets = [chosen] if chosen else list(dict.fromkeys(device.target for device in devices))
    keys = importing.keys_to_queue(contents, targets)
    with Store(home) as store:
        changes = importing.store_all(store, contents, keys, replace=replace)
        problems = _problems(changes.queued, devices)
        store.queue.judge(problems)
    if as_json:
        fates = {fate: changes.winners[fate] for fate in _FATES}
        counts = {"hints": changes.hints, "queued": len(changes.queued) - len(problems)}
        print_json({"files": list(map(_row, contents)), "winners": fates, **counts})
        return
    for content in contents:
        say(f"{content.path}: {_describe(content)}", aside=bool(content.problem))
    for fate, count in changes.winners.items():
        say(f"{count} winners {_FATES[fate]}")
    if any(content.hints for content in contents):
        say(f"{changes.hints} warm starts are new; each is verified when its shape is tuned")
    if keys:
        queued = len(changes.queued) - len(problems)
        say(f"{queued} shapes were queued, for the daemon or `tuner tune --queued`")
    for problem, count in Counter(problems.values()).items():
        say(f"{count} shapes cannot be tuned here: {problem}")


def _problems(keys: Sequence[Key], devices: Sequence[Device]) -> dict[Key, str]:
    if not (keys and devices):
        return {}
    capabilities = Capabilities(devices)
    return {key: problem for key in keys if (problem := capabilities.problem(key))}


def _counts(content: Content) -> dict[str, int]:
    return {name: len(getattr(content, name)) for name in ("winners", "hints", "shapes")}


def _row(content: Content) -> dict[str, Any]:
    passed_over = {"skipped": content.skipped, "not_applicable": content.not_applicable}
    return {"path": str(content.path), **_counts(content), **passed_over}


def _describe(content: Content) -> str:
    if content.not_applicable:
        return f"does not apply: {content.not_applicable}"
    counts = _counts(content).items()
    found = [f"{count} {name.replace('hints', 'warm starts')}" for name, count in counts if count]
    skipped = [f"{count} skipped: {reason}" for reason, count in content.skipped.items()]
    return "; ".join(found + skipped) or "no winners"
