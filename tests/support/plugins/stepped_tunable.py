"""Config `top` is fastest above 48 rows and slowest below. Times are sleeps."""

import os
import time
from pathlib import Path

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
        time.sleep(0.016 if config["tile"] == "even" else 0.002 if len(x) > 48 else 0.064)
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


STEPPED, SPLITTABLE, SLIPPING = Stepped(), Splittable(), Slipping()
