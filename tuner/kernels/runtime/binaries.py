"""From a planned launch to a compiled kernel, with placeholders in place of tensors."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import triton.language as tl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from tuner.compat import triton as compat
from tuner.core.build import triton_build
from tuner.core.dtypes import DTYPES, nbytes
from tuner.core.key import digest
from tuner.core.source import code_digest, import_closure
from tuner.core.target import Target
from tuner.kernels.runtime.plan import Call, Descriptor, Launch, Operand, Plan, Pointer

_INT32_END = 2**31
_pinned: dict[Any, str] = {}  # by Python function: a kernel's own hash is its cache key
_folder: str | None = None


@dataclass(frozen=True)
class Placeholder:
    """All that Triton specializes on in a tensor."""

    dtype: Any
    aligned: bool
    huge: bool  # AMD addresses up to 2 GB with cheaper instructions

    @classmethod
    def of(cls, pointer: Pointer, buffers: Mapping[str, Operand], target: Target) -> "Placeholder":
        operand = buffers[pointer.name]
        aligned = operand.aligned and nbytes(operand.dtype, pointer.offset) % 16 == 0
        huge = target.vendor == "amd" and (pointer.unbounded or operand.nbytes >= _INT32_END)
        return _placeholder("u8" if pointer.as_bytes else operand.dtype, aligned, huge)

    def data_ptr(self) -> int:
        return 0 if self.aligned else 1

    def ptr_range(self) -> int:
        return _INT32_END if self.huge else 0


@cache
def _placeholder(dtype: str, aligned: bool, huge: bool) -> Placeholder:
    return Placeholder(getattr(tl, DTYPES[dtype].triton), aligned, huge)


class Specialization:
    """A launch as the compiler sees it. Those with equal `signature` share a binary."""

    def __init__(self, launch: Launch, buffers: Mapping[str, Operand], target: Target) -> None:
        self.launch = launch
        self.arguments: list[Any] = []
        for name in launch.kernel.arg_names:
            value = launch.arguments[name]
            if isinstance(value, Pointer):
                value = Placeholder.of(value, buffers, target)
            elif isinstance(value, Descriptor):
                value = tensor_descriptor(value, Placeholder.of(value.base, buffers, target))
            self.arguments.append(value)
        self._options = {**launch.options, **compat.target_options(target)}
        key, options = _cache_key(launch.kernel), sorted(self._options.items())
        traits = list(map(_trait, self.arguments, compat.parameter_kinds(launch.kernel)))
        self.signature = digest(key, traits, options, target.arch, triton_build())

    def compile(self) -> Any:
        arguments = list(map(with_constexpr_fields, self.arguments))
        return compat.compile_kernel(self.launch.kernel, arguments, self._options)


def specializations(plan: Plan, call: Call, target: Target) -> list[Specialization]:
    buffers = plan.buffers(call)
    return [Specialization(launch, buffers, target) for launch in plan.needed]


def tensor_descriptor(descriptor: Descriptor, base: Any) -> Any:
    _, shape, strides, block, layout = descriptor
    if layout is not None:
        return GluonDescriptor(base, list(shape), list(strides), list(block), layout)
    return TensorDescriptor(base, list(shape), list(strides), list(block))


def with_constexpr_fields(value: Any) -> Any:
    """Triton marks a named tuple of constants as constant, but not what is in it."""
    return value._make(map(tl.constexpr, value)) if hasattr(value, "_make") else value


def keep_in(folder: str) -> None:
    """Use this Triton cache for good, wherever Inductor or an engine points Triton's later."""
    global _folder
    with suppress(OSError):
        Path(folder).mkdir(parents=True, exist_ok=True)
    _folder = folder if os.access(folder, os.W_OK) else None


def binary_folder() -> str:
    return _folder or compat.cache_folder()


def ready_marker(signature: str) -> Path:
    """This file exists once the binary is in Triton's cache, and has passed its checks."""
    return Path(binary_folder(), "tuner-ready", signature)


def mark_ready(signature: str) -> None:
    marker = ready_marker(signature)
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()


def _trait(value: Any, kind: tuple[bool, bool]) -> Any:
    is_constant, is_specialized = kind
    if is_constant:
        return value
    if type(value) is int:
        wide = abs(value) >= _INT32_END
        return wide + 2 * (value == 1) + 4 * (value % 16 == 0) if is_specialized else wide
    if type(value) is Placeholder:
        return value.dtype.name, value.aligned, value.huge
    if isinstance(value, TensorDescriptor | GluonDescriptor):
        return value.base.dtype.name, value.block_shape, getattr(value, "layout", 0)
    return type(value).__name__


def _cache_key(kernel: Any) -> str:
    """Pins a key that is the same in every process, from the digest that winners are keyed by."""
    if kernel.fn not in _pinned:
        module = kernel.fn.__module__
        files = import_closure(module, Path(str(sys.modules[module].__file__)))
        key = digest(module, kernel.fn.__qualname__, code_digest(files))
        compat.pin_cache_key(kernel, key)
        _pinned[kernel.fn] = key
    return _pinned[kernel.fn]
