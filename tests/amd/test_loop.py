"""The daemon's workers on an emulated gfx942: from a miss to a served winner, and the self-test."""

import json
import os

import pytest
from support import kfd
from support.amdgcn.hip import build_library
from support.installation import ROOT, Installation, finish

from tuner.devices import blind_environment

LINEAR = "linear m=16 n=64 k=32 dtype=bf16"  # the default's tiles are four times too deep

APPLICATION = """
import json, sys, time, torch, tuner, triton
from support.amdgcn import card

runtime, compiled = card.install(tuner.Target("gfx942", 8)), []
triton.knobs.compilation.listener = lambda cache_hit, **_: compiled.append(not cache_hit)
from tuner import kernels
from tuner.core import registry

x, w = torch.randn(13, 32).bfloat16(), torch.randn(64, 32).bfloat16()
expected = x.float() @ w.float().T
for line in sys.stdin:
    time.sleep(1)  # until the binding is reviewed
    compiled.clear()
    runtime.executed.clear()
    assert (kernels.linear(x, w) - expected).norm() < 5e-3 * expected.norm()
    (binding,) = set(registry.find("linear").operator.bindings.values())
    print(json.dumps([binding.config, any(compiled), runtime.executed.total()]), flush=True)
"""


def call(application):
    """The config that served, whether the call compiled, and how many instructions it ran."""
    print(file=application.stdin, flush=True)
    return json.loads(application.stdout.readline() or finish(application))


@pytest.fixture
def site(tmp_path):
    """A new home, on a machine with an emulated card."""
    folders = (ROOT / "tests/support/amdgcn/site", ROOT / "tests", ROOT)
    variables = {
        **dict.fromkeys(blind_environment(), "0"),
        "TUNER_SYSFS": str(kfd.build(tmp_path / "sys", [kfd.Gpu("gfx942", 8)])),
        "TUNER_BACKENDS": "triton",  # or the application would start on BLAS
        "TRITON_INTERPRET": "0",
        "TRITON_LIBHIP_PATH": str(build_library()),
        "TRITON_CACHE_DIR": str(tmp_path / "triton"),
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
    }
    with Installation(tmp_path / "home", **variables) as installation:
        yield installation


@pytest.mark.slow
def test_a_miss_is_tuned_and_the_application_moves_to_the_precompiled_winner(site):
    site.configure(trials=4, compile_workers=1, wait_for_idle=False, job_seconds=500)
    site.run("daemon start")
    application = site.spawn("-c", APPLICATION)
    default, did_compile, default_instructions = call(application)
    assert did_compile

    site.run("wait --timeout 500")
    (winner,) = site.json("list")
    assert winner["target"] == "gfx942:8"
    trials = site.json(f"show {LINEAR}")["trials"]
    assert {trial["phase"] for trial in trials} == {"search", "final", "audit"}

    served, did_compile, instructions = call(application)
    assert served == winner["config"] != default
    assert not did_compile
    assert instructions < default_instructions
    finish(application)


@pytest.mark.slow
def test_the_self_test_passes(site):
    site.configure(compile_workers=1)
    report = site.json("doctor --self-test")
    (device,) = report["devices"]
    assert report["ok"] and device["target"] == "gfx942:8" and device["checks"]
    for check in device["checks"]:
        assert 0 < check["error"] <= check["tolerance"] and check["registers"], check
