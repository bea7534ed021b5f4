"""From a config to its model's modules, amended where vLLM's model differs from transformers'."""

from dataclasses import dataclass, field
from typing import Any

from tuner.core.errors import BadInput, quoted
from tuner.models import builder, standard
from tuner.models.config import Section
from tuner.models.modules import Module, tree

_AMENDED_SIZES = {"routed_expert_hidden_size"}


@dataclass
class Architecture:
    root: Module
    config: Section
    text: Section  # the text model's fields, with transformers' defaults
    head: str | None  # the path of the projection to logits
    is_encoder: bool
    layer_types: list[Any] = field(default_factory=list)
    uncovered: list[str] = field(default_factory=list)


def read_architecture(config: Section) -> Architecture:
    text, whole = config.text_model(), config.section("thinker_config") or config
    if text.get("num_hidden_layers") is not None:
        text.depth()
    architecture = _standard(whole, text) if standard.is_standard(config) else _built(whole, text)
    names = {module.name for module in architecture.root.walk()}
    if (vision := whole.section("vision_config")) and not any(map(_is_visual, names)):
        _add_standard_tower(architecture, vision)
    if whole.get("audio_config") and not any("audio" in name for name in names):
        architecture.uncovered.append("The audio encoder is left out.")
    if whole is not config:
        architecture.uncovered.append("Only the thinker is planned: the talker is left out.")
    return architecture


def _built(config: Section, text: Section) -> Architecture:
    """Tries the whole model, then its text model alone, and then takes it for a standard one."""
    built = _build(config)
    if not (problem := built.get("problem")):
        return _from_build(built, config, text)
    if text.fields is not config.fields and "problem" not in (built := _build(text)):
        architecture = _from_build(built, config, text)
        architecture.uncovered.append(
            f"The model type {quoted(config.word('model_type'))} is planned from its text model, "
            f"since {problem}. The projectors into that are left out."
        )
        return architecture
    try:
        architecture = _standard(config, text)
    except BadInput as error:
        raise BadInput(f"{error}, and {built['problem']}") from None
    architecture.uncovered.append(
        f"The model type {quoted(text.word('model_type'))} is unknown: {built['problem']}. Only "
        "standard attention, MLPs and experts are planned, with the sizes that the config states. "
        "They may differ from the model's, and any other layer is left out."
    )
    return architecture


def _build(config: Section) -> dict[str, Any]:
    if not (model_type := config.word("model_type")) and not config.items("architectures"):
        return {"problem": "the config has no model_type"}
    return builder.build({**config.fields, "model_type": model_type})


def _standard(config: Section, text: Section) -> Architecture:
    root = tree(standard.text_modules(config, text))
    return Architecture(root, config, text, standard.HEAD, text.model_type() in standard.ENCODERS)


def _is_visual(name: str) -> bool:
    return any(word in name for word in ("vision", "visual", "image"))


def _add_standard_tower(architecture: Architecture, vision: Section) -> None:
    try:
        architecture.root.children |= tree(standard.tower_modules(vision)).children
    except BadInput as error:
        architecture.uncovered.append(f"The vision tower is left out: {error}.")
    else:
        architecture.uncovered.append(
            "The vision tower is taken for a standard one, without its patch embedding and merger."
        )


def _from_build(built: dict[str, Any], config: Section, stated: Section) -> Architecture:
    root = tree(Module(**module) for module in built["modules"])
    text, layer_types = stated.over(built["resolved"]), built["resolved"].get("layer_types") or []
    architecture = Architecture(root, config, text, built["head"], built["is_encoder"], layer_types)
    for module in list(root.walk()):
        _amend_gemma4(module)
        if text.model_type() == "kimi_linear":
            _amend_kimi_k3(module, text)
    if ignored := [name for name in built["ignored"] if name not in _AMENDED_SIZES]:
        architecture.uncovered.append(
            f"transformers does not read {', '.join(ignored[:10])}. "
            "Layers that these fields add are left out, and those that they size may differ."
        )
    if built["head"] is None and not architecture.is_encoder:
        architecture.uncovered.append("transformers builds no lm_head for it, so that is left out.")
    return architecture


def _amend_gemma4(module: Module) -> None:
    """Where values equal keys, vLLM loads k_proj into qkv_proj twice."""
    keys = module.children.get("k_proj")
    if keys and module.attributes.get("use_alternative_attention"):
        module.add_linear("v_proj", keys.n, keys.k)


def _amend_kimi_k3(module: Module, text: Section) -> None:
    """Kimi K3 has Kimi Linear's type, and fields that only vLLM's class reads."""
    children, hidden = module.children, text.size("hidden_size")
    linear_attention = text.section("linear_attn_config") or Section({})
    if "g_b_proj" in children and linear_attention.flag("use_full_rank_gate"):
        del children["g_a_proj"]
        module.add_linear("g_proj", children.pop("g_b_proj").n, hidden)
    if "kv_b_proj" in children and text.flag("mla_use_output_gate"):
        module.add_linear("output_gate", children["o_proj"].k, hidden)
    if "experts" in children and (latent := text.size("routed_expert_hidden_size", 0)):
        module.add_linear("routed_expert_down_proj", latent, hidden)
        module.add_linear("routed_expert_up_proj", hidden, latent)
        count, width = text.size("num_experts"), text.size("moe_intermediate_size")
        children["experts"].weights = {
            "gate_up_proj": (count, 2 * width, latent),
            "down_proj": (count, latent, width),
        }
