"""`kernels.linear`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner.kernels.gemm.tunable import TUNABLE
from tuner.kernels.runtime.dispatch import Dispatcher, needs_operator
from tuner.kernels.runtime.tensors import config_from_text, config_to_text


def linear(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    config: Mapping[str, Any] | None = None,
) -> Tensor:
    """`x @ w.T + bias` for x [..., k], w [n, k] and bias [n], like `F.linear`.

    The result is written to `out` if that is given. `config` is used in place of the lookup.
    """
    result: Tensor
    if needs_operator(x, w, bias):
        result = _operator(x, w, bias, config_to_text(config))
    elif out is None or _has_rows(out):
        return _dispatch((x if _has_rows(x) else x.contiguous(), w, bias, out), (), config)  # type: ignore[no-any-return]
    else:
        result = linear(x, w, bias, out=torch.empty_like(out, memory_format=_DENSE), config=config)
    return result if out is None else out.copy_(result)


def _has_rows(tensor: Any) -> bool:
    """Whether one stride leads from row to row. What is no tensor is refused further on."""
    return getattr(tensor, "ndim", 0) <= 2 or bool(tensor.is_contiguous())


def _blas(tensors: Any, _options: tuple[Any, ...]) -> Tensor:
    x, w, bias, out = tensors
    result = functional.linear(x, w, bias)
    return result if out is None else out.copy_(result)


_DENSE = torch.contiguous_format
_dispatch = Dispatcher(TUNABLE, {"blas": _blas, "reference": _blas})


@torch.library.custom_op("tuner::linear", mutates_args=())
def _operator(x: Tensor, w: Tensor, bias: Tensor | None, config: str) -> Tensor:
    with torch.no_grad():
        result: Tensor = _dispatch(
            (x if _has_rows(x) else x.contiguous(), w, bias, None), (), config_from_text(config)
        )
    return result.contiguous()


@_operator.register_fake
def _result_like(x: Tensor, w: Tensor, bias: Tensor | None, config: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], w.shape[0]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, w = ctx.saved_tensors
    of_x, of_w, of_bias = ctx.needs_input_grad[:3]
    rows = torch.atleast_2d(gradient).flatten(0, -2)
    return (
        gradient @ w if of_x else None,
        rows.T @ torch.atleast_2d(x).flatten(0, -2) if of_w else None,
        rows.sum(0) if of_bias else None,
        None,
    )


_operator.register_autograd(_backward, setup_context=_remember)
