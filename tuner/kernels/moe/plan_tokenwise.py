"""The launches of the paths that work token by token."""

from typing import Any, NamedTuple

from tuner.core.fields import cdiv
from tuner.core.target import Target
from tuner.kernels.moe.arguments import Layer, weight_scales
from tuner.kernels.moe.config import Tokenwise
from tuner.kernels.moe.device.tokenwise import tokenwise_moe
from tuner.kernels.moe.plan_constants import activation_constants
from tuner.kernels.quant.scheme import FP8_MAX
from tuner.kernels.runtime.plan import COUNTERS, Call, Launch, Operand, Plan, Pointer, Unfit


class Constants(NamedTuple):
    """What `tokenwise_moe` is compiled for."""

    UP_N: int
    UP_K: int
    DOWN_N: int
    DOWN_K: int
    GATED: bool
    ROW_STEP: int
    FUNCTION: str
    ALPHA: float
    BETA: float
    LIMIT: float
    WEIGH_INPUT: bool
    FP8_MAX: float


def plan_tokenwise(call: Call, layer: Layer, tiles: Tokenwise, target: Target) -> Plan:
    activation, arguments = layer.activation, _arguments(call, layer, target)
    constants = Constants(
        UP_N=tiles.up_n // activation.parts, UP_K=tiles.up_k,
        DOWN_N=tiles.down_n, DOWN_K=tiles.down_k,
        **activation_constants(layer),
        WEIGH_INPUT=layer.weigh_input, FP8_MAX=FP8_MAX.get(call.operands["w1"].dtype, 0.0),
    )  # fmt: skip
    ups = layer.m * layer.top_k * cdiv(layer.n, constants.UP_N)
    downs = layer.m * cdiv(layer.k, constants.DOWN_N)
    scratch = {"hidden": Operand.dense(layer.dtype, layer.m * layer.top_k, layer.n)}

    def launch(phases: str, programs: int, **unused: Any) -> Launch:
        counters = Pointer(COUNTERS) if phases == "both" else None
        own = {"PHASES": phases, "C": constants._replace(**unused), "counters": counters}
        return Launch(
            tokenwise_moe, (programs,), arguments | own, tiles.options(target, tiles.warps, 1)
        )

    if tiles.path == "joined":
        return Plan([launch("both", ups + downs)], scratch, layer.m)
    # A phase's binary does not depend on the other's tile.
    up = launch("up", ups, DOWN_N=1, DOWN_K=1)
    return Plan([up, launch("down", downs, UP_N=1, UP_K=1)], scratch)


def _arguments(call: Call, layer: Layer, target: Target) -> dict[str, Any]:
    operands = call.operands
    optional = ("expert_map", "w1_bias", "w2_bias", "w1_scale", "w2_scale")
    arguments: dict[str, Any] = {
        **{name: Pointer(name) for name in ("x", "w1", "w2", "hidden", "out")},
        **{name: Pointer(name) if name in operands else None for name in optional},
        "router_weights": Pointer("topk_weights"),
        "ids": Pointer("topk_ids"),
        "tokens": layer.m,
        "top_k": layer.top_k,
        "experts": layer.experts,
        "global_experts": layer.global_experts,
        "n": layer.n,
        "k": layer.k,
        "part_rows": layer.part_rows,
        "x_stride": operands["x"].strides[0],
        "out_stride": operands["out"].strides[0],
        "DEPENDENT": target.has_dependent_launch,
    }
    for name in ("w1", "w2"):
        weights, bias = operands[name], operands.get(f"{name}_bias")
        if weights.strides[2] != 1 and weights.shape[2] > 1:
            raise Unfit(f"working token by token needs the rows of {name} dense")
        scales = weight_scales(call, name)
        arguments |= {
            f"{name}_expert_stride": weights.strides[0],
            f"{name}_row_stride": weights.strides[1],
            f"{name}_bias_expert_stride": bias.strides[0] if bias else 0,
            f"{name}_bias_stride": bias.strides[1] if bias else 0,
            f"{name}_scale_expert_stride": scales.leading[0],
            f"{name}_scale_row_stride": scales.row,
            f"{name}_scale_k_stride": scales.column,
        }
    return arguments
