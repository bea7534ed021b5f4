"""Every test runs on Triton's interpreter, unless there is a GPU.

Interpreted and compiled kernels cannot share a process, so this is decided once, before Triton
is imported. With a GPU, `TRITON_INTERPRET=1 pytest` tests the interpreter instead.
"""

import os
import re
import signal
import tempfile
import textwrap

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from support.installation import Installation

ON_GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
for name in [name for name in os.environ if re.match("TUNER_(?!TEST_)", name)]:
    del os.environ[name]
_unused_home = tempfile.TemporaryDirectory(prefix="tuner-tests-")
os.environ["TUNER_HOME"] = _unused_home.name
os.environ["TUNER_SHIPPED"] = "0"  # or what tests expect would depend on what has been measured
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Or it draws constants from all of our modules that are imported, which earlier tests decide.
providers.is_local_module_file = lambda path: False


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not ON_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def site(tmp_path):
    """A new home, on a machine without a GPU."""
    with Installation(tmp_path / "home") as installation:
        yield installation


@pytest.fixture
def in_timing_workers(tmp_path):
    """Gives the variables under which a command's timing workers first run this code."""

    def variables(site, code):
        (folder := tmp_path / "timing-workers").mkdir()
        guard = "import sys\nif 'tuner.worker.timer' in ' '.join(sys.orig_argv):\n"
        body = textwrap.indent(textwrap.dedent(code), "    ")
        (folder / "sitecustomize.py").write_text(guard + body)
        return {"PYTHONPATH": f"{folder}{os.pathsep}{site.environment['PYTHONPATH']}"}

    return variables


@pytest.fixture
def counting_clock(in_timing_workers):
    """Gives the variables under which the config with the fewest programs wins, on any machine."""
    code = """
        from triton.runtime.interpreter import InterpreterBuilder
        from tuner.worker import measure

        programs, start = [], InterpreterBuilder.set_grid_idx
        InterpreterBuilder.set_grid_idx = lambda *at: programs.append(at) or start(*at)
        measure.perf_counter = lambda: 0.02 * len(programs)  # one call fills a round of timing
    """
    return lambda site: in_timing_workers(site, code)
