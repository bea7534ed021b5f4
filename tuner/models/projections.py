"""A module's linear layers, as vLLM fuses them and splits them over ranks."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from tuner.core.fields import cdiv
from tuner.kernels.quant.scheme import UNQUANTIZED
from tuner.models.calls import Calls
from tuner.models.modules import Module
from tuner.models.quantization import Unsupported, on_rank

_VOCABULARY_PADDING = 64

# vLLM's name for a projection, by the end of its path in transformers. The first match holds.
_ALIASES = {
    "q_proj": r"query|q_gate_proj",
    "k_proj": r"self\.key",
    "v_proj": r"self\.value",
    "qkv_proj": r"query_key_value|c_attn|W?qkv",
    "o_proj": r"attention\.output\.dense|(self_)?att(n|ention)\.(out_proj|c_proj|proj|dense|Wo)",
    "gate_proj": r"w1",
    "gate_up_proj": r"(shared_mlp\.input_linear|Wi)",
    "up_proj": r"w3|(linear_)?fc1|c_fc|fc_in|dense_h_to_4h|intermediate\.dense|merger\.mlp\.0",
    "down_proj": (
        r"w2|(linear_)?fc2|c_proj|fc_out|dense_4h_to_h|output\.dense|Wo|output_linear"
        r"|merger\.mlp\.2"
    ),
    "router": r"gate|router(\.(proj|gate|layer|classifier))?",
}
_ALIAS = re.compile(
    r"(?:^|\.)(?:" + "|".join(f"(?P<{name}>{ends})" for name, ends in _ALIASES.items()) + ")$"
)


class Split(Enum):
    COLUMN = auto()
    ROW = auto()
    REPLICATED = auto()


_NAMES_BY_SPLIT = {
    Split.COLUMN: """q_proj k_proj v_proj qkv_proj q_b_proj kv_b_proj o_a_proj output_gate
        gate_proj up_proj gate_up_proj in_proj in_proj_qkv in_proj_z in_proj_qkvz in_proj_a
        in_proj_b in_proj_ba a_proj b_proj f_proj g_proj f_b_proj g_b_proj dt_proj linear_left
        per_layer_model_projection""",
    Split.ROW: "o_proj o_b_proj out_proj down_proj x_proj linear_right",
    Split.REPLICATED: """router shared_expert_gate q_a_proj kv_a_proj_with_mqa kv_proj f_a_proj
        g_a_proj fc1_latent_proj fc2_latent_proj routed_expert_down_proj routed_expert_up_proj
        per_layer_input_gate per_layer_projection""",
}
_SPLITS = {name: split for split, names in _NAMES_BY_SPLIT.items() for name in names.split()}
_REPLICATED_INSIDE = re.compile(r"\.(indexer|compressor|altup)\.")
# Inside these, a familiar name is no part of a tensor-parallel pair.
_UNKNOWN_INSIDE = re.compile(r"(norm|(?<!forget_)gate|qkv_proj|o_proj)\.")


class Fusion(NamedTuple):
    name: str
    members: tuple[str, ...]
    beside: str = ""  # a sibling without which they are not fused
    alignment: int = 1  # of one rank's rows


_FUSIONS = (
    Fusion("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    Fusion("gate_up_proj", ("gate_proj", "up_proj")),
    Fusion("fused_qkv_a_g_proj", ("q_a_proj", "kv_a_proj_with_mqa", "output_gate")),
    Fusion("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    Fusion("fused_wqa_wkv", ("q_a_proj", "kv_proj")),
    Fusion("fused_wkv_wgate", ("kv_proj", "gate_proj")),
    Fusion("wk_weights_proj", ("wk", "weights_proj")),
)
RECURRENT_FUSIONS = (
    Fusion("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    Fusion("in_proj_ba", ("in_proj_b", "in_proj_a")),
    Fusion("in_proj_qkvg", ("q_proj", "k_proj", "v_proj", "g_proj"), beside="a_proj"),
    Fusion(
        "in_proj_qkvgfab",
        ("q_proj", "k_proj", "v_proj", "g_proj", "f_a_proj", "b_proj"),
        alignment=16,
    ),
)
_NEVER_QUANTIZED = (
    *("router", "shared_expert_gate", "wk_weights_proj", "weights_proj", "fused_wkv_wgate"),
)
_PROBLEMS = {
    "o_a_proj": "vLLM multiplies it group by group, in a batched product",
    "fused_wkv_wgate": "vLLM multiplies it with torch.mm",
}
_FP32_ROUTERS = ("afmoe", "glm4_moe", "mimo_v2_flash", "minimax_m2", "nemotron_h")
_TOWER_LAYERS = {
    "qkv_proj": "attn.qkv",
    "o_proj": "attn.proj",
    "up_proj": "mlp.linear_fc1",
    "gate_up_proj": "mlp.linear_fc1",
    "down_proj": "mlp.linear_fc2",
}


class Scope(NamedTuple):
    """What the projections of one part of a model share."""

    token_counts: Sequence[int]
    is_tower: bool = False
    is_verbatim: bool = False  # vLLM runs transformers' modules: not fused, and on every rank


def linears_of(module: Module) -> dict[str, Module]:
    """Its linear children under vLLM's names, with those of KDA's forget gate."""
    children = list(module.children.values())
    if gate := module.children.get("forget_gate"):
        children += gate.children.values()
    linears: dict[str, Module] = {}
    for child in children:
        if child.is_linear:
            name = found.lastgroup if (found := _ALIAS.search(child.path)) else None
            linears[name if name and name not in linears else child.name] = child
    return linears


def add_projections(
    calls: Calls,
    linears: Mapping[str, Module],
    scope: Scope,
    rows: Mapping[str, int],
    fusions: Sequence[Fusion] = _FUSIONS,
) -> None:
    """`rows` gives one rank's n for the projections that are not split evenly."""
    fusions = () if scope.is_verbatim else fusions
    for fusion in _group(linears, fusions):
        members = {name: linears[name] for name in fusion.members}
        shards = (_shard(calls, name, each, scope, rows) for name, each in members.items())
        if len(known := [shard for shard in shards if shard]) == len(members):
            n = cdiv(sum(n for n, _ in known), fusion.alignment) * fusion.alignment
            _add_linear(calls, fusion.name, list(members.values()), n, known[0][1], scope)
        else:
            for member in members.values():
                calls.leave_out(member.path, "The split over ranks is not known")


