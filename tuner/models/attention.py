"""The token mixers of a model: attention of each kind, and the recurrent layers beside it."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from tuner.core.dtypes import nbytes
from tuner.core.fields import cdiv, dtype_field
from tuner.models.calls import UNLESS_FORCED, Calls
from tuner.models.modules import Module, in_every_block
from tuner.models.projections import Scope
from tuner.models.serving import Batch

_ATTENTION_CLASS = re.compile(r"Attention|(Attn|MLA)$")
_RECURRENT_CLASS = re.compile(r"Lightning|ShortConv$|RecurrentBlock|mLSTMLayer|RwkvSelf")
# vLLM keeps a convolution input for each draft token of these, to roll back what is rejected.
_ROLLS_BACK_CLASS = re.compile(r"GatedDeltaNet$|^NemotronH")
_MASKS = {
    **dict.fromkeys(("full", "attention", "global", "hybrid"), "full"),
    **dict.fromkeys(("sliding", "local", "hybrid_sliding"), "sliding"),
    "chunked": "chunked",
}
_MAX_SERVED_HEAD_DIM = 512
# The models that vLLM 0.24 knows to let an image's tokens attend to each other.
_PREFIX_LMS = ("gemma3", "paligemma")
_MLA_PROBLEM = UNLESS_FORCED["attention"]


class Heads(NamedTuple):
    """Those of one rank."""

    heads: int
    kv_heads: int
    head_dim: int
    v_dim: int


def is_recurrent(module: Module) -> bool:
    """`A_log` is the decay of Mamba and of the delta rule. KDA keeps it in its forget gate."""
    gate = module.children.get("forget_gate", module)
    has_decay = "A_log" in module.weights | gate.weights and module.name != "forget_gate"
    return has_decay or bool(_RECURRENT_CLASS.search(module.kind))


class Mixers:
    """Takes each mixer as the walk meets it. The page size follows from all of them together."""

    def __init__(self, calls: Calls) -> None:
        self._calls, self._serving, self._text = calls, calls.serving, calls.model.text
        self._cached: Counter[tuple[str, int, Heads]] = Counter()  # by mask, its span, and heads
        self._left_out: Counter[str] = Counter()  # by a sentence that lacks only the count
        self._state_bytes = 0

    def add_attention(
        self, module: Module, linears: Mapping[str, Module], scope: Scope
    ) -> dict[str, int]:
        """Returns one rank's n for the projections that hold KV heads, which ranks may share."""
        if module.kind == "Unknown":
            layer_type = re.sub(r"\W", "", module.attributes["layer_type"])[:40]
            self._left_out[f"{{}} {layer_type} layers are left out, with their projections."] += 1
        if not (linears and _ATTENTION_CLASS.search(module.kind)):
            return {}
        layer_type = "full" if scope.is_tower else self._layer_type(module)
        mask = _MASKS.get(layer_type)
        is_sparse = "indexer" in module.children or self._text.get("index_topk")
        if is_sparse and not scope.is_tower:
            layer_type, mask = "sparse", None
        if mask and {"kv_a_proj_with_mqa", "kv_b_proj", "o_proj"} <= linears.keys():
            self._add_latent(module, linears, mask)
            return {}
        if (whole := _read_heads(module, linears)) is None:
            self._skip(module, "" if mask else layer_type)
            return {}
        own = whole if scope.is_verbatim else self._split(whole)
        if scope.is_tower:
            self._add_tower(own, scope)
        elif self._is_causal(module) and mask:
            self._cached[mask, self._span(module, mask), own] += 1
        elif mask == "full":
            prompts = self._serving.prompts(self._serving.max_model_len)
            self._calls.add("attention", "attention", _uncached(own), prompts)
        else:
            self._skip(module, layer_type)
        return _kv_rows(linears, whole, own)

    def add_recurrent(self, module: Module) -> dict[str, int]:
        """Returns one rank's n for Mamba 2's input projection, whose groups ranks may share."""
        kind = "Mamba" if "Mamba" in module.kind else "linear-attention"
        self._left_out[
            f"The recurrence of {{}} {kind} layers ({in_every_block(module.path)}) is left out; "
            "their projections are planned."
        ] += 1
        tp, rows = self._serving.tp, {}
        convolutions = [each.weights["weight"] for each in module.walk() if each.kind == "Conv1d"]
        channels = sum(shape[0] for shape in convolutions) // tp
        width, state_size = module.size("intermediate_size"), module.size("ssm_state_size")
        if (groups := module.size("n_groups")) and state_size:
            heads = self._calls.shard(module.size("num_heads"), "the number of Mamba heads")
            channels = width // tp + 2 * cdiv(groups, tp) * state_size
            rows["in_proj"] = width // tp + channels + heads
        heads = module.size("num_v_heads", "num_heads", "num_attention_heads")
        head_state = module.size("head_k_dim", "head_dim") * module.size("head_v_dim", "head_dim")
        state = (width * state_size or heads * head_state) // tp
        dtype = self._serving.dtype
        usual = "fp32" if "forget_gate" in module.children else dtype
        stated = self._text.word("mamba_ssm_dtype", "auto").replace("auto", usual)
        taps = max((shape[-1] - 1 for shape in convolutions), default=0)
        if _ROLLS_BACK_CLASS.search(module.kind):
            taps += self._serving.draft_tokens
        history = channels * taps
        size = history * nbytes(dtype) + state * nbytes(
            dtype_field("mamba_ssm_dtype").parse(stated)
        )
        self._state_bytes = max(self._state_bytes, size)
        return rows

    def finish(self) -> None:
        serving = self._serving
        for (mask, span, heads), repeats in self._cached.items():
            context = serving.max_model_len
            if mask == "chunked":  # each chunk is launched as a sequence of its own
                context = min(context, span)
            fields = heads._asdict() | {
                "page": self._page(heads),
                "window": span if mask == "sliding" else 0,
                "kv_dtype": serving.kv_dtype,
            }
            batches = (
                *serving.decodes(context),
                *serving.prompts(context),
                *serving.continuations(context),
            )
            layer = "attention" if mask == "full" else f"{mask} attention"
            self._calls.add(layer, "attention", fields, batches, self._problem(heads), repeats)
        self._calls.notes += [text.format(count) for text, count in self._left_out.items()]

    def _layer_type(self, module: Module) -> str:
        own, listed, block = module.attributes, self._calls.model.layer_types, module.block
        if own.get("is_sliding"):
            return "sliding"
        stated = own.get("layer_type") or own.get("attention_type")
        if not stated and block is not None and block < len(listed):
            stated = listed[block]
        if stated:
            return str(stated).removesuffix("_attention")
        if "sliding_window" in own:
            return "sliding" if own["sliding_window"] else "full"
        windowed = self._text.flag("use_sliding_window", True) and self._text.get("sliding_window")
        return "sliding" if windowed else "full"

    def _span(self, module: Module, mask: str) -> int:
        """The config's window comes first: transformers may count the query in, and vLLM not."""
        if mask == "chunked":
            return self._text.size("attention_chunk_size")
        if mask == "full":
            return 0
        stated = self._text.size("sliding_window", 0) or self._text.size("window_size", 0)
        return stated or module.size("sliding_window")

    def _is_causal(self, module: Module) -> bool:
        if self._calls.model.is_encoder:
            return False
        has_encoder = self._text.flag("is_encoder_decoder")
        return has_encoder or module.attributes.get("is_causal") is not False

    def _skip(self, module: Module, layer_type: str) -> None:
        kind = re.sub(r"\W", "", layer_type)[:40]
        self._left_out[
            f"The {f'{kind} attention'.strip()} of {{}} layers ({in_every_block(module.path)}) "
            "is left out; their projections are planned."
        ] += 1

    def _split(self, whole: Heads) -> Heads:
        """With more ranks than KV heads, each of those is copied to several ranks."""
        heads = self._calls.shard(whole.heads, "num_attention_heads")
        if self._serving.tp % whole.kv_heads == 0:
            return whole._replace(heads=heads, kv_heads=1)
        kv_heads = self._calls.shard(whole.kv_heads, "num_key_value_heads")
        return whole._replace(heads=heads, kv_heads=kv_heads)

    def _add_tower(self, heads: Heads, scope: Scope) -> None:
        images = [Batch(1, patches, patches, patches) for patches in scope.token_counts]
        problem = "vLLM runs this tower's attention in transformers" if scope.is_verbatim else None
        self._calls.add("vision attention", "attention", _uncached(heads), images, problem)

    def _add_latent(self, module: Module, linears: Mapping[str, Module], mask: str) -> None:
        """MLA decodes on the compressed cache, and expands it to whole heads for prompts."""
        all_heads, serving, add = module.size("num_heads"), self._serving, self._calls.add
        if not all_heads or mask != "full":
            self._skip(module, f"{mask}_latent")
            return
        heads = self._calls.shard(all_heads, "num_attention_heads")
        latent, rank = linears["kv_a_proj_with_mqa"].n, linears["kv_b_proj"].k
        v_dim = linears["o_proj"].k // all_heads
        q_dim = linears["kv_b_proj"].n // all_heads - v_dim + latent - rank
        cache = {"kv_dtype": serving.kv_dtype, "page": serving.block_size}
        compressed = Heads(heads, 1, latent, rank)._asdict() | cache
        whole = Heads(heads, heads, q_dim, v_dim)._asdict() | {"page": 0}
        context, chunk = serving.max_model_len, serving.max_num_batched_tokens
        add("MLA decode", "attention", compressed, serving.decodes(context), _MLA_PROBLEM)
        add("MLA prefill", "attention", whole, serving.prompts(context), _MLA_PROBLEM)
        if context > chunk:
            earlier = [Batch(1, chunk, context - chunk, chunk)]
            add("MLA context", "attention", whole | {"causal": False}, earlier, _MLA_PROBLEM)
        self._calls.notes.append(
            "MLA's two batched products around a decode are left to torch.bmm."
        )

    def _page(self, heads: Heads) -> int:
        """vLLM gives all layers pages of one size in bytes, which holds a recurrent state too."""

        def token_bytes(each: Heads) -> int:
            return each.kv_heads * (each.head_dim + each.v_dim) * nbytes(self._serving.kv_dtype)

        block, widest = self._serving.block_size, max(token_bytes(h) for *_, h in self._cached)
        page = block * max(cdiv(self._state_bytes, block * widest), 1)
        ratio, rest = divmod(widest, token_bytes(heads))
        return page if rest else page * ratio

    def _problem(self, heads: Heads) -> str | None:
        if heads.v_dim != heads.head_dim:
            return "vLLM keeps its own backend for values that are narrower than keys"
        if heads.head_dim > _MAX_SERVED_HEAD_DIM:
            return f"heads wider than {_MAX_SERVED_HEAD_DIM} stay on vLLM's kernels"
        sees_images = self._text.get("use_bidirectional_attention") == "vision"
        if sees_images or self._calls.model.config.word("model_type") in _PREFIX_LMS:
            return "vLLM keeps its own backend where an image's tokens attend to each other"
        return None


