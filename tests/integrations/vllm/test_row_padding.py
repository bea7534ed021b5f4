"""The strides that are tuned, against those that vLLM's own code gives its weights on ROCm."""

import ast
import builtins
import os
import runpy
from collections import defaultdict
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

from tuner.core import registry
from tuner.core.target import Target
from tuner.integrations.vllm import offline
from tuner.kernels.runtime import tensors

RELEASES = list(filter(None, os.environ.get("TUNER_TEST_VLLM", "").split(os.pathsep)))
SIZES = [(512, 256), (128, 1024)]
CASES = [("gfx950:256", "1"), ("gfx950:256", "0"), ("sm_90:132", "1")]


class Release:
    """Single functions of a vLLM. The rest of it is mocks, which answer as on `target`."""

    def __init__(self, folder, target, is_on):
        self.layers, self.target = Path(folder, "vllm/model_executor/layers"), target
        self.names = defaultdict(MagicMock, vars(builtins), F=torch.nn.functional)
        self.names["envs"].VLLM_ROCM_MOE_PADDING = self.names["envs"].VLLM_ROCM_FP8_PADDING = is_on
        self.names["current_platform"].is_rocm.return_value = target.vendor == "amd"

    def function(self, file, name):
        nodes = ast.walk(ast.parse((self.layers / file).read_text()))
        (node,) = (each for each in nodes if getattr(each, "name", None) == name)
        exec(ast.unparse(node), self.names)
        return self.names[name]

    def expert_strides(self, w1, w2):
        pad = self.function("fused_moe/unquantized_fused_moe_method.py", "_maybe_pad_weight")
        convert = self.function(
            "fused_moe/oracle/unquantized.py", "convert_to_unquantized_kernel_format"
        )
        method = MagicMock(moe_kernel=None, **{"moe.moe_parallel_config.enable_eplb": False})
        backend = self.names["UnquantizedMoeBackend"].TRITON
        served = convert(backend, MagicMock(), pad(method, w1), pad(method, w2))
        return [each.stride() for each in served]


@pytest.fixture(params=RELEASES or [None], ids=lambda folder: Path(folder or "none").name)
def folder(request):
    return request.param or pytest.skip("TUNER_TEST_VLLM names no vLLM")


@pytest.fixture(params=CASES, ids="-".join)
def release(request, folder, monkeypatch):
    target, switch = Target.parse(request.param[0]), request.param[1]
    monkeypatch.syspath_prepend(folder)
    for name in ("VLLM_ROCM_MOE_PADDING", "VLLM_ROCM_FP8_PADDING"):
        monkeypatch.setenv(name, switch)
    import tuner.kernels.moe.reference  # noqa: F401  (so that no module keeps the patch below)

    monkeypatch.setattr(tensors, "target_of", lambda device: target)
    return Release(folder, target, switch == "1")


@pytest.mark.parametrize(("n", "k"), SIZES)
def test_experts_are_compiled_and_timed_with_the_strides_that_are_served(release, n, k):
    moe = registry.find("moe")
    shape = moe.shape({"m": 2, "experts": 2, "n": n, "k": k, "top_k": 1, "dtype": "bf16"})
    inputs, operands = moe.inputs(shape, "cpu"), moe.example(shape, release.target).operands
    served = release.expert_strides(inputs["w1"].contiguous(), inputs["w2"].contiguous())
    assert [inputs[name].stride() for name in ("w1", "w2")] == served
    assert [operands[name].strides for name in ("w1", "w2")] == served
    assert inputs["w1"].float().std() == pytest.approx(k**-0.5, rel=0.05)


@pytest.mark.parametrize(("n", "k"), SIZES)
def test_block_fp8_projections_too(release, monkeypatch, n, k):
    monkeypatch.setattr(offline, "import_quietly", MagicMock())
    launches = runpy.run_module("tuner.integrations.vllm.launch_gemm")
    shape = registry.find("vllm-linear").shape({"m": 2, "n": n, "k": k, "dtype": "bf16"})
    timed, compiled = (
        launches["inputs"](shape, "cpu"),
        launches["placeholders"](shape, release.target),
    )
    pad = release.function("quantization/utils/fp8_utils.py", "_maybe_pad_fp8_weight")
    assert timed["w"].stride() == compiled["w"].stride() == pad(timed["w"].contiguous()).stride()
