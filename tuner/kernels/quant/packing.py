"""4-bit weights and their layout in memory, which `pack_weights` writes and the kernels read."""

from dataclasses import dataclass
from typing import NamedTuple

from tuner.core.dtypes import nbytes
from tuner.core.errors import BadInput
from tuner.core.fields import cdiv
from tuner.core.target import Target
from tuner.kernels.quant.base import QuantScheme
from tuner.kernels.runtime.plan import Operand

SLAB = 32  # packed weights of one row that lie together, in four words
HEADER = 16  # words before a packed matrix, which keep it aligned
WHOLE_ROW = 2**30  # the group of weights that have one scale for each row
# Where a word holds an even weight of each pair, from the code's lowest bit on. The odd weight's
# lie 16 further round. e2m1's take one rotation to their places in a bf16, but for one bit.
INT4_BITS = ((0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15))
E2M1_BITS = ((6, 7, 8, 15), (0, 1, 2, 9), (10, 11, 12, 19), (4, 5, 14, 13))
RUNS = {"strided": 1, "twos": 2, "consecutive": 4, "bytes": 4}
TOP_EXPONENT = 11  # of a packed matrix's scales, so that 16 times the largest fits fp16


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


INT4_GROUPS = {k: PackedScheme(f"int4_g{k}", group=k) for k in (32, 64, 128)}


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

    @property
    def run(self) -> int:
        """The four words of a slab take its pairs in turn, this many at a time."""
        return RUNS[self.order]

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
