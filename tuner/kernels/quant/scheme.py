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

from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from tuner.core.dtypes import DTYPES, nbytes
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import OneOf, Shape, cdiv
from tuner.core.target import Target
from tuner.kernels.runtime.plan import Call, Operand

BLOCK = 128
FP8_MAX = {"fp8": 448.0, "fp8_fnuz": 240.0}
MIN_AMAX = 1e-10  # keeps the scale of a row of zeros finite

SLAB = 32  # packed weights of one row that lie together, in four words
HEADER = 16  # words before a packed matrix, which keep it aligned
# Where a word holds an even weight of each pair, from the code's lowest bit on. The odd weight's
# lie 16 further round. e2m1's take one rotation to their places in a bf16, but for one bit.
INT4_BITS = ((0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15))
E2M1_BITS = ((6, 7, 8, 15), (0, 1, 2, 9), (10, 11, 12, 19), (4, 5, 14, 13))
_RUNS = {"strided": 1, "twos": 2, "consecutive": 4, "bytes": 4}
TOP_EXPONENT = 11  # of a packed matrix's scales, so that 16 times the largest fits fp16


@dataclass(frozen=True)
class QuantScheme:
    """As it is, that of weights which are not quantized. A subclass stands for a storage format."""

    name: str
    aliases: tuple[str, ...] = ()
    per_channel: bool = False
    block: int | None = None  # the side of a square of weights that share a scale

    is_quantized = False
    is_packed = False
    is_widened = False
    quantizes_activations = False
    min_block_k = 16
    tolerance = 0.0  # the relative error that one GEMM needs, if that is more than its dtype's
    chained_tolerance = 0.0  # and two, with their intermediate quantized

    def on(self, target: Target) -> "QuantScheme":
        """As that chip multiplies it."""
        return self

    def weight_bits(self, dtype: str) -> int:
        """Beside activations of `dtype`."""
        return DTYPES[dtype].bits

    def operand_bits(self, dtype: str) -> int:
        """Of what the matrix unit multiplies."""
        return 8 if self.quantizes_activations else DTYPES[dtype].bits

    def stored_bytes(self, dtype: str, rows: int, k: int) -> int:
        """Of a matrix, with its scales if they count."""
        return cdiv(rows * k * self.weight_bits(dtype), 8)

    def rounding_tolerance(self, dtype: str, gemms: int) -> float:
        """The relative error that `gemms` in a row need, if that is more than their dtype's."""
        return self.tolerance if gemms == 1 else self.chained_tolerance

    def check_shape(self, dtype: str, **depths: int) -> None:
        """Raises BadInput unless weights can have rows of these lengths."""

    def options(self, name: str, dtype: str, target: Target, *shape: int) -> dict[str, str]:
        """What a call says about the weight `name`, beside its `operands`."""
        return {}

    def weight_dtype(self, dtype: str, target: Target) -> str:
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


