"""A worker whose vLLM has a GEMM of its own, as on ROCm.

By the clock, that and vLLM's experts win for two rows, and lose for one.
"""

import time

import torch
from interpreter_worker import InterpreterWorker
from torch.nn import functional
from vllm.model_executor.layers import utils

from tuner.integrations.vllm.experts import TunerExperts
from tuner.worker import measure

calls = []  # their rows
delays = []


def skinny_gemm(layer, x, weight, bias=None):
    calls.append(len(x))
    return functional.linear(x, weight, bias)


def slow_at(rows, apply, position):
    def counted(*given, **others):
        delays.extend([1000] * (len(given[position]) == rows))
        return apply(*given, **others)

    return counted


utils.default_unquantized_gemm = skinny_gemm
TunerExperts._apply_ours = slow_at(2, TunerExperts._apply_ours, 1)
TunerExperts._apply_theirs = slow_at(1, TunerExperts._apply_theirs, 2)
measure.perf_counter = lambda: time.perf_counter() + 1000 * calls.count(1) + sum(delays)


class SkinnyWorker(InterpreterWorker):
    def rows_left_to_vllm(self):
        """In one graph of torch.compile."""
        layer = self.get_model().model.layers[0].self_attn.qkv_proj
        apply = torch.compile(layer.quant_method.apply, backend="aot_eager", fullgraph=True)
        calls.clear()
        for x in torch.randn(3, 64).split(2):
            torch.testing.assert_close(apply(layer, x), x @ layer.weight.T, atol=1e-4, rtol=0)
        return calls
