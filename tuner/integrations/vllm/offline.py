"""Compiles what one of vLLM's launchers would launch, in a process that has no GPU.

The launcher itself runs, on tensors without memory, so each argument is what it will really be.
"""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from triton import JITFunction

from tuner.compat.torch import TorchDispatchMode
from tuner.compat.triton import build_launcher, compile_for, compile_kernel
from tuner.core.fields import Shape
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.core.tunable import Binary
from tuner.kernels.runtime import offline
from tuner.kernels.runtime.plan import Operand
from tuner.kernels.runtime.tensors import torch_dtype

_VLLMS_OPERATORS = ("_C", "_moe_C")


def import_quietly(name: str) -> Any:
    """A module of vLLM, which sends no usage statistics from here."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")
    return import_module(name)


def placeholder(operand: Operand) -> torch.Tensor:
    dtype = torch_dtype(operand.dtype)
    return torch.empty_strided(operand.shape, operand.strides, dtype=dtype, device="meta")


class _WithoutCustomOperators(TorchDispatchMode):
    """vLLM's C++ operators only fill tensors that they are given."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if func.namespace in _VLLMS_OPERATORS else func(*args, **(kwargs or {}))


def compile_launches(
    load: Callable[[], Any], shape: Shape, config: Config, target: Target
) -> list[Binary]:
    """Nothing, if the launcher will not run here: the timing worker then compiles for itself."""
    launches: list[tuple[Any, Any, Any]] = []

    def note(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        launches.append((kernel, args, kwargs))

    try:
        module = load()
        with patch.object(JITFunction, "run", note), _WithoutCustomOperators():
            module.run(module.placeholders(shape, target), config)
    except Exception:
        return []
    compile_for(target)
    binaries = []
    for kernel, args, kwargs in launches:
        if any(kernel is own for own in module.KERNELS):
            compiled = compile_kernel(kernel, args, kwargs)
            build_launcher(compiled, target)
            binaries.append(offline.binary_of(compiled))
    return binaries
