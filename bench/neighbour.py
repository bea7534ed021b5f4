"""What the daemon costs a process that keeps the GPU busy, and how soon it yields to one.

    python bench/neighbour.py

This process is the busy one. Jobs stay queued while the daemon is paused and resumed in turns.
Then it goes idle until tuning is under way, comes back, and counts how long trials still go on.
"""

import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch

import tuner

_TURNS, _TURN_SECONDS, _SHAPES = 2, 2.0, 4


def command(*words: str) -> None:
    subprocess.run([sys.executable, "-m", "tuner", *words], check=True, stdout=subprocess.DEVNULL)


def scalar(home: Path, query: str) -> float:
    with closing(sqlite3.connect(home / "tuner.db")) as database:
        return database.execute(query).fetchone()[0] or 0


def serve(weights: list[torch.Tensor], seconds: float) -> float:
    """Decode steps for each second."""
    x, steps, start = weights[0][:16], 0, time.perf_counter()
    while time.perf_counter() < start + seconds:
        for w in weights:
            x @ w.T
        torch.cuda.synchronize()
        steps += 1
    return steps / (time.perf_counter() - start)


def measure(home: Path) -> None:
    weights = [torch.randn(16384, 8192, device="cuda", dtype=torch.bfloat16) for _ in range(32)]
    for index in range(_SHAPES):
        tuner.lookup("linear", m=16, n=3072 + 256 * index, k=4096, dtype="bf16")
    serve(weights, _TURN_SECONDS)
    alone, beside = [], []
    for _ in range(_TURNS):
        (home / "paused").touch()
        alone.append(serve(weights, _TURN_SECONDS))
        (home / "paused").unlink()
        beside.append(serve(weights, _TURN_SECONDS))
    lost = 1 - statistics.mean(beside) / statistics.mean(alone)
    trials = scalar(home, "SELECT count(*) FROM trials")
    print(f"with {_SHAPES} jobs queued: {lost:.2%} of throughput lost, {trials} trials made")

    while scalar(home, "SELECT count(*) FROM trials") < trials + 20:
        time.sleep(0.02)
    arrival = time.time()
    rates = [serve(weights, 1.0) / statistics.mean(alone) for _ in range(4)]
    last = max(scalar(home, "SELECT max(at) FROM trials") - arrival, 0)
    print(f"arriving during tuning: the last trial ended after {last:.2f} s")
    print("  throughput in each second:", *(f"{rate:.1%}" for rate in rates))
    stopped = time.monotonic()
    command("wait", "--timeout", "120")
    winners = scalar(home, "SELECT count(*) FROM winners")
    print(f"after it stopped: {winners} winners in {time.monotonic() - stopped:.0f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        os.environ["TUNER_HOME"] = home
        command("daemon", "pause")
        command("daemon", "start")
        try:
            measure(Path(home))
        finally:
            command("daemon", "stop")


if __name__ == "__main__":
    main()
