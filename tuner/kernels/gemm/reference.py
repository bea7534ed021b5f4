"""`linear` in plain torch, its gradients, and inputs to tune it on."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tuner.core.fields import Shape
from tuner.kernels.quant.reference import dequantize, quant_of, random_inputs, round_trip, unpack
from tuner.kernels.quant.scheme import stored_scheme
from tuner.kernels.runtime.tensors import random_tensor


def reference(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    out_dtype: str | None = None,
    w_packing: str | None = None,
) -> Tensor:
    if w_packing is not None:
        w = unpack(w, w_packing)
    elif w_scale is not None:
        if x_scale is not None and x.dtype == w.dtype:
            x = dequantize(torch.atleast_2d(x).flatten(0, -2), x_scale, 1).view(x.shape)
        else:
            x = round_trip(x, quant_of(w, w_scale), w.dtype, x_scale)
        w = dequantize(w, w_scale)
    product = x.float() @ w.float().T
    return product if bias is None else product + bias.float()


def backward(saved: Mapping[str, Tensor], needed: Sequence[str], dy: Tensor) -> dict[str, Tensor]:
    """There is none through quantized weights."""
    x, w = saved["x"], saved["w"]
    if w.element_size() == 1 or not w.is_floating_point():
        return {}
    rows = torch.atleast_2d(dy).flatten(0, -2)
    gradients: dict[str, Callable[[], Tensor]] = {
        "x": lambda: dy @ w,
        "w": lambda: rows.T @ torch.atleast_2d(x).flatten(0, -2),
        "bias": lambda: rows.sum(0),
    }
    return {name: gradients[name]() for name in needed}


def inputs(shape: Shape, device: str) -> dict[str, Any]:
    m, n, k, dtype = shape["m"], shape["n"], shape["k"], shape["dtype"]
    x = random_tensor(dtype, m, k, device=device)
    return {"x": x, **random_inputs(stored_scheme(shape), "w", dtype, n, k, device=device)}
