"""Config `top` is fastest above 48 rows and slowest below."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from steady_clock import charge
from toy_tunable import Toy

from tuner import Config, Count, Space


class Stepped(Toy):
    name, fields = "stepped", (Count("m"),)

    def default(self, shape, target):
        return Config(tile="even")

    def space(self, shape, target):
        return Space({"tile": ("even", "top")})

    def inputs(self, shape, device):
        return super().inputs({**shape, "trouble": "none"}, device)

    def run(self, inputs, config):
        x, _ = inputs
        charge(0.016 if config["tile"] == "even" else 0.002 if len(x) > 48 else 0.064)
        return x + x


class Splittable(Stepped):
    name, split_field = "splittable", "m"


class Slipping(Stepped):
    """`top` is wrong only once in a home, in the middle of the bucket."""

    name = "slipping"

    def run(self, inputs, config):
        marker = Path(os.environ["TUNER_HOME"], "slipped")
        if config["tile"] == "top" and len(inputs[0]) == 48 and not marker.exists():
            marker.touch()
            return inputs[0]
        return super().run(inputs, config)


class Modelled(Splittable):
    """`low` is fastest up to 48 rows, and only the spaces of those sizes know it."""

    name = "modelled"

    def space(self, shape, target):
        return Space({"tile": ("even", "top")}, starts=[Config(tile="low")] * (shape["m"] <= 48))

    def seconds(self, m, config):
        return {"even": 0.016, "top" if m > 48 else "low": 0.002}.get(config["tile"], 0.064)

    def search_cost_model(self, shape, target):
        def estimate(configs):
            return np.array([[self.seconds(shape["m"], config)] for config in configs])

        return SimpleNamespace(estimate=estimate)

    def run(self, inputs, config):
        charge(self.seconds(len(inputs[0]), config))
        return inputs[0] + inputs[0]


class Throttled(Modelled):
    """`low` is level with `top` in its first short timing, and behind it in any race at the top."""

    name = "throttled"
    turns_of_low, was_low = 0, False

    def space(self, shape, target):
        return Space({"tile": ("even", "top", "low")})

    def seconds(self, m, config):
        is_best = config["tile"] == "low" or (config["tile"] == "top" and m > 48)
        return 0.002 if is_best else 0.016

    def run(self, inputs, config):
        x, is_low = inputs[0], config["tile"] == "low"
        self.turns_of_low += is_low and not self.was_low
        self.was_low = is_low
        slowdown = 2 if is_low and self.turns_of_low > 1 and len(x) > 48 else 1
        charge(slowdown * self.seconds(len(x), config))
        return x + x


THROTTLED = Throttled()
STEPPED, SPLITTABLE, SLIPPING, MODELLED = Stepped(), Splittable(), Slipping(), Modelled()
