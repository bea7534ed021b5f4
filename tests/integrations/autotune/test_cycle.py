"""Unmodified programs under injection, with a real daemon."""

import json
import sys
import textwrap
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.installation import ROOT, Installation, finish, until

pytestmark = pytest.mark.slow

# A script with no main guard. Its fastest config is wrong, and its third would end a worker.
SCRIPT = """
    import os, sys, threading
    import torch, triton, triton.language as tl
    from triton.runtime.autotuner import Autotuner

    with open(__file__ + ".runs", "a") as runs:
        runs.write("x")

    def crash(named):
        if os.environ.get("TUNER_MODE") == "off":  # as it is in workers
            os.abort()

    class Subclass(Autotuner):
        def _bench(self, *args, **kwargs):
            raise SystemExit("it benchmarked")

    @triton.jit
    def double(x, n, BLOCK: tl.constexpr, FACTOR: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + at, tl.load(x + at, at < n) * FACTOR, at < n)

    pairs = [(4, 2), (512, 3), (128, 2), (256, 2)]  # the first takes the most programs
    configs = [triton.Config({"BLOCK": block, "FACTOR": factor}) for block, factor in pairs]
    if "crash" in sys.argv:
        configs[2].pre_hook = crash
    kernel = Subclass(double, double.arg_names, configs, ["n"], None, ["x"])
    device = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"

    for line in sys.stdin:
        x = torch.ones(int(line), device=device)
        kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]) * (len(x) < 2**20),)](x, len(x))
        print(kernel.best_config.kwargs["BLOCK"], x.mean().item(), flush=True)
"""

# Only its slowest config is right, and the last one cannot launch.
CHECKED = """
    import torch, triton, triton.language as tl, tuner

    pairs = [(64, 3), (32, 3), (4, 2), (128, 2)]
    configs = [triton.Config({"BLOCK": block, "FACTOR": factor}) for block, factor in pairs]

    @tuner.autotune(configs, ["n"], reference=lambda x: torch.add(x, x))
    @triton.jit
    def double(x, out, n, BLOCK: tl.constexpr, FACTOR: tl.constexpr):
        tl.static_assert(BLOCK <= 64)
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(x + at) * FACTOR)

    double[lambda meta: (triton.cdiv(64, meta["BLOCK"]),)](torch.ones(64), torch.empty(64), 64)
"""

LIBRARIES = """
    import tuner.auto
    import torch
    from fla.ops.utils import cumsum
    from liger_kernel.ops.fused_moe_kernels import _token_gather_weighted_sum_kernel as gather

    torch.manual_seed(0)
    g, starts = torch.randn(1, 40, 2), torch.tensor([0, 7, 40])
    sums = cumsum.chunk_local_cumsum_scalar(g, 64, cu_seqlens=starts)
    torch.testing.assert_close(sums, torch.cat([g[:, :7].cumsum(1), g[:, 7:].cumsum(1)], 1))

    rows, weights, order = torch.randn(4, 64), torch.rand(4), torch.randperm(4)
    out = torch.empty(2, 64)
    gather[(2,)](rows, weights, order.int(), out, 64, 2, 64, 1, 64, 1, w_is_None=False)
    torch.testing.assert_close(out, (rows[order] * weights[:, None]).view(2, 2, 64).sum(1))
    print(cumsum.chunk_local_cumsum_scalar_kernel.fn.best_config.num_warps)
    print(gather.best_config.kwargs["BLOCK_H"])
"""


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "unguarded.py"
    path.write_text(textwrap.dedent(SCRIPT))
    return path


def ask(application, n):
    print(n, file=application.stdin, flush=True)
    line = application.stdout.readline()
    assert line, application.stderr.read()
    return line.strip()


def recordings(site):
    return list((site.home / "recordings").iterdir())


