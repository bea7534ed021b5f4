"""A kernel as a torch custom operator: for torch.compile, autograd and tensor subclasses.

The operator is functional. It returns new tensors, which are then copied into those passed as
outputs, so torch sees every write.
"""

import ast
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tuner.core.errors import BadInput, quoted
from tuner.core.space import Config
from tuner.kernels.runtime.binding import common_device
from tuner.kernels.runtime.plan import Call, Operand
from tuner.kernels.runtime.planned import PlannedTunable
from tuner.kernels.runtime.tensors import Tensors, dtype_name, torch_dtype

Backward = Callable[..., Mapping[str, Tensor]]
"""(saved tensors by name, the names that need a gradient, *the outputs' gradients) -> gradients."""

_SCALAR_TYPES: dict[Any, str] = {int: "SymInt", float: "float", bool: "bool", str: "str"}
_SCHEMA_TYPES = {
    **_SCALAR_TYPES,
    **{kind | None: f"{name}?" for kind, name in _SCALAR_TYPES.items()},
    tuple[int, int]: "SymInt[]",
}


class CustomOp:
    def __init__(
        self, tunable: PlannedTunable, run: Callable[..., Any], backward: Backward | None
    ) -> None:
        self._tunable, self._run, self._backward = tunable, run, backward
        self._names: tuple[str, ...] = tunable.Tensors._fields
        self._output_slots = [self._names.index(name) for name in tunable.output_names]
        parameters = [f"Tensor? {name}" for name in self._names]
        parameters += (
            f"{_SCHEMA_TYPES[t]} {n}" for n, t in tunable.Options.__annotations__.items()
        )
        self._op = torch.library.custom_op(
            "tuner::" + re.sub(r"\W", "_", tunable.name),
            self._forward,
            mutates_args=(),
            schema=f"({', '.join(parameters)}, str config) -> Tensor[]",
        )
        self._op.register_fake(self._allocate)
        self._op.register_autograd(self._differentiate, setup_context=self._save)

    def __call__(self, tensors: Any, options: tuple[Any, ...], config: Any) -> Any:
        for name, tensor in zip(self._names, tensors):  # noqa: B905 - older dynamo lacks strict
            if tensor is not None and not isinstance(tensor, Tensor):
                raise BadInput(f"{name} must be a tensor, not {type(tensor).__name__}")
        if not torch.compiler.is_compiling():
            self._check(tensors, options)
        results = self._op(*tensors, *options, _config_text(config))
        returned = [
            made if tensors[slot] is None else tensors[slot].copy_(made)
            for slot, made in zip(self._output_slots, results)  # noqa: B905
        ]
        return tuple(returned) if len(returned) > 1 else returned[0]

    def _check(self, tensors: Tensors, options: tuple[Any, ...]) -> None:
        """Refuse what a plain call would, before torch does in its own words."""
        given = {n: t for n, t in zip(self._names, tensors, strict=True) if t is not None}
        for name, tensor in given.items():
            if tensor.layout != torch.strided or tensor.is_nested:
                raise BadInput(f"{name} must be a dense tensor, not a sparse or nested one")
            if not _is_subclass(tensor) and _address(tensor) is None:
                raise BadInput(f"{name} has no memory of its own, as under torch.func's transforms")
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise BadInput(f"{name} has a tangent: forward-mode gradients are not supported")
        common_device(given)
        call = self._describe((*tensors, *options))
        if not any(map(_is_subclass, given.values())):  # whose sizes may be symbols
            self._tunable.shape_of(call)
            self._tunable.with_outputs(call)

    def _describe(self, arguments: tuple[Any, ...]) -> Call:
        operands = {
            name: Operand(dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride())
            for name, tensor in zip(self._names, arguments, strict=False)
            if tensor is not None
        }
        options = zip(self._tunable.Options._fields, arguments[len(self._names) :], strict=False)
        return Call(operands, dict(options))

    def _forward(self, *arguments: Any) -> list[Tensor]:
        tensors, (*options, text) = (
            list(arguments[: len(self._names)]),
            arguments[len(self._names) :],
        )
        for slot in self._output_slots:
            if tensors[slot] is not None:
                fresh = torch.empty_like if self._tunable.fills_outputs else torch.clone
                tensors[slot] = fresh(tensors[slot], memory_format=torch.contiguous_format)
        hashable = tuple(tuple(each) if type(each) is list else each for each in options)
        result = self._run(tensors, hashable, ast.literal_eval(text) if text else None)
        return [each.contiguous() for each in (result if type(result) is tuple else [result])]

    def _allocate(self, *arguments: Any) -> list[Tensor]:
        like = next(each for each in arguments if isinstance(each, Tensor))
        outputs = self._tunable.outputs(self._describe(arguments)).values()
        return [like.new_empty(shape, dtype=torch_dtype(dtype)) for dtype, shape in outputs]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        given = dict(zip(self._names, inputs, strict=False))
        ctx.save_for_backward(*map(given.get, self._tunable.saved_for_backward))
        ctx.layouts = {n: (t.shape, t.dtype) for n, t in given.items() if t is not None}

    def _differentiate(self, ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
        tunable = self._tunable
        overwritten = tunable.output_names if tunable.fills_outputs else ()
        wanted = zip(self._names, ctx.needs_input_grad, strict=False)
        needed = [name for name, is_wanted in wanted if is_wanted and name not in overwritten]
        saved = dict(zip(tunable.saved_for_backward, ctx.saved_tensors, strict=True))
        found = dict(self._backward(saved, needed, *gradients) if self._backward else {})
        for name in set(needed) - found.keys():
            message = f"{tunable.name} has no gradient for {name} in this call"
            found[name] = _missing_gradient(gradients[0], *ctx.layouts[name], message)
        return (*map(found.get, self._names), *[None] * (len(tunable.Options._fields) + 1))


@torch.library.custom_op("tuner::missing_gradient", mutates_args=())
def _missing_gradient(after: Tensor, shape: list[int], dtype: torch.dtype, message: str) -> Tensor:
    """Raises when it runs. torch.compile traces a backward pass that may never be run."""
    raise BadInput(message)


_missing_gradient.register_fake(lambda after, shape, dtype, _: after.new_empty(shape, dtype=dtype))


def is_plain(tensor: Any) -> bool:
    """Whether its values lie in memory as its address and strides say."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    if _is_subclass(tensor) or tensor.is_meta or tensor.is_neg():
        return False
    address = _address(tensor)
    return address is not None and (address != 0 or not tensor.numel())


def as_config(config: Any) -> Config:
    """A caller's `config=`."""
    if isinstance(config, Config):
        return config
    is_flat = isinstance(config, Mapping) and all(
        isinstance(name, str) and isinstance(value, int | float | str | None)
        for name, value in config.items()
    )
    if not is_flat:
        raise BadInput(f"config must map names to numbers or words, not {quoted(config)}")
    return Config(config)


def _config_text(config: Any) -> str:
    """Custom operators take no mappings. This is written so that torch.compile can trace it."""
    if config is None:
        return ""
    if not (torch.compiler.is_compiling() and hasattr(config, "items")):
        config = as_config(config)
    return "{" + ",".join([f"{name!r}:{value!r}" for name, value in config.items()]) + "}"


def _is_subclass(tensor: Tensor) -> bool:
    """One that decides for itself what an operator does, unlike a Parameter."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _address(tensor: Tensor) -> int | None:
    try:
        return tensor.data_ptr()
    except RuntimeError:
        return None
