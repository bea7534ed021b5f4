"""Starts both engines, has them take turns, and holds their logits against each other."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tuner.benchmark.serving.engine import Engine, NoRoom
from tuner.benchmark.serving.traffic import WORKLOADS, Limits, Workload, probes
from tuner.client.hold import Hold
from tuner.core.errors import BadInput
from tuner.core.home import Home
from tuner.core.server_records import servers_in
from tuner.core.target import CPU, Device
from tuner.devices import blind_environment
from tuner.devices.activity import Monitor
from tuner.integrations.engines.engine import CONFIGS, TUNE
from tuner.integrations.vllm import ENGINE
from tuner.report.comparison import Agreement, Comparison, Measured, Round, Timing

_ROUNDS, _INTERPRETER_ROUNDS = 4, 2
# For each engine: all that it takes but for its context and graphs, or else its cache alone.
_SHARE_OF_FREE_MEMORY, _CACHE_SHARE = 0.45, 0.15
_INTERPRETER_CACHE_BYTES = 2**24
_CACHE_BYTES, _UTILIZATION = "kv_cache_memory_bytes", "gpu_memory_utilization"
_UNFINISHED = "the run did not reach its end"


def placements(devices: Sequence[Device], arguments: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Arguments that let two engines share these devices, to be tried in this order.

    With a cache of a given size vLLM skips measuring its memory, which needs the GPU to itself.
    """
    if devices[0].target == CPU:
        return [{_CACHE_BYTES: _INTERPRETER_CACHE_BYTES}]
    ranks = _ranks(arguments)
    if ranks > len(devices):
        raise BadInput(f"--tp {ranks} needs as many GPUs, and `tuner devices` lists {len(devices)}")
    cards = (Monitor(device).read() for device in devices[:ranks])
    sizes = [(c.free_bytes, c.total_bytes) for c in cards if c.free_bytes and c.total_bytes]
    share = min((free / total for free, total in sizes), default=1.0)
    measured = {_UTILIZATION: _SHARE_OF_FREE_MEMORY * share}
    if not sizes or arguments.keys() & {_CACHE_BYTES, _UTILIZATION}:
        return [measured]
    # Given a cache, the utilization only says how much must be free when an engine starts.
    cache = int(_CACHE_SHARE * min(free for free, _ in sizes))
    return [{_CACHE_BYTES: cache, _UTILIZATION: _CACHE_SHARE * share}, measured]


def _ranks(arguments: Mapping[str, Any]) -> int:
    ranks = arguments.get("tensor_parallel_size")
    return ranks if isinstance(ranks, int) and ranks > 1 else 1


def compare(
    result: Comparison,
    attempts: Sequence[Mapping[str, Any]],
    device: Device,
    home: Home,
    folder: Path,
    say: Callable[[str], None],
    save: Callable[[], None],
) -> None:
    """Fills in `result`, and calls `save` after each part.

    `attempts` are the engines' arguments. The next is tried if they lack room to start.
    """
    name = f"{result.model} (bench)"
    own = {"served_model_name": name, "worker_extension_cls": "tuner.benchmark.serving.rank.Rank"}
    with ExitStack() as stack:
        for arguments in attempts:
            try:
                engines = [
                    stack.enter_context(closing(Engine(each, folder, variables, say)))
                    for each, variables in _environments(result, device, _ranks(arguments)).items()
                ]
                stack.callback((hold := Hold(home)).release)
                limits = _start_both(engines, {**arguments, **own}, result, hold, say)
                break
            except NoRoom:
                if arguments is attempts[-1]:
                    raise
                stack.close()
                say("that cache does not suit this model, so vLLM will size its own")
        running = {each.name: each for each in servers_in(home) if each.running}
        if server := running.get(name):
            result.verdicts = server.verdicts
        else:
            result.problems.append("tuner's plugin did not take effect in vLLM")
        result.limits = limits._asdict()
        result.problems.append(_UNFINISHED)
        rounds = _INTERPRETER_ROUNDS if device.target == CPU else _ROUNDS
        for count, workload in enumerate(WORKLOADS, 1):
            result.workloads.append(found := _measure(engines, workload, limits, rounds))
            save()
            say(f"[{count}/{len(WORKLOADS)}] {found}")
        say("comparing the logits")
        _compare_logits(engines[0], engines[1], limits, result)
        result.problems.remove(_UNFINISHED)
        save()


