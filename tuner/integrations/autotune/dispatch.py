"""What takes the place of `Autotuner.run`. A warm call does less than Triton's own does."""

from collections.abc import Callable
from itertools import repeat
from time import monotonic
from typing import Any

import torch
import triton

from tuner import client
from tuner.client.selector import SelectorTable
from tuner.compat import autotuner as compat
from tuner.compat import torch as compat_torch
from tuner.compat import triton as compat_triton
from tuner.core.errors import summary
from tuner.integrations.autotune.binding import Binding, SharedCache
from tuner.integrations.autotune.kernel import Kernel

_STATE = "_tuner_state"
_DTYPE, _NONE = repeat("dtype"), repeat(None)  # `map` saves the frame of a comprehension


class _State:
    """What is kept on an Autotuner. Without a `kernel`, it is left to Triton."""

    __slots__ = ("bindings", "cache", "configs", "count", "device", "kernel")

    def __init__(self, autotuner: Any, previous: "_State | None") -> None:
        self.configs, self.count = autotuner.configs, len(autotuner.configs)
        self.cache: SharedCache = previous.cache if previous else SharedCache(autotuner)
        self.bindings: SelectorTable[tuple[Any, ...], Binding] = SelectorTable()
        self.kernel = _kernel_of(autotuner) if self.count > 1 else None
        self.device: Callable[[], int] = int
        if self.kernel is not None and not compat.is_interpreted(self.kernel.jit):
            torch.cuda.init()
            self.device = compat_torch.current_device


def run(autotuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any], stock: Any) -> Any:
    """`stock` is Triton's method."""
    state, configs = autotuner.__dict__.get(_STATE), autotuner.configs
    if state is None or state.configs is not configs or state.count != len(configs):
        state = autotuner.__dict__[_STATE] = _State(autotuner, state)
    if (kernel := state.kernel) is None:
        return stock(autotuner, *args, **kwargs)
    named = dict(zip(autotuner.arg_names, args))  # noqa: B905
    named.update(kwargs)
    signature = (
        state.device(),
        *map(named.get, kernel.keys),
        *map(getattr, named.values(), _DTYPE, _NONE),
    )
    binding = state.bindings.get(signature)
    if binding is None or autotuner.cache.get(binding.cache_key) is not binding.option.original:
        cache_key = compat.cache_key(autotuner, named)
        if state.cache.is_foreign(cache_key):
            return stock(autotuner, *args, **kwargs)
        if binding is None:
            configs = compat.prune(autotuner, args, kwargs)
            binding = Binding(kernel, configs, named, state.cache, cache_key)
            state.bindings[signature] = binding
        state.cache.put(binding.cache_key, binding.option.original)
    binding.uses += 1
    if monotonic() > binding.expires:
        binding.review_call(named)
    while True:
        option = binding.option
        autotuner.best_config = original = option.original
        try:
            if original.pre_hook is not None:
                original.pre_hook({**named, **option.keywords})
            binary = autotuner.fn.run(*args, **kwargs, **option.keywords)
        except Exception as error:
            if binding.replace(option, error):
                continue
            raise
        if binary is not binding.binary:
            binding.note_binary(binary, named)
        return binary


def _kernel_of(autotuner: Any) -> Kernel | None:
    """None on a Triton or a device that tuner does not know, and for injection with tuner off."""
    if not compat_triton.IS_KNOWN:
        client.warn_once(f"Triton {triton.__version__} is not known, so it tunes kernels itself")
        return None
    try:
        kernel = Kernel(autotuner)
    except Exception as error:
        client.warn_once(f"{autotuner.fn} is left to Triton's autotuner: {summary(error)}")
        return None
    if compat.is_interpreted(kernel.jit):
        if not compat.has_own_benchmark(autotuner):  # Triton's needs a GPU
            return kernel
    elif not torch.cuda.is_available():
        return None
    is_injected = not hasattr(autotuner, "buckets")
    return None if is_injected and client.current().mode == "off" else kernel
