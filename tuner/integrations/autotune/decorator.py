"""`@tuner.autotune`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from triton.runtime import autotuner

from tuner.core.errors import BadInput, quoted
from tuner.integrations.autotune import dispatch

_TRITONS_RUN = inspect.unwrap(autotuner.Autotuner.run)


class Autotuner(autotuner.Autotuner):  # type: ignore[misc]
    buckets: Sequence[str]

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return dispatch.run(self, args, kwargs, _TRITONS_RUN)


def autotune(
    configs: Sequence[Any],
    key: Sequence[str],
    *args: Any,
    buckets: Sequence[str] = (),
    **kwargs: Any,
) -> Callable[[Any], Any]:
    """`triton.autotune`, except that no call waits for a benchmark: the daemon does the tuning.

    `buckets` names whole-number arguments, such as a token count, that are keyed by their next
    power of two. They join the key if they are not in it.
    """
    given = inspect.signature(autotuner.autotune).bind(configs, key, *args, **kwargs)
    given.apply_defaults()
    names = [buckets] if isinstance(buckets, str) else list(buckets)

    def decorate(function: Any) -> Autotuner:
        if not hasattr(function, "arg_names"):
            raise BadInput("@tuner.autotune goes above @triton.jit")
        if unknown := [name for name in names if name not in function.arg_names]:
            raise BadInput(f"buckets names {quoted(unknown[0])}, which the kernel does not take")
        made = Autotuner(function, function.arg_names, **given.arguments)
        made.buckets = names
        return made

    return decorate
