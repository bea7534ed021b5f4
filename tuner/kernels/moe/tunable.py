"""`fused_moe` as a Tunable."""

from typing import Any

from tuner.core.dtypes import SHAPE_DTYPES, nbytes
from tuner.core.fields import Count, Shape, Size, dtype_field
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.core.tunable import Cost
from tuner.kernels.moe import arguments, hopper_space, space
from tuner.kernels.moe.activations import ACTIVATION, ACTIVATIONS
from tuner.kernels.moe.config import read
from tuner.kernels.quant.arguments import require_native_fp8
from tuner.kernels.quant.scheme import QUANT, complete_quant, scheme_of, stored_scheme, variants_of
from tuner.kernels.runtime.family import Family
from tuner.kernels.runtime.plan import Call, Operand
from tuner.kernels.runtime.row_padding import UNQUANTIZED_EXPERTS

_MAX_SIZE = 2**20
_MAX_EXPERTS = 4096


class Moe(Family):
    name = "moe"
    fields = (
        Count("m"),
        Size("experts", least=1, most=_MAX_EXPERTS),
        Size("n", least=1, most=_MAX_SIZE),
        Size("k", least=1, most=_MAX_SIZE),
        Size("top_k", least=1, most=_MAX_EXPERTS),
        dtype_field(words=SHAPE_DTYPES),
        QUANT,
        ACTIVATION,
    )
    split_field = "m"
    Tensors, Options = arguments.Tensors, arguments.Options

    fields_of = staticmethod(arguments.fields_of)
    outputs = staticmethod(arguments.outputs)
    takes_layout = staticmethod(arguments.takes_layout)
    default = staticmethod(space.default)
    fallbacks = staticmethod(space.fallbacks)
    space = staticmethod(space.space)
    has_measured_default = staticmethod(hopper_space.applies)
    variants = staticmethod(variants_of)

    def complete(self, shape: dict[str, Any]) -> None:
        complete_quant(shape, "n", "k")

    def check(self, config: Config, shape: Shape, target: Target) -> None:
        read(config).check(shape, target)

    def check_call(self, call: Call, target: Target) -> None:
        if "w1_scale" in call.operands:
            require_native_fp8(call.operands["w1"].dtype, target)

    def tolerance(self, shape: Shape) -> float:
        # Three roundings: of the hidden values, of each expert's result and of their sum.
        rounding = {"bf16": 6e-3, "fp16": 1e-3, "fp32": 5e-5}[shape["dtype"]]
        return max(rounding, scheme_of(shape).rounding_tolerance(shape["dtype"], 2))

    def cost(self, shape: Shape) -> Cost:
        m, experts, top_k = shape["m"], shape["experts"], shape["top_k"]
        parts, n, k = ACTIVATIONS[shape["activation"]].parts, shape["n"], shape["k"]
        weights, stored_bytes = (parts + 1) * n * k, scheme_of(shape).stored_bytes
        touched = experts * (1 - (1 - min(top_k / experts, 1)) ** m)
        tokens = 2 * m * shape["k"] * nbytes(shape["dtype"])
        each = stored_bytes(shape["dtype"], parts * n, k) + stored_bytes(shape["dtype"], k, n)
        flops = 2 * m * min(top_k, experts) * weights
        return Cost(flops, touched * each + tokens, experts * each + tokens)

    def search_cost_model(self, shape: Shape, target: Target) -> Any:
        return self._module("cost").model(shape, target)

    def example(self, shape: Shape, target: Target) -> Call:
        m, experts, n, k, top_k = (shape[name] for name in ("m", "experts", "n", "k", "top_k"))
        dtype, scheme, activation = shape["dtype"], stored_scheme(shape), shape["activation"]
        up = "w1", dtype, target, experts, ACTIVATIONS[activation].parts * n, k
        down = "w2", dtype, target, experts, k, n
        operands = {
            "x": Operand.dense(dtype, m, k),
            "topk_weights": Operand.dense("fp32", m, top_k),
            "topk_ids": Operand.dense("i32", m, top_k),
            **scheme.operands(*up),
            **scheme.operands(*down),
        }
        for name in () if scheme.is_quantized else ("w1", "w2"):
            operands[name] = UNQUANTIZED_EXPERTS.operand(operands[name], target)
        options = self.Options(activation)._asdict() | scheme.options(*up) | scheme.options(*down)
        return Call(operands, options)

    def input_sets(self, shape: Shape, device: str, count: int) -> list[Any]:
        sets: list[Any] = self._module("reference").input_sets(shape, device, count)
        return sets


TUNABLE = Moe()
