"""Times every config on a grid, for shapes of real models. tests/search replays the search on them.

    python bench/sweep.py --out tests/search/sweeps --seconds 150
    python bench/sweep.py --count sm_90:132      # configs and binaries; needs no GPU

Each config is checked and timed once, as the daemon does it, in a shuffled order. Then the fastest
race in turns. A shape is written when it ends, and is skipped if its file exists.
TUNER_BACKENDS=triton leaves out other libraries.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import astuple
from importlib.metadata import version
from itertools import product
from pathlib import Path
from time import monotonic, sleep
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tuner.core import registry
from tuner.core.errors import TunerError
from tuner.core.home import Home, write_atomically
from tuner.core.key import Key
from tuner.core.space import TRITON, Config
from tuner.core.target import CPU, Device, Target
from tuner.core.trial import Outcome
from tuner.core.tunable import Binary
from tuner.daemon.compilers import Compiled, Compilers
from tuner.daemon.process import Postponed, Worker, WorkerLost
from tuner.devices import detect
from tuner.settings import Settings

FORMAT, VERSION = "tuner-sweep", 1

_FINALISTS = 16
_TRIAL_SECONDS, _RACE_SECONDS, _PREPARE_SECONDS = 10.0, 60.0, 60.0
_LIBRARY_SECONDS = 60.0  # another backend's first trial imports it
_MAX_RESTARTS = 3  # of the timing worker, for one shape
_PORTABLE_ARCH = "sm_80"  # no TMA and no warp specialization, like every AMD chip

Grid = Mapping[str, tuple[Any, ...]]


class Case(NamedTuple):
    name: str
    kernel: str
    fields: Mapping[str, Any]
    grid: Grid  # the axes that are narrowed; the others stay whole
    held_out: bool = False  # never to be looked at while the search is changed
    portable: bool = False  # with the space and default of a chip that lacks Hopper's features


def _linear(name: str, m: int, n: int, k: int, grid: Grid, held_out: bool = False) -> Case:
    return Case(name, "linear", {"m": m, "n": n, "k": k, "dtype": "bf16"}, grid, held_out)


def _moe(name: str, sizes: tuple[int, ...], grid: Grid, held_out: bool = False) -> Case:
    fields = dict(zip(("m", "experts", "n", "k", "top_k"), sizes, strict=True))
    return Case(name, "moe", {**fields, "dtype": "bf16"}, grid, held_out)


def _attention(name: str, sizes: tuple[int, ...], grid: Grid, held_out: bool = False) -> Case:
    fields = dict(zip(("seqs", "q_len", "kv_len", "heads", "kv_heads"), sizes, strict=True))
    return Case(name, "attention", {**fields, "head_dim": 128, "dtype": "bf16"}, grid, held_out)


# Shapes on one grid share their binaries, which is what makes a sweep affordable.
_FEW_ROWS = {
    "block_n": (32, 64, 128), "block_k": (64, 128, 256), "split_k": (1, 2, 4),
    "num_warps": (2, 4), "num_stages": (3, 5),
}  # fmt: skip
_MANY_ROWS = {
    "block_n": (64, 128, 256), "block_k": (32, 64, 128), "split_k": (1,), "swap": (False,),
    "num_warps": (4, 8), "num_stages": (2, 3, 4, 5),
}  # fmt: skip
_FEW_TOKENS = {
    "path": ("sorted",), "block_m": (16,), "swap": (True,),
    "up_n": (32, 64, 128), "up_k": (64, 256), "up_warps": (4,), "up_stages": (3, 5),
    "down_n": (64, 128), "down_k": (64, 128), "down_warps": (4,), "down_stages": (3,),
    "down_resident": (0, 2),
}  # fmt: skip
_MANY_TOKENS = {
    "path": ("sorted",), "block_m": (64,), "swap": (False,),
    "up_n": (64, 128, 256), "up_k": (64, 128), "up_warps": (4,), "up_stages": (3, 5),
    "down_n": (128, 256), "down_k": (64,), "down_warps": (4,), "down_stages": (2, 3, 4),
    "down_resident": (0, 2),
}  # fmt: skip
_DRAFTS = {"block_n": (32, 64, 128)}
_SHALLOW = {"block_n": (32, 64, 128), "num_stages": (2, 3, 4)}
_PROMPTS = {**_SHALLOW, "block_m": (64, 128), "num_warps": (4, 8)}
_TALL = {**_DRAFTS, "block_m": (64, 128, 256), "num_warps": (4, 8)}
_SOME_ROWS = {
    "block_m": (64, 128), "block_n": (32, 64, 128), "block_k": (32, 64, 128), "split_k": (1, 2, 4),
    "swap": (False,), "num_warps": (4, 8), "num_stages": (2, 4),
}  # fmt: skip
_PROMPT_TOKENS = {
    "path": ("sorted",), "block_m": (64, 128), "short_tiles": (False,),
    "up_n": (128, 256), "up_k": (32, 64), "up_warps": (4, 8), "up_stages": (3, 4),
    "down_n": (128, 256), "down_k": (64,), "down_warps": (4, 8), "down_stages": (2, 3),
    "down_resident": (0, 1),
}  # fmt: skip


def _portable(case: Case) -> Case:
    return case._replace(portable=True)


# In the order in which they compile. Those with few binaries go first, to keep the GPU busy.
CASES = (
    _moe("qwen3-30b-a3b-experts-32", (32, 128, 768, 2048, 8), _FEW_TOKENS),
    _moe("qwen3-235b-tp8-experts-16", (16, 128, 192, 4096, 8), _FEW_TOKENS, held_out=True),
    _moe("qwen3-next-tp2-experts-64", (64, 512, 256, 2048, 10), _FEW_TOKENS),
    _moe("deepseek-v2-lite-tp2-experts-256", (256, 64, 704, 2048, 6), _MANY_TOKENS),
    _moe("mixtral-8x7b-tp8-experts-64", (64, 8, 1792, 4096, 2), _MANY_TOKENS, held_out=True),
    _linear("llama-8b-qkv-1", 1, 6144, 4096, _FEW_ROWS),
    _linear("qwen3-30b-a3b-out-8", 8, 2048, 4096, _FEW_ROWS),
    _linear("deepseek-v3-q-down-16", 16, 1536, 7168, _FEW_ROWS, held_out=True),
    _linear("qwen2.5-1.5b-down-4", 4, 1536, 8960, _FEW_ROWS),
    _linear("llama-8b-out-512", 512, 4096, 4096, _MANY_ROWS),
    _linear("qwen3-30b-a3b-qkv-1024", 1024, 5120, 2048, _MANY_ROWS, held_out=True),
    _linear("bert-base-up-4096", 4096, 3072, 768, _MANY_ROWS),
    _linear("qwen2.5-1.5b-gate-up-256", 256, 17920, 1536, _MANY_ROWS),
    _attention("qwen3-30b-a3b-drafts-8", (8, 4, 4096, 32, 4), _DRAFTS),
    _attention("qwen3-30b-a3b-drafts-32", (32, 4, 1024, 32, 4), _DRAFTS, held_out=True),
    # Recorded after the cost model was written.
    _portable(
        _moe("portable-qwen3-30b-a3b-experts-1024", (1024, 128, 768, 2048, 8), _PROMPT_TOKENS, True)
    ),
    _attention("llama-70b-tp8-drafts-16", (16, 4, 8192, 8, 1), _SHALLOW, held_out=True),
    _attention("llama-8b-decode-8", (8, 1, 2048, 32, 8), {}, held_out=True),
    _attention("qwen3-8b-tp2-chunk-512", (1, 512, 2048, 16, 4), _PROMPTS, held_out=True),
    _portable(_attention("portable-qwen3-8b-tp2-prompt", (1, 2048, 2048, 16, 4), _TALL, True)),
    _portable(_linear("portable-qwen3-8b-qkv-128", 128, 6144, 4096, _SOME_ROWS, held_out=True)),
)


class Sweep:
    """One case on one target: what is to be timed, and the times so far."""

    def __init__(self, case: Case, target: Target) -> None:
        self.case, self._target = case, target
        self._tunable: Any = registry.find(case.kernel)
        self.key = Key.of(self._tunable, self._tunable.shape(case.fields), target)
        self._shape = shape = self.key.bucket
        self._settings = Settings.load(Home.from_environment())
        is_lowered = case.portable and target.vendor == "nvidia"
        space_target = Target(_PORTABLE_ARCH, target.units) if is_lowered else target
        space = self._tunable.space(shape, space_target)
        self.axes = {
            name: [value for value in values if value in case.grid.get(name, values)]
            for name, values in space.axes.items()
        }
        self.points = [Config(zip(self.axes, p, strict=True)) for p in product(*self.axes.values())]
        self.default = Config(self._tunable.default(shape, space_target))
        self.starts = list(filter(self._is_allowed, map(Config, space.starts)))
        kept = (config for config in self.points if self._is_allowed(config) and space.keep(config))
        self.configs = list(dict.fromkeys([self.default, *self.starts, *kept]))
        random.Random(0).shuffle(self.configs)
        self.results: dict[Config, float | str] = {}  # microseconds, or how it failed
        self.binaries: dict[Config, list[Binary]] = {}

    def signatures(self, config: Config) -> tuple[str, ...]:
        """Of its binaries, in the order in which a compiler reports them."""
        if self._target == CPU or config.backend != TRITON:
            return ()
        from tuner.kernels.runtime.binaries import specializations
        from tuner.kernels.runtime.plan import Unfit

        target = self._target
        call = self._tunable.with_outputs(self._tunable.example(self._shape, target))
        try:
            plan = self._tunable.plan(call, config, target)
        except Unfit:
            return ()
        return tuple({each.signature: None for each in specializations(plan, call, target)})

    def working(self) -> list[Config]:
        """Fastest first."""
        times = {config: t for config, t in self.results.items() if isinstance(t, float)}
        return sorted(times, key=times.__getitem__)

    def document(self, card: str, race: Mapping[Config, Sequence[float]]) -> dict[str, Any]:
        """`grid` follows the product of `axes`, with null for what the space leaves out.

        So does `grid_binaries`, which holds indices into `binaries`.
        """
        binaries = list({binary: None for its in self.binaries.values() for binary in its})
        return {
            "format": FORMAT, "version": VERSION, "held_out": self.case.held_out,
            "card": card, "torch": version("torch"), **self.key._asdict(), "shape": self._shape,
            "axes": self.axes,
            "default": [self.default, self.results[self.default]],
            "starts": [[config, self.results[config]] for config in self.starts],
            "grid": [self.results.get(config) for config in self.points],
            "binaries": list(map(astuple, binaries)),
            "grid_binaries": [
                list(map(binaries.index, self.binaries.get(config, ()))) for config in self.points
            ],
            "race": [[config, list(map(_rounded, times))] for config, times in race.items()],
        }  # fmt: skip

    def _is_allowed(self, config: Config) -> bool:
        allowed = self._tunable.allows(config, self._shape, self._target)
        return bool(allowed) and self._settings.allows_backend(config.backend)


class Compiling(NamedTuple):
    """One binary, of those that a compile will report."""

    future: Future[Compiled]
    position: int

    def result(self) -> Binary | None:
        binaries = [] if self.future.exception() else self.future.result().binaries
        return binaries[self.position] if self.position < len(binaries) else None


def covering(needs: Mapping[Config, tuple[str, ...]], known: set[str]) -> list[Config]:
    """Few configs that together hold every binary that is not `known`."""
    chosen, known = [], set(known)
    for min_new in range(max(map(len, needs.values())), 0, -1):
        for config, signatures in needs.items():
            if len(set(signatures) - known) >= min_new:
                chosen.append(config)
                known.update(signatures)
    return chosen


def compile_all(
    sweep: Sweep, compilers: Compilers, started: dict[str, Compiling]
) -> dict[Config, list[Compiling]]:
    """What each config waits for. `started` has those of earlier sweeps, by signature."""
    needs = {config: sweep.signatures(config) for config in sweep.configs}
    for config in covering(needs, set(started)):
        future = compilers.submit(sweep.key, config)
        for position, signature in enumerate(needs[config]):
            started.setdefault(signature, Compiling(future, position))
    return {config: [started[each] for each in signatures] for config, signatures in needs.items()}


class TimerProcess:
    """The timing worker, started again whenever a config has crashed or hung it."""

    def __init__(self, device: Device, cache: Path) -> None:
        self._device, self._cache, self.restarts = device, cache, 0
        self._start()

    def ask(self, method: str, key: Key, seconds: float, **arguments: Any) -> dict[str, Any]:
        try:
            if self._prepared != key:
                reply = self._worker.call("prepare", _PREPARE_SECONDS, key=key, wanted=[key])
                if "failure" in reply:
                    raise TunerError(f"its inputs could not be made: {reply['failure']}")
            reply = self._worker.call(method, seconds, key=key, **arguments)
        except (WorkerLost, Postponed) as lost:
            reply = {"outcome": getattr(lost, "outcome", Outcome.CRASHED), "detail": str(lost)}
        outcome = reply.setdefault("outcome", Outcome.CRASHED)
        self._prepared = key if outcome == Outcome.OK else None
        if outcome in (Outcome.CRASHED, Outcome.HUNG):
            print(f"{key}: {reply}", flush=True)
            self.stop()
            self._start()
            self.restarts += 1
        return reply

    def stop(self) -> None:
        self._worker.stop()

    def _start(self) -> None:
        target = self._device.target
        variables = {"TRITON_CACHE_DIR": str(self._cache), "TRITON_INTERPRET": f"{target == CPU:d}"}
        environment = {**self._device.select, **variables}
        self._worker = Worker("bench.sweep", "--serve", str(target), environment=environment)
        self._prepared: Key | None = None


def measure(
    sweep: Sweep, waits: dict[Config, list[Compiling]], timer: TimerProcess, deadline: float
) -> dict[Config, list[float]]:
    """Fills the sweep's results, and returns the race's rounds."""
    max_restarts = timer.restarts + _MAX_RESTARTS
    while waits:
        if monotonic() > deadline or timer.restarts > max_restarts:
            cause = "time is up" if monotonic() > deadline else "too many configs crash or hang"
            raise TunerError(f"{cause}, with {len(waits)} configs left")
        ready = (c for c, its in waits.items() if all(each.future.done() for each in its))
        if (config := next(ready, None)) is None:
            sleep(0.05)
        elif None in (binaries := [each.result() for each in waits.pop(config)]):
            sweep.results[config] = Outcome.UNFIT
        else:
            sweep.binaries[config] = list(filter(None, binaries))
            seconds = _TRIAL_SECONDS if config.backend == TRITON else _LIBRARY_SECONDS
            reply = timer.ask("trial", sweep.key, seconds, config=config)
            worked = reply["outcome"] == Outcome.OK
            sweep.results[config] = _rounded(reply["time_us"]) if worked else reply["outcome"]
    working = sweep.working()
    racers = [c for rank, c in enumerate(working) if rank < _FINALISTS or c == sweep.default]
    reply = timer.ask("race", sweep.key, _RACE_SECONDS, configs=racers, patient=False)
    if "rounds" not in reply:
        raise TunerError(f"the race failed: {reply}")
    return dict(zip(racers, reply["rounds"], strict=True))


def record(cases: Sequence[Case], device: Device, out: Path, cache: Path, seconds: float) -> bool:
    """Whether every case now has its file."""
    start, started, complete = monotonic(), {}, True
    out.mkdir(parents=True, exist_ok=True)
    compilers, timer = Compilers(Settings(compile_seconds=30), cache), TimerProcess(device, cache)
    try:
        sweeps = (Sweep(c, device.target) for c in cases if not (out / f"{c.name}.json").exists())
        for sweep, waits in [(each, compile_all(each, compilers, started)) for each in sweeps]:
            name, began = sweep.case.name, monotonic()
            try:
                race = measure(sweep, waits, timer, start + seconds)
            except TunerError as error:
                print(f"{name}: not recorded: {error}", flush=True)
                complete = False
                continue
            _write(out / f"{name}.json", sweep.document(device.name, race))
            print(
                f"{name}: {len(sweep.working())} of {len(sweep.configs)} configs work; "
                f"{monotonic() - began:.1f} s, at {monotonic() - start:.0f} s, with "
                f"{sum(not each.future.done() for each in started.values())} binaries to go",
                flush=True,
            )
    finally:
        timer.stop()
        compilers.close()
    return complete


def count(cases: Sequence[Case], target: Target) -> None:
    known: set[str] = set()
    for case in cases:
        sweep = Sweep(case, target)
        new = set().union(*map(sweep.signatures, sweep.configs)) - known
        known |= new
        print(f"{case.name}: {len(sweep.configs)} configs, {len(new)} new binaries")


def _write(path: Path, document: Mapping[str, Any]) -> None:
    compact = json.JSONEncoder(separators=(",", ":")).encode
    lines = ",\n".join(f'"{name}":{compact(value)}' for name, value in document.items())
    write_atomically(path, f"{{\n{lines}\n}}\n", 0o644)


def _rounded(time_us: float) -> float:
    return float(f"{time_us:.5g}")


def _serve(target: Target) -> None:
    from tuner.worker.serve import Reply, serve
    from tuner.worker.timer import TimingWorker

    class ExclusiveWorker(TimingWorker):
        def probe(self) -> Reply:
            """A sweep has the GPU to itself, and the probe takes as long as a timing."""
            return {}

    serve(lambda: ExclusiveWorker(target, Settings.memory_fraction))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("sweeps"), help="a folder")
    parser.add_argument("--seconds", type=float, default=600, help="start no trial after this")
    parser.add_argument("--only", default="", help="the shapes whose names hold this text")
    parser.add_argument("--count", type=Target.parse, metavar="TARGET")
    parser.add_argument("--serve", type=Target.parse, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return _serve(options.serve)
    os.environ["TRITON_INTERPRET"] = "0"  # an interpreted kernel has no binary to name
    cases = [case for case in CASES if options.only in case.name]
    if options.count:
        return count(cases, options.count)
    if (device := detect()[0]).target == CPU:
        sys.exit("these shapes need a GPU")
    with tempfile.TemporaryDirectory(prefix="sweep-", ignore_cleanup_errors=True) as cache:
        sys.exit(not record(cases, device, options.out, Path(cache), options.seconds))


if __name__ == "__main__":
    main()
