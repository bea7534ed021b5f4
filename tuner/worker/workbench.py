"""The former names of the harness, until the autotune tests import the new ones."""

from tuner.worker.harness import Harness as Workbench
from tuner.worker.verify import Wrong

__all__ = ["Workbench", "Wrong"]
