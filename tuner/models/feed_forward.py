"""The second half of each block: a dense MLP, or a router with its experts."""

from collections import Counter
from collections.abc import Sequence

from tuner.core.errors import BadInput
from tuner.core.fields import cdiv
from tuner.kernels.moe.activations import ACTIVATION
from tuner.kernels.quant.scheme import BLOCK
from tuner.models.families import Family, model_type
from tuner.models.parts import Parts, modules
from tuner.models.section import Section


def add_feed_forward(parts: Parts, text: Section, family: Family) -> None:
    sparse = _sparse_blocks(text)
    if dense := sorted(set(range(text.depth())) - set(sparse)):
        usual = None if family.gated else 4 * text.size("hidden_size")
        width = text.size("intermediate_size_mlp", 0) or text.size("intermediate_size", usual)
        _add_mlp(parts, text, "", width, modules(dense, "mlp"), family.gated)
    if not sparse:
        return
    hidden, experts = text.size("hidden_size"), text.size("num_experts")
    width = text.size("moe_intermediate_size", 0) or text.size("intermediate_size")
    parts.plain_linear("router", experts, hidden, len(sparse))
    _add_experts(parts, text, family, width, sparse)
    shared_experts = text.size("n_shared_experts", int(model_type(text) == "llama4"))
    if shared := text.size("shared_expert_intermediate_size", shared_experts * width):
        name = "mlp.shared_experts" if text.get("n_shared_experts") else "mlp.shared_expert"
        _add_mlp(parts, text, "shared ", shared, modules(sparse, name), family.gated)
        if family.shared_gate:
            parts.plain_linear("shared_expert_gate", 1, hidden, len(sparse))


def _sparse_blocks(text: Section) -> list[int]:
    if not text.size("num_experts", 0):
        return []
    step = text.size("decoder_sparse_step", 1) * text.size("interleave_moe_layer_step", 1)
    frequency, dense = text.get("moe_layer_freq"), text.items("mlp_only_layers")
    if isinstance(frequency, list):
        dense, period = [block for block, sparse in enumerate(frequency) if not sparse], 1
    else:
        period = text.size("moe_layer_freq", 1)
    return [
        block
        for block in range(text.size("first_k_dense_replace", 0), text.depth())
        if (block + 1) % step == 0 and block % period == 0 and block not in dense
    ]


def _add_mlp(
    parts: Parts, text: Section, label: str, width: int, paths: Sequence[str], gated: bool
) -> None:
    hidden, own = text.size("hidden_size"), parts.shard(width, f"the {label}MLP's width")
    name, rows = ("gate_up_proj", 2 * own) if gated else ("up_proj", own)
    parts.linear(label + name, rows, hidden, [f"{path}.up_proj" for path in paths])
    parts.linear(f"{label}down_proj", hidden, own, [f"{path}.down_proj" for path in paths])


def _add_experts(
    parts: Parts, text: Section, family: Family, width: int, blocks: Sequence[int]
) -> None:
    experts, top_k = text.size("num_experts"), text.size("num_experts_per_tok")
    if top_k > experts:
        raise BadInput(f"num_experts_per_tok ({top_k}) is more than the {experts} experts")
    try:
        activation = ACTIVATION.parse(family.activation or text.word("hidden_act", "silu"))
    except BadInput as error:
        parts.uncovered.append(f"The experts are left out: their {error}.")
        return
    counts, n = _split_experts(parts, experts, width)
    sizes = {"n": n, "k": text.size("hidden_size"), "top_k": top_k, "activation": activation}
    quantization, paths = parts.quantization, modules(blocks, "mlp.experts.0.up_proj")
    for quantized, repeats in Counter(map(quantization.applies_to, paths)).items():
        quant = quantization.scheme if quantized else "none"
        if quant == "mxfp4":
            # Such checkpoints are widely served dequantized, and transformers loads them so.
            parts.uncovered.append(
                f"The experts are in mxfp4, which tuner has no kernel for. They are planned last, "
                f"in {parts.serving.dtype}, which serves only a dequantized checkpoint."
            )
            quant, repeats = "none", 0
        elif quantized and not quantization.is_covered:
            parts.left_quantized.append("experts")
            continue
        elif quant == "fp8_block" and n % BLOCK and parts.serving.tp > 1:
            parts.uncovered.append(
                f"vLLM cannot split fp8 blocks of {BLOCK} into experts of width {n}: "
                "serve with fewer ranks, or with expert parallelism."
            )
        for count in counts:
            fields = {**sizes, "experts": count, "quant": quant}
            parts.over_tokens("experts", "moe", fields, repeats)


def _split_experts(parts: Parts, experts: int, width: int) -> tuple[list[int], int]:
    """How many experts the ranks hold, and how wide each is there."""
    tp = parts.serving.tp
    if not parts.serving.expert_parallel:
        return [experts], parts.shard(width, "an expert's width")
    if tp > experts:
        raise BadInput(f"{experts} experts cannot be spread over {tp} ranks")
    return sorted({cdiv(experts, tp), experts // tp}), width
