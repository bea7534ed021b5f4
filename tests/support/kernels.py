"""What kernel tests share. They run on the GPU if there is one, else on the interpreter."""

import dataclasses
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tuner import Config, Target
from tuner.core import registry
from tuner.core.target import CPU

ROOT = Path(__file__).resolve().parents[2]
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
TOLERANCE = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 2e-5}


def local_target():
    if DEVICE == "cpu":
        return CPU
    from tuner.devices.torch_probe import target_of

    return target_of(0)


def is_hopper():
    return local_target().chip.matrix == "wgmma"


def need_hopper():
    if not is_hopper():
        pytest.skip("needs sm_90")


def without_fp8(monkeypatch):
    """The interpreter loses its fp8, and the kernels what they have planned for it."""
    if DEVICE != "cpu":
        pytest.skip("needs the interpreter")
    monkeypatch.setattr(Target, "chip", dataclasses.replace(CPU.chip, fp8="none"))
    for name in ("linear", "moe"):
        operator = registry.find(name).operator
        monkeypatch.setattr(operator, "bindings", type(operator.bindings)())


def relative_error(actual, expected):
    """NaN if `actual` holds one, so that no bound is met."""
    assert actual.shape == expected.shape
    return float(
        (actual.double() - expected.double()).norm() / expected.double().norm().clamp(1e-30)
    )


def sample_configs(tunable, shape, target, count, seed=0):
    """Triton configs drawn from the space that the search would use for `target`."""
    space, draw = tunable.space(shape, target), random.Random(seed)
    configs = {}
    for _ in range(2000 * count):
        config = Config({name: draw.choice(values) for name, values in space.axes.items()})
        if tunable.problem(config, shape, target) is None and space.keep(config):
            configs[config] = None
            if len(configs) == count:
                break
    return list(configs)


_CROSS_COMPILE = """
import dataclasses, json, sys
from tuner import Config, Target
from tuner.core import registry

results = []
for kernel, fields, target, config in json.load(sys.stdin):
    tunable, target = registry.find(kernel), Target.parse(target, need_units=False)
    shape = tunable.bucket(tunable.shape(fields))
    config = Config(config) if config else tunable.default(shape, target)
    assert tunable.problem(config, shape, target) is None, tunable.problem(config, shape, target)
    results.append([dataclasses.asdict(b) for b in tunable.compile(shape, config, target, None)])
print(json.dumps(results))
"""


def cross_compile(requests):
    """For each (kernel, fields, target, config or None), its binaries as dicts. Needs no GPU."""
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, "-c", _CROSS_COMPILE],
        input=json.dumps(requests), env=environment, cwd=ROOT, text=True, capture_output=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])
