"""The call that stands for a shape in tuning, remade after a call that a server really makes.

Sizes stay the example's. Strides, index types, further operands and options become the server's,
so that candidates are checked and timed as the binaries that it will launch.
"""

import math
from contextlib import suppress

from tuner.core.dtypes import FP8
from tuner.core.errors import BadInput
from tuner.core.fields import Shape
from tuner.core.target import Target
from tuner.kernels.runtime.plan import Call, Operand
from tuner.kernels.runtime.planned import PlannedTunable

# Strides may leave gaps, as between the pages of one layer in a cache that holds all layers.
_MAX_GROWTH, _SMALL_BYTES = 4, 2**25


def example_like(tunable: PlannedTunable, served: Call, shape: Shape, target: Target) -> Call:
    """The plain example, if the two cannot be reconciled at this shape."""
    example = tunable.example(shape, target)
    usual = tunable.example(tunable.shape_of(served), target)
    operands, options = dict(example.operands), dict(example.options)
    packed = [name for name in operands if options.get(f"{name}_packing")]  # the shape's variant
    kept = {*tunable.output_names, *tunable.scaling_options, *packed}
    kept |= {f"{name}_packing" for name in packed} | ({*tunable.length_operands} - {*operands})
    for name, real in served.operands.items():
        if name not in kept:
            operands[name] = _laid_out(operands[name], real) if name in operands else real
    for name, value in served.options.items():
        value = tuple(value) if isinstance(value, list) else value
        if value != usual.options[name] and name not in kept:
            options[name] = value
    with suppress(BadInput):
        if tunable.shape_of(call := Call(operands, options)) == tunable.shape_of(example):
            return call
    return example


def _laid_out(own: Operand, real: Operand) -> Operand:
    if own.may_overlap or (own.dtype != real.dtype and {own.dtype, real.dtype} & set(FP8)):
        return own
    if len(own.shape) == len(real.shape):
        real = real._replace(shape=own.shape)
    fits = real.nbytes <= max(_MAX_GROWTH * own.nbytes, _SMALL_BYTES) and not real.may_overlap
    return real if fits and math.prod(real.shape) == math.prod(own.shape) else own
