"""The first half of each block: attention of any kind, and the projections around it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tuner.core.dtypes import nbytes
from tuner.core.errors import BadInput
from tuner.core.fields import cdiv, dtype_field
from tuner.models.families import Family
from tuner.models.parts import Parts, modules
from tuner.models.section import Section
from tuner.models.serving import Batch

_FULL, _SLIDING, _CHUNKED, _LINEAR = "full", "sliding", "chunked", "linear"


def add_mixers(parts: Parts, text: Section, family: Family) -> None:
    blocks: dict[str, list[int]] = defaultdict(list)
    for block, kind in enumerate(_kinds(text, family)):
        blocks[kind].append(block)
    softmax = {kind: blocks.pop(kind) for kind in (_FULL, _SLIDING, _CHUNKED) if kind in blocks}
    state_bytes = 0
    if _LINEAR in blocks and text.get("linear_num_value_heads"):
        state_bytes = _add_delta_net(parts, text, blocks.pop(_LINEAR))
    for kind, others in blocks.items():
        parts.uncovered.append(
            f"{len(others)} {kind} layers are left out: tuner has no such kernel."
        )
    every = sorted(block for each in softmax.values() for block in each)
    if every and text.size("kv_lora_rank", 0):
        _add_latent(parts, text, every)
    elif every:
        heads = _add_projections(parts, text, family, every)
        for kind, its_blocks in softmax.items():
            if family.encoder:
                prompts = parts.serving.prompts(parts.serving.max_model_len)
                parts.attention(
                    "attention", prompts, len(its_blocks), **heads, page=0, causal=False
                )
            else:
                cached = heads | {"page": _page(parts, heads, state_bytes)}
                _add_cached(parts, text, kind, len(its_blocks), cached)


def _kinds(text: Section, family: Family) -> list[str]:
    depth = text.depth()
    if listed := text.items("layer_types"):
        if len(listed) < depth:
            raise BadInput(f"layer_types has {len(listed)} entries for {depth} layers")
        kinds = (str(kind).lower().removesuffix("_attention") for kind in listed[:depth])
        return [_FULL if kind == "attention" else kind for kind in kinds]
    if text.get("linear_num_value_heads"):
        other, period = _LINEAR, text.size("full_attention_interval", family.full_every)
    elif text.size("attention_chunk_size", 0):
        other, period = _CHUNKED, text.size("no_rope_layer_interval", 4)
    elif text.flag("use_sliding_window", True) and text.size("sliding_window", 0):
        if first := text.size("max_window_layers", 0):
            return [_SLIDING if block >= first else _FULL for block in range(depth)]
        other, period = _SLIDING, text.size("sliding_window_pattern", family.full_every)
    else:
        return [_FULL] * depth
    return [_FULL if period and (block + 1) % period == 0 else other for block in range(depth)]


def _add_projections(
    parts: Parts, text: Section, family: Family, blocks: Sequence[int]
) -> dict[str, Any]:
    """Returns the heads of one rank."""
    hidden, all_heads = text.size("hidden_size"), text.size("num_attention_heads")
    all_kv_heads = text.size("num_key_value_heads", 1 if text.flag("multi_query") else all_heads)
    heads, tp = parts.shard(all_heads, "num_attention_heads"), parts.serving.tp
    # With more ranks than KV heads, each head is copied to several ranks.
    kv_heads = 1 if tp % all_kv_heads == 0 else parts.shard(all_kv_heads, "num_key_value_heads")
    dim = text.size("head_dim", max(hidden // all_heads, 1))
    queries = heads * (1 + text.flag("attn_output_gate", family.output_gate))
    fused = (queries + 2 * kv_heads) * dim
    parts.linear("qkv_proj", fused, hidden, modules(blocks, "self_attn.q_proj"))
    parts.linear("o_proj", hidden, heads * dim, modules(blocks, "self_attn.o_proj"))
    return {"heads": heads, "kv_heads": kv_heads, "head_dim": dim}


def _add_cached(
    parts: Parts, text: Section, kind: str, repeats: int, heads: dict[str, Any]
) -> None:
    serving, context = parts.serving, parts.serving.max_model_len
    if kind == _CHUNKED:  # each chunk is launched as a sequence of its own
        context = min(context, text.size("attention_chunk_size"))
    window = text.size("sliding_window") if kind == _SLIDING else 0
    layer = "attention" if kind == _FULL else f"{kind} attention"
    batches = *serving.decodes(context), *serving.prompts(context), *serving.continuations(context)
    parts.attention(layer, batches, repeats, **heads, window=window, kv_dtype=serving.kv_dtype)


def _page(parts: Parts, heads: dict[str, Any], state_bytes: int) -> int:
    """Beside recurrent layers, vLLM enlarges a page until it is as large as one of their states."""
    serving = parts.serving
    token_bytes = 2 * heads["kv_heads"] * heads["head_dim"] * nbytes(serving.kv_dtype)
    return serving.block_size * max(cdiv(state_bytes, serving.block_size * token_bytes), 1)


def _add_latent(parts: Parts, text: Section, blocks: Sequence[int]) -> None:
    """MLA decodes on the compressed cache, and expands it to whole heads for prompts."""
    hidden, serving = text.size("hidden_size"), parts.serving
    heads = parts.shard(text.size("num_attention_heads"), "num_attention_heads")
    q_rank, kv_rank = text.size("q_lora_rank", 0), text.size("kv_lora_rank")
    plain, rotary = text.size("qk_nope_head_dim"), text.size("qk_rope_head_dim")
    v_dim, q_dim, latent = text.size("v_head_dim"), plain + rotary, kv_rank + rotary

    def project(name: str, n: int, k: int, stored_as: str = "") -> None:
        parts.linear(name, n, k, modules(blocks, f"self_attn.{stored_as or name}"))

    if q_rank:
        project("fused_qkv_a_proj", q_rank + latent, hidden, "q_a_proj")
        project("q_b_proj", heads * q_dim, q_rank)
    else:
        project("kv_a_proj_with_mqa", latent, hidden)
        project("q_proj", heads * q_dim, hidden)
    project("kv_b_proj", heads * (plain + v_dim), kv_rank)
    project("o_proj", hidden, heads * v_dim)

    context, repeats = serving.max_model_len, len(blocks)
    cache = {"kv_heads": 1, "kv_dtype": serving.kv_dtype, "page": serving.block_size}
    compressed = {"heads": heads, "head_dim": latent, "v_dim": kv_rank, **cache}
    whole = {"heads": heads, "kv_heads": heads, "head_dim": q_dim, "v_dim": v_dim, "page": 0}
    parts.attention("MLA decode", serving.decodes(context), repeats, **compressed)
    parts.attention("MLA prefill", serving.prompts(context), repeats, **whole)
    if context > (chunk := serving.max_num_batched_tokens):
        earlier = [Batch(1, chunk, context - chunk, chunk)]
        parts.attention("MLA context", earlier, repeats, **whole, causal=False)
    parts.uncovered.append("MLA's two batched products around a decode are left to torch.bmm.")
    if text.get("index_topk"):
        parts.uncovered.append("Sparse attention and its indexer are planned as dense MLA.")


def _add_delta_net(parts: Parts, text: Section, blocks: Sequence[int]) -> int:
    """Returns the bytes of one sequence's state in one block."""
    hidden = text.size("hidden_size")
    k_dim, v_dim = text.size("linear_key_head_dim"), text.size("linear_value_head_dim")
    k_heads = parts.shard(text.size("linear_num_key_heads"), "linear_num_key_heads")
    v_heads = parts.shard(text.size("linear_num_value_heads"), "linear_num_value_heads")
    keys, values = k_heads * k_dim, v_heads * v_dim
    inputs, gates = (modules(blocks, f"linear_attn.in_proj_{name}") for name in ("qkvz", "ba"))
    parts.linear("in_proj_qkvz", 2 * keys + 2 * values, hidden, inputs)
    parts.linear("in_proj_ba", 2 * v_heads, hidden, gates)
    parts.linear("out_proj", hidden, values, modules(blocks, "linear_attn.out_proj"))
    parts.uncovered.append(
        f"The recurrence of {len(blocks)} linear-attention layers is left out; "
        "their projections are planned."
    )
    dtype = parts.serving.dtype
    state_dtype = dtype_field("mamba_ssm_dtype").parse(text.word("mamba_ssm_dtype", dtype))
    convolved = (2 * keys + values) * (text.size("linear_conv_kernel_dim", 4) - 1)
    return convolved * nbytes(dtype) + values * k_dim * nbytes(state_dtype)
