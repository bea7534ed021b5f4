"""`linear` in plain torch, and inputs to tune it on."""

import torch
from torch import Tensor

from tuner.core.fields import Shape
from tuner.kernels.fp8.reference import dequantize, quant_of, random_weights, round_trip
from tuner.kernels.runtime.tensors import random_tensor


def reference(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
) -> Tensor:
    if w_scale is not None:
        if x_scale is not None and x.dtype == w.dtype:
            x = dequantize(torch.atleast_2d(x).flatten(0, -2), x_scale, 1).view(x.shape)
        else:
            x = round_trip(x, quant_of(w, w_scale), w.dtype, x_scale)
        w = dequantize(w, w_scale)
    product = x.float() @ w.float().T
    return product if bias is None else product + bias.float()


def inputs(shape: Shape, device: str) -> dict[str, Tensor]:
    m, n, k, dtype = shape["m"], shape["n"], shape["k"], shape["dtype"]
    x = random_tensor(dtype, m, k, device=device)
    if shape["quant"] == "none":
        return {"x": x, "w": random_tensor(dtype, n, k, device=device, scale=max(k, 1) ** -0.5)}
    w, w_scale = random_weights(shape["quant"], n, k, device=device)
    return {"x": x, "w": w, "w_scale": w_scale}
