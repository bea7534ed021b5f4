"""The client's only way to report a problem: it never raises into an application."""

import logging

_MAX_WARNINGS = 100
_warned: set[str] = set()


def warn_once(message: str, topic: str | None = None) -> None:
    """Messages with the same topic count as one."""
    if (topic or message) not in _warned and len(_warned) < _MAX_WARNINGS:
        _warned.add(topic or message)
        logging.getLogger("tuner").warning("tuner: %s", message)
