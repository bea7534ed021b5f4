"""`kernels.linear`."""

from collections.abc import Mapping
from time import monotonic
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner.compat.torch import is_autocasting as _amp
from tuner.kernels.gemm.tunable import TUNABLE
from tuner.kernels.quant.api import PackedWeights
from tuner.kernels.runtime.tensors import dtype_name

_operator = TUNABLE.operator
_bindings = _operator.bindings
_is_compiling, _torch_linear = torch.compiler.is_compiling, functional.linear


def linear(
    x: Tensor,
    w: Tensor | PackedWeights,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    config: Mapping[str, Any] | None = None,
    w_scale: Tensor | None = None,
    x_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ w.T + bias` for x [..., k], w [n, k] and bias [n], like `F.linear`.

    The result is written to `out` if that is given. `config` is used in place of the lookup.
    An fp8 `w` needs `w_scale`. Then x is quantized on the way, unless it is fp8 already, with
    its `x_scale` and an `out_dtype` (bf16 by default). A `w` from `pack_weights` has its scales.
    """
    sizes = packing = None
    plain = out is None and config is None and w_scale is None and x_scale is None and not out_dtype
    if isinstance(w, PackedWeights):
        packing, w = w.packing, w.data
    elif plain and not _is_compiling():
        # BLAS takes any layout and torch checks the rest, so its bindings have a short alias.
        try:
            of_bias = bias is None or (bias.shape, bias.dtype)
            sizes = x.shape, w.shape, x.dtype, w.dtype, x.get_device(), of_bias
            binding = _bindings.get(sizes)
        except (AttributeError, RuntimeError, TypeError):  # the operator names the cause
            sizes = binding = None
        if binding and binding.is_library_call and monotonic() < binding.expires and not _amp():
            binding.uses += 1
            return _torch_linear(x, w, bias)
    options = (out_dtype and dtype_name(out_dtype), packing)
    result: Tensor = _operator((x, w, bias, out, x_scale, w_scale), options, config, sizes)
    return result
