"""A Tunable that is tuned in a moment: each step is 4 ms faster, up to `BEST`."""

import os
import signal
import time
import traceback
from types import SimpleNamespace

from steady_clock import charge

from tuner import Config, Cost, Count, OneOf, Size, Space, Tunable

BEST = 2
_warmed = set()
TROUBLES = (
    "none",
    "crash",
    "hang",
    "raise",
    "memory",
    "always_wrong",
    "no_inputs",
    "small_wrong",
    "killed",
    "slow",
    "disagrees",
    "race",
    "search",
)


class Toy(Tunable):
    """With a `trouble`, the config that would win has it. Only `slow` is the default's."""

    name = "toy"
    fields = (Count("m"), Size("n"), OneOf("trouble", words=TROUBLES, default="none"))

    def default(self, shape, target):
        return Config(step=0)

    def space(self, shape, target):
        if shape["trouble"] == "search":
            return Space({"step": (0, 1, BEST)}, keep=lambda config: config["no such field"])
        return Space({"step": (0, 1, BEST)})

    def cost(self, shape):
        return Cost(shape["m"], shape["m"])

    def inputs(self, shape, device):
        import torch

        if shape["trouble"] == "no_inputs":
            raise ValueError("these inputs cannot be made")
        return torch.randn(shape["m"], device=device), shape

    def reference(self, inputs):
        x, shape = inputs
        if shape["trouble"] != "disagrees":
            return 2 * x
        return SimpleNamespace(
            error=lambda output: float((output - 2 * x).abs().max()),
            disagreements={Config(step=BEST): "it lost the vote"},
        )

    def run(self, inputs, config):
        import torch

        x, shape = inputs
        trouble = shape["trouble"]
        charge(seconds := 0.004 * (BEST - config["step"]))
        time.sleep(seconds)  # so that a test can catch a job halfway
        if trouble == "always_wrong":
            return x
        if trouble == "slow" and config["step"] == 0 and len(x) not in _warmed:
            _warmed.add(len(x))
            time.sleep(4 * (len(x) == 8))
        if config["step"] != BEST or trouble in ("none", "slow"):
            return x + x
        if trouble == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if trouble == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if trouble == "hang":
            time.sleep(3600)
        in_race = any(frame.f_code.co_name == "race" for frame, _ in traceback.walk_stack(None))
        if trouble == "raise" or (trouble == "race" and in_race):
            raise RuntimeError("[bold]no such[/bold] \x1b[31mlaunch")
        if trouble == "memory":
            raise torch.OutOfMemoryError("tried to allocate 1 PiB")
        return x if trouble == "small_wrong" and len(x).bit_count() != 1 else x + x


TOY = Toy()
