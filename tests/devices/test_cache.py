import json
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import kfd
from support.kernels import ROOT

from tuner.core.home import Home
from tuner.devices import cache, cached_devices, detect, detection, files

_LOOKUP = """
import json, sys
before = set(sys.modules)
from tuner.core.home import Home
from tuner.devices import cached_devices
targets = [str(device.target) for device in cached_devices(Home.from_environment())]
print(json.dumps([targets, sorted({name.split(".")[0] for name in set(sys.modules) - before})]))
"""


@pytest.fixture
def home(tmp_path, amd_host):
    amd_host(kfd.GFX1100, kfd.GFX1201)
    return Home(tmp_path / "home")


@pytest.fixture
def surveys():
    with mock.patch.object(detection, "survey", wraps=detection.survey) as spy:
        yield spy


def as_new_process(home):
    cache._known.clear()
    return cached_devices(home)


def the_file(home):
    (path,) = (home.root / "devices").iterdir()
    return path


def test_a_second_process_does_not_detect(home, surveys):
    first, second = as_new_process(home), as_new_process(home)
    assert surveys.call_count == 1
    assert first == second == detect()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HIP_VISIBLE_DEVICES", "1"),
        ("ROCR_VISIBLE_DEVICES", ""),
        ("CUDA_VISIBLE_DEVICES", "1,0"),
        ("HSA_OVERRIDE_GFX_VERSION", "11.0.2"),
    ],
)
def test_each_environment_has_its_own_answer(home, monkeypatch, surveys, name, value):
    plain = cached_devices(home)
    monkeypatch.setenv(name, value)
    changed = cached_devices(home)
    monkeypatch.delenv(name)
    assert as_new_process(home) == plain != changed
    assert surveys.call_count == 2


def test_partitioning_anew_is_noticed(home, amd_host):
    as_new_process(home)
    amd_host(kfd.Gpu("gfx942", 152, partitions=2))
    assert [str(device.target) for device in as_new_process(home)] == ["gfx942:152"] * 2


def test_another_boot_host_or_release_detects_again(home, surveys):
    as_new_process(home)
    text = files.text
    changes = [
        mock.patch.object(files, "text", lambda path: text(path) + "!" * (path.name == "boot_id")),
        mock.patch("os.uname", return_value=mock.Mock(nodename="another")),
        mock.patch.object(cache, "VERSION", cache.VERSION + 1),
    ]
    for count, change in enumerate(changes, 2):
        with change:
            as_new_process(home)
        assert surveys.call_count == count


def test_an_answer_reached_despite_a_problem_expires(home, amd_host, surveys, monkeypatch):
    monkeypatch.setattr(cache, "PROVISIONAL_SECONDS", -1)
    assert as_new_process(home) == as_new_process(home)
    assert surveys.call_count == 1
    amd_host(kfd.GFX1100, kfd.Gpu("", 36))
    assert as_new_process(home) == as_new_process(home)
    assert surveys.call_count == 3


def test_a_damaged_file_is_replaced(home):
    expected = as_new_process(home)
    record = json.loads(the_file(home).read_text())
    leaves = st.none() | st.integers() | st.floats() | st.text(max_size=3)
    values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=5), max_leaves=8)
    changed = st.dictionaries(st.sampled_from(sorted(record)), values, max_size=2)

    @given(st.binary() | changed.map(lambda fields: json.dumps(record | fields).encode()))
    def check(content):
        the_file(home).write_bytes(content)
        assert as_new_process(home) == expected

    check()


def test_an_unusable_home_costs_nothing_but_the_cache(home):
    expected = as_new_process(home)
    path = the_file(home)
    path.unlink()
    path.mkdir()
    assert as_new_process(home) == expected
    shutil.rmtree(home.root)
    home.root.write_text("not a folder")
    assert as_new_process(home) == expected
    home.root.unlink()
    with mock.patch("os.open", side_effect=PermissionError):
        assert as_new_process(home) == expected


def test_the_folder_is_bounded(home, monkeypatch):
    monkeypatch.setattr(cache, "MAX_FILES", 3)
    for number in range(6):
        monkeypatch.setenv("HIP_VISIBLE_DEVICES", str(number))
        cached_devices(home)
    assert len(list((home.root / "devices").iterdir())) == 3


def test_without_a_gpu_only_the_standard_library_is_loaded(nvidia_host, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNER_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    for is_first in (True, False):
        command = [sys.executable, "-c", _LOOKUP]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, check=True)
        targets, modules = json.loads(done.stdout)
        assert targets == ["cpu"]
        assert set(modules) - sys.stdlib_module_names == {"tuner"}
        assert ("subprocess" in modules) == is_first
