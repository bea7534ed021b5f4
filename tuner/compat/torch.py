"""torch's private shortcuts, each with the public call that stands in for it.

The shortcuts skip a Python frame or the dispatcher, which matters beside a decode kernel.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

IS_KNOWN = (2, 6) <= tuple(map(int, torch.__version__.split(".")[:2])) <= (2, 14)

_AUTOCAST_DEVICES = ("cpu", "cuda")


def _private(name: str, public: Any) -> Any:
    """A build without a GPU lacks some of them."""
    try:
        return attrgetter(name)(torch._C) if IS_KNOWN else public
    except AttributeError:
        return public


def _disable_autocast() -> AbstractContextManager[Any]:
    stack = ExitStack()
    for device in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack


current_device: Callable[[], int] = _private("_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _private(
    "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
is_capturing: Callable[[], bool] = _private(
    "_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing
)
is_autocasting: Callable[[], bool] = _private(
    "_is_any_autocast_enabled", lambda: any(map(torch.is_autocast_enabled, _AUTOCAST_DEVICES))
)
no_autocast: Callable[[], AbstractContextManager[Any]] = _private(
    "_DisableAutocast", _disable_autocast
)
increment_versions: Callable[[list[torch.Tensor]], None] = _private(
    "_increment_version", torch.autograd.graph.increment_version
)
_empty_cuda = _private("_dynamo.guards._empty_strided_cuda", None)
_has_function_mode = _private("_is_torch_function_mode_enabled", lambda: True)


def version_of(tensor: torch.Tensor) -> object:
    """Changes with every in-place write. Without the counter, no two answers are equal."""
    return getattr(tensor, "_version", object())


def may_have_tangents() -> bool:
    """Whether forward-mode differentiation may be under way."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    """Makes dense, uninitialized tensors; where it can, past the dispatcher, as Inductor does."""
    plain = partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type != "cuda" or _empty_cuda is None:
        return plain
    index = device.index

    def allocate() -> torch.Tensor:
        if current_device() != index or _has_function_mode():
            return plain()
        return _empty_cuda(shape, strides, dtype)  # type: ignore[no-any-return]

    return allocate
