import pytest
from support import kfd
from support.installation import PLUGINS, ROOT, Installation

TIMER_ON_CPU = """
import sys
if "tuner.worker.timer" in " ".join(sys.orig_argv):
    sys.argv[1] = "cpu"
"""


@pytest.fixture
def gpu_site(tmp_path):
    """A host whose sysfs has an MI300X, so configs are compiled ahead. They are timed on the CPU.

    `fault` is the file that the Tunable `fragile` reads.
    """
    (tmp_path / "sitecustomize.py").write_text(TIMER_ON_CPU)
    with Installation(
        tmp_path / "home",
        TUNER_SYSFS=str(kfd.build(tmp_path / "sys", [kfd.GFX942])),
        PYTHONPATH=f"{tmp_path}:{ROOT}:{PLUGINS}",
        FAULT_FILE=str(tmp_path / "fault"),
        TRITON_CACHE_DIR=str(tmp_path / "triton"),
        ROCR_VISIBLE_DEVICES="0",
        HIP_VISIBLE_DEVICES="0",
    ) as site:
        site.fault = tmp_path / "fault"
        site.configure(wait_for_idle=False)
        yield site
