"""`kernels.linear` beside the vendor's BLAS, on models' layers at unrounded sizes.

    python bench/linear_sizes.py CONFIG.json... [--seed 0] [--cases 150] [--report-only]

Run it with --report-only, then `tuner wait`, then again to measure; on an empty home it measures
what an untuned call gets. m is log-uniform from 1 to 16,384. Each case is also timed at a second m
from the same bucket, which the daemon has never been told of. A case under --floor is timed again,
and the mean of its runs counts. A ratio above 1 means that tuner is faster.
"""

import argparse
import random
from pathlib import Path
from statistics import fmean, geometric_mean

import torch
from torch.nn import functional

import tuner
from tuner import kernels
from tuner.kernels.gemm.tunable import TUNABLE
from tuner.models import plan_model
from tuner.worker import measure

_MAX_ROWS, _REPEATS = 16384, 2


def layers_of(configs: list[Path]) -> list[tuple[int, int]]:
    """The distinct (n, k) of all projections that run on every token, so not the output heads."""
    rows: dict[tuple[int, int], int] = {}
    for config in configs:
        for tunable, shape in plan_model(str(config)).shapes:
            if tunable is TUNABLE:
                layer = shape["n"], shape["k"]
                rows[layer] = max(rows.get(layer, 0), shape["m"])
    return sorted(layer for layer, most in rows.items() if most >= 2048)


def draw(layers: list[tuple[int, int]], count: int, seed: int) -> list[tuple[int, int, int, int]]:
    """m, another m in its bucket, n and k."""
    rng, cases = random.Random(seed), []
    for _ in range(count):
        m, (n, k) = round(_MAX_ROWS ** rng.random()), rng.choice(layers)
        top = TUNABLE.bucket(TUNABLE.shape({"m": m, "n": n, "k": k, "dtype": "bf16"}))
        cases.append((m, rng.randint(TUNABLE.low_end(top)["m"], top["m"]), n, k))
    return cases


def speedup(m: int, n: int, k: int, floor: float) -> float:
    shape = TUNABLE.shape({"m": m, "n": n, "k": k, "dtype": "bf16"})
    count = measure.cold_set_count(TUNABLE.cost(shape).bytes, "cuda")
    sets = [(each["x"], each["w"]) for each in TUNABLE.input_sets(shape, "cuda", count)]
    torch.testing.assert_close(
        kernels.linear(*sets[0]), functional.linear(*sets[0]), rtol=2e-2, atol=5e-2
    )
    ratios: list[float] = []
    while not ratios or (ratios[0] < floor and len(ratios) <= _REPEATS):
        times = measure.compare({"tuner": kernels.linear, "blas": functional.linear}, sets)
        ratios.append(times["blas"] / times["tuner"])
    return fmean(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("configs", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=150)
    parser.add_argument("--floor", type=float, default=0.96)
    parser.add_argument("--report-only", action="store_true", help="only report the misses")
    arguments = parser.parse_args()
    cases = draw(layers_of(arguments.configs), arguments.cases, arguments.seed)
    ratios: dict[str, list[float]] = {"reported": [], "unseen": []}
    for m, other, n, k in cases:
        if arguments.report_only:
            kernels.linear(
                *(torch.empty(r, k, device="cuda", dtype=torch.bfloat16) for r in (m, n))
            )
            continue
        line = [f"n={n} k={k}"]
        for its, rows in zip(ratios.values(), (m, other), strict=True):
            its.append(speedup(rows, n, k, arguments.floor))
            config, source = tuner.lookup("linear", m=rows, n=n, k=k, dtype="bf16")
            line.append(f"m={rows} {its[-1]:.3f} ({config.backend}, {source})")
        print(*line, sep="  ", flush=True)
    for name, its in ratios.items() if not arguments.report_only else ():
        print(f"{name} sizes: geometric mean {geometric_mean(its):.3f}, least {min(its):.3f}")


if __name__ == "__main__":
    main()