def test_a_scripts_kernel_is_replayed_served_and_revoked(site, script, counting_clock):
    application = site.spawn("-m", "tuner", "run", "--", sys.executable, script, "crash")
    assert ask(application, 256) == "4 2.0"
    (first,) = recordings(site)
    assert ask(application, 2**22) == "4 1.0"  # too large for the interpreter
    site.run("daemon start", **counting_clock(site))
    site.run("wait --timeout 300")
    (winner,) = site.json("list")
    assert (winner["kernel"], winner["source"]) == ("unguarded:double", "tuned")
    assert winner["config"]["BLOCK"] == 256
    until(lambda: ask(application, 256) == "256 2.0")
    assert not first.exists()
    assert "too large for Triton's interpreter" in site.run("daemon status").stdout
    shape = "unguarded:double n=256 dtypes=fp32"
    banned = {ban["config"]["BLOCK"] for ban in site.json(f"show {shape}")["banned"]}
    assert banned == {128, 512}
    assert Path(f"{script}.runs").read_text() == "x"
    assert str(script).encode() not in b"".join(f.read_bytes() for f in site.home.glob("tuner.db*"))
    assert "torch" not in Path(f"/proc/{site.daemon().pid}/maps").read_text()

    site.run(f"revoke {shape}")
    assert "no call of it is recorded" in site.run("wait --timeout 300").stderr
    site.run("daemon pause")
    until(lambda: ask(application, 256) == "4 2.0")
    until(lambda: site.sql("select count(*) from jobs where state = 'queued'") == [(1,)])
    assert first.exists()
    finish(application)


def test_a_scripts_reference_defeats_a_wrong_majority(site, tmp_path):
    (script := tmp_path / "checked.py").write_text(textwrap.dedent(CHECKED))
    finish(site.spawn(script))
    site.run("daemon start")
    site.run("wait --timeout 300")
    shown = site.json("show checked:double n=64 dtypes=fp32,fp32")
    assert {ban["config"]["BLOCK"] for ban in shown["banned"]} >= {64, 32}
    assert [winner["config"]["BLOCK"] for winner in site.json("list")] == [4]


@pytest.mark.skipif(not (find_spec("fla") and find_spec("liger_kernel")), reason="needs both")
def test_kernels_of_fla_and_liger_are_replayed(site):
    site.configure(trials=2)
    site.run("daemon start")
    site.python(LIBRARIES)
    site.run("wait --timeout 300")
    fla, liger = site.json("list")
    assert fla["kernel"] == "fla.ops.utils.cumsum:chunk_local_cumsum_scalar_kernel"
    assert liger["kernel"].endswith(":_token_gather_weighted_sum_kernel")
    site.run("daemon stop")
    served = site.python(LIBRARIES).stdout.split()
    assert served == [str(fla["config"]["num_warps"]), str(liger["config"]["BLOCK_H"])]
    assert not recordings(site)
    assert not list(site.home.glob("spool/*"))


def test_the_example_of_an_own_tunable_is_tuned_and_served(site, tmp_path):
    """It is registered as `pip install` would do it, from the entry points in its pyproject."""
    example = ROOT / "examples" / "own_tunable"
    project = tomllib.loads((example / "pyproject.toml").read_text())["project"]
    (metadata := tmp_path / "example-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: example\nVersion: 1\n")
    lines = (f"{n} = {where}" for n, where in project["entry-points"]["tuner.tunables"].items())
    (metadata / "entry_points.txt").write_text("\n".join(["[tuner.tunables]", *lines]))
    site.environment["PYTHONPATH"] += f":{tmp_path}:{example}"
    site.configure(trials=2)
    (winner,) = site.json("tune rms_norm rows=3 width=96 dtype=fp32")
    assert winner["shape"]["rows"] == 4
    said = finish(site.spawn("-m", "rms_norm", "4", "96")).stdout
    assert json.loads(said) == {"source": "tuned", "config": winner["config"]}


@pytest.mark.gpu
def test_on_a_gpu_a_running_application_moves_without_compiling(tmp_path, script):
    watch = "triton.knobs.compilation.listener = lambda cache_hit, **_: cache_hit or print('new')"
    script.write_text(script.read_text().replace("pairs = ", f"{watch}\npairs = "))
    with Installation(tmp_path / "home", on_gpu=True, TRITON_CACHE_DIR=str(tmp_path)) as site:
        site.configure(wait_for_idle=False)
        application = site.spawn("-m", "tuner", "run", "--", sys.executable, script)
        assert ask(application, 2**19) == "new"
        assert application.stdout.readline() == "4 2.0\n"
        site.run("daemon start")
        site.run("wait --timeout 300")
        assert until(lambda: ask(application, 2**19).removeprefix("4 2.0")) in (
            "128 2.0",
            "256 2.0",
        )
        finish(application)
