"""Moves a family's inputs into the layouts that `layouts.example_like` gives."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tuner.kernels.runtime.plan import Call, Operand
from tuner.kernels.runtime.tensors import torch_dtype

_EXTRA_VALUES = 1 / 8, 1 / 4  # which serve as biases, sinks, slopes and static fp8 scales alike


def relaid(
    input_sets: list[Mapping[str, Any]], example: Call, wanted: Call, device: str
) -> list[dict[str, Any]]:
    """What the sets share stays shared. `input_sets` is emptied, so few copies are held at once."""
    changed = {n: o for n, o in wanted.operands.items() if o != example.operands.get(n)}
    extras = {n: _extra(changed.pop(n), device) for n in changed.keys() - example.operands.keys()}
    options = {n: value for n, value in wanted.options.items() if value != example.options[n]}
    result: list[dict[str, Any]] = []
    before: Mapping[str, Any] = {}
    while input_sets:
        inputs = input_sets.pop(0)
        shared = {name: result[-1][name] for name in changed if inputs[name] is before.get(name)}
        moved = _moved(inputs, {n: o for n, o in changed.items() if n not in shared})
        result.append({**inputs, **options, **extras, **shared, **moved})
        before = inputs
    return result


def _moved(inputs: Mapping[str, Any], operands: Mapping[str, Operand]) -> dict[str, Tensor]:
    views: dict[int, Tensor] = {}  # by old address: values may be the first columns of the keys
    gaps: dict[Operand, Tensor] = {}  # or they may lie between the keys, in one cache
    moved = {}
    for name, operand in operands.items():
        old = inputs[name]
        base = views.get(old.data_ptr())
        if base is not None and base.stride() == operand.strides:
            moved[name] = base.as_strided(operand.shape, operand.strides)
            continue
        if (new := gaps.pop(operand, None)) is None:
            gap = _gap(operand)
            new = _empty(operand, old.device, gap)
            if gap:
                gaps[operand] = new.as_strided(new.shape, new.stride(), new.storage_offset() + gap)
        moved[name] = views[old.data_ptr()] = new.copy_(old.reshape(operand.shape))
    return moved


def _gap(operand: Operand) -> int:
    """The offset at which a second such tensor, aligned as well, fits between this one's parts."""
    axes, run = sorted(zip(operand.strides, operand.shape, strict=True)), 1
    while axes and axes[0][0] == run:
        run *= axes.pop(0)[1]
    return run if axes and not run % 16 and not any(step % (2 * run) for step, _ in axes) else 0


def _empty(operand: Operand, device: torch.device | str, spare: int = 0) -> Tensor:
    """Its gaps hold NaN or -1, which shows if a kernel reads them."""
    offset, dtype = int(not operand.aligned), torch_dtype(operand.dtype)
    size = (offset + operand.span + spare) * dtype.itemsize
    memory = torch.full((size,), 255, dtype=torch.uint8, device=device).view(dtype)
    return memory.as_strided(operand.shape, operand.strides, offset)


def _extra(operand: Operand, device: str) -> Tensor:
    """For an operand that the family's inputs lack. Integers are taken as a map that keeps ids."""
    tensor = _empty(operand, device)
    memory = tensor.as_strided((operand.span,), (1,))
    if tensor.is_floating_point():
        memory.copy_(torch.empty(operand.span, device=device).uniform_(*_EXTRA_VALUES))
    else:
        memory.copy_(torch.arange(operand.span, device=device))
    return tensor
