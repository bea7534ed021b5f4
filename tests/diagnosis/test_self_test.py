"""`tuner doctor --self-test` on the interpreter, and the cases that it has for real chips."""

import getpass
import json
import os
import socket
from pathlib import Path

import pytest
from support.installation import PLUGINS, finish

from tuner.benchmark import suite
from tuner.cli import self_test as command
from tuner.core import registry
from tuner.core.target import CPU, Device, Target
from tuner.diagnosis.cases import cases_for
from tuner.diagnosis.privacy import scrubbed
from tuner.diagnosis.self_test import SelfTest
from tuner.kernels.quant.scheme import SCHEMES
from tuner.settings import Settings

BUILT_IN = ("attention", "linear", "moe")
FLAWED = """
import getpass, os, socket
from planted_tunable import Planted
from tuner import Config, OneOf

class Flawed(Planted):
    name = "flawed"
    fields = (OneOf("flaw", words=("short", "wild", "endless", "tells", "none")),)

    def default(self, shape, target):
        return Config(flaw=shape["flaw"])

    def run(self, inputs, config):
        if config["flaw"] == "tells":
            who = f"{getpass.getuser()}@{socket.gethostname()}"
            raise RuntimeError(f"{who} failed in {__file__}, process {os.getpid()}")
        return super().run(inputs, config)

FLAWED = Flawed()
"""


@pytest.fixture
def flawed(site, tmp_path):
    """A home in which the kernel `flawed` is installed."""
    (info := tmp_path / "my plugins/flawed-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: flawed\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tuner.tunables]\nflawed = flawed:FLAWED\n")
    (info.parent / "flawed.py").write_text(FLAWED)
    site.environment["PYTHONPATH"] += f"{os.pathsep}{info.parent}"
    return site


@pytest.mark.slow
def test_every_kernel_and_scheme_passes_and_nothing_is_stored(site):
    paths = site.environment["PYTHONPATH"].replace(f"{os.pathsep}{PLUGINS}", "")
    report = site.json("doctor --self-test", PYTHONPATH=paths)
    (device,) = report["devices"]
    assert report["ok"] and device["race"] is None
    assert {check["kernel"] for check in device["checks"]} >= set(BUILT_IN)
    assert all(0 < check["error"] <= check["tolerance"] for check in device["checks"])
    assert {path.name for path in site.home.iterdir()} == {"holds", "locks"}


@pytest.mark.slow
def test_a_wrong_crashing_or_hanging_kernel_fails_by_name_and_costs_only_its_case(flawed, tmp_path):
    flawed.configure(trial_seconds=6)
    card = "GPU-5f0c21aa-1111-2222-3333-444455556666"
    done = flawed.run("doctor --self-test --only flawed --json", status=1, ROCM_PATH=f"/x/{card}")
    report = json.loads(done.stdout)
    checks = {check["case"].partition("=")[2]: check for check in report["devices"][0]["checks"]}
    assert {flaw: check["outcome"] for flaw, check in checks.items()} == {
        "short": "wrong", "wild": "crashed", "endless": "hung", "tells": "unfit", "none": "ok",
    }  # fmt: skip
    assert not report["ok"]
    assert "the self-test failed: flawed flaw=short on cpu;" in done.stderr.splitlines()[-1]
    assert checks["tells"]["detail"].startswith("RuntimeError: <name>@<name> failed in <path>")
    assert checks["tells"]["detail"].endswith(", process <pid>")
    assert card not in done.stdout and tmp_path.name not in done.stdout


@pytest.mark.slow
def test_an_interrupted_run_reports_what_it_has_found(flawed):
    running = flawed.spawn("-m", "tuner", "doctor", "--self-test", "--only", "flawed")
    assert "flaw=short: wrong" in running.stderr.readline()
    running.terminate()
    printed = finish(running, 1).stdout
    assert "Failed: flawed flaw=short, on flaw=short: error" in printed
    assert printed.splitlines()[-1].startswith("FAILED") and "not run" in printed


@pytest.mark.slow
def test_the_race_runs_the_triton_default_and_reports_no_miss(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TUNER_HOME", str(tmp_path))
    monkeypatch.setattr("tuner.diagnosis.self_test.cases_for", lambda *_: [])
    test = SelfTest(Device(0, CPU, "none", "cpu"), Settings(), ["linear"])
    test.racers = suite.tiny_suite()[:1]
    test.run(print)
    (row,) = json.loads(json.dumps(command._to_json(test)))["race"]["rows"]
    assert row["config"] == registry.find("linear").default(row["shape"], CPU)
    assert row["time_us"] and row["peers"]["blas"]["time_us"] and not test.failures()
    assert not list(tmp_path.iterdir())
    test.race.rows[0].failure = "its result is wrong"
    command._print_race(test)
    assert test.failures() and "Failed: tiny (32 × 64), 2" in capsys.readouterr().out


@pytest.mark.parametrize("target", ["cpu", "sm_90:132", "gfx942:304", "gfx950:256", "gfx1201:64"])
def test_each_scheme_has_cases_and_none_is_left_out_by_accident(target):
    cases = cases_for(Target.parse(target), BUILT_IN)
    assert [case for case in cases if case.failure or case.skipped] == []
    for kernel in ("linear", "moe"):
        schemes = [case.key.bucket["quant"] for case in cases if case.kernel == kernel]
        assert all(schemes.count(name) >= 2 for name in SCHEMES)
    caches = {case.key.bucket["kv_dtype"] for case in cases if case.kernel == "attention"}
    assert caches == {"bf16", "fp16", "fp32", "fp8"}


def test_an_engine_s_kernel_is_left_to_the_race():
    cases = cases_for(Target.parse("gfx1100:96"), ["linear", "vllm-moe"])
    assert {case.kernel for case in cases} == {"linear"}


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("No such file: '/srv/my models/a.so'", "No such file: '<path>'"),
        ("at ~/x/y.py:3 and lib/z.py, in (/opt/a)", "at <path> and <path>, in (<path>)"),
        (
            "ld -L/srv/acme LLVM_PASS_PLUGIN_PATH=/srv/p.so",
            "ld <path> LLVM_PASS_PLUGIN_PATH=<path>",
        ),
        ("GPU-0a00000000000bcd,MIG-5f0c21aa-1111-2222-3333-444455556666", "<uuid>,<uuid>"),
        (
            "Process 4242 has 2 GiB (pid=17) on 10.0.3.7:80",
            "Process <pid> has 2 GiB (pid=<pid>) on <address>:80",
        ),
        (f"{getpass.getuser()} at {socket.gethostname().upper()}.", "<name> at <name>."),
        (f"in {Path.home()}/.triton", "in <path>"),
        ("2 of 8 cannot be opened through /dev/kfd", None),
        ("error 0.03 is above 0.005 on call 2, with triton-3.6.0+rocm7.0.2.1 (f38984fd)", None),
    ],
)
def test_private_data_is_taken_out_of_messages(text, left):
    assert scrubbed(text) == (left or text)


def test_bad_input(site):
    assert "unknown kernel" in site.refusal("doctor --self-test --only nothing")
    assert "goes with --self-test" in site.refusal("doctor --only linear")
