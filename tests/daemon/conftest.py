import pytest
from support import kfd
from support.installation import Installation


@pytest.fixture
def gpu_site(tmp_path, in_timing_workers):
    """A host whose sysfs has an MI300X, so configs are compiled ahead. They are timed on the CPU.

    `fault` is the file that the Tunable `fragile` reads.
    """
    with Installation(
        tmp_path / "home",
        TUNER_SYSFS=str(kfd.build(tmp_path / "sys", [kfd.GFX942])),
        FAULT_FILE=str(tmp_path / "fault"),
        TRITON_CACHE_DIR=str(tmp_path / "triton"),
        ROCR_VISIBLE_DEVICES="0",
        HIP_VISIBLE_DEVICES="0",
    ) as site:
        site.environment |= in_timing_workers(site, "sys.argv[1] = 'cpu'")
        site.fault = tmp_path / "fault"
        site.configure(wait_for_idle=False)
        yield site
