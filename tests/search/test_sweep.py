"""The recorder, with real workers on the interpreter."""

import json

import pytest
from support.installation import PLUGINS

from bench import sweep
from tuner.core.target import CPU, Device


@pytest.mark.slow
def test_a_sweep_outlives_a_crash_and_is_not_made_twice(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(PLUGINS)
    monkeypatch.setenv("PYTHONPATH", str(PLUGINS))
    case = sweep.Case("toy", "toy", {"m": 4, "n": 4, "trouble": "crash"}, {"step": (1, 2)})
    device, path = Device(0, CPU, "the interpreter", "cpu"), tmp_path / "toy.json"

    assert not sweep.record([case], device, tmp_path, tmp_path, seconds=0)
    assert not path.exists()
    assert sweep.record([case], device, tmp_path, tmp_path, seconds=600)
    assert sweep.record([case], device, tmp_path, tmp_path, seconds=0)

    document = json.loads(path.read_text())
    assert (document["axes"], document["grid"][1]) == ({"step": [1, 2]}, "crashed")
    assert sorted(config["step"] for config, _ in document["race"]) == [0, 1]
