"""Holds an output against its reference."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_UNINITIALIZED = {torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty}
# One element may be this many tolerances off: the worst of millions is far above their mean.
_ELEMENT_SLACK = 4


class Poison(TorchFunctionMode):
    """Fills uninitialized tensors with NaN, so that what a kernel fails to write shows.

    The allocator would otherwise hand it the last candidate's right answer.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _UNINITIALIZED:
            # Scratch is often bytes, and all bits set are NaN in every float format.
            all_bits = 255 if result.dtype in (torch.uint8, torch.bool) else -1
            result.fill_(math.nan if result.is_floating_point() else all_bits)
        return result


class Expected:
    def __init__(self, reference: torch.Tensor) -> None:
        self._reference = torch.atleast_1d(reference).float()
        self._shape = reference.shape
        self._norm = self._reference.norm().clamp(min=1e-30)
        typical = self._norm / math.sqrt(max(reference.numel(), 1))
        row = self._reference.square().mean(-1, keepdim=True).sqrt()
        self._scale = _ELEMENT_SLACK * (self._reference.abs() + row.clamp(min=typical / 16))

    def error(self, output: torch.Tensor) -> float:
        """The larger of the whole output's relative error and its worst element's.

        A few wrong elements vanish in the norm of a large output. Each is therefore also held
        against its own size plus its row's. Infinite if anything is NaN.
        """
        if output.shape != self._shape:
            return math.inf
        if not output.numel():
            return 0.0
        difference = (output.float() - self._reference).abs_()
        overall = difference.norm() / self._norm
        error = float(torch.maximum(overall, difference.div_(self._scale).max()))
        return error if math.isfinite(error) else math.inf
