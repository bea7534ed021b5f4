"""Every test runs on Triton's interpreter, unless there is a GPU.

Interpreted and compiled kernels cannot share a process, so this is decided once, before Triton
is imported. With a GPU, `TRITON_INTERPRET=1 pytest` tests the interpreter instead.
"""

import os
import re
import signal
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings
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
