"""What one config does, at any stage of a job, is recorded once and costs the job nothing."""

import pytest
from support.installation import PLUGINS

pytestmark = pytest.mark.slow

APPLICATION = """
import torch, triton, triton.language as tl, tuner

@tuner.autotune([triton.Config({"TILE": size}) for size in (16, 32, 64, 8, 128)], key=["n"])
@triton.jit
def copy(src, dst, n, TILE: tl.constexpr):
    tl.static_assert(TILE <= 64)
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(dst + at, tl.load(src + at, mask=at < n) + (TILE == 32), mask=at < n)

copy[lambda meta: (triton.cdiv(50, meta["TILE"]),)](torch.rand(50), torch.empty(50), 50)
"""


def failures(shown):
    return [(t["config"], t["outcome"]) for t in shown["trials"] if t["outcome"] != "ok"]


def test_a_config_that_cannot_launch_and_one_that_disagrees(site, tmp_path):
    (tmp_path / "application.py").write_text(APPLICATION)
    site.python("import application", PYTHONPATH=f"{tmp_path}:{site.environment['PYTHONPATH']}")
    site.run("daemon start", PYTHONPATH=f"{tmp_path}:{site.environment['PYTHONPATH']}")
    site.run("wait --timeout 300")
    assert site.sql("SELECT state, round FROM jobs") == [("done", 1)]

    (key,) = site.json("daemon status")["wrong"]
    assert ([each["config"]["TILE"] for each in key["configs"]], key["judged_by"]) == (
        [32],
        "majority",
    )
    shown = site.json(f"show {key['job']}")
    failed = sorted((config["TILE"], outcome) for config, outcome in failures(shown))
    assert failed == [(32, "wrong"), (128, "unfit")]
    assert shown["wrong"] == key["configs"]
    for command in ("daemon status", f"show {key['job']}"):
        said = site.run(command).stdout
        assert "TILE=32" in said and "taken on trust" in said and "reference=" in said


def test_a_disagreement_is_recorded_once_though_every_request_repeats_it(site):
    site.run("tune toy m=8 n=1 trouble=disagrees")
    site.run("tune toy m=8 n=1 trouble=disagrees --force")
    assert site.sql("SELECT config, outcome, detail FROM trials WHERE config LIKE '%2%'") == [
        ('{"step":2}', "wrong", "it lost the vote")
    ]


def test_a_config_that_fails_only_in_a_race(site):
    site.run("tune toy m=8 n=1 trouble=race")
    shown = site.json("show toy m=8 n=1 trouble=race")
    assert (shown["winner"]["config"], failures(shown)) == ({"step": 1}, [({"step": 2}, "unfit")])
    assert site.sql("SELECT round FROM jobs") == [(1,)]


def test_a_search_that_breaks_down_keeps_what_it_has_timed(site):
    assert "the search ends early" in site.run("tune toy m=8 n=1 trouble=search").stderr
    assert site.sql("SELECT config FROM winners") == [('{"step":0}',)]
    site.run("tune toy m=8 n=1")
    (broken,) = site.json("daemon status")["broken_searches"]
    assert broken["job"] == "toy m=8 n=1 trouble=search" and "no such field" in broken["reason"]
    assert f"{broken['job']}: the search broke down: KeyError" in site.run("daemon status").stdout
    site.run("tune toy m=8 n=1 trouble=search")
    assert site.sql("SELECT round FROM jobs WHERE shape LIKE '%search%'") == [(2,)]


def test_a_broken_search_is_no_longer_listed_once_its_kernel_is_mended(site, tmp_path):
    site.run("tune toy m=8 n=1 trouble=search")
    mended = (PLUGINS / "toy_tunable.py").read_text().replace('config["no such field"]', "True")
    (tmp_path / "toy_tunable.py").write_text(mended)
    site.environment["PYTHONPATH"] = f"{tmp_path}:{site.environment['PYTHONPATH']}"
    assert len(site.json("daemon status")["broken_searches"]) == 1
    site.run("tune toy m=8 n=1 trouble=search")
    assert site.json("daemon status")["broken_searches"] == []


def test_a_kernel_with_a_reference_takes_nothing_on_trust(site, tmp_path):
    given = APPLICATION.replace('key=["n"]', 'key=["n"], reference=lambda src: src.clone()')
    (tmp_path / "application.py").write_text(given)
    site.environment["PYTHONPATH"] += f":{tmp_path}"
    site.python("import application")
    site.run("daemon start")
    site.run("wait --timeout 300")
    (key,) = site.json("daemon status")["wrong"]
    assert key["judged_by"] == "reference"
    assert "on trust" not in site.run(f"show {key['job']}").stdout


def test_a_config_that_spills_badly_is_not_timed(gpu_site):
    gpu_site.configure(wait_for_idle=False, compile_workers=1)
    gpu_site.run("tune fragile n=300")
    assert gpu_site.sql("SELECT config, detail FROM trials WHERE outcome = 'unfit'") == [
        ('{"step":1}', "it spills 300 registers")
    ]
