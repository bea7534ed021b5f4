"""Attention in vision and audio towers, which vLLM chooses and launches apart from the rest."""

from functools import wraps
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none

from tuner import kernels
from tuner.integrations.engines.fallback import fall_back, problem_of

BACKEND = "TRITON_ATTN"  # models then prepare the offsets and the longest length
_INSISTING = {"OpenPanguVLForConditionalGeneration"}  # their towers raise under that backend


def insisting_model(config: Any, architectures: set[str]) -> str | None:
    """The model or draft model of this VllmConfig, if it is among `architectures`."""
    draft = getattr(getattr(config, "speculative_config", None), "draft_model_config", None)
    models = filter(None, (getattr(config, "model_config", None), draft))
    names: set[str] = {name for model in models for name in model.architectures or ()}
    return min(names & architectures, default=None)


def prefer_triton(vision: Any) -> None:
    stock = vision._get_vit_attn_backend

    @wraps(stock)
    def select(*args: Any, **kwargs: Any) -> Any:
        # A backend that is asked for by name may bring offsets of another kind.
        if kwargs.get("attn_backend_override") is None and _is_free_to_choose():
            return vision.AttentionBackendEnum[BACKEND]
        return stock(*args, **kwargs)

    vision._get_vit_attn_backend = select


def _is_free_to_choose() -> bool:
    config = get_current_vllm_config_or_none()
    towers = getattr(config and config.model_config, "multimodal_config", None)
    is_fp8 = getattr(towers, "mm_encoder_attn_dtype", None) == "fp8"
    return not is_fp8 and not insisting_model(config, _INSISTING)


def replace_triton(module: Any) -> None:
    stock = module.MMEncoderAttention._forward_triton

    @wraps(stock)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not problem_of(layer):
            try:
                return _attend(layer, *args, **kwargs)
            except Exception as error:
                fall_back(layer, error)
        return stock(layer, *args, **kwargs)

    module.MMEncoderAttention._forward_triton = forward


def _attend(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | int | None = None,
    sequence_lengths: Tensor | None = None,
) -> Tensor:
    """Of [batch, tokens, heads x dim] or [batch, tokens, heads, dim]."""
    batch, q_len, kv_len = *query.shape[:2], key.shape[1]
    q = query.reshape(-1, layer.num_heads, layer.head_size)
    k, v = (each.reshape(-1, layer.num_kv_heads, layer.head_size) for each in (key, value))
    if cu_seqlens is None:
        steps = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
        starts_q, starts_k = steps * q_len, steps * kv_len
    else:
        starts_q = starts_k = cu_seqlens
        # Reading a tensor would break a compiled graph, and all tokens are a bound too.
        known = 0 if max_seqlen is None or torch.compiler.is_compiling() else int(max_seqlen)
        q_len = kv_len = known or q.shape[0]
    # Padded sequences leave rows that no query belongs to.
    out = None if sequence_lengths is None else q.new_zeros(q.shape)
    result: Tensor = kernels.flash_attn_varlen_func(
        q, k, v, starts_q, starts_k, q_len, kv_len, softmax_scale=layer.scale, out=out,
        seqused_k=sequence_lengths,
    )  # fmt: skip
    return result.view(query.shape)
