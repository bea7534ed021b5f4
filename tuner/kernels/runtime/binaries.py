"""From a planned launch to a compiled kernel, with stand-ins in place of tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from tuner.core.key import digest, triton_build
from tuner.core.target import Target
from tuner.kernels.runtime.plan import ITEM_BYTES, Descriptor, Launch, Operand, Pointer

_DTYPES = {
    "bf16": tl.bfloat16,
    "fp16": tl.float16,
    "fp32": tl.float32,
    "fp8": tl.float8e4nv,
    "fp8_fnuz": tl.float8e4b8,
    "i32": tl.int32,
    "i64": tl.int64,
}
_INT32_END = 2**31
_pinned: set[int] = set()


@dataclass(frozen=True)
class StandIn:
    """All that Triton specializes on in a tensor."""

    dtype: Any
    aligned: bool
    huge: bool  # AMD addresses up to 2 GB with cheaper instructions

    @classmethod
    def of(cls, pointer: Pointer, buffers: Mapping[str, Operand], target: Target) -> "StandIn":
        operand = buffers[pointer.name]
        size = ITEM_BYTES[operand.dtype]
        aligned = operand.aligned and pointer.offset * size % 16 == 0
        huge = target.vendor == "amd" and operand.span * size >= _INT32_END
        return cls(_DTYPES[operand.dtype], aligned, huge)

    def data_ptr(self) -> int:
        return 0 if self.aligned else 1

    def ptr_range(self) -> int:
        return _INT32_END if self.huge else 0


def stand_ins(launch: Launch, buffers: Mapping[str, Operand], target: Target) -> list[Any]:
    """The launch's arguments, in the kernel's order."""
    arguments = []
    for name in launch.kernel.arg_names:
        value = launch.arguments[name]
        if isinstance(value, Pointer):
            value = StandIn.of(value, buffers, target)
        elif isinstance(value, Descriptor):
            value = describe(value, StandIn.of(value.base, buffers, target))
        arguments.append(value)
    return arguments


def describe(descriptor: Descriptor, base: Any) -> Any:
    _, shape, strides, block, layout = descriptor
    if layout is not None:
        return GluonDescriptor(base, list(shape), list(strides), list(block), layout)
    return TensorDescriptor(base, list(shape), list(strides), list(block))


def signature(launch: Launch, arguments: list[Any], target: Target) -> str:
    """Launches with equal signatures share a binary."""
    key = _pinned_key(launch.kernel)
    traits: list[Any] = []
    for (constant, specialized), value in zip(_kinds(launch.kernel), arguments, strict=True):
        if constant:
            traits.append(value)
        elif type(value) is int:
            wide = abs(value) >= _INT32_END
            traits.append(wide + 2 * (value == 1) + 4 * (value % 16 == 0) if specialized else wide)
        elif type(value) is StandIn:
            traits.append((value.dtype.name, value.aligned, value.huge))
        elif isinstance(value, TensorDescriptor | GluonDescriptor):
            traits.append((value.base.dtype.name, value.block_shape, getattr(value, "layout", 0)))
        else:
            traits.append(type(value).__name__)
    options = sorted(launch.options.items())
    return digest(key, traits, options, target.arch, triton_build())


@cache
def _kinds(kernel: Any) -> list[tuple[bool, bool]]:
    """For each parameter: whether it is a constant, and whether Triton specializes on it."""
    return [(each.is_constexpr, not each.do_not_specialize) for each in kernel.params]


def _pinned_key(kernel: Any) -> str:
    """Give the kernel a key in Triton's cache that is the same in every process.

    Triton's own depends on which of the functions that it calls have been hashed before. So a
    process that ran other kernels first would miss the compile workers' binaries.
    """
    if id(kernel) not in _pinned:
        kernel.cache_key  # noqa: B018 - this also notes the globals that it reads
        kernel.hash = digest(kernel.module, kernel.src, _code_digest())
        _pinned.add(id(kernel))
    return str(kernel.hash)


@cache
def _code_digest() -> str:
    """Of all kernels' files, since device code takes constants from the others."""
    return digest(*(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))


def build(launch: Launch, arguments: list[Any]) -> Any:
    """Compile the launch for the active driver, or fetch it from Triton's cache."""
    _pinned_key(launch.kernel)
    return launch.kernel.warmup(*arguments, grid=(1,), **launch.options)


def cache_folder() -> str:
    folder: str = triton.knobs.cache.dir
    return folder if folder.startswith("/") else str(Path(folder).absolute())


def ready_marker(signature: str) -> Path:
    """A compile worker leaves this file once the binary is in Triton's cache."""
    return Path(cache_folder(), "tuner-ready", signature)
