"""`linear` as a Tunable. Imports neither torch nor Triton until a worker needs them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tuner.core.errors import BadInput
from tuner.core.fields import DTYPE_BYTES, Count, Shape, Size, dtype_field
from tuner.core.space import TRITON, Config
from tuner.core.target import Target
from tuner.core.tunable import Cost
from tuner.kernels.fp8.scheme import (
    QUANT,
    fold_fp8_dtype,
    native_dtype,
    require_native,
    scale_shape,
)
from tuner.kernels.gemm import arguments, space
from tuner.kernels.gemm.config import Tiles, operand_bytes
from tuner.kernels.runtime.plan import Call, Operand, Plan
from tuner.kernels.runtime.planned import PlannedTunable

_WIDEST = 2**24


class Linear(PlannedTunable):
    name = "linear"
    fields = (
        Count("m"),
        Size("n", most=_WIDEST),
        Size("k", most=_WIDEST),
        dtype_field(words=tuple(DTYPE_BYTES)),
        QUANT,
    )
    tensors = ("x", "w", "bias", "out", "x_scale", "w_scale")
    options = ("out_dtype",)
    other_backends = ("blas",)

    default = staticmethod(space.default)
    fallbacks = staticmethod(space.fallbacks)
    space = staticmethod(space.space)

    def sources(self) -> Sequence[Path]:
        names = ("gemm/device", "gemm/planner", "fp8/device", "fp8/planner", "runtime/device")
        return [Path(__file__).parent.parent / f"{name}.py" for name in names]

    def complete(self, shape: dict[str, Any]) -> None:
        fold_fp8_dtype(shape)

    def check(self, config: Config, shape: Shape, target: Target) -> None:
        if config.backend == TRITON:
            Tiles.read(config).check(shape, target)
        elif shape["quant"] != "none":
            raise BadInput("the blas backend takes no fp8")

    def check_call(self, call: Call, target: Target) -> None:
        if "w_scale" in call.operands:
            require_native(call.operands["w"].dtype, target)

    def tolerance(self, shape: Shape) -> float:
        # The matrix unit sums fp8 products with fewer bits than float32 has.
        return max(super().tolerance(shape), 2e-3 if shape["quant"] != "none" else 0)

    def cost(self, shape: Shape) -> Cost:
        m, n, k = shape["m"], shape["n"], shape["k"]
        activations = DTYPE_BYTES[shape["dtype"]] * m * (k + n)
        return Cost(2 * m * n * k, activations + operand_bytes(shape) * n * k)

    def fields_of(self, call: Call) -> Mapping[str, Any]:
        return arguments.fields_of(call)

    def outputs(self, call: Call) -> Mapping[str, Operand]:
        x, w = call.operands["x"], call.operands["w"]
        return {"out": Operand.dense(arguments.result_dtype(call), *x.shape[:-1], w.shape[0])}

    def example(self, shape: Shape, target: Target) -> Call:
        m, n, k, dtype = shape["m"], shape["n"], shape["k"], shape["dtype"]
        operands = {"x": Operand.dense(dtype, m, k), "w": Operand.dense(dtype, n, k)}
        if shape["quant"] != "none":
            operands["w"] = Operand.dense(native_dtype(target), n, k)
            operands["w_scale"] = Operand.dense("fp32", *scale_shape(shape["quant"], n, k))
        return Call(operands, {"out_dtype": None})

    def plan(self, call: Call, config: Config, target: Target) -> Plan:
        from tuner.kernels.gemm.planner import plan

        return plan(call, Tiles.read(config), target)

    def inputs(self, shape: Shape, device: str) -> Any:
        from tuner.kernels.gemm.reference import inputs

        return inputs(shape, device)

    def run(self, inputs: Any, config: Config) -> Any:
        from tuner.kernels.gemm.api import linear

        return linear(**inputs, config=config)

    def reference(self, inputs: Any) -> Any:
        from tuner.kernels.gemm.reference import reference

        return reference(**inputs)


TUNABLE = Linear()
