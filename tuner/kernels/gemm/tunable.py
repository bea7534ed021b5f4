"""`linear` as a Tunable."""

from typing import Any

from tuner.core.dtypes import FP8, SHAPE_DTYPES, nbytes
from tuner.core.errors import BadInput
from tuner.core.fields import Count, Shape, Size, dtype_field
from tuner.core.space import TRITON, Config
from tuner.core.target import Target
from tuner.core.tunable import Cost
from tuner.kernels.gemm import arguments, hopper_space, space
from tuner.kernels.gemm.config import Tiles
from tuner.kernels.quant.arguments import require_native_fp8
from tuner.kernels.quant.scheme import QUANT, complete_quant, scheme_of, stored_scheme, variants_of
from tuner.kernels.runtime.family import Family
from tuner.kernels.runtime.plan import Call, Operand

_MAX_SIZE = 2**24
_MIN_BLOCK_M = 16


class Linear(Family):
    name = "linear"
    fields = (
        Count("m"),
        Size("n", most=_MAX_SIZE),
        Size("k", most=_MAX_SIZE),
        dtype_field(words=SHAPE_DTYPES),
        QUANT,
    )
    Tensors, Options = arguments.Tensors, arguments.Options
    split_field = "m"
    other_backends = ("blas",)
    saved_for_backward = ("x", "w")

    fields_of = staticmethod(arguments.fields_of)
    outputs = staticmethod(arguments.outputs)
    takes_layout = staticmethod(arguments.takes_layout)
    default = staticmethod(space.default)
    fallbacks = staticmethod(space.fallbacks)
    space = staticmethod(space.space)
    has_measured_default = staticmethod(hopper_space.applies)
    variants = staticmethod(variants_of)

    def complete(self, shape: dict[str, Any]) -> None:
        complete_quant(shape, "k")

    def stock_library(self, shape: Shape, target: Target) -> Config | None:
        """On no chip has the Triton default been measured to beat BLAS at every size."""
        return None if target.vendor == "cpu" or scheme_of(shape).is_quantized else space.BLAS

    def trusts_winner_of(self, bucket: Shape, other: Shape) -> bool:
        """Batches that fit one row tile launch the same grid, and read the same weights."""
        are_few = bucket["m"] <= _MIN_BLOCK_M and other.get("m") in range(_MIN_BLOCK_M + 1)
        if are_few and not scheme_of(bucket).is_packed:  # whose fewest rows may take a GEMV
            other = {**other, "m": bucket["m"]}
        return other == bucket

    def check(self, config: Config, shape: Shape, target: Target) -> None:
        if config.backend == TRITON:
            Tiles.read(config).check(shape, target)
        elif scheme_of(shape).is_quantized:
            raise BadInput(f"the blas backend takes no {shape['quant']}")

    def check_call(self, call: Call, target: Target) -> None:
        if "w_scale" in call.operands:
            require_native_fp8(call.operands["w"].dtype, target)
        if call.operands["x"].dtype in FP8 and target.chip.fp8 == "none":
            raise BadInput(f"{target.arch} cannot multiply fp8, so x must be bf16, fp16 or fp32")

    def tolerance(self, shape: Shape) -> float:
        return max(super().tolerance(shape), scheme_of(shape).rounding_tolerance(shape["dtype"], 1))

    def cost(self, shape: Shape) -> Cost:
        m, n, k = shape["m"], shape["n"], shape["k"]
        weights = scheme_of(shape).stored_bytes(shape["dtype"], n, k)
        return Cost(2 * m * n * k, nbytes(shape["dtype"], m * (k + n)) + weights)

    def search_cost_model(self, shape: Shape, target: Target) -> Any:
        return self._module("cost").model(shape, target)

    def example(self, shape: Shape, target: Target) -> Call:
        m, n, k, dtype = shape["m"], shape["n"], shape["k"], shape["dtype"]
        scheme, weight = stored_scheme(shape), ("w", dtype, target, n, k)
        operands = {"x": Operand.dense(dtype, m, k), **scheme.operands(*weight)}
        return Call(operands, self.Options()._asdict() | scheme.options(*weight))


TUNABLE = Linear()
