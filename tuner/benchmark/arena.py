"""The worker that holds one case at a time, and checks and times those who enter for it.

    python -m tuner.benchmark.arena TARGET PEER...

A kernel that faults, or breaks off a graph capture, leaves its process unable to go on. Hence a
worker, which can be replaced.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tuner import client, kernels
from tuner.benchmark import workloads
from tuner.benchmark.peers import PEERS, Bind, Call
from tuner.benchmark.suite import Case
from tuner.benchmark.timing import Stopwatch, medians
from tuner.core import registry
from tuner.core.errors import TunerError, summary
from tuner.core.target import CPU, Target
from tuner.worker.serve import Reply, serve
from tuner.worker.stopwatch import GraphStopwatch, WallStopwatch
from tuner.worker.verify import Expected

_PUBLIC_CALLS: dict[str, Callable[..., torch.Tensor]] = {
    "linear": kernels.linear,
    "attention": kernels.flash_attn_varlen_func,
    "moe": kernels.fused_moe,
}
_MOST_ERROR = 2e-2  # peers round more often than a winner may; a wrong result is far above it
_COPIED_BYTES, _SQUARE, _PEAK_SECONDS = 2**30, 8192, 0.002


class Arena:
    def __init__(self, target: Target, peers: Sequence[str]) -> None:
        self._target, self._device = target, "cpu" if target == CPU else "cuda"
        self._binds: dict[str, Bind] = {}
        self._missing: dict[str, str] = {}
        for name in peers:
            try:
                self._binds[name] = PEERS[name].load()
            except ModuleNotFoundError as error:
                self._missing[name] = f"{error.name} is not installed"
            except Exception as error:
                self._missing[name] = summary(error)
        self._watches: dict[str, Stopwatch] = {}
        self._calls: list[Call] = []
        self._sets: list[workloads.Inputs] = []
        self._expected: Expected | None = None

    def missing(self) -> Reply:
        return {"peers": self._missing}

    def limits(self) -> Reply:
        """The best rates of a copy and of a bf16 product, from runs too short to lower clocks."""
        source, copy = (torch.randn(_COPIED_BYTES // 4, device=self._device) for _ in range(2))
        square = torch.randn(_SQUARE, _SQUARE, dtype=torch.bfloat16, device=self._device)
        # A kernel, since a graph may hand a plain copy to the slower copy engine.
        copy_us = self._least_us(lambda: torch.neg(source, out=copy))
        product_us = self._least_us(lambda: square @ square.T)
        return {
            "tb_per_s": 2 * _COPIED_BYTES / copy_us / 1e6,
            "tflops": 2 * _SQUARE**3 / product_us / 1e6,
        }

    def prepare(self, case: Sequence[Any]) -> Reply:
        self._clear()
        torch.manual_seed(0)  # a case is the same whichever others run
        self._case = Case(*case)
        self._tunable = registry.find(self._case.kernel)
        self._sets = workloads.input_sets(self._case, self._device)
        self._expected = Expected(self._tunable.reference(self._sets[0]))
        return workloads.cost(self._case, self._sets)._asdict()

    def enter_tuner(self) -> Reply:
        call = _PUBLIC_CALLS[self._case.kernel]
        reply = self._enter("tuner", [partial(call, **inputs) for inputs in self._sets])
        site = client.current().site(self._tunable, self._case.shape, self._target)
        choice, running = site.choice(), site.running
        if running is None:
            raise TunerError("the call was looked up under another shape than the case's")
        # A config that does not launch gives way to the default.
        source = choice.source if running == choice.config else "default"
        return reply | {"source": source, "backend": running.backend, "config": running}

    def enter_peer(self, name: str) -> Reply:
        return self._enter(name, [self._binds[name](inputs) for inputs in self._sets])

    def race(self) -> Reply:
        """On the interpreter, one round is as good as many."""
        return {
            "times": medians(self._watches, 1) if self._target == CPU else medians(self._watches)
        }

    def check_health(self) -> Reply:
        """Fails if the device, its random numbers or graph capture no longer work."""
        values = torch.rand(8, device=self._device)
        float(self._stopwatch([lambda: values + 1]).output().sum())
        return {}

    def _enter(self, name: str, calls: list[Call]) -> Reply:
        assert self._expected is not None
        watch = self._stopwatch(calls)
        error = self._expected.error(watch.output())
        if error > (most := max(_MOST_ERROR, self._tunable.tolerance(self._case.shape))):
            raise TunerError(f"its result is wrong: error {error:.2g} is above {most:.2g}")
        self._watches[name] = watch
        self._calls += calls  # a graph does not keep the tensors that it reads
        return {"error": error}

    def _stopwatch(self, calls: Sequence[Call]) -> Stopwatch:
        return (WallStopwatch if self._target == CPU else GraphStopwatch)(operator.call, calls)

    def _least_us(self, call: Call) -> float:
        watch = self._stopwatch([call])
        return min(watch.microseconds(_PEAK_SECONDS) for _ in range(3))

    def _clear(self) -> None:
        self._watches, self._calls, self._sets, self._expected = {}, [], [], None
        torch.cuda.empty_cache()


if __name__ == "__main__":
    serve(lambda: Arena(Target.parse(sys.argv[1]), sys.argv[2:]))
