"""`@tuner.autotune`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import triton

from tuner.compat import autotuner as compat
from tuner.core.errors import BadInput, quoted
from tuner.integrations.autotune import dispatch
from tuner.integrations.autotune.kernel import Reference

_STOCK_RUN = inspect.unwrap(compat.Autotuner.run)


class Autotuner(compat.Autotuner):  # type: ignore[misc]
    buckets: Sequence[str]
    tuner_reference: Reference | None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return dispatch.run(self, args, kwargs, _STOCK_RUN)


def autotune(
    configs: Sequence[Any],
    key: Sequence[str],
    *args: Any,
    buckets: Sequence[str] = (),
    reference: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> Callable[[Any], Any]:
    """`triton.autotune`, except that no call waits for a benchmark: the daemon does the tuning.

    `buckets` names whole-number arguments, such as a token count, that are keyed by their next
    power of two. They join the key if they are not in it.

    `reference` takes those of the kernel's arguments that it names, and writes or returns the
    right outputs. It runs only in the daemon's workers, and a winner must match it.
    """
    given = inspect.signature(triton.autotune).bind(configs, key, *args, **kwargs)
    given.apply_defaults()
    names = [buckets] if isinstance(buckets, str) else list(buckets)

    def decorate(function: Any) -> Autotuner:
        if not hasattr(function, "arg_names"):
            raise BadInput("@tuner.autotune goes above @triton.jit")
        if unknown := [name for name in names if name not in function.arg_names]:
            raise BadInput(f"buckets names {quoted(unknown[0])}, which the kernel does not take")
        made = Autotuner(function, function.arg_names, **given.arguments)
        made.buckets = names
        made.tuner_reference = None if reference is None else _bind(reference, function.arg_names)
        return made

    return decorate


def _bind(reference: Any, arguments: list[str]) -> Reference:
    """Its parameters are matched by name, or by position where no name says otherwise."""
    if compat.is_jit(reference) or not callable(reference):
        raise BadInput(f"reference must be a Python function, not {type(reference).__name__}")
    try:
        signature = inspect.signature(reference)
        parameters = signature.parameters.values()
        kinds = {each.kind for each in parameters}
        leading = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL and p.default is p.empty]
        pairs = zip(leading, arguments, strict=False)
        is_in_order = all(own == name or own not in arguments for own, name in pairs)
        count = len(arguments) if inspect.Parameter.VAR_POSITIONAL in kinds else len(leading)
        positional = arguments[:count] if is_in_order else []
        takes_all = inspect.Parameter.VAR_KEYWORD in kinds
        keywords = [
            n for n in arguments[len(positional) :] if takes_all or n in signature.parameters
        ]
        signature.bind(*positional, **dict.fromkeys(keywords))
    except (TypeError, ValueError) as error:
        raise BadInput(
            f"reference must take some of the kernel's arguments ({', '.join(arguments)}): {error}"
        ) from None
    return Reference(reference, positional, keywords)
