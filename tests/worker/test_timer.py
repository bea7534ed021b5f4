"""The timing worker's replies, on a Tunable with two outputs and an error measure of its own."""

import json
import math
from functools import partial

import pytest
import torch
from support.kernels import DEVICE

from tuner import Config, Cost, Count, Space, Tunable
from tuner.core.key import Key
from tuner.core.target import CPU
from tuner.core.trial import Outcome
from tuner.devices.torch_probe import target_of
from tuner.worker import measure, timer
from tuner.worker.harness import Harness
from tuner.worker.verify import Wrong

RIGHT = Config(flaw="none")


class Reference:
    def __init__(self, x):
        self.wanted = torch.stack([2 * x, -x])
        self.disagreements = {Config(flaw="outvoted"): "it differs from 3 others"}

    def error(self, outputs):
        return float((torch.stack(outputs) - self.wanted).norm() / self.wanted.norm())


class Pair(Tunable):
    name, fields = "pair", (Count("m"),)

    def default(self, shape, target):
        return RIGHT

    def space(self, shape, target):
        return Space({})

    def cost(self, shape):
        return Cost(1, 1)

    def inputs(self, shape, device):
        return torch.randn(shape["m"], device=device)

    def reference(self, x):
        return Reference(x)

    def run(self, x, config):
        flaw, negated = config["flaw"], torch.empty_like(x)
        if flaw == "raises":
            x.zero_()
            raise RuntimeError("out of shared memory")
        in_graph = x.is_cuda and torch.cuda.is_current_stream_capturing()
        skips = {"unwritten": True, "low_end": len(x) < 8, "graph": in_graph}
        if not skips.get(flaw):
            torch.neg(x, out=negated)
        return 2 * x, negated


@pytest.fixture
def ask(monkeypatch):
    """Makes a request as the daemon does: after `prepare`, and with a reply in strict JSON."""
    monkeypatch.setattr(timer, "tunable_of", lambda _: Pair())
    target = CPU if DEVICE == "cpu" else target_of(0)
    key = Key.of(Pair(), {"m": 8}, target)

    def request(worker, method, **arguments):
        reply = worker.prepare(key, [key])
        if method != "prepare":
            reply = getattr(worker, method)(key, **arguments)
        return json.loads(json.dumps(reply, allow_nan=False))

    with torch.enable_grad():  # which the worker switches off
        yield partial(request, timer.TimingWorker(target, 1.0))


def test_prepare_lists_the_references_disagreements(ask):
    assert ask("prepare")["disagreements"] == [
        {"config": {"flaw": "outvoted"}, "detail": "it differs from 3 others"}
    ]


@pytest.mark.parametrize(
    ("method", "flaw", "when"),
    [("trial", "unwritten", "on the first call"), ("audit", "low_end", "on call 1 at m=5")],
)
def test_an_error_that_is_nan_is_wrong(ask, method, flaw, when):
    assert ask(method, config={"flaw": flaw}) == {
        "outcome": Outcome.WRONG, "error": None, "detail": f"NaN or unwritten output {when}",
    }  # fmt: skip


def test_a_config_that_cannot_launch_costs_one_trial(ask):
    assert ask("trial", config={"flaw": "raises"})["outcome"] == Outcome.UNFIT
    after = ask("trial", config=RIGHT)
    assert (after["outcome"], after["error"]) == (Outcome.OK, 0)
    rounds = ask("race", configs=[RIGHT, RIGHT], patient=False)["rounds"]
    assert [len(times) for times in rounds] == [measure.ROUNDS] * 2


def test_a_failure_that_breaks_the_device_is_a_crash(ask, monkeypatch):
    ask("prepare")
    monkeypatch.setattr(torch, "rand", None)
    assert ask("trial", config={"flaw": "raises"})["outcome"] == Outcome.CRASHED


def test_a_harness_takes_any_size_of_a_bucket():
    assert Harness(Pair(), {"m": 8}, DEVICE).check(Config(flaw="low_end")) == 0
    with pytest.raises(Wrong):
        Harness(Pair(), {"m": 6}, DEVICE).check(Config(flaw="low_end"))


def test_a_replay_shows_the_output_that_a_graph_does_not_write(monkeypatch):
    """A stand-in for the graph, which writes only the first of two outputs."""
    x = torch.ones(4)
    outputs = 2 * x, -x

    class Graph:
        def replay(self):
            outputs[0].copy_(2 * x)

    monkeypatch.setattr(measure, "capture", lambda work, warm_up: (Graph(), work()))
    first, second = measure.GraphTimer(lambda _: outputs, [x]).output()
    assert first.tolist() == [2] * 4 and all(map(math.isnan, second))


@pytest.mark.gpu
def test_several_outputs_are_checked_in_a_graph(ask):
    assert ask("trial", config=RIGHT)["outcome"] == Outcome.OK
    assert ask("trial", config={"flaw": "graph"})["detail"].endswith("when replayed in a graph")
