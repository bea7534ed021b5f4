"""`fused_moe` as a Tunable. Imports neither torch nor Triton until a worker needs them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tuner.core.fields import DTYPE_BYTES, Count, Shape, Size, dtype_field
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.core.tunable import Cost
from tuner.kernels.fp8.scheme import (
    QUANT,
    fold_fp8_dtype,
    native_dtype,
    require_native,
    scale_shape,
)
from tuner.kernels.moe import arguments, space
from tuner.kernels.moe.activations import ACTIVATION, ACTIVATIONS
from tuner.kernels.moe.config import operand_bytes, read
from tuner.kernels.runtime.plan import Call, Operand, Plan
from tuner.kernels.runtime.planned import PlannedTunable

_WIDEST = 2**20
_MOST_EXPERTS = 4096


class Moe(PlannedTunable):
    name = "moe"
    fields = (
        Count("m"),
        Size("experts", least=1, most=_MOST_EXPERTS),
        Size("n", least=1, most=_WIDEST),
        Size("k", least=1, most=_WIDEST),
        Size("top_k", least=1, most=_MOST_EXPERTS),
        dtype_field(words=tuple(DTYPE_BYTES)),
        QUANT,
        ACTIVATION,
    )
    tensors = arguments.TENSORS
    options = tuple(arguments.DEFAULT_OPTIONS)

    default = staticmethod(space.default)
    fallbacks = staticmethod(space.fallbacks)
    space = staticmethod(space.space)

    def sources(self) -> Sequence[Path]:
        here = Path(__file__).parent
        shared = ("fp8/device.py", "fp8/planner.py", "runtime/device.py")
        own = sorted([*here.glob("device/*.py"), *here.glob("plan*.py"), here / "activations.py"])
        return [*own, *(here.parent / name for name in shared)]

    def complete(self, shape: dict[str, Any]) -> None:
        fold_fp8_dtype(shape)

    def check(self, config: Config, shape: Shape, target: Target) -> None:
        if shape["quant"] != "none":
            native_dtype(target)
        read(config).check(shape, target)

    def check_call(self, call: Call, target: Target) -> None:
        if "w1_scale" in call.operands:
            require_native(call.operands["w1"].dtype, target)

    def tolerance(self, shape: Shape) -> float:
        if shape["quant"] != "none":
            # The least difference can round a hidden value to the next fp8. That moves the whole
            # output by under 1e-2, but the worst of millions of elements by several times as much.
            return 5e-2
        # Three roundings: of the hidden values, of each expert's result and of their sum.
        return {"bf16": 6e-3, "fp16": 1e-3, "fp32": 5e-5}[shape["dtype"]]

    def cost(self, shape: Shape) -> Cost:
        m, experts, top_k = shape["m"], shape["experts"], shape["top_k"]
        weights = (ACTIVATIONS[shape["activation"]].parts + 1) * shape["n"] * shape["k"]
        touched = experts * (1 - (1 - min(top_k / experts, 1)) ** m)
        tokens = 2 * m * shape["k"] * DTYPE_BYTES[shape["dtype"]]
        each = weights * operand_bytes(shape)
        flops = 2 * m * min(top_k, experts) * weights
        return Cost(flops, touched * each + tokens, experts * each + tokens)

    def fields_of(self, call: Call) -> Mapping[str, Any]:
        return arguments.fields_of(call)

    def outputs(self, call: Call) -> Mapping[str, Operand]:
        x = call.operands["x"]
        return {"out": Operand.dense(x.dtype, *x.shape)}

    def example(self, shape: Shape, target: Target) -> Call:
        m, experts, n, k, top_k = (shape[name] for name in ("m", "experts", "n", "k", "top_k"))
        operands = {
            "x": Operand.dense(shape["dtype"], m, k),
            "topk_weights": Operand.dense("fp32", m, top_k),
            "topk_ids": Operand.dense("i32", m, top_k),
        }
        parts, quant = ACTIVATIONS[shape["activation"]].parts, shape["quant"]
        dtype = shape["dtype"] if quant == "none" else native_dtype(target)
        for name, size in (("w1", (experts, parts * n, k)), ("w2", (experts, k, n))):
            operands[name] = Operand.dense(dtype, *size)
            if quant != "none":
                operands[f"{name}_scale"] = Operand.dense("fp32", *scale_shape(quant, *size))
        return Call(operands, arguments.DEFAULT_OPTIONS | {"activation": shape["activation"]})

    def plan(self, call: Call, config: Config, target: Target) -> Plan:
        from tuner.kernels.moe.planner import plan

        return plan(call, read(config), target)

    def inputs(self, shape: Shape, device: str) -> Any:
        return self.input_sets(shape, device, 1)[0]

    def input_sets(self, shape: Shape, device: str, count: int) -> list[Any]:
        from tuner.kernels.moe.reference import input_sets

        return input_sets(shape, device, count)

    def run(self, inputs: Any, config: Config) -> Any:
        from tuner.kernels.moe.api import fused_moe

        return fused_moe(**inputs, config=config)

    def reference(self, inputs: Any) -> Any:
        from tuner.kernels.moe.reference import reference

        return reference(**inputs)


TUNABLE = Moe()
