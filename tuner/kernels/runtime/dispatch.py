"""The path that every kernel call takes: one dict hit, one clock reading, then the launch."""

from collections.abc import Mapping
from typing import Any

import torch

from tuner.core.errors import BadInput
from tuner.kernels.runtime.binding import Backend, Binding, Tensors
from tuner.kernels.runtime.planned import PlannedTunable
from tuner.kernels.runtime.tensors import as_config

_MOST_LAYOUTS = 8192


class Dispatcher:
    """`backends` has one entry for each of the Tunable's other backends, and "reference".

    That one serves CPU tensors unless TRITON_INTERPRET=1.
    """

    def __init__(self, tunable: PlannedTunable, backends: Mapping[str, Backend]) -> None:
        self._tunable, self._backends = tunable, backends
        self._bindings: dict[tuple[Any, ...], Binding] = {}

    def __call__(self, tensors: Tensors, options: tuple[Any, ...], config: Any) -> Any:
        """The output, or a tuple if there are several. Outputs passed as None are allocated."""
        return self.binding(tensors, options, config)(tensors, options)

    def binding(self, tensors: Tensors, options: tuple[Any, ...], config: Any) -> Binding:
        if config is not None:
            config = as_config(config)
        layout: list[Any] = [options, config]
        try:
            for t in tensors:
                if t is None:
                    layout.append(None)
                else:
                    layout += t.shape, t.stride(), t.dtype, t.get_device(), t.data_ptr() & 15
        except AttributeError:
            raise self._not_a_tensor(tensors) from None
        key = tuple(layout)
        binding = self._bindings.get(key)
        if binding is None:
            binding = Binding(self._tunable, self._backends, tensors, options, config)
            if len(self._bindings) >= _MOST_LAYOUTS:
                self._bindings.clear()
            self._bindings[key] = binding
        return binding

    def _not_a_tensor(self, tensors: Tensors) -> BadInput:
        given = zip(self._tunable.tensors, tensors, strict=True)
        name, value = next((n, v) for n, v in given if not isinstance(v, torch.Tensor | None))
        return BadInput(f"{name} must be a tensor, not {type(value).__name__}")


def needs_operator(*differentiable: Any) -> bool:
    """Whether torch must see the call as a custom operator: to trace it, or for autograd."""
    if torch.compiler.is_compiling():
        return True
    if torch.is_grad_enabled():
        for tensor in differentiable:
            if getattr(tensor, "requires_grad", False):
                return True
    return False
