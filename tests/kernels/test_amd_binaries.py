"""What kernels do only on AMD chips: their fences, the check of those, and their own tilings."""

import json
import os
import subprocess
import sys

import pytest
import torch
from support.attention import Batch
from support.kernels import DEVICE, ROOT, TOLERANCE, relative_error
from support.moe import assert_right, layer, qwen, tiles

from tuner import Config, Target, kernels
from tuner.core import registry
from tuner.kernels.runtime.amdgcn import has_lds_race, release_problem
from tuner.kernels.runtime.options import xcd_count

MI300X, RX7900 = Target("gfx942", 304), Target("gfx1100", 96)
TRITON39 = os.environ.get("TUNER_TEST_TRITON39")

STORE, ATOMIC = "global_store_dword v0, v1, s[0:1]", "global_atomic_add v1, v1, v2, s[6:7] sc0"
WAIT, WRITE_BACK, BARRIER = "s_waitcnt vmcnt(0) lgkmcnt(0)", "buffer_wbl2 sc1", "s_barrier"
SPILL = "buffer_store_dword v1, off, s[0:3], 0 ; 4-byte Folded Spill"
FAR_JUMP = ["s_add_u32 s0, s0, (.LBB0_1-.Lpost_getpc0)&4294967295", "s_setpc_b64 s[0:1]"]


@pytest.mark.parametrize(
    ("arch", "lines", "cause"),
    [
        ("gfx942", [WRITE_BACK, WAIT, BARRIER], None),
        ("gfx942", [WAIT, BARRIER, WRITE_BACK, WAIT], None),
        ("gfx942", [WAIT, BARRIER, WRITE_BACK, "s_waitcnt lgkmcnt(0)"], "wait after buffer_wbl2"),
        ("gfx942", [BARRIER, WRITE_BACK, WAIT], "every wave's stores"),
        ("gfx950", [WAIT, BARRIER], "write its L2 back"),
        ("gfx90a", [WAIT, SPILL, BARRIER], None),
        ("gfx90a", ["s_waitcnt vmcnt(1)", BARRIER], "every wave's stores"),
        ("gfx90a", ["s_cbranch_execz .LBB0_1", WAIT, ".LBB0_1:", BARRIER], "every wave's stores"),
        ("gfx90a", [*FAR_JUMP, WAIT, ".LBB0_1:", BARRIER], "every wave's stores"),
        ("gfx90a", [WAIT, "s_branch .LBB0_1", STORE, ".LBB0_1:", BARRIER], None),
        ("gfx1100", ["s_waitcnt_vscnt null, 0x0", BARRIER], None),
        ("gfx1100", [WAIT, BARRIER], "every wave's stores"),
        ("gfx1201", ["s_wait_storecnt_dscnt 0x0", "s_barrier_signal -1"], None),
        ("gfx1201", ["s_barrier_signal -1", "s_wait_storecnt 0x0"], "every wave's stores"),
    ],
)
def test_every_path_from_a_store_to_an_atomic_must_release_it(arch, lines, cause):
    problem = release_problem("\n\t".join([STORE, *lines, ATOMIC, "s_endpgm"]), arch)
    assert problem is None if cause is None else cause in problem


@pytest.mark.parametrize(
    ("lines", "is_race"),
    [
        (["s_waitcnt vmcnt(0) lgkmcnt(0)"], False),
        (["s_waitcnt vmcnt(0)"], True),
        (["s_waitcnt lgkmcnt(1)"], True),
        (["ds_load_b32 v0, v1", "s_waitcnt lgkmcnt(1)"], False),
        (["s_cbranch_scc0 .LBB0_2", "s_waitcnt lgkmcnt(0)", ".LBB0_2:"], True),
        (["s_wait_loadcnt_dscnt 0x300"], False),
        (["s_wait_dscnt 0x1"], True),
    ],
)
def test_a_store_to_lds_must_be_done_at_the_next_iteration_s_barrier(lines, is_race):
    loop = [".LBB0_1:", BARRIER, "ds_store_b32 v0, v1", *lines, "s_cbranch_scc1 .LBB0_1"]
    assert has_lds_race("\n\t".join([*loop, "s_endpgm"]), "gfx1100") == is_race


