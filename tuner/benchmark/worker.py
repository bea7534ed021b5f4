"""The worker that holds one case at a time, and checks and times its implementations.

    python -m tuner.benchmark.worker TARGET PEER...

A kernel that faults or aborts a graph capture takes its process with it, and this one can be
replaced.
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
from tuner.core import registry
from tuner.core.errors import TunerError, summary
from tuner.core.space import Config
from tuner.core.target import CPU, Target
from tuner.kernels.quant.scheme import native_fp8
from tuner.kernels.runtime.tensors import torch_dtype
from tuner.worker import measure
from tuner.worker.serve import Reply, serve
from tuner.worker.verify import Gate, Wrong

PUBLIC_CALLS: dict[str, Callable[..., torch.Tensor]] = {
    "linear": kernels.linear,
    "attention": kernels.flash_attn_varlen_func,
    "moe": kernels.fused_moe,
}
_MIN_TOLERANCE = 2e-2  # peers round more often than a winner may; a wrong result is far above it
# Two ways to round activations to fp8 differ by 0.04 in a GEMM and 0.07 in an MoE, and by half as
# much again in the worst element. A misplaced scale gives 0.3 or more.
_FP8_PEER_TOLERANCE = 0.15
_COPIED_BYTES, _SQUARE, _PEAK_SECONDS = 2**30, 8192, 0.002


class BenchmarkWorker:
    def __init__(self, target: Target, peers: Sequence[str]) -> None:
        self._target, self._device = target, "cpu" if target == CPU else "cuda"
        self._binds: dict[str, Bind] = {}
        self._missing: dict[str, str] = {}
        for name in peers:
            self.load(name)
        self._timers: dict[str, measure.Timer] = {}
        self._sets: list[workloads.Inputs] = []
        self._gates: dict[str, Gate] = {}

    def load(self, name: str) -> Reply:
        try:
            self._binds[name] = PEERS[name].load()
        except ModuleNotFoundError as error:
            self._missing[name] = f"{error.name} is not installed"
        except Exception as error:
            self._missing[name] = summary(error)
        return self.missing()

    def missing(self) -> Reply:
        return {"peers": self._missing}

    def limits(self) -> Reply:
        """The best rates of a copy and of a bf16 product, from runs too short to lower clocks."""
        source, copy = (torch.randn(_COPIED_BYTES // 4, device=self._device) for _ in range(2))
        square = torch.randn(_SQUARE, _SQUARE, dtype=torch.bfloat16, device=self._device)
        # A kernel, since a graph may hand a plain copy to the slower copy engine.
        copy_us = self._min_us(lambda: torch.neg(source, out=copy))
        product_us = self._min_us(lambda: square @ square.T)
        return {
            "tb_per_s": 2 * _COPIED_BYTES / copy_us / 1e6,
            "tflops": 2 * _SQUARE**3 / product_us / 1e6,
        }

    def fp8_limit(self) -> Reply:
        """The same of an fp8 product."""
        dtype, one = torch_dtype(native_fp8(self._target)), torch.ones((), device=self._device)
        square = torch.randn(_SQUARE, _SQUARE, device=self._device).to(dtype)
        product = partial(torch._scaled_mm, square, square.T, one, one, out_dtype=torch.bfloat16)
        product_us = self._min_us(partial(product, use_fast_accum=True))
        return {"fp8_tflops": 2 * _SQUARE**3 / product_us / 1e6}

    def prepare(self, case: Sequence[Any]) -> Reply:
        self._clear()
        torch.manual_seed(0)  # a case is the same whichever others run
        self._case = Case(*case)
        self._tunable = registry.find(self._case.kernel)
        self._sets = workloads.input_sets(self._case, self._device)
        tolerance = self._tunable.tolerance(self._case.shape)
        expected = self._tunable.reference(self._sets[0])
        self._gates = dict.fromkeys(("tuner", "peers"), Gate(expected, tolerance, _MIN_TOLERANCE))
        if self._case.family.startswith("fp8"):
            self._gates["peers"] = Gate(expected, _FP8_PEER_TOLERANCE)
        return workloads.cost(self._case, self._sets)._asdict()

    def add_tuner(self, config: dict[str, Any] | None = None) -> Reply:
        call = PUBLIC_CALLS[self._case.kernel]
        reply = self._add("tuner", [partial(call, **each, config=config) for each in self._sets])
        if config is not None:
            return reply | {
                "source": "default",
                "backend": Config(config).backend,
                "config": config,
            }
        site = client.current().site(self._tunable, self._case.shape, self._target)
        size = self._tunable.split_field_value(self._case.shape)
        choice, running = site.choice(size), site.running
        if running is None:
            raise TunerError("the call was looked up under another shape than the case's")
        # A config that does not launch gives way to the default.
        source = choice.source if running == choice.config else "default"
        return reply | {"source": source, "backend": running.backend, "config": running}

    def add_peer(self, name: str) -> Reply:
        return self._add(name, [self._binds[name](inputs) for inputs in self._sets])

    def race(self) -> Reply:
        """On the interpreter, one round is as good as many."""
        rounds = 1 if self._target == CPU else measure.ROUNDS
        return {"times": measure.medians(dict(sorted(self._timers.items())), rounds)}

    def check_device(self) -> Reply:
        measure.check_device(self._device)
        return {}

    def _add(self, name: str, calls: list[Call]) -> Reply:
        timer, gate = self._timer(calls), self._gates[name if name == "tuner" else "peers"]
        try:
            error = gate.check(timer.output(), "on the first input set")
        except Wrong as wrong:
            raise TunerError(f"its result is wrong: {wrong}") from None
        self._timers[name] = timer
        return {"error": error}

    def _timer(self, calls: Sequence[Call]) -> measure.Timer:
        return measure.timer_for(operator.call, calls, self._device)

    def _min_us(self, call: Call) -> float:
        timer = self._timer([call])
        return min(timer.microseconds(_PEAK_SECONDS) for _ in range(3))

    def _clear(self) -> None:
        self._timers, self._sets, self._gates = {}, [], {}
        torch.cuda.empty_cache()


if __name__ == "__main__":
    serve(lambda: BenchmarkWorker(Target.parse(sys.argv[1]), sys.argv[2:]))
