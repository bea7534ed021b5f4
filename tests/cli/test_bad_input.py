import pytest
import torch

import tuner
from tuner.core.home import Home
from tuner.core.resources import shipped
from tuner.settings import Settings

SHAPE = {"m": 16, "n": 64, "k": 64, "dtype": "bf16"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("lookup conv m=1", "unknown kernel 'conv'"),
        ("tune linear m=1 n=1 k=1 dtype=bf16 q=3", "no field 'q'"),
        ("tune linear m=-1 n=1 k=1 dtype=bf16", "m must be a whole number"),
        ("lookup linear m=1 n=99999999999 k=1 dtype=bf16", "n must be a whole number"),
        ("lookup linear m=1 n=1 k=1 dtype=int3", "dtype must be one of"),
        ("show linear m=1 n=1", "needs k, dtype"),
        ("lookup linear m=1 M=2 n=1 k=1 dtype=bf16", "given twice"),
        ("revoke linear 16", "not FIELD=VALUE"),
        ("lookup linear m=1 n=1 k=1 dtype=bf16 --target MI3000", "not ARCH:UNITS"),
        ("wait --timeout soon", "--timeout must be"),
        ("list --jsn", "--jsn"),
        ("polish", "polish"),
    ],
)
def test_a_command_names_the_cause_and_changes_nothing(site, words, cause):
    assert cause in site.refusal(words)
    assert not site.home.exists()


@pytest.mark.parametrize(
    ("words", "place", "cause"),
    [
        ("check fragile n=306 --target sm_90:132", "complete", "LookupError: no such shape"),
        ("compile fragile n=307 --target sm_90:132", "bucket", "LookupError: no bucket"),
        ("tune fragile n=308", "", "KeyError: 'n'"),
        ("show fragile n=307", "bucket", "LookupError: no bucket"),
        ("lookup fragile n=306", "complete", "LookupError: no such shape"),
    ],
)
def test_a_plugin_that_raises_is_named_on_one_line(site, words, place, cause):
    line = site.refusal(words, status=1)
    assert line.startswith(f"tuner: kernel fragile failed in {place}")
    assert line.endswith(cause)


def test_commands_that_read_create_no_database_and_queue_nothing(site):
    assert site.json("list") == []
    assert site.json("lookup linear m=3 n=8 k=8 dtype=torch.bfloat16")["source"] == "default"
    assert "nothing is stored" in site.refusal("show linear m=3 n=8 k=8 dtype=bf16", status=1)
    site.run("wait")
    assert not (site.home / "tuner.db").exists()
    assert not (site.home / "spool").exists()


def test_bad_settings_stop_the_daemon_from_starting(site):
    site.configure(trials=0)
    assert "trials must be" in site.refusal("daemon start")
    site.configure(devices=[7])
    assert "devices names 7" in site.refusal("daemon start")
    site.configure()
    assert "TUNER_BACKENDS" in site.refusal("daemon start", TUNER_BACKENDS="cutlass")
    assert "TUNER_DATABASE_URL" in site.refusal("daemon start", TUNER_DATABASE_URL="mysql://x")


@pytest.mark.parametrize("dtype", ["BF16", "bfloat16", "torch.bfloat16", torch.bfloat16])
def test_spellings_mean_the_same(dtype):
    spelled = tuner.lookup("Linear", M="16", N=64.0, k=64, dtype=dtype, device="GFX942:304")
    assert spelled == tuner.lookup("linear", **SHAPE, device="gfx942:304")


@pytest.mark.parametrize("m", [-1, 2**31, 1.5, True, "many", [1], None, 10**5000], ids=type)
def test_lookup_refuses_what_is_no_size(m):
    tuner.lookup("linear", **{**SHAPE, "m": 1}, device="cpu")  # True must not find this answer
    with pytest.raises(tuner.BadInput, match=r"\bm\b"):
        tuner.lookup("linear", **{**SHAPE, "m": m}, device="cpu")


def load(tmp_path, content):
    (tmp_path / "settings.toml").write_bytes(content)
    return Settings.load(Home(tmp_path))


def test_the_example_settings_are_the_defaults(tmp_path):
    assert load(tmp_path, (shipped("configs") / "settings.toml").read_bytes()) == Settings()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_as_windows_saves_them(tmp_path, encoding):
    text = 'Job-Seconds = 5\r\n\r\nbackends = "Triton"\r\n'
    assert load(tmp_path, text.encode(encoding)) == Settings(job_seconds=5, backends="triton")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"trails = 3", "unknown setting 'trails'"),
        (b"trials = 2.5", "whole number"),
        (b"job_seconds = nan", "job_seconds must be"),
        (b'hours = ["night"]', "hours must be"),
        (b'metrics_address = "0.0.0.0:9100"', "metrics_address must be an IP address"),
        (b"trials = ", "unreadable"),
        (b"#" * 70_000, "too large: the limit is 65536 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_settings_are_named(tmp_path, content, cause):
    with pytest.raises(tuner.BadInput, match=cause):
        load(tmp_path, content)
