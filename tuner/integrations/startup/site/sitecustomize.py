"""`tuner run` puts this on PYTHONPATH. Python loads one sitecustomize, so this loads the next."""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

_HERE = os.path.dirname(os.path.abspath(__file__))


def _inject() -> None:
    hook = os.path.join(os.path.dirname(_HERE), "hook.py")
    code = SourceFileLoader("", hook).get_code("")
    engines = os.environ.get("_TUNER_ENGINES")
    exec(code or "", {"__name__": "tuner_startup", "__file__": hook, "ENGINES": engines})


def _hand_over() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


_inject()
_hand_over()
