"""The defaults compile for chips that are not here, on shapes that have failed users elsewhere."""

import json
import os
import subprocess
import sys

import pytest
from support.kernels import ROOT, cross_compile

from tuner import Target
from tuner.core import registry
from tuner.search import Explorer

pytestmark = pytest.mark.slow

AMD = ["gfx90a:104", "gfx942:304", "gfx950:256", "gfx1100:96", "gfx1151:40", "gfx1201:64"]
TRITON39 = os.environ.get("TUNER_TEST_TRITON39")
MAX_SPILLS = 16

QWEN3_235B_TP4 = {"experts": 128, "n": 384, "k": 4096, "top_k": 8}
DECODE = {"seqs": 8, "q_len": 1, "kv_len": 4096}
PREFILL = {"seqs": 2, "q_len": 2048, "kv_len": 4096}
TWELVE_OVER_TWO = {"heads": 12, "kv_heads": 2, "head_dim": 128}
SMALL = [
    ("linear", {"m": 2, "n": 896, "k": 4864}),
    ("moe", {"m": 1, **QWEN3_235B_TP4}),
    ("attention", {**DECODE, **TWELVE_OVER_TWO}),
    ("attention", {**DECODE, "heads": 20, "kv_heads": 1, "head_dim": 576, "v_dim": 512}),
]
LARGE = [
    ("linear", {"m": 4096, "n": 896, "k": 4864}),
    ("moe", {"m": 4096, **QWEN3_235B_TP4}),
    ("attention", {**PREFILL, **TWELVE_OVER_TWO, "window": 1024}),
    ("attention", {**PREFILL, "heads": 16, "kv_heads": 16, "head_dim": 80, "causal": False}),
]
HEAD_128 = ("attention", {**PREFILL, "heads": 32, "kv_heads": 8, "head_dim": 128})
WIDE_HEADS = [
    ("attention", {**batch, "heads": 32, "kv_heads": 8, "head_dim": head_dim})
    for batch in (DECODE, PREFILL)
    for head_dim in (256, 512)
]
DRAFTS = ("attention", {**HEAD_128[1], **DECODE, "q_len": 16, "causal": False})
FP8_MOE = ("moe", {"m": 4096, **QWEN3_235B_TP4, "quant": "fp8_block"})
FP32_AND_ODD = [
    ("linear", {"m": 4096, "n": 896, "k": 4864, "dtype": "fp32"}),
    ("linear", {"m": 32, "n": 901, "k": 4867}),
    ("moe", {"m": 4096, **QWEN3_235B_TP4, "dtype": "fp32"}),
    ("attention", {**HEAD_128[1], "dtype": "fp32"}),
]
EXTRA = {"gfx942": [DRAFTS, FP8_MOE], "gfx1100": [DRAFTS, *FP32_AND_ODD], "gfx1201": [FP8_MOE]}

# Past 2 GiB, AMD's kernels lose their buffer loads, and each address takes two registers.
_COMPILE_FOR_A_LARGE_CACHE = """
import dataclasses, json, sys
from tuner import Target
from tuner.core import registry

target, results = Target.parse(sys.argv[1]), []
for kernel, fields in json.load(sys.stdin):
    tunable = registry.find(kernel)
    shape = tunable.bucket(tunable.shape({"dtype": "bf16", **fields}))
    call = tunable.example(shape, target)
    for name in call.operands.keys() & {"k", "v"}:
        cache = call.operands[name]
        call.operands[name] = cache._replace(shape=(2**20, *cache.shape[1:]))
    binaries = tunable.compile(shape, tunable.default(shape, target), target, call.to_json())
    results.append([dataclasses.asdict(binary) for binary in binaries])
print(json.dumps(results))
"""


def assert_fit_amd(cases, target, **environment):
    done = subprocess.run(
        [sys.executable, "-c", _COMPILE_FOR_A_LARGE_CACHE, target], input=json.dumps(cases),
        env={**os.environ, "TRITON_INTERPRET": "0", **environment},
        cwd=ROOT, text=True, capture_output=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-4000:]
    chip = Target.parse(target).chip
    for case, binaries in zip(cases, json.loads(done.stdout.splitlines()[-1]), strict=True):
        assert max(binary["shared_bytes"] for binary in binaries) <= chip.shared_bytes, case
        assert max(binary["spills"] for binary in binaries) <= MAX_SPILLS, case
        assert "dtype" in case[1] or any(binary["matrix_unit"] for binary in binaries), case
        if case == HEAD_128:
            assert binaries[0]["waves_per_simd"] >= 2


@pytest.mark.parametrize("target", AMD)
def test_amd_defaults_fit_hardly_spill_and_use_the_matrix_unit(target):
    extra = EXTRA.get(target.partition(":")[0], [])
    assert_fit_amd([*SMALL, *LARGE, HEAD_128, *WIDE_HEADS, *extra], target)


@pytest.mark.skipif(not TRITON39, reason="TUNER_TEST_TRITON39 names no folder")
def test_the_tightest_amd_defaults_fit_on_the_newest_triton_too():
    assert_fit_amd([HEAD_128, *WIDE_HEADS[::2]], "gfx1151:40", PYTHONPATH=TRITON39)
    assert_fit_amd([HEAD_128], "gfx942:304", PYTHONPATH=TRITON39)


def compile_defaults(cases, arch):
    requests = [(kernel, {**fields, "dtype": "bf16"}, arch, None) for kernel, fields in cases]
    return zip(cases, cross_compile(requests), strict=True)


@pytest.mark.parametrize("arch", ["gfx1103", "sm_80", "sm_89", "sm_120"])
def test_defaults_fit_and_use_the_matrix_unit_in_prefill(arch):
    room = Target.parse(arch, need_units=False).chip.shared_bytes
    for case, binaries in compile_defaults(SMALL + LARGE, arch):
        assert max(binary["shared_bytes"] for binary in binaries) <= room, case
        assert case in SMALL or any(binary["matrix_unit"] for binary in binaries), case
        assert case[0] != "linear" or binaries[0]["spills"] == 0, case
        assert all(0 < binary["registers"] <= 256 for binary in binaries), case


def test_an_architecture_that_the_table_lacks_gets_cautious_defaults_and_a_space():
    target = Target.parse("gfx1030:8")
    assert target.chip.matrix == "none"
    for (kernel, fields), binaries in compile_defaults([LARGE[0], SMALL[1], SMALL[2]], "gfx1030"):
        assert max(binary["shared_bytes"] for binary in binaries) <= 65536
        tunable = registry.find(kernel)
        shape = tunable.bucket(tunable.shape({**fields, "dtype": "bf16"}))
        explorer = Explorer(
            tunable.space(shape, target),
            [],
            lambda c, t=tunable, s=shape: t.allows(c, s, target),
            12,
        )
        while (config := explorer.ask()) is not None:
            explorer.tell(config, 1.0)
        assert len(explorer.ranking()) == 12


def test_gb10_multiplies_fp8_as_fp8(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    fields = {"m": 16, "n": 256, "k": 256, "dtype": "bf16", "quant": "fp8_tensor"}
    cross_compile([("linear", fields, "sm_121:48", None)])
    (ptx,) = (path.read_text() for path in tmp_path.rglob("tiled_gemm.ptx"))
    assert ".target sm_121" in ptx and "f32.e4m3.e4m3.f32" in ptx
