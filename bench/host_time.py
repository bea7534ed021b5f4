"""Host time per call of `kernels.linear`, beside `F.linear` and a `triton.autotune` hit.

    python bench/host_time.py [--report-only]

Calls are timed in bursts that fit the GPU's launch queue, with no synchronization inside one. The
three take turns, and each keeps its median. A miss is the first call on a shape never seen,
whose config is compiled already, less a warm call. Only public calls are used, so that the script
can compare releases.
"""

import argparse
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter

import torch
import triton
import triton.language as tl
from torch.nn import functional

import tuner
from tuner import kernels

SHAPES = [(2, 9728, 896), (16, 896, 4864), (16, 6144, 4096), (128, 2304, 4096), (4096, 896, 4864)]
_BURST, _ROUNDS, _MISSES = 100, 31, 40


@triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 64)], key=["m", "n", "k"])
@triton.jit
def _plain_gemm(x, w, out, m, n, k, x_stride, w_stride, out_stride, BLOCK: tl.constexpr):  # noqa: ANN001, ANN202
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    ks, acc = tl.arange(0, BLOCK), tl.zeros((BLOCK, BLOCK), tl.float32)
    for k_start in range(0, k, BLOCK):
        x_tile = tl.load(x + rows * x_stride + k_start + ks[None, :], rows < m, 0.0)
        acc = tl.dot(x_tile, tl.load(w + columns * w_stride + k_start + ks[:, None]), acc)
    tl.store(out + rows * out_stride + columns, acc, rows < m)


def autotuned_linear(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    (m, k), n = x.shape, w.shape[0]
    out = torch.empty(m, n, dtype=x.dtype, device=x.device)
    launch = _plain_gemm[lambda meta: (triton.cdiv(m, meta["BLOCK"]), n // meta["BLOCK"])]
    launch(x, w, out, m, n, k, x.stride(0), w.stride(0), out.stride(0))
    return out


def operands(m: int, n: int, k: int) -> list[torch.Tensor]:
    return [torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n)]


def burst_us(call: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = perf_counter()
    for _ in range(calls):
        call()
    return 1e6 * (perf_counter() - start) / calls


def warm_us(calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    rounds = [
        {name: burst_us(call, _BURST) for name, call in calls.items()} for _ in range(_ROUNDS)
    ]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def miss_us() -> list[float]:
    added = []
    for step in range(_MISSES + 1):
        call = partial(kernels.linear, *operands(16, 20_480 + 64 * step, 512))
        added.append(burst_us(call, 1) - burst_us(call, 1))
    return added[1:]  # the first may have compiled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report-only", action="store_true", help="only report the misses")
    report_only = parser.parse_args().report_only
    implementations = {
        "tuner": kernels.linear,
        "F.linear": functional.linear,
        "autotune": autotuned_linear,
    }
    for m, n, k in SHAPES:
        x, w = operands(m, n, k)
        kernels.linear(x, w)
        if report_only:
            continue
        us = warm_us({name: partial(call, x, w) for name, call in implementations.items()})
        config, source = tuner.lookup("linear", m=m, n=n, k=k, dtype="bf16")
        print(
            f"m={m} n={n} k={k} ({source}, {config.get('schedule', config.backend)}):",
            *(f"{name} {value:.1f} us" for name, value in us.items()),
            f"{us['tuner'] / us['F.linear']:.2f} of F.linear",
            f"{us['tuner'] / us['autotune']:.2f} of autotune",
            sep="  ",
        )
    if not report_only:
        added = miss_us()
        print(f"a miss adds {statistics.median(added):.0f} us (at most {max(added):.0f})")


if __name__ == "__main__":
    main()
