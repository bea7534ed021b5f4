"""`tuner bench --model`."""

import json
import os
import signal
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tuner.benchmark.serving.compare import compare, placements
from tuner.benchmark.serving.model import default_arguments, model_arguments, serving_arguments
from tuner.cli.arguments import model_title, write_output
from tuner.cli.output import say
from tuner.client.session import mode_from_environment
from tuner.core.durations import read_seconds
from tuner.core.errors import BadInput, TunerError
from tuner.core.home import Home
from tuner.daemon.capabilities import chosen_devices
from tuner.devices import detect
from tuner.devices.installed import package_folder
from tuner.integrations.engines.engine import CONFIGS, TUNE
from tuner.integrations.vllm import ENGINE
from tuner.report import comparison
from tuner.settings import Settings

_MAX_TUNING_SECONDS = 86_400.0


def run(
    model: str,
    layers: int | None,
    random_weights: bool,
    engine_args: Sequence[str],
    model_options: Mapping[str, Any],
    budget: str | None,
    tune: bool,
    versions: dict[str, str],
    output: Path | None,
) -> comparison.Comparison:
    """If the run ends early but has measured something, the cause is among its `problems`."""
    if mode_from_environment() == "off":
        raise BadInput("TUNER_MODE=off would leave tuner out of both engines")
    setting = CONFIGS if model_options["engine"] else ENGINE.setting(kernels=True)
    budget = budget or os.environ.get(TUNE, "").strip() or (None if tune else "0")
    tuning_seconds = min(read_seconds(TUNE, budget), _MAX_TUNING_SECONDS)
    options = serving_arguments(model_options, engine_args)
    if package_folder("vllm") is None:
        raise TunerError("--model compares two vLLM engines, and vLLM is not installed here")
    home, found = Home.from_environment(), detect()
    devices = chosen_devices(found, Settings.load(home))
    if options.get("tensor_parallel_size", 1) != 1:  # vLLM takes the first that are visible
        devices = found
    places = placements(devices, options)
    arguments = model_arguments(model, layers, random_weights, home)
    arguments |= default_arguments(model, options) | options
    result = comparison.Comparison(
        model_title(model), layers, arguments.get("load_format") == "dummy", options, setting,
        tuning_seconds, devices[0].name, str(devices[0].target), versions,
    )  # fmt: skip
    folder = comparison.new_folder(home)
    say(f"the engines log to {folder}", aside=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def save() -> None:
        result.save(folder)
        if output is not None:
            write_output(output, [json.dumps(result.to_json(), indent=2), "\n"])

    attempts = [place | arguments for place in places]
    try:
        compare(result, attempts, devices[0], home, folder, partial(say, aside=True), save)
    except (TunerError, KeyboardInterrupt) as error:
        if not result.workloads:
            raise
        result.problems.append(str(error) or "interrupted")
        save()
    return result
