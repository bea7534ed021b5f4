"""`fused_moe` as a Tunable. Imports neither torch nor Triton until a worker needs them."""

from collections.abc import Mapping
from typing import Any

from tuner.core.dtypes import SHAPE_DTYPES, nbytes
from tuner.core.fields import Count, Shape, Size, dtype_field
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.core.tunable import Cost
from tuner.kernels.moe import arguments, space
from tuner.kernels.moe.activations import ACTIVATION, ACTIVATIONS
from tuner.kernels.moe.config import operand_bytes, read
from tuner.kernels.quant.scheme import (
    QUANT,
    fold_fp8_dtype,
    native_fp8,
    require_native_fp8,
    scheme_of,
)
from tuner.kernels.runtime.family import Family
from tuner.kernels.runtime.plan import Call, Operand, Output

_WIDEST = 2**20
_MOST_EXPERTS = 4096


class Moe(Family):
    name = "moe"
    fields = (
        Count("m"),
        Size("experts", least=1, most=_MOST_EXPERTS),
        Size("n", least=1, most=_WIDEST),
        Size("k", least=1, most=_WIDEST),
        Size("top_k", least=1, most=_MOST_EXPERTS),
        dtype_field(words=SHAPE_DTYPES),
        QUANT,
        ACTIVATION,
    )
    Tensors, Options = arguments.Tensors, arguments.Options

    takes_layout = staticmethod(arguments.takes_layout)
    default = staticmethod(space.default)
    fallbacks = staticmethod(space.fallbacks)
    space = staticmethod(space.space)

    def complete(self, shape: dict[str, Any]) -> None:
        fold_fp8_dtype(shape)

    def check(self, config: Config, shape: Shape, target: Target) -> None:
        if shape["quant"] != "none":
            native_fp8(target)
        read(config).check(shape, target)

    def check_call(self, call: Call, target: Target) -> None:
        if "w1_scale" in call.operands:
            require_native_fp8(call.operands["w1"].dtype, target)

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
        tokens = 2 * m * shape["k"] * nbytes(shape["dtype"])
        each = weights * operand_bytes(shape)
        flops = 2 * m * min(top_k, experts) * weights
        return Cost(flops, touched * each + tokens, experts * each + tokens)

    def fields_of(self, call: Call) -> Mapping[str, Any]:
        return arguments.fields_of(call)

    def outputs(self, call: Call) -> Mapping[str, Output]:
        x = call.operands["x"]
        return {"out": Output(x.dtype, x.shape)}

    def example(self, shape: Shape, target: Target) -> Call:
        m, experts, n, k, top_k = (shape[name] for name in ("m", "experts", "n", "k", "top_k"))
        operands = {
            "x": Operand.dense(shape["dtype"], m, k),
            "topk_weights": Operand.dense("fp32", m, top_k),
            "topk_ids": Operand.dense("i32", m, top_k),
        }
        parts, quant = ACTIVATIONS[shape["activation"]].parts, shape["quant"]
        dtype = shape["dtype"] if quant == "none" else native_fp8(target)
        for name, size in (("w1", (experts, parts * n, k)), ("w2", (experts, k, n))):
            operands[name] = Operand.dense(dtype, *size)
            if quant != "none":
                operands[f"{name}_scale"] = Operand.dense(
                    "fp32", *scheme_of(shape).scale_shape(*size)
                )
        return Call(operands, arguments.DEFAULT_OPTIONS | {"activation": shape["activation"]})

    def input_sets(self, shape: Shape, device: str, count: int) -> list[Any]:
        from tuner.kernels.moe.reference import input_sets

        return input_sets(shape, device, count)


TUNABLE = Moe()
