"""Compiles for chips that need not be here, and what a winner's digest covers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.kernels import cross_compile
from support.moe import qwen, streamed, swapped, tiles, tokenwise

from tuner import Target, kernels
from tuner.kernels.moe.tunable import TUNABLE
from tuner.kernels.runtime.plan import Unfit

HOPPER = Target.parse("sm_90:132")

_COMPILE_UNDER_HOOKS = """
import json, sys, triton
from tuner import Config, Target
from tuner.kernels.moe.tunable import TUNABLE

fired, compiled = {"jit_cache_hook": [], "jit_post_compile_hook": []}, []
for hook, names in fired.items():
    setattr(triton.knobs.runtime, hook, lambda fn, names=names, **_: names.append(fn.name))
for fields, config in json.load(sys.stdin):
    binaries = TUNABLE.compile(TUNABLE.shape(fields), Config(config), Target("sm_90", 132), None)
    compiled += [binary.name for binary in binaries]
print(json.dumps([compiled, fired]))
"""


@pytest.mark.slow
def test_the_default_for_one_token_compiles_for_hopper_without_spills():
    (binaries,) = cross_compile([("moe", dict(qwen(1)), "sm_90", None)])
    for binary in binaries:
        assert binary["shared_bytes"] <= HOPPER.chip.shared_bytes
        assert not binary["spills"]


def test_an_unknown_triton_runs_prefill_on_wide_tiles(monkeypatch):
    monkeypatch.setattr("tuner.kernels.runtime.wgmma.IS_KNOWN", False)
    shape = qwen(4096)
    call = TUNABLE.with_outputs(TUNABLE.example(shape, HOPPER))
    with pytest.raises(Unfit, match="place its buffers"):
        TUNABLE.plan(call, TUNABLE.default(shape, HOPPER), HOPPER)
    config = TUNABLE.fallbacks(shape, HOPPER)[0]
    assert (config["path"], config["up_n"], config["up_tma"]) == ("sorted", 256, True)
    assert TUNABLE.plan(call, config, HOPPER).launches


@pytest.mark.slow
def test_the_streamed_path_compiles_and_fits():
    shape = qwen(16)
    config = next(c for c in TUNABLE.space(shape, HOPPER).starts if c["path"] == "streamed")
    (binaries,) = cross_compile([("moe", dict(shape), "sm_90", config)])
    assert max(binary["shared_bytes"] for binary in binaries) <= HOPPER.chip.shared_bytes


_COMPILE_SWAPPED = r"""
    import os, re
    from tuner import Config, Target
    from tuner.compat.triton import compile_for
    from tuner.kernels.moe.tunable import TUNABLE
    from tuner.kernels.runtime.binaries import specializations
    from tuner.kernels.runtime.sass import disassemble

    compile_for(target := Target.parse("sm_90:132"))
    shape = TUNABLE.shape(dict(m=4096, experts=8, n=384, k=4096, top_k=2, dtype="bf16"))
    call = TUNABLE.with_outputs(TUNABLE.example(shape, target))
    plan = TUNABLE.plan(call, Config(TUNABLE.default(shape, target)), target)
    kernel = specializations(plan, call, target)[-2].compile()
    sass = " ".join(disassemble(kernel))
    assert set(map(int, re.findall(r"GMMA.64x(\d+)x", sass))) == set(range(16, 161, 16))
    assert sass.count("GMMA") >= 2 * sass.count("WARPGROUP.DEPBAR"), "wgmmas are serialized"
    assert kernel.metadata.shared <= target.chip.shared_bytes
    with open(os.environ["MLIR_DUMP_PATH"]) as dump:
        buffer = r"local_alloc .*allocation.offset = (\d+).*memdesc<(\d+x\d+)x64x"
        assert set(re.findall(buffer, dump.read())) == {("0", "16x64"), ("131072", "20x32")}
"""


@pytest.mark.slow
@pytest.mark.parametrize("other", ["", "TUNER_TEST_TRITON38", "TUNER_TEST_TRITON39"])
def test_the_swapped_default_has_every_height_and_its_buffers_in_order(site, tmp_path, other):
    if other and not os.environ.get(other):
        pytest.skip(f"{other} names no folder")
    site.python(
        _COMPILE_SWAPPED, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path),
        MLIR_ENABLE_DUMP="swapped_moe", MLIR_DUMP_PATH=str(tmp_path / "dump"),
        **({"PYTHONPATH": os.environ[other]} if other else {}),
    )  # fmt: skip


@pytest.mark.slow
def test_every_kernel_compiles_under_jit_hooks_which_still_fire():
    """vLLM sets one. Triton then serializes a kernel's constants as JSON, to hand them to it."""
    cases = [
        (qwen(1), tokenwise("joined", up_n=4, down_n=4)),
        (qwen(16), tiles()),
        ({**qwen(16), "quant": "mxfp4"}, tiles()),
        (qwen(4096), streamed(block_m=64, width=128)),
        (qwen(4096), swapped(block_m=32)),
    ]
    done = subprocess.run(
        [sys.executable, "-c", _COMPILE_UNDER_HOOKS],
        input=json.dumps([(dict(shape), config) for shape, config in cases]),
        env={**os.environ, "TRITON_INTERPRET": "0"}, text=True, capture_output=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-4000:]
    compiled, fired = json.loads(done.stdout.splitlines()[-1])
    assert set(compiled) == {
        "tokenwise_moe", "sort_block", "grouped_gemm", "combine",
        "count_pairs", "sort_counted", "streamed_moe", "swapped_moe",
    }  # fmt: skip
    for names in fired.values():
        assert {name.rpartition(".")[2] for name in names} == set(compiled)


def test_the_digest_covers_what_decides_a_result_and_not_the_search():
    root = Path(kernels.__file__).resolve().parent
    covered = set(TUNABLE.sources())
    deciding = {root / "moe" / f"{name}.py" for name in ("activations", "arguments", "config")}
    deciding |= set((root / "moe/kernel").rglob("*.py"))
    assert {path for path in covered if root / "moe" in path.parents} == deciding
    assert {
        root / "quant/kernel/fp8.py",
        root / "quant/packing.py",
        root / "quant/scheme.py",
        root / "runtime/device.py",
    } < covered
