"""A fault of the machine is named, and never recorded against a config."""

import pytest
from support.installation import PLUGINS, finish, until

from tuner.daemon.faults import checked_call
from tuner.daemon.process import MachineFault, Worker

SHAPE = "fragile n=8"
FAILED = "SELECT config, outcome FROM trials WHERE outcome <> 'ok'"


@pytest.fixture
def compile_with(tmp_path, monkeypatch):
    """One request to a real compile worker, which meets the given fault."""
    monkeypatch.syspath_prepend(PLUGINS)
    from fragile_tunable import FRAGILE

    from tuner.core.key import Key
    from tuner.core.target import Target

    (cache := tmp_path / "cache").mkdir()
    variables = {"FAULT_FILE": str(tmp_path / "fault"), "PYTHONPATH": str(PLUGINS)}
    worker = Worker("tuner.worker.compiler", environment=variables, min_cpu_share=0.5)
    key = Key.of(FRAGILE, {"n": 8}, Target.parse("gfx942:304"))
    request = {"key": key, "shape": {"n": 8}, "config": {"step": 0}, "call": None}

    def compile_with(fault, seconds=120):
        (tmp_path / "fault").write_text(fault)
        return checked_call(worker, cache, "compile", seconds, **request, cache=str(cache))

    yield compile_with
    worker.stop()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("ENOSPC", "No space left"),
        ("EDQUOT", "quota"),
        ("EROFS", "Read-only"),
        ("EMFILE", "Too many open files"),
        ("wrapped", "No space left"),
        ("cache_gone", "cache cannot be written"),
        ("memory", "MemoryError"),
        ("no_cc", "C compiler"),
        ("assembler_killed", "SIGKILL"),
        ("killed", "killed from outside"),
    ],
)
def test_a_fault_during_a_compile_is_the_machine_s(compile_with, fault, cause):
    with pytest.raises(MachineFault, match=cause):
        compile_with(fault)


def test_a_config_s_own_failure_is_not_but_starvation_is(compile_with):
    assert "static assertion" in compile_with("unfit")["failure"]
    with pytest.raises(MachineFault, match="starved"):
        compile_with("starved", seconds=1)


@pytest.mark.slow
def test_the_daemon_waits_out_a_full_disk_and_the_library_does_not_win(gpu_site):
    gpu_site.fault.write_text("ENOSPC")
    gpu_site.miss("fragile", n=8)
    gpu_site.run("daemon start")
    until(lambda: gpu_site.sql("SELECT 1 FROM jobs WHERE reason LIKE '%No space left%'"))
    gpu_site.fault.write_text("run:EMFILE")
    until(lambda: gpu_site.sql("SELECT 1 FROM jobs WHERE reason LIKE '%Too many open files%'"))
    gpu_site.fault.unlink()
    gpu_site.run("wait --timeout 200")
    assert "step" in gpu_site.json("list")[0]["config"]
    assert gpu_site.sql(FAILED) == []


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "cause"), [("EROFS", "Read-only"), ("slow", "no answer within")])
def test_tune_fails_with_the_cause(gpu_site, fault, cause):
    gpu_site.configure(compile_seconds=0.5)
    gpu_site.fault.write_text(fault)
    tune = gpu_site.spawn_patched(f"tune {SHAPE}", {"tuner.db.queue._RETRY_SECONDS": (0, 0)})
    assert cause in finish(tune, 1).stderr.splitlines()[-1]
    assert gpu_site.sql("SELECT * FROM winners") == gpu_site.sql(FAILED) == []


@pytest.mark.slow
def test_a_config_that_alone_gets_its_compiler_killed_costs_only_itself(gpu_site):
    gpu_site.fault.write_text("only:killed")
    assert gpu_site.json(f"tune {SHAPE}")[0]["config"] == {"step": 0}
    assert gpu_site.sql(FAILED) == [('{"step":1}', "out of memory")]
    assert gpu_site.sql("SELECT * FROM bans") == []
