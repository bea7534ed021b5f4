"""The former names of the timers, until the demo imports the new ones."""

from tuner.worker.measure import GraphTimer as GraphStopwatch
from tuner.worker.measure import WallTimer as WallStopwatch

__all__ = ["GraphStopwatch", "WallStopwatch"]
