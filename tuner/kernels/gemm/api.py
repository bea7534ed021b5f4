"""`kernels.linear`."""

from collections.abc import Mapping
from time import monotonic
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner.core.errors import BadInput
from tuner.kernels.gemm.reference import reference
from tuner.kernels.gemm.tunable import TUNABLE
from tuner.kernels.runtime.binding import Binding
from tuner.kernels.runtime.dispatch import Dispatcher, needs_operator
from tuner.kernels.runtime.tensors import (
    TORCH_DTYPES,
    config_from_text,
    config_to_text,
    dtype_name,
)

_MOST_SIZES = 8192
_on_blas: dict[Any, Binding] = {}
_is_compiling, _torch_linear = torch.compiler.is_compiling, functional.linear
_autocasts = torch._C._is_any_autocast_enabled


def linear(
    x: Tensor,
    w: Tensor,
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
    its `x_scale` and an `out_dtype` (bf16 by default).
    """
    plain = out is None and config is None and w_scale is None and x_scale is None and not out_dtype
    if plain and not _is_compiling():
        # BLAS takes any layout, and torch checks the rest, so its calls need only a short key.
        try:
            of_bias = bias is None or (bias.shape, bias.dtype)
            sizes = x.shape, w.shape, x.dtype, w.dtype, x.get_device(), of_bias
        except AttributeError:  # refused by name further on
            sizes = None
        binding = _on_blas.get(sizes)
        if binding and binding.run is _blas and monotonic() < binding.expires and not _autocasts():
            binding.uses += 1
            return _torch_linear(x, w, bias)
        if not needs_operator(x, w, bias):
            return _plain(x, w, bias, sizes)
    well_formed = isinstance(x, Tensor) and isinstance(w, Tensor)  # else it is refused further on
    if well_formed and (out is None or isinstance(out, Tensor)) and needs_operator(x, w, bias):
        dtype = out_dtype or (None if out is None else out.dtype)
        return _fill(out, _operator(x, w, bias, x_scale, w_scale, dtype, config_to_text(config)))
    if out is not None and not _has_rows(out):
        dense = torch.empty_like(out, memory_format=torch.contiguous_format)
        scales = {"w_scale": w_scale, "x_scale": x_scale}
        return out.copy_(
            linear(x, w, bias, out=dense, config=config, out_dtype=out_dtype, **scales)
        )
    tensors = (x if _has_rows(x) else x.contiguous(), w, bias, out, x_scale, w_scale)
    result: Tensor = _dispatch(tensors, (out_dtype and dtype_name(out_dtype),), config)
    return result


def _plain(x: Tensor, w: Tensor, bias: Tensor | None, sizes: Any) -> Tensor:
    tensors = (x if _has_rows(x) else x.contiguous(), w, bias, None, None, None)
    binding = _dispatch.binding(tensors, (None,), None)
    result: Tensor = binding(tensors, (None,))
    if binding.run is _blas:
        if len(_on_blas) >= _MOST_SIZES:
            _on_blas.clear()
        _on_blas[sizes] = binding
    return result


def _has_rows(tensor: Any) -> bool:
    """Whether one stride leads from row to row. What is no tensor is refused further on."""
    return not isinstance(tensor, Tensor) or tensor.is_contiguous() or tensor.ndim <= 2


def _fill(out: Tensor | None, result: Tensor) -> Tensor:
    if out is not None and out.shape != result.shape:
        raise BadInput(f"out must be {list(result.shape)}, not {list(out.shape)}")
    return result if out is None else out.copy_(result)


def _result_dtype(x: Tensor, asked: torch.dtype | None) -> torch.dtype:
    return asked or (torch.bfloat16 if x.element_size() == 1 else x.dtype)


def _blas(tensors: Any, _options: tuple[Any, ...]) -> Tensor:
    x, w, bias, out, _, _ = tensors
    if _autocasts():  # the result's dtype must not depend on which backend has won
        with torch._C._DisableAutocast():
            return _blas_as_given(x, w, bias, out)
    return _blas_as_given(x, w, bias, out)


def _blas_as_given(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if out is None:
        return functional.linear(x, w, bias)
    if bias is None and x.ndim == 2:
        return torch.mm(x, w.T, out=out)
    return _fill(out, functional.linear(x, w, bias))


def _reference(tensors: Any, options: tuple[Any, ...]) -> Tensor:
    x, w, bias, out, x_scale, w_scale = tensors
    result = reference(x, w, bias, x_scale, w_scale)
    if out is None:
        return result.to(_result_dtype(x, TORCH_DTYPES.get(options[0])))
    return _fill(out, result)


_dispatch = Dispatcher(TUNABLE, {"blas": _blas, "reference": _reference})


@torch.library.custom_op("tuner::linear", mutates_args=())
def _operator(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    out_dtype: torch.dtype | None,
    config: str,
) -> Tensor:
    tensors = (x if _has_rows(x) else x.contiguous(), w, bias, None, x_scale, w_scale)
    options = (out_dtype and dtype_name(out_dtype),)
    result: Tensor = _dispatch(tensors, options, config_from_text(config))
    return result.contiguous()


@_operator.register_fake
def _result_like(x: Tensor, w: Tensor, *others: Any) -> Tensor:
    *_, out_dtype, _ = others
    return x.new_empty((*x.shape[:-1], w.shape[0]), dtype=_result_dtype(x, out_dtype))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, w = ctx.saved_tensors
    if w.element_size() == 1:
        raise BadInput("linear has no gradient through fp8 weights")
    of_x, of_w, of_bias = ctx.needs_input_grad[:3]
    rows = torch.atleast_2d(gradient).flatten(0, -2)
    return (
        gradient @ w if of_x else None,
        rows.T @ torch.atleast_2d(x).flatten(0, -2) if of_w else None,
        rows.sum(0) if of_bias else None,
        *[None] * 4,
    )


_operator.register_autograd(_backward, setup_context=_remember)