def _read_heads(module: Module, linears: Mapping[str, Module]) -> Heads | None:
    """The heads of all ranks, if this is multi-head or grouped-query attention."""
    fused, queries, keys, out = map(linears.get, ("qkv_proj", "q_proj", "k_proj", "o_proj"))
    heads = module.size("num_heads", "num_attention_heads", "n_heads", "n_head")
    dim = module.size("head_dim", "head_size", "attention_head_size")
    if not dim and heads and out:
        dim = out.k // heads
    if not dim or not (fused or queries):
        return None
    v_dim = module.size("v_head_dim") or dim
    heads = heads or (out.k // v_dim if out else 0)
    if fused:
        kv_heads = (fused.n // dim - heads) // 2
    elif keys:
        kv_heads = keys.n // dim
    else:  # it reads another layer's cache
        kv_heads = heads // (module.size("num_key_value_groups") or heads + 1)
    return Heads(heads, kv_heads, dim, v_dim) if min(heads, kv_heads) > 0 else None


def _kv_rows(linears: Mapping[str, Module], whole: Heads, own: Heads) -> dict[str, int]:
    rows = {"qkv_proj": (own.heads + 2 * own.kv_heads) * own.head_dim}
    for name in {"k_proj", "v_proj"} & linears.keys():
        rows[name] = linears[name].n * own.kv_heads // whole.kv_heads
    return rows


def _uncached(heads: Heads) -> dict[str, Any]:
    return heads._asdict() | {"page": 0, "causal": False}
