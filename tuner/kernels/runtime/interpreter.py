"""Runs a plan on Triton's interpreter, with the same interface as the GPU's Launcher."""

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import torch
import triton.runtime.interpreter

from tuner.kernels.runtime.binaries import describe
from tuner.kernels.runtime.plan import COUNTERS, Call, Descriptor, Plan, Pointer
from tuner.kernels.runtime.tensors import TORCH_DTYPES

_one_at_a_time = threading.Lock()  # the interpreter patches triton.language while it runs


class Interpreter:
    signatures: tuple[str, ...] = ()

    def __init__(self, plan: Plan, call: Call, names: Sequence[str], device: torch.device) -> None:
        self._plan, self._names, self._device = plan, names, device

    def is_ready(self) -> bool:
        return True

    def load(self) -> None:
        return

    def __call__(self, tensors: Sequence[torch.Tensor | None]) -> None:
        given = zip(self._names, tensors, strict=True)
        buffers = {name: tensor.detach() for name, tensor in given if tensor is not None}
        for name, scratch in self._plan.scratch.items():
            dtype = TORCH_DTYPES[scratch.dtype]
            buffers[name] = torch.empty(scratch.span, dtype=dtype, device=self._device)
        buffers[COUNTERS] = torch.zeros(self._plan.counters, dtype=torch.int32, device=self._device)
        with _one_at_a_time:
            for launch in self._plan.needed:
                arguments = {n: _resolve(value, buffers) for n, value in launch.arguments.items()}
                launch.kernel[launch.grid](**arguments)
        if buffers[COUNTERS].any():
            raise RuntimeError("the launches did not leave their counters at zero")


def _resolve(value: Any, buffers: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, Descriptor):
        return describe(value, _resolve(value.base, buffers))
    if isinstance(value, tuple) and isinstance(value[0], triton.language.constexpr):
        # In Triton 3.9's interpreter, constexpr * tensor gives a constexpr.
        return type(value)(*(field.value for field in value))
    if not isinstance(value, Pointer):
        return value
    tensor = buffers[value.name]
    if not value.offset:
        return tensor
    return tensor.as_strided((1,), (1,), int(tensor.storage_offset()) + value.offset)


def _allow_runtime_loop_bounds() -> None:
    """Triton 3.6 calls int() on one-element arrays, which numpy refuses from 2.4 on."""
    patch = triton.runtime.interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    triton.runtime.interpreter._patch_lang_tensor = patch_with_index


def _keep_masks_boolean() -> None:
    """A comparison of scalars spreads into integers, which Triton 3.9 refuses as a mask."""
    builder = triton.runtime.interpreter.InterpreterBuilder
    splat = builder.create_splat

    def splat_as_is(self: Any, kind: Any, scalar: Any) -> Any:
        if scalar.data.dtype == bool:
            scalar = type(scalar)(scalar.data, triton.language.int1)
        return splat(self, kind, scalar)

    builder.create_splat = splat_as_is


if triton.__version__.startswith("3.6."):
    _allow_runtime_loop_bounds()
else:
    _keep_masks_boolean()
# A third of its time would go into overflow checks whose asserts are switched off anyway.
_builder = triton.runtime.interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