def _environments(result: Comparison, device: Device, ranks: int) -> dict[str, dict[str, str]]:
    if device.target == CPU:
        shared = blind_environment() | {"TRITON_INTERPRET": "1"}
    else:
        shared = (device.select if ranks == 1 else {}) | {"TRITON_INTERPRET": "0"}
    ours = {ENGINE.variable: result.setting, "TUNER_MODE": "frozen"}
    ours[TUNE] = f"{result.tuning_seconds:f}"
    if url := os.environ.get("TUNER_DATABASE_URL"):  # other workers are not given it
        ours["TUNER_DATABASE_URL"] = url
    return {"tuner": shared | ours, "stock": shared | {ENGINE.variable: "off", "TUNER_MODE": "off"}}


def _start_both(
    engines: Sequence[Engine],
    options: Mapping[str, Any],
    result: Comparison,
    hold: Hold,
    say: Callable[[str], None],
) -> Limits:
    """Together where they can, since torch.compile keeps each on one core for minutes."""

    def start(engine: Engine) -> Limits:
        say(f"starting the {engine.name} engine")
        reply = engine.call("start", "as it started", result.tuning_seconds, options=options)
        result.start_seconds[engine.name] = reply["seconds"]
        say(f"the {engine.name} engine is ready after {reply['seconds']:.0f} s")
        return Limits(*reply["limits"])

    # Tuning needs the GPU to itself too. On vLLM's kernels, both write one compile cache.
    if not options.get(_CACHE_BYTES) or result.tuning_seconds or result.setting == CONFIGS:
        start(engines[0])
        hold.acquire()  # only now, as it would have kept the start from tuning
        return start(engines[1])
    hold.acquire()
    starters = ThreadPoolExecutor(len(engines))
    starts = [starters.submit(start, engine) for engine in engines]
    starters.shutdown(wait=False)  # after a failure, closing the other engine ends its thread
    return min(each.result() for each in as_completed(starts))


def _measure(engines: Sequence[Engine], workload: Workload, limits: Limits, count: int) -> Measured:
    rounds: dict[str, list[Round]] = {engine.name: [] for engine in engines}
    for round_ in range(count):
        requests = workload.requests(limits, round_)
        for engine in engines[:: -1 if round_ % 2 else 1]:  # the second finds the GPU warmer
            reply = engine.call("generate", f"in the workload {workload.name}", requests=requests)
            rounds[engine.name].append(Round(**reply))
    prompt, new = sum(len(r.prompt) for r in requests), sum(r.new_tokens for r in requests)
    timings = {name: Timing.of(each, prompt + new) for name, each in rounds.items()}
    return Measured(workload.name, len(requests), prompt, new, **timings)


def _compare_logits(ours: Engine, stock: Engine, limits: Limits, result: Comparison) -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = {engine: f"{folder}/{engine.name}.npy" for engine in (ours, stock)}
        our_weights, their_weights = (
            engine.call("save_logits", "on the logits", requests=probes(limits), path=path)
            for engine, path in paths.items()
        )
        found, expected = map(np.load, paths.values())
    if our_weights != their_weights:
        problem = "the engines lay their random weights out differently; use real ones"
    elif found.shape != expected.shape:
        problem = "the engines made different batches"
    elif not np.isfinite(expected).any() or np.isnan(expected).any():
        problem = "stock's are not finite"
    elif (np.isfinite(found) != np.isfinite(expected)).any():
        problem = "tuner's are not finite"
    else:
        result.agreement = agreement(found, expected)
        return
    result.problems.append(f"the logits cannot be compared: {problem}")


def agreement(found: NDArray[Any], expected: NDArray[Any]) -> Agreement:
    """Tokens that the model masks with -inf are left out of the errors."""
    same = int((found.argmax(-1) == expected.argmax(-1)).sum())
    found, expected = (np.where(np.isneginf(expected), 0, each) for each in (found, expected))
    norms = np.maximum(np.linalg.norm(expected, axis=-1), np.finfo(np.float32).tiny)
    errors = np.linalg.norm(found - expected, axis=-1) / norms
    return Agreement(len(errors), same, float(np.median(errors)), float(errors.max()))
