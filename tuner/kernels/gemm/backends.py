"""`linear` on the vendor's BLAS, through torch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner.compat.torch import is_autocasting, no_autocast


def blas(tensors: Any, options: tuple[Any, ...]) -> Tensor:
    if is_autocasting():  # the result's dtype must not depend on which backend has won
        with no_autocast():
            return blas(tensors, options)
    x, w, bias, out, _, _ = tensors
    if out is None:
        return functional.linear(x, w, bias)
    if bias is None and x.ndim == 2:
        return torch.mm(x, w.T, out=out)
    filled: Tensor = out.copy_(functional.linear(x, w, bias))
    return filled


BACKENDS = {"blas": blas}
