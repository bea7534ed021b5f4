"""Unmodified libraries under `tuner run`, against Triton's own autotuner. It needs a GPU.

    python bench/injection.py [fla] [liger] [tiny] [--cold-stock]

It starts from an empty home and an empty Triton cache. Three applications take turns: the first
meets the misses and keeps running, the second starts on winners, and the third is stock. That one
borrows the daemon's binaries, and so only benchmarks, unless --cold-stock is given.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner

Call = Callable[[], torch.Tensor]


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def fla() -> Call:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k, v = (torch.nn.functional.normalize(random(2, 4096, 16, 128), dim=-1) for _ in range(3))
    gate, beta = torch.nn.functional.logsigmoid(random(2, 4096, 16).float()), random(2, 4096, 16)
    beta = beta.sigmoid()
    return lambda: chunk_gated_delta_rule(q, k, v, gate, beta)[0]


def liger() -> Call:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    x, up, down = random(2048, 2048), random(64, 1536, 2048) / 45, random(64, 2048, 768) / 28
    weights, experts = random(2048, 64).softmax(-1).topk(8)
    experts = experts.int()
    return lambda: LigerFusedMoEFunction.apply(x, up, down, experts, weights)


@triton.autotune([triton.Config({"BLOCK": block}) for block in (128, 256, 1024)], key=["n"])
@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):  # noqa: ANN001, ANN201
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def tiny() -> Call:
    """Its time is the host's."""
    x, y, out = (random(4096) for _ in range(3))

    def call() -> torch.Tensor:
        add[lambda meta: (4096 // meta["BLOCK"],)](x, y, out, 4096)
        return out

    return call


WORKLOADS = {"fla": fla, "liger": liger, "tiny": tiny}


class Application:
    """Runs in a child, and answers one request on each line of its input."""

    def __init__(self, names: list[str]) -> None:
        self.counts: Counter[str] = Counter()
        self.autotuners: dict[str, Any] = {}
        run, bench = Autotuner.run, Autotuner._bench

        def counted_bench(*args: Any, **kwargs: Any) -> Any:
            self.counts["benchmarks"] += 1
            return bench(*args, **kwargs)

        def noted_run(autotuner: Any, *args: Any, **kwargs: Any) -> Any:
            self.autotuners[autotuner.base_fn.__name__] = autotuner
            return run(autotuner, *args, **kwargs)

        Autotuner._bench, self._runs = counted_bench, (noted_run, run)
        triton.knobs.compilation.listener = lambda cache_hit, **_: self.counts.update(
            compiles=int(not cache_hit)
        )
        self.calls = {}
        for name in names:
            torch.manual_seed(0)
            self.calls[name] = WORKLOADS[name]()
        torch.cuda.synchronize()

    def once(self, name: str, path: str) -> dict[str, Any]:
        self.counts, self.autotuners = Counter(benchmarks=0, compiles=0), {}
        Autotuner.run, start = self._runs[0], time.perf_counter()
        output = self.calls[name]()
        torch.cuda.synchronize()
        Autotuner.run, seconds = self._runs[1], time.perf_counter() - start
        torch.save(output, path)
        chosen = {n: str(a.best_config) for n, a in self.autotuners.items() if len(a.configs) > 1}
        return {"seconds": seconds, **self.counts, "configs": chosen}

    def warm(self, name: str, _path: str) -> dict[str, Any]:
        """The wall time of calls back to back."""
        call, calls, times = self.calls[name], 1000 if name == "tiny" else 20, []
        for _ in range(3):
            start = time.perf_counter()
            for _ in range(calls):
                call()
            torch.cuda.synchronize()
            times.append(1e6 * (time.perf_counter() - start) / calls)
        return {"us": median(times)}

    def on_gpu(self, name: str, _path: str) -> dict[str, Any]:
        call = self.calls[name]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(20):
                call()
            torch.cuda.synchronize()
        return {"us": sum(event.device_time_total for event in profile.key_averages()) / 20}


class Child:
    def __init__(self, label: str, names: list[str], folder: Path, **variables: str) -> None:
        self.label, self._folder = label, folder
        command = [sys.executable, __file__, "--serve", *names]
        if label != "stock":
            command = [sys.executable, "-m", "tuner", "run", "--", *command]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True,
            env={**os.environ, **variables},
        )  # fmt: skip

    def reply(self) -> dict[str, Any]:
        line = next((line for line in self.process.stdout if line.startswith("{")), None)
        if line is None:
            sys.exit(f"the {self.label} application has ended")
        return json.loads(line)

    def ask(self, method: str, name: str) -> dict[str, Any]:
        print(json.dumps([method, name, str(self.output(name))]), file=self.process.stdin)
        self.process.stdin.flush()
        return self.reply()

    def output(self, name: str) -> Path:
        return self._folder / f"{self.label}-{name}.pt"

    def once(self, name: str, what: str = "first call") -> dict[str, Any]:
        facts = self.ask("once", name)
        print(
            f"{name}, {self.label} application, {what}: {facts['seconds']:.3f} s, "
            f"{facts['compiles']} compiles, {facts['benchmarks']} benchmarks"
        )
        return facts


def tuner(*words: str) -> str:
    command = [sys.executable, "-m", "tuner", *words]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout


def compare(names: list[str], first: Child, second: Child, stock: Child, timeout: str) -> None:
    launched = {name: first.once(name)["configs"] for name in names}
    start = time.perf_counter()
    tuner("wait", "--timeout", timeout)
    print(f"tuner wait: {time.perf_counter() - start:.1f} s\n{tuner('daemon', 'status')}")
    winners = json.loads(tuner("list", "--json"))
    tuned = {winner["kernel"].partition(":")[2] for winner in winners}
    for winner in winners:
        print(f"{winner['kernel']}: {winner['default_us'] or 0:.1f} -> {winner['time_us']:.1f} us")
    for name in names:
        print(f"{name}: {len(tuned & launched[name].keys())} of {len(launched[name])} replayed")
        first.once(name, "on seeing the winners")
    tuner("wait", "--timeout", "10")
    time.sleep(0.5)
    for name in names:
        moved, ours = first.once(name, "later")["configs"], second.once(name)["configs"]
        print(f"{name}: the first application is {'on' if moved == ours else 'NOT on'} the winners")
    for name in names:
        stock.once(name)
        ours, theirs = (torch.load(child.output(name)).float() for child in (second, stock))
        print(
            f"{name}: relative difference from stock {(ours - theirs).norm() / theirs.norm():.2g}"
        )
        # The host's speed drifts, so the two take many short turns.
        turns = [[child.ask("warm", name)["us"] for child in (second, stock)] for _ in range(41)]
        print(f"{name}: {median(a / b for a, b in turns):.3f} of stock's time, the median turn")
        for child, times in zip((second, stock), zip(*turns, strict=True), strict=True):
            print(f"{name}, {child.label}: {median(times):.1f} us, at least {min(times):.1f}")
    for name in names:  # last, since the profiler leaves a process slower
        for child in (second, stock):
            print(f"{name}, {child.label}: {child.ask('on_gpu', name)['us']:.1f} us on the GPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--cold-stock", action="store_true")
    parser.add_argument("--timeout", default="600", help="for `tuner wait`")
    parser.add_argument("--folder", type=Path, help="an empty one, for the home and the caches")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        application = Application(given.names)
        print("{}", flush=True)
        for method, *arguments in map(json.loads, sys.stdin):
            print(json.dumps(getattr(application, method)(*arguments)), flush=True)
        return
    with tempfile.TemporaryDirectory() as temporary:
        folder = (given.folder or Path(temporary)).absolute()
        os.environ.update(TUNER_HOME=str(folder / "home"), TRITON_CACHE_DIR=str(folder / "cache"))
        stock_cache = folder / ("stock" if given.cold_stock else "home/cache")
        children = [Child(label, given.names, folder) for label in ("first", "second")]
        children.append(Child("stock", given.names, folder, TRITON_CACHE_DIR=str(stock_cache)))
        try:
            tuner("daemon", "start")
            for child in children:
                child.reply()
            print(torch.cuda.get_device_name(), "with Triton", triton.__version__)
            compare(given.names, *children, given.timeout)
        finally:
            for child in children:
                child.process.kill()
            tuner("daemon", "stop")


if __name__ == "__main__":
    main()
