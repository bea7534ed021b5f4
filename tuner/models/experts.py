"""A block's routed experts, cut by tensor parallelism or dealt out whole."""

import re
from typing import NamedTuple

from tuner.core.errors import BadInput
from tuner.core.fields import cdiv
from tuner.kernels.moe.activations import ACTIVATION
from tuner.kernels.quant.packing import SLAB
from tuner.kernels.quant.scheme import MXFP4
from tuner.models.calls import Calls
from tuner.models.config import Section
from tuner.models.modules import Module
from tuner.models.quantization import Unsupported, on_rank

_PLAIN_ACTIVATION = re.compile(r"Activation$|GELU|SiLU|ReLU")
# Checkpoints name the stack of experts, or each expert's projections.
_STORED_NAMES = ("gate_up_proj", "0.gate_proj", "0.up_proj", "0.w1")


class _Stack(NamedTuple):
    experts: int
    n: int
    k: int
    gated: bool


def add_experts(calls: Calls, module: Module, holder: Module) -> None:
    if (stack := _read_stack(module)) is None:
        calls.leave_out(module.path, "tuner's MoE kernel does not take experts of this form")
        return
    text = calls.model.text
    routers = (each.size("top_k") for each in (holder, *holder.children.values()))
    if not (top_k := max(routers) or text.size("num_experts_per_tok", 0)):
        calls.leave_out(module.path, "The config has no num_experts_per_tok")
        return
    if top_k > stack.experts:
        raise BadInput(f"num_experts_per_tok ({top_k}) is more than the {stack.experts} experts")
    try:
        activation = ACTIVATION.parse(_activation(module, text, stack.gated))
    except BadInput as error:
        calls.notes.append(f"The experts are left out: their {error}.")
        return
    counts, n = _split(calls, stack)
    scheme = on_rank(calls.quantization.scheme_of(_stored_paths(module)), n, stack.k)
    if scheme == MXFP4 and text.model_type() == "gpt_oss":  # each rank gets whole groups
        n = cdiv(n, SLAB) * SLAB
    if isinstance(scheme, Unsupported):
        calls.leave_quantized("experts", scheme)
        return
    if scheme.block and n % scheme.block and calls.serving.tp > 1:
        calls.notes.append(
            f"vLLM cannot split fp8 blocks of {scheme.block} into experts of width {n}: "
            "serve with fewer ranks, or with expert parallelism."
        )
    fields = {"n": n, "k": stack.k, "top_k": top_k, "activation": activation, "quant": scheme.name}
    for count in counts:
        tokens = calls.serving.token_counts()
        calls.add(
            "experts", "moe", fields | {"experts": count}, tokens, calls.problem_of("moe", scheme)
        )


def _stored_paths(module: Module) -> list[str]:
    return [f"{module.path}.{name}" for name in _STORED_NAMES]


def _read_stack(module: Module) -> _Stack | None:
    gated = "gate_up_proj" in module.weights
    up = module.weights.get("gate_up_proj" if gated else "up_proj", ())
    down = module.weights.get("down_proj", ())
    is_plain = all(_PLAIN_ACTIVATION.search(each.kind) for each in module.children.values())
    if len(up) != 3 or len(down) != 3 or not is_plain:
        return None
    experts, k, n = down
    is_transposed = up[2] == 2 * k if gated else module.attributes.get("is_transposed")
    if is_transposed and (not gated or up[1] == n):
        n, k = k, n
    return _Stack(experts, n, k, gated)


def _activation(module: Module, text: Section, gated: bool) -> str:
    """gpt-oss and MiniMax M3 compute theirs inline, whatever `hidden_act` says."""
    if text.model_type() == "gpt_oss":
        return "swigluoai"
    if "swiglu_alpha" in module.attributes:
        return "swigluoai_uninterleave"
    stated = text.word("mlp_hidden_act") or text.word("hidden_act", "silu")
    if gated:
        return "gated relu2" if stated == "relu2" else stated
    return ACTIVATION.parse(stated).removesuffix("_no_mul") + "_no_mul"


def _split(calls: Calls, stack: _Stack) -> tuple[list[int], int]:
    """How many experts the ranks hold, and how wide each is there."""
    tp = calls.serving.tp
    if not calls.serving.expert_parallel:
        return [stack.experts], calls.shard(stack.n, "an expert's width")
    if tp > stack.experts:
        raise BadInput(f"{stack.experts} experts cannot be spread over {tp} ranks")
    return sorted({cdiv(stack.experts, tp), stack.experts // tp}), stack.n
