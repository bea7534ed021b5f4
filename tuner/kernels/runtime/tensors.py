"""Between torch's tensors and tuner's descriptions of them."""

from collections.abc import Mapping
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
_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return _NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def operand_of(tensor: torch.Tensor) -> Operand:
    dtype = dtype_name(tensor.dtype)
    return Operand(dtype, tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % 16 == 0)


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
    return "{" + ",".join([f"{name!r}:{value!r}" for name, value in config.items()]) + "}"


def config_from_text(text: str) -> Config | None:
    import ast

    return as_config(ast.literal_eval(text)) if text else None
