"""`linear` in plain torch, and inputs to tune it on."""

import torch

from tuner.core.fields import Shape
from tuner.kernels.runtime.tensors import random_tensor


def reference(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    product = x.float() @ w.float().T
    return product if bias is None else product + bias.float()


def inputs(shape: Shape, device: str) -> dict[str, torch.Tensor]:
    m, n, k, dtype = shape["m"], shape["n"], shape["k"], shape["dtype"]
    return {
        "x": random_tensor(dtype, m, k, device=device),
        "w": random_tensor(dtype, n, k, device=device, scale=max(k, 1) ** -0.5),
    }
