"""What takes the place of `Autotuner.run`. A warm call does less than Triton's own does."""

from collections.abc import Callable
from time import monotonic
from typing import Any

import torch

from tuner import client
from tuner.core.errors import summary
from tuner.integrations.autotune.binding import Binding
from tuner.integrations.autotune.describe import is_interpreted
from tuner.integrations.autotune.kernel import Kernel

_MOST_BINDINGS = 8192
_STATE = "_tuner_state"


class _State:
    """What is kept on an Autotuner. Without a `kernel`, it is left to Triton."""

    __slots__ = ("configs", "count", "device", "kernel")

    def __init__(self, autotuner: Any) -> None:
        self.configs, self.count = autotuner.configs, len(autotuner.configs)
        self.kernel: Kernel | None = None
        self.device: Callable[[], int] = int
        try:
            kernel = Kernel(autotuner) if self.count > 1 else None
        except Exception as error:
            client.warn_once(f"{autotuner.fn} is left to Triton's autotuner: {summary(error)}")
            return
        if kernel is None or _is_left_to_triton(autotuner, kernel):
            return
        self.kernel = kernel
        if not is_interpreted(kernel.jit):
            torch.cuda.init()
            self.device = torch._C._cuda_getDevice


def run(autotuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any], stock: Any) -> Any:
    """`stock` is Triton's method. It is called only where it has nothing to benchmark."""
    state, configs = autotuner.__dict__.get(_STATE), autotuner.configs
    if state is None or state.configs is not configs or state.count != len(configs):
        state = autotuner.__dict__[_STATE] = _State(autotuner)
    if (kernel := state.kernel) is None:
        return stock(autotuner, *args, **kwargs)
    named = dict(zip(autotuner.arg_names, args))  # noqa: B905
    named.update(kwargs)
    # A subclass may fill Triton's table itself, and Triton may have before tuner came.
    if autotuner.cache and _key_of_triton(autotuner, named) in autotuner.cache:
        return stock(autotuner, *args, **kwargs)
    key = (
        state.device(),
        *map(named.get, kernel.keys),
        *[getattr(value, "dtype", None) for value in named.values()],
    )
    if (binding := kernel.bindings.get(key)) is None:
        if len(kernel.bindings) >= _MOST_BINDINGS:
            kernel.bindings.clear()
            kernel.recorded.clear()
        binding = kernel.bindings[key] = Binding(kernel, autotuner, args, kwargs)
    if monotonic() > binding.expires:
        binding.review(named)
    binding.uses += 1
    while True:
        _, original, keywords = option = binding.option
        autotuner.best_config = original
        try:
            if original.pre_hook is not None:
                original.pre_hook({**named, **keywords})
            binary = autotuner.fn.run(*args, **kwargs, **keywords)
        except Exception as error:
            if binding.give_up(option, error):
                continue
            raise
        if binary is not binding.binary:
            binding.note(binary, named)
        return binary


def _is_left_to_triton(autotuner: Any, kernel: Kernel) -> bool:
    """On hardware that tuner does not know, and with tuner off unless the kernel asked for it."""
    if is_interpreted(kernel.jit):
        can_benchmark = autotuner._do_bench is not None  # Triton's own needs a GPU
    elif not torch.cuda.is_available():
        return True
    else:
        can_benchmark = True
    return can_benchmark and client.current().mode == "off" and not hasattr(autotuner, "buckets")


def _key_of_triton(autotuner: Any, named: dict[str, Any]) -> tuple[Any, ...]:
    given = {name: value for name, value in named.items() if name in autotuner.arg_names}
    dtypes = (str(value.dtype) for value in given.values() if hasattr(value, "dtype"))
    return (*(given[name] for name in autotuner.keys if name in given), *dtypes)
