"""The modules of a standard transformer, from its config alone.

This spares the commonest models the import of transformers, and is what is left of a plan when
transformers cannot build the model.
"""

from collections.abc import Iterator

from tuner.core.errors import BadInput
from tuner.models.config import Section
from tuner.models.modules import Module

HEAD = "lm_head"
ENCODERS = ("bert", "roberta", "xlm-roberta")

_UNGATED = (
    *ENCODERS,
    *("gpt2", "gpt_neox", "gpt_bigcode", "opt", "phi", "starcoder2", "nemotron", "arcee"),
)
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_DECODER = (*_SIZES, "vocab_size", "max_position_embeddings")
_GQA = (*_DECODER, "num_key_value_heads")
_MOE = (*_GQA, "num_experts", "num_experts_per_tok")
# The types that are standard, and the fields whose defaults only transformers knows.
_EXACT = {
    "llama": _DECODER,
    "qwen2": _GQA,
    "qwen3": (*_GQA, "head_dim"),
    "mixtral": _MOE,
    "qwen3_moe": (*_MOE, "moe_intermediate_size"),
    "internlm2": (),  # transformers has no class for these two
    "deepseek": (),
}


def is_standard(config: Section) -> bool:
    needed = _EXACT.get(config.word("model_type"))
    if needed is None or config.flag("use_sliding_window"):
        return False
    return all(config.get(name) is not None for name in needed)


def text_modules(config: Section, text: Section) -> Iterator[Module]:
    hidden, sparse = text.size("hidden_size"), _sparse_blocks(text)
    gated = text.model_type() not in _UNGATED
    for block, layer_type in enumerate(_layer_types(text)):
        path = f"model.layers.{block}"
        yield from _mixer(f"{path}.self_attn", text, layer_type)
        if block in sparse:
            yield from _moe(f"{path}.mlp", text)
        else:
            width = text.size("intermediate_size", None if gated else 4 * hidden)
            yield from _mlp(f"{path}.mlp", hidden, text.size("intermediate_size_mlp", width), gated)
    if text.model_type() not in ENCODERS:
        vocabulary = text.size("vocab_size", config.size("vocab_size", 0) or None)
        yield Module.linear(HEAD, vocabulary, hidden)


def tower_modules(vision: Section) -> Iterator[Module]:
    hidden = vision.size("embed_dim", 0) or vision.size("hidden_size")
    heads = vision.size("num_attention_heads")
    width = vision.size("intermediate_size", 0) or hidden * vision.size("mlp_ratio")
    for block in range(vision.depth()):
        path = f"visual.blocks.{block}"
        yield Module(f"{path}.attn", "Attention", attributes={"num_heads": heads})
        yield Module.linear(f"{path}.attn.qkv", 3 * hidden, hidden)
        yield Module.linear(f"{path}.attn.proj", hidden, hidden)
        yield from _mlp(f"{path}.mlp", hidden, width, vision.word("hidden_act") == "silu")


def _layer_types(text: Section) -> list[str]:
    depth = text.depth()
    if listed := text.items("layer_types"):
        if len(listed) < depth:
            raise BadInput(f"layer_types has {len(listed)} entries for {depth} layers")
        return [str(layer_type).lower() for layer_type in listed[:depth]]
    windowed = text.flag("use_sliding_window", not text.model_type().startswith("qwen"))
    if not (windowed and text.size("sliding_window", 0)):
        return ["full_attention"] * depth
    first, period = text.size("max_window_layers", 0), text.size("sliding_window_pattern", 0)
    is_full = (block < first or (period and (block + 1) % period == 0) for block in range(depth))
    return ["full_attention" if full else "sliding_attention" for full in is_full]


def _mixer(path: str, text: Section, layer_type: str) -> Iterator[Module]:
    hidden, heads = text.size("hidden_size"), text.size("num_attention_heads")
    attributes: dict[str, object] = {"layer_type": layer_type, "num_heads": heads}
    if layer_type.removesuffix("_attention") not in ("attention", "full", "sliding", "chunked"):
        yield Module(path, "Unknown", attributes=attributes)
        return
    if kv_rank := text.size("kv_lora_rank", 0):
        nope, rope = text.size("qk_nope_head_dim"), text.size("qk_rope_head_dim")
        v_dim, q_rank = text.size("v_head_dim"), text.size("q_lora_rank", 0)
        shapes = {"q_a_proj": (q_rank, hidden)} if q_rank else {}
        shapes["q_b_proj" if q_rank else "q_proj"] = heads * (nope + rope), q_rank or hidden
        shapes["kv_a_proj_with_mqa"] = kv_rank + rope, hidden
        shapes["kv_b_proj"] = heads * (nope + v_dim), kv_rank
    else:
        kv_heads = text.size("num_key_value_heads", 1 if text.flag("multi_query") else heads)
        dim = attributes["head_dim"] = text.size("head_dim", max(hidden // heads, 1))
        v_dim = text.size("v_head_dim", dim)
        shapes = {"q_proj": (heads * dim * (1 + text.flag("attn_output_gate")), hidden)}
        shapes |= {"k_proj": (kv_heads * dim, hidden), "v_proj": (kv_heads * v_dim, hidden)}
    yield Module(path, "Attention", attributes=attributes | {"v_head_dim": v_dim})
    for name, (n, k) in (shapes | {"o_proj": (hidden, heads * v_dim)}).items():
        yield Module.linear(f"{path}.{name}", n, k)


def _sparse_blocks(text: Section) -> set[int]:
    if not text.size("num_experts", 0):
        return set()
    step = text.size("decoder_sparse_step", 1) * text.size("interleave_moe_layer_step", 1)
    frequency = text.get("moe_layer_freq")
    if isinstance(frequency, list):
        dense, period = {block for block, sparse in enumerate(frequency) if not sparse}, 1
    else:
        dense = {block for block in text.items("mlp_only_layers") if isinstance(block, int)}
        period = text.size("moe_layer_freq", 1)
    blocks = range(text.size("first_k_dense_replace", 0), text.depth())
    return {block for block in blocks if (block + 1) % step == 0 and block % period == 0} - dense


def _mlp(path: str, hidden: int, width: int, gated: bool = True) -> Iterator[Module]:
    if gated:
        yield Module.linear(f"{path}.gate_proj", width, hidden)
    yield Module.linear(f"{path}.up_proj", width, hidden)
    yield Module.linear(f"{path}.down_proj", hidden, width)


def _moe(path: str, text: Section) -> Iterator[Module]:
    hidden, experts = text.size("hidden_size"), text.size("num_experts")
    width = text.size("moe_intermediate_size", 0) or text.size("intermediate_size")
    weights = {"gate_up_proj": (experts, 2 * width, hidden), "down_proj": (experts, hidden, width)}
    yield Module.linear(f"{path}.gate", experts, hidden)
    yield Module(f"{path}.experts", "Experts", weights)
    count = text.size("n_shared_experts", 0)
    if shared := text.size("shared_expert_intermediate_size", count * width):
        yield from _mlp(f"{path}.shared_expert{'s' if count else ''}", hidden, shared)
