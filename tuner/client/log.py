"""The client's only way to complain: it never raises into an application."""

_MOST_WARNINGS = 100
_said: set[str] = set()


def warn_once(message: str, topic: str | None = None) -> None:
    """Messages with the same topic count as one."""
    if (topic or message) not in _said and len(_said) < _MOST_WARNINGS:
        _said.add(topic or message)
        import logging

        logging.getLogger("tuner").warning("tuner: %s", message)
