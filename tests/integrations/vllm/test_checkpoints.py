"""The way from a checkpoint's tensors to packed weights, which needs no vLLM."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tuner.compat.torch import TorchDispatchMode
from tuner.core.errors import BadInput
from tuner.integrations.vllm import checkpoints


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.sizes = {ref: size for ref, size in self.sizes.items() if not ref.expired()}
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            self.sizes[StorageWeakRef(storage)] = storage.nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@pytest.mark.parametrize(
    "form",
    [checkpoints.gptq(32), checkpoints.awq(32), checkpoints.GPT_OSS, checkpoints.MODELOPT],
    ids=["gptq", "awq", "gpt_oss", "modelopt"],
)
def test_packing_experts_takes_less_than_one_layer_more(form):
    n, k = 256, 512
    with PeakMemory() as memory:
        layer = [loaded(form, 2 * n, k, 2), loaded(form, k, n, 1)]
        size = sum(tensor.nbytes for matrix in layer for tensor in matrix.values())
        packed = [form.pack(layer[0].pop, [n, n]), form.pack(layer[1].pop, [k])]
    assert layer == [{}, {}]
    assert size < memory.peak <= 2 * size
    assert sum(each.nbytes for each in packed) < 1.04 * size


def loaded(form, n, k, parts):
    step = -1 if form.is_transposed else 1
    tensors = {
        each.name: torch.ones(4, *each.shape(n, k)[::step], dtype=each.dtype or torch.float16)
        for each in form.tensors
    }
    return tensors | ({form.global_scale: torch.rand(4, parts)} if form.global_scale else {})


@pytest.mark.parametrize(
    ("form", "k"),
    [(checkpoints.awq(128), 48), (checkpoints.gptq(None), 36), (checkpoints.MODELOPT, 24)],
)
def test_rows_that_a_format_cannot_be_cut_into(form, k):
    with pytest.raises(BadInput, match=f"rows of 256 and {k} weights"):
        form.for_rows(256, k)
