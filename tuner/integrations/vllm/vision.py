"""Attention in vision and audio towers, which vLLM chooses and launches apart from the rest."""

from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none

from tuner import kernels
from tuner.core.fields import next_power_of_two
from tuner.integrations.engines.fallback import fall_back, problem_of
from tuner.integrations.engines.incumbent import replaces
from tuner.integrations.engines.served import Served, call_of, with_rows
from tuner.integrations.vllm import ENGINE
from tuner.kernels.attention.tunable import TUNABLE
from tuner.kernels.runtime.plan import Call, Operand
from tuner.kernels.runtime.tensors import dtype_name, is_interpreting, operand_of
from tuner.models.serving import Batch

BACKEND = "TRITON_ATTN"  # models then prepare the offsets and the longest length
_SEEN = "tuner_inputs"  # q, k and v as first seen, and whether the sequences were padded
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
        theirs = stock(*args, **kwargs)
        is_free = kwargs.get("attn_backend_override") is None and _is_free_to_choose()
        is_ours = is_free and _replaces(theirs.name)
        return vision.AttentionBackendEnum[BACKEND] if is_ours else theirs

    vision._get_vit_attn_backend = select


def _replaces(backend: str) -> bool:
    """On Hopper, FlashAttention-3 is as fast in a tower. The interpreter has no chip to go by."""
    name, is_slow = f"the towers' {backend}", backend == BACKEND
    return is_interpreting() or replaces(ENGINE, "attention", name, is_slow_triton=is_slow)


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

    vars(forward)["is_tuners"] = True
    module.MMEncoderAttention._forward_triton = forward


def served(layer: Any) -> Served | str:
    """Or why the layer does not run on tuner's kernel."""
    if not hasattr(layer._forward_triton, "is_tuners") or layer.attn_backend.name != BACKEND:
        return f"they use {layer.attn_backend.name}"
    likely = slices_of_qkv(layer, dtype_name(layer.dtype)), False
    inputs, is_padded = vars(layer).get(_SEEN, likely)
    calls_at = partial(packed_calls, inputs, {"softmax_scale": layer.scale}, is_padded=is_padded)
    return problem_of(layer) or Served("attention", TUNABLE, calls_at, _SEEN in vars(layer))


def slices_of_qkv(layer: Any, dtype: str) -> list[Operand]:
    """The most likely layout of an encoder's q, k and v, until it has run."""
    counts, dim = (layer.num_heads, layer.num_kv_heads, layer.num_kv_heads), layer.head_size
    return [Operand(dtype, (1, heads, dim), (sum(counts) * dim, dim, 1)) for heads in counts]


def packed_calls(
    inputs: list[Operand], options: dict[str, Any], batch: Batch, is_padded: bool = False
) -> list[Call]:
    """Of sequences that attend to themselves, with q, k and v laid out as `inputs`."""
    q, k, v = (with_rows(each, batch.q_tokens) for each in inputs)
    starts = Operand.dense("i32", batch.seqs + 1)
    call = call_of(
        TUNABLE, q=q, k=k, v=v, cu_seqlens_q=starts, cu_seqlens_k=starts,
        seqused_k=Operand.dense("i32", batch.seqs) if is_padded else None,
        max_seqlen_q=batch.q_len, max_seqlen_k=next_power_of_two(batch.q_len), **options,
    )  # fmt: skip
    return [call]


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
    if not torch.compiler.is_compiling() and _SEEN not in vars(layer):
        vars(layer)[_SEEN] = list(map(operand_of, (q, k, v))), sequence_lengths is not None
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
