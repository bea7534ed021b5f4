"""`attn_implementation="tuner"`. The mask decides what a query sees, as it does in eager mode."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import eager_mask, sdpa_mask

from tuner import kernels
from tuner.client import warn_once
from tuner.compat.torch import version_of
from tuner.core.errors import BadInput
from tuner.integrations.transformers.sequences import Sequences, sequences_of

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_MAX_HEAD_DIM = 512
_MASKED = -1e4  # an additive mask hides a key with this or less
# Sparse attention's choice of keys, and sinks for each token. Ignoring one would be wrong.
_UNSUPPORTED = ("indices", "block_indices", "sinks")
_PARSED = "_tuner_parsed"  # on a mask: its version and sequences, which all layers then share


def attention_mask(*args: Any, config: Any = None, **kwargs: Any) -> Tensor | None:
    """None where `is_causal` says it all, as for SDPA."""
    model = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    if model and ".modeling_" in model.__name__ and not hasattr(model, "ALL_ATTENTION_FUNCTIONS"):
        warn_once(f"{config.model_type} has an attention of its own, which tuner cannot replace")
        additive: Tensor | None = eager_mask(*args, config=config, **kwargs)
        return additive
    mask: Tensor | None = sdpa_mask(*args, config=config, **kwargs)
    if mask is not None and not torch.compiler.is_compiling() and mask.is_inference():
        setattr(mask, _PARSED, None)  # it has no version, but nobody else holds it
    return mask


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim], and returns [batch, tokens, heads, dim]."""
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            raise BadInput(f'this model passes {name}, which attn_implementation="tuner" lacks')
    softcap, sinks = others.get("softcap") or 0.0, others.get("s_aux")
    options: dict[str, Any] = {"softmax_scale": scaling, "softcap": softcap, "s_aux": sinks}
    q, k, v = (tensor.transpose(1, 2) for tensor in _in_one_dtype(query, key, value))
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(causal) and attention_mask is None and q.shape[1] > 1
    if causal and position_bias is None:  # any further keys are a static cache's empty slots
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    if attention_mask is not None and attention_mask.shape[-1] > k.shape[1]:
        attention_mask = attention_mask[..., : k.shape[1]]
    problem = _problem(module, q, v, attention_mask, dropout, position_bias)
    if problem is None and attention_mask is None:
        return _unmasked(q, k, v, causal, options), None
    if problem is None and attention_mask is not None:
        if (launches := _parse_mask(attention_mask, *q.shape[:2])) is not None:
            return _masked(q, k, v, launches, options), None
        problem = "a mask that is no set of sequences"
    if not torch.compiler.is_compiling():
        warn_once(f"attention runs in plain torch because of {problem}")
    bias = _bias(q, k, attention_mask, position_bias, causal)
    return _in_torch(q, k, v, bias, dropout, **options), None


def _in_one_dtype(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """Under autocast, rotated queries and keys come in float32."""
    return query.to(value.dtype), key.to(value.dtype), value


def _problem(
    module: torch.nn.Module, q: Tensor, v: Tensor, mask: Any, dropout: float, bias: Tensor | None
) -> str | None:
    if dropout or (module.training and torch.is_grad_enabled()):
        return "training"
    if bias is not None:
        return "a position bias"
    if q.dtype not in DTYPES or max(q.shape[-1], v.shape[-1]) > _MAX_HEAD_DIM:
        return "its dtype or head size"
    if mask is None:
        return None
    if torch.compiler.is_compiling() or (q.is_cuda and torch.cuda.is_current_stream_capturing()):
        return "a mask in a graph, where it cannot be read"
    return None


def _parse_mask(mask: Tensor, batch: int, queries: int) -> list[Sequences] | None:
    version = (None if mask.is_inference() else version_of(mask), batch, queries)
    if (known := getattr(mask, _PARSED, None)) is not None and known[0] == version:
        launches: list[Sequences] | None = known[1]
        return launches
    launches = None
    if mask.ndim == 4 and mask.shape[1] == 1:
        sees = mask if mask.dtype == torch.bool else mask == 0
        if sees is mask or bool((sees | (mask <= _MASKED)).all()):
            launches = sequences_of(sees[:, 0].expand(batch, queries, -1))
    if not mask.is_inference() or hasattr(mask, _PARSED):
        setattr(mask, _PARSED, (version, launches))
    return launches


def _unmasked(q: Tensor, k: Tensor, v: Tensor, causal: bool, options: dict[str, Any]) -> Tensor:
    (batch, queries), keys = q.shape[:2], k.shape[1]
    steps = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    out: Tensor = kernels.flash_attn_varlen_func(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1),
        steps * queries, steps * keys, queries, keys, causal=causal, **options,
    )  # fmt: skip
    return out.unflatten(0, (batch, queries))  # type: ignore[no-any-return]


def _masked(
    q: Tensor, k: Tensor, v: Tensor, launches: list[Sequences], options: dict[str, Any]
) -> Tensor:
    out = q.new_zeros((*q.shape[:3], v.shape[-1]))
    for each in launches:
        out[each.queries] = kernels.flash_attn_varlen_func(
            q[each.queries], k[each.keys], v[each.keys],
            each.cu_seqlens_q, each.cu_seqlens_k, each.max_seqlen_q, each.max_seqlen_k,
            causal=each.causal, window_size=(each.window, -1), **options,
        )  # fmt: skip
    return out


def _bias(
    q: Tensor, k: Tensor, mask: Tensor | None, position_bias: Tensor | None, causal: bool
) -> Tensor | None:
    if causal:
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(q.dtype).min)
    if mask is None or position_bias is None:
        return position_bias if mask is None else mask
    return mask + position_bias


def _in_torch(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float,
    softmax_scale: float | None, softcap: float, s_aux: Tensor | None,
) -> Tensor:  # fmt: skip
    group = q.shape[2] // k.shape[2]
    q, k, v = q.transpose(1, 2), *(t.transpose(1, 2).repeat_interleave(group, 1) for t in (k, v))
    if not softcap and s_aux is None:
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, None if bias is None else bias.to(q.dtype), dropout, scale=softmax_scale
        )
        return out.transpose(1, 2).contiguous()
    scores = (q @ k.mT).float() * (q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if bias is not None:
        scores = scores + bias
    if s_aux is not None:
        scores = torch.cat([scores, s_aux.view(-1, 1, 1).expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]].to(v.dtype)
    return (torch.nn.functional.dropout(weights, dropout) @ v).transpose(1, 2).contiguous()
