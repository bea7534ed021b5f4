"""`linear` in plain torch, its gradients, and inputs to tune it on."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from tuner.core.fields import Shape
from tuner.kernels.quant.reference import dequantize, quant_of, random_weights, round_trip
from tuner.kernels.quant.scheme import scheme_of
from tuner.kernels.runtime.tensors import random_tensor


def reference(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    out_dtype: str | None = None,
) -> Tensor:
    if w_scale is not None:
        if x_scale is not None and x.dtype == w.dtype:
            x = dequantize(torch.atleast_2d(x).flatten(0, -2), x_scale, 1).view(x.shape)
        else:
            x = round_trip(x, quant_of(w, w_scale), w.dtype, x_scale)
        w = dequantize(w, w_scale)
    product = x.float() @ w.float().T
    return product if bias is None else product + bias.float()


def backward(saved: Mapping[str, Tensor], needed: Sequence[str], dy: Tensor) -> dict[str, Tensor]:
    """There is none through fp8 weights."""
    x, w = saved["x"], saved["w"]
    if w.element_size() == 1:
        return {}
    rows = torch.atleast_2d(dy).flatten(0, -2)
    gradients: dict[str, Callable[[], Tensor]] = {
        "x": lambda: dy @ w,
        "w": lambda: rows.T @ torch.atleast_2d(x).flatten(0, -2),
        "bias": lambda: rows.sum(0),
    }
    return {name: gradients[name]() for name in needed}


def inputs(shape: Shape, device: str) -> dict[str, Tensor]:
    m, n, k, dtype = shape["m"], shape["n"], shape["k"], shape["dtype"]
    x = random_tensor(dtype, m, k, device=device)
    if not (scheme := scheme_of(shape)).is_quantized:
        return {"x": x, "w": random_tensor(dtype, n, k, device=device, scale=max(k, 1) ** -0.5)}
    w, w_scale = random_weights(scheme, n, k, device=device)
    return {"x": x, "w": w, "w_scale": w_scale}
