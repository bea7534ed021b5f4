"""What a config.json does not say about its model, by `model_type`."""

from typing import NamedTuple

from tuner.models.section import Section


class Family(NamedTuple):
    encoder: bool = False  # no mask, no cache and no logits
    gated: bool = True  # the MLP has a gate beside its up projection
    output_gate: bool = False  # the query projection is doubled, to gate attention's output
    shared_gate: bool = False  # a linear of one row weighs the shared expert
    full_every: int = 0  # one block in so many sees the whole context
    activation: str = ""  # of the experts, where `hidden_act` is wrong about it


_PLAIN = (
    *("llama", "mistral", "ministral", "ministral3", "mixtral", "phi3", "granite", "olmo", "olmo2"),
    *("olmo3", "olmoe", "qwen2", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_vl"),
    *("qwen3_vl_moe", "deepseek", "deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm"),
    *("glm4", "glm4_moe", "gemma", "internlm2", "smollm3", "cohere", "stablelm", "llama4"),
    "granitemoe",
)
_UNGATED = ("gpt2", "gpt_neox", "gpt_bigcode", "opt", "phi", "starcoder2", "nemotron", "arcee")
_HYBRID = Family(output_gate=True, shared_gate=True, full_every=4)

_FAMILIES = {
    **dict.fromkeys(_PLAIN, Family()),
    **dict.fromkeys(_UNGATED, Family(gated=False)),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), Family(encoder=True, gated=False)),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), _HYBRID),
    "qwen2_moe": Family(shared_gate=True),
    "gemma2": Family(full_every=2),
    "gemma3": Family(full_every=6),
    "gpt_oss": Family(full_every=2, activation="swigluoai"),
}


def model_type(text: Section) -> str:
    return text.word("model_type").removesuffix("_text")


def family_of(text: Section) -> Family | None:
    return _FAMILIES.get(model_type(text))
