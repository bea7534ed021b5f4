"""Between torch's tensors and tuner's descriptions of them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from tuner.core.errors import BadInput, quoted
from tuner.core.space import Config
from tuner.kernels.runtime.plan import Operand

TORCH_DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp8": torch.float8_e4m3fn,
    "fp8_fnuz": torch.float8_e4m3fnuz,
    "i32": torch.int32,
    "i64": torch.int64,
}
_SCRATCH_DTYPES = {**TORCH_DTYPES, "byte": torch.uint8}
_quick_empty: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return _NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def operand_of(tensor: torch.Tensor) -> Operand:
    dtype = dtype_name(tensor.dtype)
    return Operand(dtype, tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % 16 == 0)


def allocator(operand: Operand, device: torch.device) -> Callable[[], torch.Tensor]:
    """Makes uninitialized tensors; where it can, by Inductor's shortcut past the dispatcher."""
    shape, strides, dtype = operand.shape, operand.strides, _SCRATCH_DTYPES[operand.dtype]
    plain = partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type != "cuda" or _quick_empty is None:
        return plain
    index, current = device.index, torch._C._cuda_getDevice
    is_watched = torch._C._is_torch_function_mode_enabled

    def allocate() -> torch.Tensor:
        if current() != index or is_watched():
            return plain()
        return _quick_empty(shape, strides, dtype)  # type: ignore[no-any-return]

    return allocate


def random_tensor(dtype: str, *shape: int, device: str, scale: float = 1.0) -> torch.Tensor:
    return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device=device).normal_(std=scale)


def as_config(config: Any) -> Config:
    """A caller's `config=`."""
    if isinstance(config, Config):
        return config
    scalars = isinstance(config, Mapping) and all(
        isinstance(name, str) and isinstance(value, int | float | str | None)
        for name, value in config.items()
    )
    if not scalars:
        raise BadInput(f"config must map names to numbers or words, not {quoted(config)}")
    return Config(config)


def config_to_text(config: Mapping[str, Any] | None) -> str:
    """Custom operators take no mappings. This is written so that torch.compile can trace it."""
    if config is None:
        return ""
    if not hasattr(config, "items"):
        raise BadInput(f"config must map names to numbers or words, not {quoted(config)}")
    return "{" + ",".join([f"{name!r}:{value!r}" for name, value in config.items()]) + "}"


def config_from_text(text: str) -> Config | None:
    import ast

    return as_config(ast.literal_eval(text)) if text else None
