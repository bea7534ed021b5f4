"""One object of a config.json, read with checks. A field that is null counts as absent."""

from collections.abc import Mapping
from typing import Any

from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Flag, Size

_MAX_LAYERS = 4096

# What other model families call the same field.
_SPELLINGS = {
    "hidden_size": ("d_model", "n_embd"),
    "intermediate_size": ("ffn_hidden_size", "ffn_dim", "n_inner", "d_ff"),
    "num_hidden_layers": ("num_layers", "n_layer", "n_layers", "depth"),
    "num_attention_heads": ("num_heads", "n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "multi_query_group_num"),
    "head_dim": ("kv_channels", "attention_head_dim"),
    "vocab_size": ("padded_vocab_size",),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length", "model_max_length"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "num_experts_per_token", "top_k_experts", "moe_k"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "shared_expert_intermediate_size": ("shared_intermediate_size",),
    "first_k_dense_replace": ("moe_layer_start_index", "num_dense_layers"),
    "hidden_act": ("hidden_activation", "mlp_hidden_act", "activation_function"),
    "mamba_ssm_dtype": ("mamba_ssm_cache_dtype",),
    "dtype": ("torch_dtype",),
    "text_config": ("llm_config", "language_config"),
    "quantization_config": ("compression_config",),
}


class Section:
    def __init__(self, fields: Mapping[str, Any], prefix: str = "") -> None:
        self.fields, self._prefix = fields, prefix

    def over(self, defaults: Mapping[str, Any]) -> "Section":
        """With `defaults` for the fields that it does not state."""
        stated = {name: value for name, value in self.fields.items() if value is not None}
        return Section({**defaults, **stated}, self._prefix)

    def get(self, name: str) -> Any:
        values = (self.fields.get(each) for each in (name, *_SPELLINGS.get(name, ())))
        return next((value for value in values if value is not None), None)

    def size(self, name: str, default: int | None = None) -> int:
        """Without a default the field is required. With one, 0 stands for it too."""
        if (value := self.get(name)) is None:
            if default is None:
                raise BadInput(f"{self._prefix}{name} is missing")
            return default
        return Size(self._prefix + name, least=int(default is None)).parse(value) or default or 0

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.get(name)
        return default if value is None else Flag(self._prefix + name).parse(value)

    def word(self, name: str, default: str = "") -> str:
        return str(self._typed(name, str, "a string") or default).strip().lower()

    def items(self, name: str) -> list[Any]:
        return self._typed(name, list, "a list") or []

    def section(self, name: str) -> "Section | None":
        fields = self._typed(name, dict, "an object")
        return Section(fields, f"{self._prefix}{name}.") if fields else None

    def sections(self, name: str) -> dict[str, "Section"]:
        """The members of an object of objects."""
        outer = self.section(name) or Section({})
        return {key: outer.section(key) or Section({}) for key in outer.fields}

    def text_model(self) -> "Section":
        thinker = self.section("thinker_config") or self
        return thinker.section("text_config") or thinker

    def model_type(self) -> str:
        return self.word("model_type").removesuffix("_text")

    def depth(self) -> int:
        field = Size(f"{self._prefix}num_hidden_layers", least=1, most=_MAX_LAYERS)
        return field.parse(self.size("num_hidden_layers"))

    def _typed(self, name: str, kind: type, expected: str) -> Any:
        value = self.get(name)
        if value is not None and not isinstance(value, kind):
            raise BadInput(f"{self._prefix}{name} must be {expected}, not {quoted(value)}")
        return value
