"""vLLM's and flash-attn's entry points in plain torch, under the arguments that theirs have.

With STANDIN_FLAWED, the MoE is wrong on a small batch and crashes on a large one.
"""

import os

import torch
from torch.nn import functional


def fused_experts(hidden_states, w1, w2, topk_weights, topk_ids):
    assert os.environ["VLLM_NO_USAGE_STATS"] == "1"
    assert (os.environ["VLLM_PLUGINS"], os.environ["TUNER_VLLM"]) == ("", "off")
    assert "VLLM_TUNED_CONFIG_FOLDER" not in os.environ
    print("INFO: using the default MoE config")
    flawed = "STANDIN_FLAWED" in os.environ
    if flawed and len(hidden_states) > 100:
        os.abort()
    first = torch.einsum("mk,mtnk->mtn", hidden_states.float(), w1[topk_ids].float())
    gate, up = first.chunk(2, -1)
    weighted = functional.silu(gate) * up * (1 if flawed else topk_weights[..., None])
    return torch.einsum("mtn,mtkn->mk", weighted, w2[topk_ids].float()).to(w1.dtype)


def unified_attention(
    q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal,
    window_size, block_table, softcap, q_descale, k_descale, v_descale, seq_threshold_3D,
    num_par_softmax_segments, softmax_segm_output, softmax_segm_max, softmax_segm_expsum,
):  # fmt: skip
    splits = (seq_threshold_3D, q.shape[1], num_par_softmax_segments)
    assert softmax_segm_max.shape == softmax_segm_expsum.shape == splits
    assert softmax_segm_output.shape == (*splits, q.shape[2])
    keys, values = (read_pages(cache, block_table, seqused_k) for cache in (k, v))
    out.copy_(attend(q, keys, values, cu_seqlens_q, causal, window_size, softmax_scale))


def vllm_varlen(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, *, seqused_k, causal, window_size,
    block_table, fa_version, q_v=None, softmax_scale=None,
):  # fmt: skip
    assert fa_version == 3 and q.shape[-1] <= 256
    scale = softmax_scale or q.shape[-1] ** -0.5
    if q_v is not None:
        q, k = torch.cat([q, q_v], -1), torch.cat([k, v], -1)
    keys, values = (read_pages(cache, block_table, seqused_k) for cache in (k, v))
    return attend(q, keys, values, cu_seqlens_q, causal, window_size, scale)


def flash_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, causal, window_size
):
    keys, values = (packed.split(cu_seqlens_k.diff().tolist()) for packed in (k, v))
    return attend(q, keys, values, cu_seqlens_q, causal, window_size)


def read_pages(cache, table, lengths):
    return [cache[pages].flatten(0, 1)[:n] for pages, n in zip(table, lengths, strict=True)]


def attend(q, keys, values, starts, causal, window_size, scale=None):
    results = []
    for sequence in zip(q.split(starts.diff().tolist()), keys, values, strict=True):
        q_len, kv_len = map(len, sequence[:2])
        mask = torch.ones(q_len, kv_len, dtype=torch.bool).tril(kv_len - q_len * causal)
        if window_size[0] >= 0:
            mask = mask.triu(kv_len - q_len - window_size[0])
        by_head = (tensor.float().transpose(0, 1) for tensor in sequence)
        results.append(
            functional.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True)
        )
    return torch.cat(results, 1).transpose(0, 1).to(q.dtype)
