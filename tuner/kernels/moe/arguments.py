"""The arguments of `fused_moe`, the checks that they fit together, and the shape that they make."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from tuner.core.dtypes import FLOATS, FP8, INDICES
from tuner.core.errors import BadInput, quoted
from tuner.kernels.moe.activations import ACTIVATION, ACTIVATIONS, Activation
from tuner.kernels.quant.arguments import Scales, packing_of, read_scales, weight_shape
from tuner.kernels.quant.base import QuantScheme
from tuner.kernels.quant.packing import Packing
from tuner.kernels.quant.scheme import BLOCK, FP8_CHANNEL, INT4_SCHEMES, UNQUANTIZED
from tuner.kernels.runtime.plan import Call, Operand, Output


class Tensors(NamedTuple):
    x: Any
    w1: Any
    w2: Any
    topk_weights: Any
    topk_ids: Any
    out: Any = None
    expert_map: Any = None
    w1_bias: Any = None
    w2_bias: Any = None
    w1_scale: Any = None
    w2_scale: Any = None
    a1_scale: Any = None
    a2_scale: Any = None


class Options(NamedTuple):
    activation: str = "silu"
    apply_router_weight_on_input: bool = False
    global_num_experts: int | None = -1
    gemm1_alpha: float | None = None
    gemm1_beta: float | None = None
    gemm1_clamp_limit: float | None = None
    w1_packing: str | None = None
    w2_packing: str | None = None


@dataclass(frozen=True)
class Layer:
    """What a checked call asks for."""

    m: int
    experts: int
    global_experts: int
    n: int
    k: int
    top_k: int
    dtype: str
    scheme: QuantScheme
    activation: Activation
    weights_on_input: bool

    @classmethod
    def of(cls, call: Call) -> "Layer":
        x, activation = call.operands["x"], activation_of(call.options)
        experts, k, n = _check_weights(call, activation)
        return cls(
            m=x.shape[0], experts=experts, global_experts=_global_experts(call, experts), n=n, k=k,
            top_k=_top_k(call), dtype=x.dtype, scheme=_scheme(call), activation=activation,
            weights_on_input=bool(call.options["apply_router_weight_on_input"]),
        )  # fmt: skip

    @property
    def up_offset(self) -> int:
        """Rows of w1 from a gate row to its up row."""
        return 1 if self.activation.interleaved else self.n

    @property
    def row_step(self) -> int:
        """Rows of w1 from a gate row to the next."""
        return 2 if self.activation.interleaved else 1


def fields_of(call: Call) -> dict[str, Any]:
    layer = Layer.of(call)
    fields = {name: getattr(layer, name) for name in ("m", "experts", "n", "k", "top_k", "dtype")}
    return {**fields, "quant": layer.scheme.name, "activation": call.options["activation"]}


def outputs(call: Call) -> dict[str, Output]:
    x = call.operands["x"]
    return {"out": Output(x.dtype, x.shape)}


def takes_layout(name: str, operand: Operand) -> bool:
    if name in ("x", "out"):
        return operand.strides[-1] == 1
    return operand.is_contiguous or name not in ("topk_weights", "topk_ids", "expert_map")


def activation_of(options: Any) -> Activation:
    name = ACTIVATION.parse(options["activation"])
    activation = ACTIVATIONS[name]
    for field, option in (("alpha", "alpha"), ("beta", "beta"), ("limit", "clamp_limit")):
        if (value := options[f"gemm1_{option}"]) is None:
            continue
        if activation.function != "silu" or not activation.gated:
            raise BadInput(f"gemm1_{option} is for silu and swigluoai, not for {name}")
        number = isinstance(value, int | float) and math.isfinite(value)
        if not number or (field == "limit" and value <= 0):
            kind = "a positive number" if field == "limit" else "a number"
            raise BadInput(f"gemm1_{option} must be {kind}, not {quoted(value)}")
        changes: dict[str, Any] = {field: float(value)}
        activation = activation._replace(**changes)
    return activation


def weight_scales(call: Call, name: str) -> Scales:
    """Of w1 or w2. Strides of zero if they are not fp8."""
    if call.operands[name].dtype not in FP8:
        return Scales(UNQUANTIZED, (0,))
    scales = call.operands.get(f"{name}_scale")
    return read_scales(f"{name}_scale", call.operands[name], scales, BLOCK)


def _check_weights(call: Call, activation: Activation) -> tuple[int, int, int]:
    x = call.operands["x"]
    w1, w2 = (call.operands[n]._replace(shape=weight_shape(call, n)) for n in ("w1", "w2"))
    is_packed = packing_of(call, "w1") is not None
    if is_packed != (packing_of(call, "w2") is not None):
        raise BadInput("w1 and w2 must both be packed, or neither")
    if len(x.shape) != 2:
        raise BadInput(f"x must be [tokens, k], not {list(x.shape)}")
    if x.dtype not in FLOATS:
        raise BadInput(f"x must be bf16, fp16 or fp32, not {x.dtype}")
    if len(w2.shape) != 3 or w2.shape[1] != x.shape[1]:
        raise BadInput(f"w2 must be [experts, {x.shape[1]}, n] to match x, not {list(w2.shape)}")
    experts, k, n = w2.shape
    if w1.shape != (wanted := (experts, activation.parts * n, k)):
        kind = "a gated" if activation.gated else "an ungated"
        raise BadInput(
            f"w1 must be {list(wanted)} to match w2 under {kind} activation, not {list(w1.shape)}"
        )
    if w1.dtype != w2.dtype:
        raise BadInput(f"w1 has dtype {w1.dtype}, but w2 has {w2.dtype}")
    if w1.dtype != x.dtype and w1.dtype not in FP8 and not is_packed:
        raise BadInput(f"x has dtype {x.dtype}, but w1 and w2 have {w1.dtype}")
    for name, weights in (("w1_bias", w1), ("w2_bias", w2)):
        bias = call.operands.get(name)
        if bias and (bias.shape != weights.shape[:2] or bias.dtype not in FLOATS):
            raise _mismatch(name, f"floats {list(weights.shape[:2])}", bias)
    return experts, k, n


def _top_k(call: Call) -> int:
    x, weights, ids = (call.operands[name] for name in ("x", "topk_weights", "topk_ids"))
    if len(ids.shape) != 2 or ids.shape[0] != x.shape[0] or ids.dtype not in INDICES:
        raise _mismatch("topk_ids", f"int32 or int64 [{x.shape[0]}, top_k]", ids)
    if weights.shape != ids.shape or weights.dtype not in FLOATS:
        raise _mismatch("topk_weights", f"floats {list(ids.shape)}", weights)
    return ids.shape[1]


def _global_experts(call: Call, experts: int) -> int:
    expert_map, said = call.operands.get("expert_map"), call.options["global_num_experts"]
    if expert_map and (len(expert_map.shape) != 1 or expert_map.dtype not in INDICES):
        raise _mismatch("expert_map", "int32 or int64 [global experts]", expert_map)
    found = expert_map.shape[0] if expert_map else experts
    # vLLM counts only the routed experts, and fused shared ones come after those.
    if said not in (-1, None) and said not in range(1, found + 1):
        source = "expert_map has" if expert_map else "there is no expert_map, and w1 has"
        raise BadInput(f"global_num_experts is {quoted(said)}, but {source} {found}")
    return found


def _scheme(call: Call) -> QuantScheme:
    operands = call.operands
    if operands["w1"].dtype not in FP8:
        first, second = packing_of(call, "w1"), packing_of(call, "w2")
        if given := [name for name in operands if name.endswith("_scale")]:
            kind = "packed ones" if first else operands["w1"].dtype
            raise BadInput(f"{given[0]} goes with fp8 weights, not with {kind}")
        return _packed_scheme(first, second) if first and second else UNQUANTIZED
    up, down = (weight_scales(call, name).scheme for name in ("w1", "w2"))
    if up.block != down.block:
        raise BadInput("w1_scale and w2_scale must both be in blocks, or neither")
    for name in ("a1_scale", "a2_scale"):
        scale = operands.get(name)
        if scale and (up.block or scale.dtype != "fp32" or scale.span != 1):
            raise BadInput(f"{name} must be one fp32 number, and the weights not in blocks")
    return up if up == down else FP8_CHANNEL  # a scale for the tensor serves each channel


def _packed_scheme(up: Packing, down: Packing) -> QuantScheme:
    if up.scheme == down.scheme:
        return up.scheme
    if up.scheme.codes == down.scheme.codes == "int4" and up.groups == down.groups == 1:
        return INT4_SCHEMES[-1]  # a whole row may happen to be as long as a group
    raise BadInput(f"w1 is packed as {up.scheme.name}, but w2 as {down.scheme.name}")


def _mismatch(name: str, wanted: str, given: Operand) -> BadInput:
    return BadInput(f"{name} must be {wanted}, not {given.dtype} {list(given.shape)}")
