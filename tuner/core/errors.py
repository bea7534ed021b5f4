"""The errors that tuner raises on purpose. Each message is one line that names the cause."""


class TunerError(Exception):
    """Something could not be done. The command line exits with 1."""


class BadInput(TunerError, ValueError):
    """The caller asked for something that makes no sense. The command line exits with 2."""


def summary(error: BaseException, limit: int = 300) -> str:
    """Any error on one line. A long one loses its middle: drivers put the cause first, and
    compilers last."""
    text = " ".join(str(error).split())
    if len(text) > limit:
        text = f"{text[: limit // 5]} ... {text[limit // 5 - limit :]}"
    return text if isinstance(error, TunerError) else f"{type(error).__name__}: {text}"


def quoted(value: object, limit: int = 60) -> str:
    """A caller's value, short enough to stand in an error message."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."
