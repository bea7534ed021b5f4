"""Waits for Triton's autotuner, transformers or an engine to be imported, and patches it.

It runs as Python starts, in programs that may use none of them, and in environments where tuner
is not installed. So it imports next to nothing, and tuner itself only once that is needed.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Adapters = dict[str, Callable[[Any], None]]

_MARK = "is_tuners"


def install(engines: "str | None" = None) -> None:
    """Any copy of this module may be called, any number of times.

    `engines` is as `registry.engine_table` writes it. A launcher passes it in, since entry points
    are slow to read, and another environment does not have tuner's.
    """
    if sys.version_info < (3, 11):  # noqa: UP036
        return
    if engines is None:
        engines = registry.engine_table() if (registry := _load("tuner.core.registry")) else ""
    adapters: Adapters = {
        "triton.runtime.autotuner": _replace_autotuner,
        "transformers.modeling_utils": _register_with_transformers,
    }
    for entry in engines.split():
        package, _, declaration = entry.partition("=")
        adapters[package] = _injector(declaration)
    watched = {name for finder in sys.meta_path for name in getattr(finder, "tuners_startup", ())}
    if new := {name: adapter for name, adapter in adapters.items() if name not in watched}:
        when_imported(new).tuners_startup = tuple(new)


def when_imported(adapters: "Adapters") -> "_Finder":
    """Hand each named module to its adapter: before anyone can import a name from it, or now."""
    sys.meta_path.insert(0, finder := _Finder(adapters))
    for name in adapters.keys() & sys.modules.keys():
        _adapt(sys.modules[name], adapters[name])
    return finder


def _replace_autotuner(module: "Any") -> None:
    """On the class, so that subclasses and kernels that exist already are served too."""
    stock, serve = module.Autotuner.run, None
    if hasattr(stock, _MARK):
        return

    def run(self: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        nonlocal serve
        if serve is None:
            found = _load("tuner.integrations.autotune.dispatch")
            serve = found.run if found else lambda it, args, kwargs, _: stock(it, *args, **kwargs)
        return serve(self, args, kwargs, stock)

    vars(run).update({_MARK: True, "__wrapped__": stock})
    module.Autotuner.run = run


def _register_with_transformers(_module: "Any") -> None:
    if int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5:
        _load("tuner.integrations.transformers")


def _injector(declaration: str) -> "Callable[[Any], None]":
    def inject(_package: "Any") -> None:
        module, _, name = declaration.partition(":")
        if (found := _load(module)) is not None:
            getattr(found, name).inject()

    return inject


class _Finder:
    tuners_startup: "tuple[str, ...]" = ()  # the modules for which `install` has put it there

    def __init__(self, adapters: "Adapters") -> None:
        self.adapters = adapters
        self._asking: set[str] = set()

    def find_spec(self, name: str, _path: "Any" = None, _target: "Any" = None) -> "Any":
        if name not in self.adapters or name in self._asking:
            return None
        from importlib.util import find_spec

        self._asking.add(name)
        try:
            spec = None if name in sys.modules else find_spec(name)
        finally:
            self._asking.remove(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.adapters[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: "Any", adapter: "Callable[[Any], None]") -> None:
        self._loader, self._adapter = loader, adapter

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _adapt(module, self._adapter)


def _adapt(module: "Any", adapter: "Callable[[Any], None]") -> None:
    try:
        adapter(module)
    except Exception as error:
        _complain(module.__name__, error)


def _load(name: str) -> "Any":
    """None if that fails: the program then goes on as it would without tuner."""
    from importlib import import_module, util

    try:
        if "tuner" not in sys.modules:
            # This very copy, and nothing else from the environment that it is installed in.
            package = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
            spec: Any = util.spec_from_file_location("tuner", f"{package}/__init__.py")
            sys.modules["tuner"] = util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["tuner"])
        return import_module(name)
    except Exception as error:
        _complain(name, error)
        return None


def _complain(name: str, error: Exception) -> None:
    import logging

    logging.getLogger("tuner").warning("tuner: not in effect, for %s failed: %r", name, error)


if __name__ == "tuner_startup":
    install(globals().get("ENGINES"))
