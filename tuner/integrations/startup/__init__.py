"""How injection reaches a program as Python starts."""

from pathlib import Path

_HERE = Path(__file__).absolute().parent

SITE_FOLDER = _HERE / "site"  # for PYTHONPATH: it holds a sitecustomize, and nothing else
ENGINES_VARIABLE = "_TUNER_ENGINES"  # where that finds the table of engines


def pth_line(engines: str) -> str:
    """For a .pth file. It does nothing once tuner has been uninstalled."""
    hook = ascii(str(_HERE / "hook.py"))
    scope = f"{{'__name__': 'tuner_startup', '__file__': {hook}, 'ENGINES': {engines!a}}}"
    loader = f"sys.modules['_frozen_importlib_external'].SourceFileLoader('', {hook})"
    return f"import os, sys; os.path.isfile({hook}) and exec({loader}.get_code(''), {scope})\n"
