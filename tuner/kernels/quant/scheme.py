"""How weights [..., n, k] are stored and scaled: one `QuantScheme` for each value of `quant`.

quant        weight scales                 activation scales
fp8_tensor   [...]                         one for each row
fp8_channel  [..., n]                      one for each row
fp8_block    [..., n/128, k/128]           one for every 128 elements of a row
int4_gG      [..., n, k/G]                 none: they stay bf16 or fp16
int4_channel [..., n, 1]                   none
mxfp4        [..., n, k/32], e8m0          none
nvfp4        [..., n, k/16], e4m3          none

A scale multiplies: value = fp8 * scale. Block counts round up.
"""

from dataclasses import astuple, replace
from typing import Any

from tuner.core.fields import OneOf, Shape, cdiv
from tuner.core.target import Target
from tuner.kernels.quant.base import QuantScheme
from tuner.kernels.quant.packing import INT4_GROUPS, PackedScheme
from tuner.kernels.runtime.plan import Operand

BLOCK = 128
FP8_MAX = {"fp8": 448.0, "fp8_fnuz": 240.0}
MIN_AMAX = 1e-10  # keeps the scale of a row of zeros finite


class Fp8Scheme(QuantScheme):
    """e4m3 weights. Activations are quantized to match."""

    is_quantized = True
    quantizes_activations = True
    min_block_k = 32
    tolerance = 2e-3  # the matrix unit sums fp8 products with fewer bits than float32 has
    # The least difference can round an intermediate value to the next fp8. That moves the whole
    # output by under 1e-2, but the worst of millions of elements by several times as much.
    chained_tolerance = 5e-2

    def on(self, target: Target) -> QuantScheme:
        return WidenedFp8Scheme(*astuple(self)) if target.chip.fp8 == "none" else self

    def weight_bits(self, dtype: str) -> int:
        return 8

    def weight_dtype(self, dtype: str, target: Target) -> str:
        return native_fp8(target)

    def operands(self, name: str, dtype: str, target: Target, *shape: int) -> dict[str, Operand]:
        scales = Operand.dense("fp32", *self.scale_shape(*shape))
        return {**super().operands(name, dtype, target, *shape), f"{name}_scale": scales}


class WidenedFp8Scheme(Fp8Scheme):
    """On a chip without fp8: weights are widened in registers, and activations stay as they are."""

    quantizes_activations = False
    is_widened = True


UNQUANTIZED = QuantScheme("none")
FP8_TENSOR = Fp8Scheme("fp8_tensor", ("fp8", "fp8_w8a8", "tensor"))
FP8_CHANNEL = Fp8Scheme("fp8_channel", ("channel",), per_channel=True)
FP8_BLOCK = Fp8Scheme("fp8_block", ("block", "block_fp8"), block=BLOCK)
INT4_SCHEMES = (*INT4_GROUPS.values(), PackedScheme("int4_channel", per_channel=True))
MXFP4 = PackedScheme("mxfp4", codes="e2m1", group=32, scales="u8")
NVFP4 = PackedScheme("nvfp4", codes="e2m1", group=16, scales="fp8")
SCHEMES = {
    scheme.name: scheme
    for scheme in (UNQUANTIZED, FP8_TENSOR, FP8_CHANNEL, FP8_BLOCK, *INT4_SCHEMES, MXFP4, NVFP4)
}

QUANT = OneOf(
    "quant",
    words=tuple(SCHEMES),
    default=UNQUANTIZED.name,
    aliases={alias: scheme.name for scheme in SCHEMES.values() for alias in scheme.aliases},
)


def scheme_of(shape: Shape) -> QuantScheme:
    return SCHEMES[shape["quant"]]


def stored_scheme(shape: Shape) -> QuantScheme:
    """For making the weights of a shape, or of one of its variants."""
    scheme = scheme_of(shape)
    if isinstance(scheme, PackedScheme) and shape.get("zeros"):
        return replace(scheme, has_zeros=True)
    return scheme


def variants_of(shape: Shape) -> list[Shape]:
    """int4 weights may have zero points, and a shape does not say."""
    return [{**shape, "zeros": True}] if scheme_of(shape) in INT4_SCHEMES else []


def weight_bytes(shape: Shape, count: int = 1) -> int:
    """The size of `count` of this shape's weights."""
    return cdiv(count * scheme_of(shape).weight_bits(shape["dtype"]), 8)


def operand_bytes(shape: Shape, target: Target) -> int:
    """Of one element, as the matrix unit multiplies it."""
    return scheme_of(shape).on(target).operand_bits(shape["dtype"]) // 8


def tile_bytes(shape: Shape, target: Target, block_m: int, block_n: int, block_k: int) -> int:
    """Of the tiles of activations and of weights in one step."""
    return block_k * block_m * operand_bytes(shape, target) + weight_bytes(shape, block_n * block_k)


def complete_quant(shape: dict[str, Any], *depths: str) -> None:
    """`depths` are the fields that give the length of a row of weights.

    `dtype` is that of the result. So `dtype=fp8` means fp8 operands and a bf16 result.
    """
    scheme, lengths = scheme_of(shape), {name: shape[name] for name in depths}
    scheme.check_shape(shape["dtype"], **lengths)
    if shape["dtype"] == "fp8":
        shape["dtype"] = "bf16"
        if not scheme.is_quantized:
            shape["quant"] = FP8_TENSOR.name
    if scheme.is_packed and scheme.per_channel and len(set(lengths.values())) == 1:
        shape["quant"] = INT4_GROUPS.get(shape[depths[0]], scheme).name  # as calls will say


def native_fp8(target: Target) -> str:
    """The fp8 dtype that the target takes."""
    return "fp8_fnuz" if target.chip.fp8 == "fnuz" else "fp8"
