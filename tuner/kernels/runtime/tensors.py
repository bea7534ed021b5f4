"""Between torch's tensors and tuner's descriptions of them."""

import os
from collections.abc import Callable, Sequence
from functools import cache

import torch

from tuner.compat import torch as compat
from tuner.core.dtypes import DTYPES
from tuner.core.target import CPU, Target
from tuner.devices import torch_probe
from tuner.kernels.runtime.plan import Operand

Tensors = Sequence[torch.Tensor | None]


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, DTYPES[name].torch if name in DTYPES else name)
    return dtype


_NAMES = {torch_dtype(name): name for name in DTYPES}


def dtype_name(dtype: torch.dtype) -> str:
    return _NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def operand_of(tensor: torch.Tensor) -> Operand:
    dtype = dtype_name(tensor.dtype)
    return Operand(dtype, tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % 16 == 0)


def addresses_of(tensors: Tensors) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def allocator(operand: Operand, device: torch.device) -> Callable[[], torch.Tensor]:
    return compat.allocator(operand.shape, operand.strides, torch_dtype(operand.dtype), device)


def random_tensor(dtype: str, *shape: int, device: str, scale: float = 1.0) -> torch.Tensor:
    return torch.empty(shape, dtype=torch_dtype(dtype), device=device).normal_(std=scale)


@cache
def target_of(device: torch.device | str) -> Target:
    device = torch.device(device)
    if device.type != "cuda" or is_interpreting():
        return CPU
    return torch_probe.target_of(device.index or 0)


@cache
def is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