@dataclass(frozen=True)
class PackedScheme(QuantScheme):
    """4-bit weights from `pack_weights`, widened in registers to the activations' dtype."""

    codes: str = "int4"  # or e2m1
    group: int | None = None  # weights of a row that share a scale; None for all
    scales: str | None = None  # their dtype, if the format fixes it
    has_zeros: bool = False  # only in a shape's variant: a name does not tell

    is_quantized = True
    is_packed = True
    min_block_k = SLAB

    def weight_bits(self, dtype: str) -> int:
        return 4

    def stored_bytes(self, dtype: str, rows: int, k: int) -> int:
        scales = nbytes(self.scales or dtype, rows * self.scale_shape(rows, k)[-1])
        return super().stored_bytes(dtype, rows, k) + scales

    def rounding_tolerance(self, dtype: str, gemms: int) -> float:
        """An int4 weight is rounded, and its scale before it. The others are exact."""
        is_rounded = self.codes == "int4" and gemms > 1
        return {"bf16": 8e-3, "fp16": 1.5e-3}[dtype] if is_rounded else 0.0

    def divides(self, k: int) -> bool:
        return k % (self.group or 2) == 0

    def check_shape(self, dtype: str, **depths: int) -> None:
        if dtype not in ("bf16", "fp16"):
            raise BadInput(f"{self.name} goes with bf16 or fp16 activations, not with {dtype}")
        for name, k in depths.items():
            if not self.divides(k):
                step = self.group or 2
                raise BadInput(f"with {self.name}, {name} must be a multiple of {step}, not {k}")

    def scale_shape(self, *weight_shape: int) -> tuple[int, ...]:
        *rows, k = weight_shape
        return (*rows, k // self.group if self.group else 1)

    def order(self, target: Target) -> str:
        """Of the weights in a slab: see `Packing`."""
        if self.scales == "u8" and target.arch.startswith("gfx95"):
            return "bytes"
        return {"wgmma": "strided", "mma": "twos"}.get(target.chip.matrix, "consecutive")

    def packing(
        self, rows: int, k: int, scales: str, target: Target, has_zeros: bool = False
    ) -> "Packing":
        scheme = INT4_GROUPS.get(k, self) if self.group is None else self
        return Packing(scheme, rows, k, self.scales or scales, has_zeros, self.order(target))

    def operands(self, name: str, dtype: str, target: Target, *shape: int) -> dict[str, Operand]:
        *leading, rows, k = shape
        words = self.packing(rows, k, dtype, target, self.has_zeros).words
        return {name: Operand.dense("i32", *leading, words)}

    def options(self, name: str, dtype: str, target: Target, *shape: int) -> dict[str, str]:
        packing = self.packing(shape[-2], shape[-1], dtype, target, self.has_zeros)
        return {f"{name}_packing": str(packing)}


class Packing(NamedTuple):
    """How one row of int32 holds a packed matrix. A call carries it as text, in an option.

    header  HEADER words. The first is a float32 factor for all weights
    words   [slabs, rows, 4], so that any tile of any config reads long runs
    scales  [words, rows], each with as many groups' scales as fit: no pipeline copies less. They
            are multiplied by a power of two that the factor takes back: see TOP_EXPONENT
    zeros   likewise in bytes, if it has them

    A word holds four pairs of neighbouring weights, so that a shift and a mask isolate both: see
    `bits`. They are the pairs that one thread multiplies, so `order` follows the matrix unit: see
    `run`. Where the chip itself converts mxfp4, the "bytes" stay as a checkpoint has them.
    """

    scheme: PackedScheme
    rows: int
    k: int
    scales: str
    has_zeros: bool
    order: str

    def __str__(self) -> str:
        flags = " zeros" * self.has_zeros + f" {self.order}" * (self.order != "consecutive")
        return f"{self.scheme.name} {self.rows} {self.k} {self.scales}{flags}"

    @staticmethod
    @lru_cache(1024)
    def parse(text: str) -> "Packing":
        try:
            name, rows, k, scales, *flags = text.split()
            scheme, sizes = SCHEMES[name], (int(rows), int(k))
            if isinstance(scheme, PackedScheme) and scales in DTYPES and min(sizes) >= 0:
                order = next((each for each in _RUNS if each in flags), "consecutive")
                return Packing(scheme, *sizes, scales, "zeros" in flags, order)
        except (KeyError, ValueError):
            pass
        raise BadInput(f"{quoted(text)} does not describe weights from pack_weights")

    @property
    def run(self) -> int:
        """The four words of a slab take its pairs in turn, this many at a time."""
        return _RUNS[self.order]

    @property
    def bits(self) -> list[list[int]]:
        """For each pair of a word, where it holds the eight bits of a checkpoint's byte."""
        if self.order == "bytes":
            return [list(range(first, first + 8)) for first in range(0, 32, 8)]
        evens = E2M1_BITS if self.scheme.codes == "e2m1" else INT4_BITS
        return [[*even, *((bit + 16) % 32 for bit in even)] for even in evens]

    @property
    def slabs(self) -> int:
        return cdiv(self.k, SLAB)

    @property
    def groups(self) -> int:
        return self.scheme.scale_shape(self.rows, self.k)[-1]

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of the sections, in bytes."""
        scales, zeros = nbytes(self.scales, self.groups), self.groups * self.has_zeros
        per_row = self.slabs * SLAB // 2, 4 * cdiv(scales, 4), 4 * cdiv(zeros, 4)
        return 4 * HEADER, *(self.rows * size for size in per_row)

    @property
    def words(self) -> int:
        return cdiv(sum(self.sizes), 4 * HEADER) * HEADER


UNQUANTIZED = QuantScheme("none")
FP8_TENSOR = Fp8Scheme("fp8_tensor", ("fp8", "fp8_w8a8", "tensor"))
FP8_CHANNEL = Fp8Scheme("fp8_channel", ("channel",), per_channel=True)
FP8_BLOCK = Fp8Scheme("fp8_block", ("block", "block_fp8"), block=BLOCK)
INT4_GROUPS = {k: PackedScheme(f"int4_g{k}", group=k) for k in (32, 64, 128)}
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


def packing_of(call: Call, name: str) -> Packing | None:
    """Of the weight `name`, if it is packed."""
    if (text := call.options.get(f"{name}_packing")) is None:
        return None
    packing, data = Packing.parse(text), call.operands[name]
    if data.dtype != "i32" or data.shape[-1:] != (packing.words,) or not data.is_contiguous:
        raise BadInput(f"the data of {name} is not as pack_weights made it")
    return packing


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


def native_fp8(target: Target) -> str:
    """The fp8 dtype that the target takes."""
    return "fp8_fnuz" if target.chip.fp8 == "fnuz" else "fp8"


def require_native_fp8(dtype: str, target: Target) -> None:
    if dtype != (native := native_fp8(target)):
        wanted = DTYPES[native].torch
        raise BadInput(f"{target.arch} takes {wanted} only; convert the weights and scales")
