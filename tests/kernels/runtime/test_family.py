"""A new family is one folder and one registration, and gets all that the built-in ones get."""

import os
from pathlib import Path

import pytest
from support.installation import ROOT, Installation

from tuner.core import registry

FOLDER = ROOT / "tests" / "support" / "fourth_family"
SHAPE = "row_scale m=4 n=250 dtype=fp32"
APPLICATION = """
import torch, tuner
from row_scale.api import row_scale

x, weight = torch.randn(3, 250), torch.randn(250)
expected, out = x * weight + 1.5, torch.empty(250, 3).T
torch.testing.assert_close(row_scale(x, weight, 1.5), expected)
assert row_scale(x, weight, 1.5, out=out) is out and out._version > 0
torch.testing.assert_close(out, expected)
compiled = torch.compile(row_scale, fullgraph=True, backend="aot_eager")
torch.testing.assert_close(compiled(x, weight, 1.5, out=out.zero_()), expected)
print(tuner.lookup("row_scale", m=3, n=250, dtype="fp32").source)
"""


@pytest.mark.slow
def test_a_fourth_family_is_served_checked_and_tuned(tmp_path, counting_clock):
    paths = os.pathsep.join(map(str, [ROOT, FOLDER, os.environ.get("PYTHONPATH", "")]))
    with Installation(tmp_path / "home", PYTHONPATH=paths) as site:
        assert site.python(APPLICATION).stdout.strip() == "default"
        (checked,) = site.json(f"check --target gfx942:304 {SHAPE}")
        assert (checked["fits"], checked["spills"]) == (True, 0)
        site.run("daemon start", **counting_clock(site))
        site.run("wait")
        assert site.json(f"lookup {SHAPE}")["config"] == {"block_n": 256}
        assert site.python(APPLICATION, TRITON_INTERPRET="0").stdout.strip() == "tuned"


@pytest.mark.parametrize("name", ["linear", "attention", "moe"])
def test_a_winner_s_digest_covers_what_decides_its_result_and_not_the_search(name):
    files = {str(path.relative_to(ROOT / "tuner")) for path in registry.find(name).sources()}
    folder = Path("kernels", {"linear": "gemm"}.get(name, name))
    needed = {str(folder / "config.py"), "kernels/runtime/device.py", "core/dtypes.py"}
    assert files >= needed | ({"kernels/quant/scheme.py"} if name != "attention" else set())
    assert not files & {str(folder / "tunable.py"), str(folder / "api.py"), "core/errors.py"}
