"""What touches Triton's internals, on the installed Triton and on 3.9."""

import json
import os
import textwrap
from pathlib import Path

import pytest
from support.installation import finish

from tuner.core.miss import Miss

pytestmark = pytest.mark.slow

OTHER = os.environ.get("TUNER_TEST_TRITON39")
needs_other = pytest.mark.skipif(not OTHER, reason="TUNER_TEST_TRITON39 names no folder")

# No GPU is here, so a stand-in driver lets the application compile, and nothing is launched.
APPLICATION = """
    import sys, time
    import torch, triton, triton.language as tl
    import tuner
    from tuner.client import selector
    from tuner.compat import torch as compat
    from tuner.compat.triton import compile_for
    from tuner.integrations.autotune import binding

    target = tuner.Target.parse(sys.argv[1])
    compile_for(target)
    torch.cuda.is_available, torch.cuda.init = lambda: True, lambda: None
    compat.current_device = lambda: 0
    binding._target_of_gpu, selector.RECHECK_SECONDS = lambda index: target, 0
    compiles = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: cache_hit or compiles.append(1)
    SHIFT = tl.constexpr(len(sys.argv))  # a worker that imported this would see another

    @triton.jit
    def shifted(at):
        return at + SHIFT

    shifted.cache_key  # as another kernel would. On Triton 3.6, that changes its callers' hashes

    @tuner.autotune([triton.Config({"BLOCK": block}) for block in (32, 64)], ["n"])
    @triton.heuristics({"EVEN": lambda named: named["n"] % named["BLOCK"] == 0})
    @triton.jit
    def shift(x, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + at, shifted(at), EVEN | (at < n))

    run = shift.fn.fn.run
    shift.fn.fn.run = lambda *args, warmup, **kwargs: run(*args, warmup=True, **kwargs)
    for line in sys.stdin:
        time.sleep(0.25)
        for x in (torch.zeros(96), torch.zeros(97)[1:]):  # two binaries: one is for aligned memory
            shift[lambda meta: (triton.cdiv(96, meta["BLOCK"]),)](x, 96)
        print(shift.best_config.kwargs["BLOCK"], len(compiles), flush=True)
"""
# What the daemon does for a winner, one step for each line.
DAEMON = """
    import sys
    from tuner import Config
    from tuner.core.home import Home
    from tuner.core.miss import Miss
    from tuner.settings import Settings
    from tuner.core.trial import Winner
    from tuner.daemon.compilers import Compilers
    from tuner.daemon.precompile import Precompiler
    from tuner.db import Store

    home, config = Home.from_environment(), Config(BLOCK=64, num_warps=4, num_ctas=1, num_stages=3)
    compilers = Compilers(Settings(compile_workers=1), home.folder("cache"))
    with Store(home) as store:
        precompiler = Precompiler(store, compilers)
        for line in sys.stdin:
            for path in list(home.spool.iterdir()):
                precompiler.add(path, miss := Miss.decode(path.read_bytes()))
            with store.database.write() as connection:
                store.results.put(connection, [(Winner(miss.key, config, 1, 1, 0, ""), [])])
            precompiler.run()
            store.publisher.publish()
            precompiler.run()
            print("done", flush=True)
    compilers.close()
"""


def step(process):
    print(file=process.stdin, flush=True)
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return line.strip()


@pytest.mark.parametrize(
    ("target", "folder"), [("gfx942:304", ""), pytest.param("sm_90:132", OTHER, marks=needs_other)]
)
def test_an_application_moves_once_blind_workers_have_compiled(site, tmp_path, target, folder):
    site.environment.update(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path / "cache"))
    site.environment["PYTHONPATH"] += f":{folder}" * bool(folder)
    (script := tmp_path / "application.py").write_text(textwrap.dedent(APPLICATION))
    application, daemon = site.spawn(script, target), site.spawn("-c", textwrap.dedent(DAEMON))
    assert step(application) == "32 2"
    step(daemon)
    assert not list((site.home / "recordings").iterdir())
    assert step(application) == "32 2"
    reports = [Miss.decode(path.read_bytes()) for path in site.home.glob("spool/*")]
    assert len({json.dumps(miss.call) for miss in reports}) == 2
    step(daemon)
    assert step(application) == "64 2"
    assert "tuner:" not in finish(application).stderr
    assert not finish(daemon).stderr


@needs_other
def test_recording_and_replay_work_on_the_other_triton(site):
    site.environment["PYTHONPATH"] += f":{OTHER}"
    tests = [Path(__file__).with_name(f"test_{name}.py") for name in ("autotune", "checker")]
    arguments = ["-q", "-p", "no:cacheprovider", *map(str, tests)]
    code = f"""
        import sys, pytest, triton
        assert triton.__version__.startswith("3.9.")
        sys.exit(pytest.main({arguments!r}))
    """
    assert "skipped" not in site.python(code).stdout
