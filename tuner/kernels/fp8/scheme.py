"""Which scales go with fp8 weights [..., n, k], and which chips multiply them.

quant        weight scales                 activation scales
fp8_tensor   [...]                         one for each row
fp8_channel  [..., n]                      one for each row
fp8_block    [..., n/128, k/128]           one for every 128 elements of a row

A scale multiplies: value = fp8 * scale. Block counts round up.
"""

from typing import Any, NamedTuple

from tuner.core.errors import BadInput
from tuner.core.fields import OneOf, cdiv
from tuner.core.target import Target
from tuner.kernels.runtime.plan import Operand

BLOCK = 128
LARGEST = {"fp8": 448.0, "fp8_fnuz": 240.0}
LEAST_PEAK = 1e-10  # keeps the scale of a row of zeros finite

QUANT = OneOf(
    "quant",
    words=("none", "fp8_tensor", "fp8_channel", "fp8_block"),
    default="none",
    aliases={
        "fp8": "fp8_tensor",
        "fp8_w8a8": "fp8_tensor",
        "tensor": "fp8_tensor",
        "channel": "fp8_channel",
        "block": "fp8_block",
        "block_fp8": "fp8_block",
    },
)


class Scales(NamedTuple):
    """A scale tensor's scheme, and its strides. Along an axis that shares one scale that is 0."""

    quant: str
    leading: tuple[int, ...]
    row: int
    column: int


def read_scales(name: str, values: Operand, scales: Operand | None, rows_per_block: int) -> Scales:
    """Tell the scheme from the shape of `scales`. Raises BadInput if it fits none.

    A block has BLOCK rows of a weight, or one row of activations.
    """
    if scales is None:
        raise BadInput(f"fp8 values need {name}")
    if scales.dtype != "fp32":
        raise BadInput(f"{name} must be fp32, not {scales.dtype}")
    *leading, rows, columns = values.shape
    depth = len(leading)
    own, steps = scales.shape[depth:], scales.strides[depth:]
    blocks = (cdiv(rows, rows_per_block), cdiv(columns, BLOCK))
    if list(scales.shape[:depth]) == leading:
        if own == blocks:
            return Scales("fp8_block", scales.strides[:depth], *steps)
        if own in ((), (1,), (1, 1)):
            return Scales("fp8_tensor", scales.strides[:depth], 0, 0)
        if own in ((rows,), (rows, 1)):
            return Scales("fp8_channel", scales.strides[:depth], steps[0], 0)
    raise BadInput(
        f"{name} must be {leading} (per tensor), {[*leading, rows]} (per channel) or "
        f"{[*leading, *blocks]} (per block), not {list(scales.shape)}"
    )


def fold_fp8_dtype(shape: dict[str, Any]) -> None:
    """`dtype` is that of the result. So `dtype=fp8` means fp8 operands and a bf16 result."""
    if shape["dtype"] == "fp8":
        shape["dtype"] = "bf16"
        if shape["quant"] == "none":
            shape["quant"] = "fp8_tensor"


def scale_shape(quant: str, *weight_shape: int) -> tuple[int, ...]:
    *leading, n, k = weight_shape
    own = {"fp8_tensor": (), "fp8_channel": (n,), "fp8_block": (cdiv(n, BLOCK), cdiv(k, BLOCK))}
    return (*leading, *own[quant])


def native_dtype(target: Target) -> str:
    """The fp8 dtype that the target multiplies. Raises BadInput if it has none."""
    if target.chip.fp8 == "none":
        raise BadInput(f"{target.arch} cannot multiply fp8; dequantize the weights to bf16 or fp16")
    return "fp8_fnuz" if target.chip.fp8 == "fnuz" else "fp8"


def require_native(dtype: str, target: Target) -> None:
    native = native_dtype(target)
    if dtype != native:
        wanted = "float8_e4m3fnuz" if native == "fp8_fnuz" else "float8_e4m3fn"
        raise BadInput(f"{target.arch} multiplies {wanted} only; convert the weights and scales")
