from typing import Any, NamedTuple

from tuner import BadInput, Config, Cost, Count, Size, Space, dtype_field
from tuner.kernels.runtime.family import Family
from tuner.kernels.runtime.plan import Call, Operand, Output


class RowScale(Family):
    name = "row_scale"
    fields = (Count("m"), Size("n", least=1), dtype_field())

    class Tensors(NamedTuple):
        x: Any
        weight: Any
        out: Any = None

    class Options(NamedTuple):
        shift: float = 0.0

    def fields_of(self, call):
        x, weight = call.operands["x"], call.operands["weight"]
        if len(x.shape) != 2 or weight.shape != x.shape[1:]:
            raise BadInput("x must be [m, n] and weight [n]")
        return {"m": x.shape[0], "n": x.shape[1], "dtype": x.dtype}

    def outputs(self, call):
        return {"out": Output(call.operands["x"].dtype, call.operands["x"].shape)}

    def takes_layout(self, name, operand):
        return operand.is_contiguous

    def example(self, shape, target):
        x = Operand.dense(shape["dtype"], shape["m"], shape["n"])
        return Call({"x": x, "weight": Operand.dense(x.dtype, shape["n"])}, {"shift": 0.0})

    def check(self, config, shape, target):
        if config.get("block_n") not in (16, 256):
            raise BadInput("block_n must be 16 or 256")

    def default(self, shape, target):
        return Config(block_n=16)

    def space(self, shape, target):
        return Space({"block_n": (16, 256)})

    def cost(self, shape):
        return Cost(2 * shape["m"] * shape["n"], 8 * shape["m"] * shape["n"])


TUNABLE = RowScale()
