"""`linear` as a Tunable. Imports neither torch nor Triton until a worker needs them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tuner.core.errors import BadInput
from tuner.core.fields import DTYPE_BYTES, Count, Shape, Size, dtype_field
from tuner.core.space import TRITON, Config, Space
from tuner.core.target import Target
from tuner.core.tunable import Cost
from tuner.kernels.gemm import space
from tuner.kernels.gemm.config import Tiles
from tuner.kernels.runtime.plan import Call, Operand, Plan
from tuner.kernels.runtime.planned import PlannedTunable

_WIDEST = 2**24


class Linear(PlannedTunable):
    name = "linear"
    fields = (Count("m"), Size("n", most=_WIDEST), Size("k", most=_WIDEST), dtype_field())
    tensors = ("x", "w", "bias", "out")
    other_backends = ("blas",)

    def sources(self) -> Sequence[Path]:
        here = Path(__file__).parent
        return [here / "device.py", here / "planner.py", here.parent / "runtime" / "device.py"]

    def default(self, shape: Shape, target: Target) -> Config:
        return space.default(shape, target)

    def fallbacks(self, shape: Shape, target: Target) -> Sequence[Config]:
        return space.fallbacks(target)

    def space(self, shape: Shape, target: Target) -> Space:
        return space.space(shape, target)

    def check(self, config: Config, shape: Shape, target: Target) -> None:
        if config.backend == TRITON:
            Tiles.read(config).check(shape, target)

    def cost(self, shape: Shape) -> Cost:
        m, n, k = shape["m"], shape["n"], shape["k"]
        return Cost(2 * m * n * k, DTYPE_BYTES[shape["dtype"]] * (m * k + n * k + m * n))

    def fields_of(self, call: Call) -> Mapping[str, Any]:
        if "x" not in call.operands or "w" not in call.operands:
            raise BadInput("x and w must be tensors, not None")
        x, w, bias = call.operands["x"], call.operands["w"], call.operands.get("bias")
        if not x.shape or len(w.shape) != 2 or x.shape[-1] != w.shape[1]:
            raise BadInput(
                f"x must be [..., k] and w [n, k], not {list(x.shape)} and {list(w.shape)}"
            )
        if bias and bias.shape != w.shape[:1]:
            raise BadInput(f"bias must be [{w.shape[0]}], not {list(bias.shape)}")
        for name, operand in (("w", w), ("bias", bias)):
            if operand and operand.dtype != x.dtype:
                raise BadInput(f"x has dtype {x.dtype}, but {name} has {operand.dtype}")
        return {"m": math.prod(x.shape[:-1]), "n": w.shape[0], "k": w.shape[1], "dtype": x.dtype}

    def outputs(self, call: Call) -> Mapping[str, Operand]:
        x, w = call.operands["x"], call.operands["w"]
        return {"out": Operand.dense(x.dtype, *x.shape[:-1], w.shape[0])}

    def example(self, shape: Shape, target: Target) -> Call:
        m, n, k, dtype = shape["m"], shape["n"], shape["k"], shape["dtype"]
        return Call({"x": Operand.dense(dtype, m, k), "w": Operand.dense(dtype, n, k)})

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
