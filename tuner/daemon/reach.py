"""To be deleted once tuner/cli/bench.py imports `capabilities`."""

from tuner.daemon.capabilities import Capabilities, chosen_devices

__all__ = ["Reach", "chosen_devices"]


class Reach(Capabilities):
    obstacle = Capabilities.problem