# For each way to a binary, what refuses it, or the fences that it holds in inline assembly.
_COMPILE_AND_LOAD = r"""
import json, re, sys, torch
from tuner import Config, Target, TunerError
from tuner.compat import triton as compat
from tuner.core import registry
from tuner.kernels.runtime import binaries, device, launcher

results, (has_fences, cases) = [], json.load(sys.stdin)
if not has_fences:
    device._AMD_FENCES = ()
compat.load_kernel = lambda compiled: loaded.append(compiled.asm["amdgcn"])
for kernel, fields, config, arch in cases:
    tunable, target, loaded, refusals = registry.find(kernel), Target(arch, 304), [], []
    shape, config = tunable.shape({**fields, "dtype": "bf16"}), Config(config)
    call = tunable.with_outputs(tunable.example(shape, target))
    plan = tunable.plan(call, config, target)
    app = launcher.Launcher(plan, call, [], target, torch.device("cpu"))
    for step in (lambda: tunable.compile(shape, config, target, None), app.load):
        try:
            step()
        except TunerError as error:
            refusals.append(str(error))
    fences = re.findall(r";;#ASMSTART\s*(.*?)\s*;;#ASMEND", "".join(loaded), re.DOTALL)
    results.append([refusals, app.is_ready(), [" ".join(fence.split()) for fence in fences]])
print(json.dumps(results))
"""
SPLIT_K = (
    "linear",
    {"m": 16, "n": 64, "k": 256},
    {"block_m": 16, "block_n": 64, "block_k": 32, "split_k": 2},
)
SPLIT_KV = (  # it spills, and then LLVM in Triton 3.6 drops the wait after its own buffer_wbl2
    "attention",
    {"seqs": 1, "q_len": 128, "kv_len": 8192, "heads": 32, "kv_heads": 8, "head_dim": 128},
    {"block_m": 128, "block_n": 32, "split": 1, "waves_per_eu": 4},
)
FENCES = {
    "gfx90a": ["s_waitcnt vmcnt(0)", "buffer_wbinvl1_vol"],
    "gfx942": ["buffer_wbl2 sc1 s_waitcnt vmcnt(0)", "buffer_inv sc1"],
    "gfx950": ["buffer_wbl2 sc1 s_waitcnt vmcnt(0)", "buffer_inv sc1"],
    "gfx1100": ["s_waitcnt_vscnt null, 0x0", "buffer_gl1_inv buffer_gl0_inv"],
    "gfx1201": ["s_wait_storecnt 0x0", "global_inv scope:SCOPE_DEV"],
}


