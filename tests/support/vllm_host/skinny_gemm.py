"""A worker whose vLLM has a GEMM of its own, as on ROCm. By the clock, it is slow for one row."""

import time

import torch
from interpreter_worker import InterpreterWorker
from torch.nn import functional
from vllm.model_executor.layers import utils

from tuner.worker import measure

calls = []  # their rows


def skinny_gemm(layer, x, weight, bias=None):
    calls.append(len(x))
    return functional.linear(x, weight, bias)


utils.default_unquantized_gemm = skinny_gemm
measure.perf_counter = lambda: time.perf_counter() + 1000 * calls.count(1)


class SkinnyWorker(InterpreterWorker):
    def rows_left_to_vllm(self):
        """In one graph of torch.compile."""
        layer = self.get_model().model.layers[0].self_attn.qkv_proj
        apply = torch.compile(layer.quant_method.apply, backend="aot_eager", fullgraph=True)
        calls.clear()
        for x in torch.randn(3, 64).split(2):
            torch.testing.assert_close(apply(layer, x), x @ layer.weight.T, atol=1e-4, rtol=0)
        return calls
