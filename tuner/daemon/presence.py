"""To be deleted once tuner/cli/inject.py imports `control`."""

from tuner.daemon.control import is_running

__all__ = ["is_running"]