def compile_and_load(cases, has_fences=True, **environment):
    done = subprocess.run(
        [sys.executable, "-c", _COMPILE_AND_LOAD], input=json.dumps([has_fences, cases]),
        env={**os.environ, "TRITON_INTERPRET": "0", **environment},
        cwd=ROOT, text=True, capture_output=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("triton", ["", TRITON39], ids=["installed", "3.9"])
def test_every_wave_fences_around_the_counter(triton):
    if triton is None:
        pytest.skip("TUNER_TEST_TRITON39 names no folder")
    cases = [*((*SPLIT_K, arch) for arch in FENCES), (*SPLIT_KV, "gfx942")]
    for case, result in zip(cases, compile_and_load(cases, PYTHONPATH=triton), strict=True):
        refusals, is_ready, fences = result
        assert (refusals, is_ready) == ([], True), case
        assert set(FENCES[case[-1]]) <= set(fences), case


@pytest.mark.slow
def test_a_binary_without_the_fences_is_refused_when_compiled_and_when_loaded(tmp_path):
    cases = [(*SPLIT_K, "gfx90a"), (*SPLIT_KV, "gfx942")]
    triton = {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_STORE_BINARY_ONLY": "1"}
    for refusals, is_ready, _ in compile_and_load(cases, False, **triton):
        assert ["before its atomic" in refusal for refusal in refusals] == [True, True]
        assert not is_ready


@pytest.fixture
def plan_for(monkeypatch):
    """Makes the interpreter run a kernel's launches as they are planned for another target."""
    if DEVICE != "cpu":
        pytest.skip("needs the interpreter")

    def plan_for(kernel, target):
        tunable = registry.find(kernel)
        plan = tunable.plan
        monkeypatch.setattr(tunable, "plan", lambda call, config, _: plan(call, config, target))
        monkeypatch.setattr(tunable.operator, "bindings", type(tunable.operator.bindings)())

    return plan_for


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "heads"),
    [
        (RX7900, {"dim": 72, "fp8": True, "window": (19, 0)}),
        (RX7900, {"dim": 8, "page": 0, "dtype": torch.float32, "layout": "padded"}),
        (RX7900, {"dim": 576, "v_dim": 512, "latent": True}),
        (MI300X, {"dim": 80, "window": (19, 0), "softcap": 5.0}),
    ],
)
def test_attention_is_right_in_amd_s_variants(plan_for, target, heads):
    plan_for("attention", target)
    Batch([(1, 70), (9, 37)], heads=2, kv_heads=1, **heads).check({"block_m": 16, "block_n": 32})


@pytest.mark.slow
def test_tiles_remapped_across_xcds_cover_the_result(plan_for):
    plan_for("linear", MI300X)
    x, w = torch.randn(40, 64), torch.randn(70, 64)
    for split_k in (1, 2):
        config = {"block_m": 16, "block_n": 16, "block_k": 32, "split_k": split_k}
        out = kernels.linear(x, w, out=torch.full((40, 70), torch.nan), config=config)
        assert relative_error(out, x @ w.T) < TOLERANCE[torch.float32]
    plan_for("moe", MI300X)
    for programs_per_unit in (0, 1):
        assert_right(layer(30, 3, 80, 144, 2), tiles(down_resident=programs_per_unit))


@pytest.mark.parametrize(
    ("target", "count"),
    [("gfx942:304", 8), ("gfx942:228", 6), ("gfx942:80", 4), ("gfx942:38", 1), ("gfx950:256", 8),
     ("gfx90a:104", 1), ("sm_90:132", 1)],
)  # fmt: skip
def test_xcds_follow_from_the_compute_units(target, count):
    assert xcd_count(Target.parse(target)) == count


def test_the_search_skips_tiles_whose_waves_would_repeat_each_other_s_work():
    space = registry.find("moe").space(qwen(64), MI300X)
    config = Config(tiles(block_m=32, matrix_instr_nonkdim=16))
    assert space.keep(config)
    assert not space.keep(config.but(matrix_instr_nonkdim=32))


_SIGNATURES_BY_CACHE_SIZE = """
from tuner import Target
from tuner.kernels.attention.tunable import TUNABLE
from tuner.kernels.runtime.binaries import specializations

target, sizes = Target("gfx942", 304), {"seqs": 8, "q_len": 1, "kv_len": 512, "head_dim": 128}
shape = TUNABLE.shape({**sizes, "heads": 32, "kv_heads": 8, "dtype": "bf16"})
call = TUNABLE.with_outputs(TUNABLE.example(shape, target))
for pages in (2**8, 2**20):
    cache = call.operands["k"]._replace(shape=(pages, 16, 8, 128))
    call.operands.update(k=cache, v=cache)
    plan = TUNABLE.plan(call, TUNABLE.default(shape, target), target)
    print(specializations(plan, call, target)[0].signature)
"""


def test_a_cache_over_2_gib_runs_the_binary_that_was_tuned_on_a_small_one():
    small, large = subprocess.check_output(
        [sys.executable, "-c", _SIGNATURES_BY_CACHE_SIZE],
        env={**os.environ, "TRITON_INTERPRET": "0"}, cwd=ROOT, text=True,
    ).split()  # fmt: skip
    assert small == large
