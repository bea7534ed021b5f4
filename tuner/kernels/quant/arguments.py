"""What a call's weights and scales say about their scheme, for every family that takes them."""

from functools import lru_cache
from typing import NamedTuple

from tuner.core.dtypes import DTYPES
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import cdiv
from tuner.core.target import Target
from tuner.kernels.quant.base import QuantScheme
from tuner.kernels.quant.packing import RUNS, PackedScheme, Packing
from tuner.kernels.quant.scheme import (
    BLOCK,
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_TENSOR,
    SCHEMES,
    native_fp8,
)
from tuner.kernels.runtime.plan import Call, Operand, Unfit


@lru_cache(1024)
def parse_packing(text: str) -> Packing:
    try:
        name, rows, k, scales, *flags = text.split()
        scheme, sizes = SCHEMES[name], (int(rows), int(k))
        if isinstance(scheme, PackedScheme) and scales in DTYPES and min(sizes) >= 0:
            order = next((each for each in RUNS if each in flags), "consecutive")
            return Packing(scheme, *sizes, scales, "zeros" in flags, order)
    except (KeyError, ValueError):
        pass
    raise BadInput(f"{quoted(text)} does not describe weights from pack_weights")


def packing_of(call: Call, name: str) -> Packing | None:
    """Of the weight `name`, if it is packed."""
    if (text := call.options.get(f"{name}_packing")) is None:
        return None
    packing, data = parse_packing(text), call.operands[name]
    if data.dtype != "i32" or data.shape[-1:] != (packing.words,) or not data.is_contiguous:
        raise BadInput(f"the data of {name} is not as pack_weights made it")
    return packing


def require_hopper_operands(packing: Packing, x: Operand, target: Target) -> None:
    """What Hopper's own kernels for 4-bit weights need, and the portable one does not."""
    if packing.order != packing.scheme.order(target):
        raise Unfit("this config needs weights that were packed on this kind of chip")
    if not x.aligned or x.strides[0] % 16 or x.strides[1] != 1 or x.span >= 2**31:
        raise Unfit("this config needs dense rows of x, aligned to 16 elements and within 2**31")


def weight_shape(call: Call, name: str) -> tuple[int, ...]:
    """[..., n, k], however it is stored."""
    shape, packing = call.operands[name].shape, packing_of(call, name)
    return (*shape[:-1], packing.rows, packing.k) if packing else shape


class Scales(NamedTuple):
    """A scale tensor's scheme, and its strides. Along an axis that shares one scale that is 0."""

    scheme: QuantScheme
    leading: tuple[int, ...] = ()
    row: int = 0
    column: int = 0


def read_scales(name: str, values: Operand, scales: Operand | None, rows_per_block: int) -> Scales:
    """Tell the scheme from the shape of `scales`. Raises BadInput if it fits none.

    A block has BLOCK rows of a weight, or one row of activations.
    """
    if scales is None:
        raise BadInput(f"fp8 values need {name}")
    if scales.dtype != "fp32":
        raise BadInput(f"{name} must be fp32, not {scales.dtype}")
    *leading, rows, columns = values.shape
    rank = len(leading)
    own, steps = scales.shape[rank:], scales.strides[rank:]
    blocks = (cdiv(rows, rows_per_block), cdiv(columns, BLOCK))
    if list(scales.shape[:rank]) == leading:
        if own == blocks:
            return Scales(FP8_BLOCK, scales.strides[:rank], *steps)
        if own in ((), (1,), (1, 1)):
            return Scales(FP8_TENSOR, scales.strides[:rank])
        if own in ((rows,), (rows, 1)):
            return Scales(FP8_CHANNEL, scales.strides[:rank], steps[0])
    raise BadInput(
        f"{name} must be {leading} (per tensor), {[*leading, rows]} (per channel) or "
        f"{[*leading, *blocks]} (per block), not {list(scales.shape)}"
    )


def require_native_fp8(dtype: str, target: Target) -> None:
    if dtype != (native := native_fp8(target)):
        wanted = DTYPES[native].torch
        raise BadInput(f"{target.arch} takes {wanted} only; convert the weights and scales")
