"""How weights [..., n, k] are stored and scaled: one `QuantScheme` for each value of `quant`.

quant        weight scales                 activation scales
fp8_tensor   [...]                         one for each row
fp8_channel  [..., n]                      one for each row
fp8_block    [..., n/128, k/128]           one for every 128 elements of a row

A scale multiplies: value = fp8 * scale. Block counts round up.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner.core.dtypes import DTYPES
from tuner.core.errors import BadInput
from tuner.core.fields import OneOf, Shape, cdiv
from tuner.core.target import Target
from tuner.kernels.runtime.plan import Operand

BLOCK = 128
FP8_MAX = {"fp8": 448.0, "fp8_fnuz": 240.0}
MIN_AMAX = 1e-10  # keeps the scale of a row of zeros finite


@dataclass(frozen=True)
class QuantScheme:
    """As it is, that of weights which are not quantized. A subclass stands for a storage format."""

    name: str
    aliases: tuple[str, ...] = ()
    per_channel: bool = False
    block: int | None = None  # the side of a square of weights that share a scale

    is_quantized = False
    min_block_k = 16
    tolerance = 0.0  # the relative error that one GEMM needs, if that is more than its dtype's
    chained_tolerance = 0.0  # and two, with their intermediate quantized

    def weight_bits(self, dtype: str) -> int:
        """Beside activations of `dtype`."""
        return DTYPES[dtype].bits

    def weight_dtype(self, dtype: str, target: Target) -> str:
        """Raises BadInput if the target cannot multiply such weights."""
        return dtype

    def operands(self, name: str, dtype: str, target: Target, *shape: int) -> dict[str, Operand]:
        """The tensors that hold the weight `name`."""
        return {name: Operand.dense(self.weight_dtype(dtype, target), *shape)}

    def scale_shape(self, *weight_shape: int) -> tuple[int, ...]:
        *leading, n, k = weight_shape
        if self.block:
            return (*leading, cdiv(n, self.block), cdiv(k, self.block))
        return (*leading, n) if self.per_channel else tuple(leading)

    def allows_tile(self, block_n: int, block_k: int) -> bool:
        """A tile of weights must lie within one block of scales."""
        return block_k >= self.min_block_k and max(block_n, block_k) <= (self.block or 2**31)

    def check_tile(self, block_n: int, block_k: int, prefix: str = "") -> None:
        if not self.allows_tile(block_n, block_k):
            within = f", and {prefix}block_n and {prefix}block_k at most {self.block}"
            raise BadInput(
                f"with {self.name}, {prefix}block_k must be at least {self.min_block_k}"
                + (within if self.block else "")
            )


class Fp8Scheme(QuantScheme):
    """e4m3 weights. Activations are quantized to match."""

    is_quantized = True
    min_block_k = 32
    tolerance = 2e-3  # the matrix unit sums fp8 products with fewer bits than float32 has
    # The least difference can round an intermediate value to the next fp8. That moves the whole
    # output by under 1e-2, but the worst of millions of elements by several times as much.
    chained_tolerance = 5e-2

    def weight_bits(self, dtype: str) -> int:
        return 8

    def weight_dtype(self, dtype: str, target: Target) -> str:
        return native_fp8(target)

    def operands(self, name: str, dtype: str, target: Target, *shape: int) -> dict[str, Operand]:
        scales = Operand.dense("fp32", *self.scale_shape(*shape))
        return {**super().operands(name, dtype, target, *shape), f"{name}_scale": scales}


UNQUANTIZED = QuantScheme("none")
FP8_TENSOR = Fp8Scheme("fp8_tensor", ("fp8", "fp8_w8a8", "tensor"))
FP8_CHANNEL = Fp8Scheme("fp8_channel", ("channel",), per_channel=True)
FP8_BLOCK = Fp8Scheme("fp8_block", ("block", "block_fp8"), block=BLOCK)
SCHEMES = {scheme.name: scheme for scheme in (UNQUANTIZED, FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK)}

QUANT = OneOf(
    "quant",
    words=tuple(SCHEMES),
    default=UNQUANTIZED.name,
    aliases={alias: scheme.name for scheme in SCHEMES.values() for alias in scheme.aliases},
)


def scheme_of(shape: Shape) -> QuantScheme:
    return SCHEMES[shape["quant"]]


def weight_bytes(shape: Shape, count: int = 1) -> int:
    """The size of `count` of this shape's weights."""
    return cdiv(count * scheme_of(shape).weight_bits(shape["dtype"]), 8)


def fold_fp8_dtype(shape: dict[str, Any]) -> None:
    """`dtype` is that of the result. So `dtype=fp8` means fp8 operands and a bf16 result."""
    if shape["dtype"] == "fp8":
        shape["dtype"] = "bf16"
        if not scheme_of(shape).is_quantized:
            shape["quant"] = FP8_TENSOR.name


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


def native_fp8(target: Target) -> str:
    """The fp8 dtype that the target multiplies. Raises BadInput if it has none."""
    if target.chip.fp8 == "none":
        raise BadInput(f"{target.arch} cannot multiply fp8; dequantize the weights to bf16 or fp16")
    return "fp8_fnuz" if target.chip.fp8 == "fnuz" else "fp8"


def require_native_fp8(dtype: str, target: Target) -> None:
    if dtype != (native := native_fp8(target)):
        wanted = DTYPES[native].torch
        raise BadInput(f"{target.arch} multiplies {wanted} only; convert the weights and scales")
