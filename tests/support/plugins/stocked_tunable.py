"""A kernel with a stock library, whose configs say how they behave."""

import os
import signal
from pathlib import Path

from steady_clock import charge
from toy_tunable import Toy

from tuner import Config, Count, Size, Space

STOCK = Config(tile="stock")
FLAWS = {101: "wrong", 102: "unfit"}  # by n: that of `fast`, in the shape's variant alone


class Stocked(Toy):
    """`fast` beats stock everywhere, `top` only above 48 rows, and `low` only up to 44."""

    name, fields, split_field = "stocked", (Count("m"), Size("n", default=1)), "m"

    def default(self, shape, target):
        return STOCK

    def stock_library(self, shape, target):
        return STOCK

    def space(self, shape, target):
        return Space({"tile": ("stock", "fast")})

    def problem(self, config, shape, target):
        return "that tile is gone" if config["tile"] == "gone" else None

    def variants(self, shape):
        return [{**shape, "flaw": FLAWS[shape["n"]]}] if shape["n"] in FLAWS else []

    def compile(self, shape, config, target, call):
        if (config["tile"], shape.get("flaw")) == ("fast", "unfit"):
            raise RuntimeError("static assertion failed")
        (Path(os.environ["TRITON_CACHE_DIR"]) / f"tile-{config['tile']}").mkdir(exist_ok=True)
        return []

    def inputs(self, shape, device):
        return super().inputs({**shape, "trouble": "none"}, device)

    def run(self, inputs, config):
        x, tile = inputs[0], config["tile"]
        if (tile, inputs[1].get("flaw")) == ("fast", "wrong"):
            return x
        if tile == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        is_slow = tile == "slow" or (tile == "top" and len(x) <= 48)
        is_slow |= tile == "low" and len(x) > 44
        charge(0.06 if is_slow else {"stock": 0.015, "top": 0.004}.get(tile, 0.001))
        return x if tile == "wrong" or (tile == "wrong_below" and len(x) < 64) else x + x


STOCKED = Stocked()
