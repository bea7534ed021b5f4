"""No config becomes a winner unless it is right, however fast it is."""

import pytest
from support.installation import Installation
from support.kernels import DEVICE

pytestmark = pytest.mark.slow

FLAWS = {
    "short": "is above 0.005 on the first call",
    "unwritten": "NaN or unwritten output",
    "flaky": "is above 0.005 on call",
}


def tuned(site, shapes):
    site.run("daemon start")
    site.python("import tuner\n" + "\n".join(f"tuner.lookup({shape})" for shape in shapes))
    site.run("wait --timeout 300")


def test_planted_flaws_never_win(tmp_path):
    with Installation(tmp_path, on_gpu=DEVICE == "cuda") as site:
        site.configure(wait_for_idle=False)
        tuned(site, [f"'planted', flaw={flaw!r}" for flaw in FLAWS])
        for flaw, cause in FLAWS.items():
            shown = site.json(f"show planted flaw={flaw}")
            assert shown["winner"]["config"] == {"block_k": 128}
            lines = site.run(f"show planted flaw={flaw}").stdout.splitlines()
            (ban,) = (line for line in lines if line.startswith("banned"))
            assert f"flaw={flaw}" in ban and cause in ban


@pytest.mark.gpu
def test_an_illegal_access_and_an_endless_kernel_are_survived(tmp_path):
    with Installation(tmp_path, on_gpu=True) as site:
        site.configure(wait_for_idle=False, trial_seconds=4, compile_seconds=4)
        tuned(site, ["'planted', flaw='wild'", "'planted', flaw='endless'"])
        for flaw, outcome in (("wild", "crashed"), ("endless", "hung")):
            shown = site.json(f"show planted flaw={flaw}")
            assert shown["winner"]["config"] == {"block_k": 128}
            assert [t["outcome"] for t in shown["trials"] if t["outcome"] != "ok"] == [outcome]
