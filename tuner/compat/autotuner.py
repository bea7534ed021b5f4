"""The private parts of Triton's autotuner, and of the kernels that it wraps.

They are read only when called, so this module loads on a Triton that has moved them.
"""

import threading
from collections.abc import Mapping
from typing import Any

from triton.runtime import autotuner, jit

Autotuner: Any = autotuner.Autotuner

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")

_pruning = threading.RLock()  # an Autotuner keeps the call's arguments on itself meanwhile


def prune(tuned: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The configs that suit a call. With none it raises, as `Autotuner.run` does."""
    with _pruning:
        tuned.nargs = dict(zip(tuned.arg_names, args, strict=False))
        try:
            configs = list(tuned.prune_configs(kwargs))
        finally:
            tuned.nargs = None
    if not configs:  # from a generator or from top_k, which Triton's own check lets through
        raise ValueError(f"no autotuner config of {tuned.base_fn.__name__} is left after pruning")
    return configs


def cache_key(tuned: Any, named: Mapping[str, Any]) -> tuple[Any, ...]:
    """Under which `Autotuner.cache` holds the config for a call."""
    given = {name: value for name, value in named.items() if name in tuned.arg_names}
    dtypes = (str(value.dtype) for value in given.values() if hasattr(value, "dtype"))
    return (*(given[name] for name in tuned.keys if name in given), *dtypes)


def has_own_benchmark(tuned: Any) -> bool:
    return tuned._do_bench is not None


def is_unfit(error: Exception) -> bool:
    """Whether a launch failed for its config, and before it wrote anything."""
    from triton.compiler.errors import CompilationError
    from triton.runtime.errors import InterpreterError, OutOfResources, PTXASError

    if isinstance(error, InterpreterError):  # it meets a static assertion only as it runs
        return "AssertionError" in str(error)
    return isinstance(error, CompilationError | OutOfResources | PTXASError)


def heuristics_of(wrapper: Any) -> Mapping[str, Any] | None:
    """None unless it is a plain `@triton.heuristics`."""
    return wrapper.values if type(wrapper).run is autotuner.Heuristics.run else None


def is_interpreted(value: Any) -> bool:
    return type(value).__name__ == "InterpretedFunction"  # its module is slow to import


def is_jit(value: Any) -> bool:
    return isinstance(value, jit.JITCallable) or is_interpreted(value)


def kind_of(function: Any) -> str:
    """Which decorator has made it."""
    if not is_jit(function):
        return "python"
    if isinstance(function, jit.ConstexprFunction):
        return "constexpr"
    return "gluon" if not is_interpreted(function) and function.is_gluon() else "jit"


def jit_options(function: Any) -> dict[str, Any]:
    """What its decorator was given."""
    if not is_jit(function):
        return {}
    given = function.kwargs if is_interpreted(function) else vars(function)
    return {name: given[name] for name in _JIT_OPTIONS if given.get(name)}


def compiled_source(function: Any) -> str | None:
    """The text that Triton compiles, which a library may have edited since it was read."""
    return function.src if isinstance(function, jit.JITCallable) else None
