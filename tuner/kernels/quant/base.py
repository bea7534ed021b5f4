"""What the kernel families ask of a quantization scheme. `scheme` lists the schemes."""

from dataclasses import dataclass

from tuner.core.dtypes import DTYPES
from tuner.core.errors import BadInput
from tuner.core.fields import cdiv
from tuner.core.target import Target
from tuner.kernels.runtime.plan import Operand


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