def add_head(calls: Calls, head: Module) -> None:
    padded = cdiv(head.n, _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    rows = calls.shard(padded, "the padded vocabulary")
    _add_linear(calls, "lm_head", [head], rows, head.k, Scope(calls.serving.logit_counts()))


def _group(linears: Mapping[str, Module], fusions: Sequence[Fusion]) -> list[Fusion]:
    """Every linear in one group, in the module's order."""
    groups: dict[str, Fusion] = {}
    for fusion in fusions:
        members = fusion.members
        if (
            all(name in linears and name not in groups for name in members)
            and len({linears[name].k for name in members}) == 1
            and (not fusion.beside or fusion.beside in linears)
        ):
            groups |= dict.fromkeys(members, fusion)
    return list(dict.fromkeys(groups.get(name, Fusion(name, (name,))) for name in linears))


def _shard(
    calls: Calls, name: str, linear: Module, scope: Scope, rows: Mapping[str, int]
) -> tuple[int, int] | None:
    """One rank's n and k, if they are known."""
    n, k, split = linear.n, linear.k, _SPLITS.get(name)
    is_replicated = split is Split.REPLICATED or _REPLICATED_INSIDE.search(linear.path)
    if calls.serving.tp == 1 or scope.is_verbatim or is_replicated:
        return n, k
    if name in rows:
        return rows[name], k
    if split is None or _UNKNOWN_INSIDE.search(linear.path):
        return None
    if split is Split.COLUMN:
        return calls.shard(n, f"the width of {name}"), k
    return n, calls.shard(k, f"the width of {name}")


def _add_linear(
    calls: Calls, name: str, members: Sequence[Module], n: int, k: int, scope: Scope
) -> None:
    path = members[0].path
    paths = [member.path for member in members]
    if len(members) > 1:
        paths.append(path.removesuffix(members[0].name) + name)
    layer = _layer_name(name, path, scope)
    scheme = on_rank(calls.quantization.scheme_of(paths, only_if_named=name == "lm_head"), k)
    if name in _NEVER_QUANTIZED:
        scheme = UNQUANTIZED
    if isinstance(scheme, Unsupported):
        calls.leave_quantized(layer, scheme)
        return
    problem = _PROBLEMS.get(name) or calls.problem_of("linear", scheme)
    if name == "router" and calls.model.text.model_type() in _FP32_ROUTERS:
        problem = "vLLM computes this router in fp32, or with a kernel of its own"
    calls.add(layer, "linear", {"n": n, "k": k, "quant": scheme.name}, scope.token_counts, problem)


def _layer_name(name: str, path: str, scope: Scope) -> str:
    if scope.is_tower:
        short = _TOWER_LAYERS.get(name, name)
        return "vision " + (short.replace("mlp.", "merger.") if "merger" in path else short)
    holders = re.findall(r"\.(shared|indexer|compressor)(?:_experts?|_mlp)?(?=\.)", path)
    return f"{holders[-1]} {name}" if holders else name
