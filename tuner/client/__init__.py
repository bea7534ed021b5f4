"""What runs inside an application. It never waits, benchmarks or opens the main database."""

from tuner.client.fork import fork_guard
from tuner.client.log import warn_once
from tuner.client.session import RECHECK_SECONDS, Choice, Site, Variant, current

__all__ = ["RECHECK_SECONDS", "Choice", "Site", "Variant", "current", "fork_guard", "warn_once"]
