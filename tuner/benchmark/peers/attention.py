"""Peers of `flash_attn_varlen_func`, MLA's among them."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tuner.benchmark.peers import Bind, Call, require
from tuner.benchmark.workloads import Inputs
from tuner.core.fields import next_power_of_two
from tuner.kernels.runtime.tensors import target_of

# How vLLM's Triton backends size their split-KV buffers.
_VLLM_MIN_GRID, _VLLM_SEGMENTS = 128, 16
_MLA_KEYS_PER_SPLIT, _MLA_SPLITS_PER_UNIT = 512, 2
_FLASH_MLA_PAGE = 64


def vllm_fa3() -> Bind:
    from vllm.vllm_flash_attn import fa_version_unsupported_reason, flash_attn_varlen_func

    problem = fa_version_unsupported_reason(3)
    require(not problem, problem)

    def bind(inputs: Inputs) -> Call:
        q, k, v = (inputs[name] for name in "qkv")
        if k.data_ptr() == v.data_ptr():  # MLA: it takes the rotary columns apart from the latent
            latent = v.shape[-1]
            inputs = inputs | {"q": q[..., latent:], "k": k[..., latent:], "q_v": q[..., :latent]}
            inputs["softmax_scale"] = q.shape[-1] ** -0.5
        return partial(flash_attn_varlen_func, **inputs, fa_version=3)

    return bind


def flash_mla() -> Bind:
    from vllm.v1.attention.ops import flashmla

    require(*flashmla.is_flashmla_dense_supported())

    def bind(inputs: Inputs) -> Call:
        q, cache, table, lengths = _decodes(inputs)
        require(cache.shape[1] == _FLASH_MLA_PAGE, f"it takes only page={_FLASH_MLA_PAGE}")
        attend = partial(
            flashmla.flash_mla_with_kvcache, q, cache, table, lengths, inputs["v"].shape[-1],
            flashmla.get_mla_metadata()[0], causal=inputs["causal"],
        )  # fmt: skip
        attend()  # which plans the splits: a server does that once for all its layers
        return lambda: attend()[0].flatten(0, 1)

    return bind


def vllm_mla() -> Bind:
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    def bind(inputs: Inputs) -> Call:
        (q, cache, table, lengths), v = _decodes(inputs), inputs["v"]
        seqs, queries, heads, dim = q.shape
        require(queries == 1, "it takes one query for each sequence")
        splits = min(
            next_power_of_two(max(inputs["max_seqlen_k"] // _MLA_KEYS_PER_SPLIT, 1)),
            _MLA_SPLITS_PER_UNIT * target_of(q.device).units,
        )
        one = torch.ones((), device=q.device)

        def call() -> Tensor:
            out, lse = q.new_empty(seqs, heads, v.shape[-1]), q.new_empty(seqs, heads)
            parts = one.new_empty(seqs, heads, splits, v.shape[-1] + 1)
            decode_attention_fwd(
                q[:, 0], cache, v, out, lse, table, lengths, parts, splits, dim**-0.5,
                cache.shape[1], k_scale=one, v_scale=one, is_mla=True,
            )  # fmt: skip
            return out

        return call

    return bind


def _decodes(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Queries as [sequences, tokens, heads, size], the cache, its block table and the lengths."""
    is_plain = "block_table" in inputs and inputs["window_size"][0] < 0
    require(is_plain, "it takes only paged keys, and no window")
    q, table = inputs["q"], inputs["block_table"]
    batch = len(table), inputs["max_seqlen_q"]
    require(len(q) == batch[0] * batch[1], "it takes as many queries of each sequence")
    return q.unflatten(0, batch), inputs["k"], table, inputs["seqused_k"]


def vllm_attention() -> Bind:
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    @cache
    def split_buffers(heads: int, kv_heads: int, dim: int, device: Any) -> dict[str, Any]:
        seqs = _VLLM_MIN_GRID // kv_heads
        sums = partial(torch.empty, seqs, heads, _VLLM_SEGMENTS, device=device)
        return {
            "seq_threshold_3D": seqs,
            "num_par_softmax_segments": _VLLM_SEGMENTS,
            "softmax_segm_output": sums(next_power_of_two(dim)),
            "softmax_segm_max": sums(),
            "softmax_segm_expsum": sums(),
        }

    def bind(inputs: Inputs) -> Call:
        q, k = inputs["q"], inputs["k"]
        is_plain = "block_table" in inputs and inputs["v"].shape == k.shape
        require(is_plain, "it takes only paged keys and values of one size")
        _, heads, dim = q.shape
        rest = dict.fromkeys(("q_descale", "k_descale", "v_descale"))
        rest |= split_buffers(heads, k.shape[-2], dim, q.device)

        def call() -> Tensor:
            out = torch.empty_like(q)
            unified_attention(**inputs, **rest, out=out, softmax_scale=dim**-0.5, softcap=0)
            return out

        return call

    return bind


def flash_attn() -> Bind:
    from flash_attn import flash_attn_varlen_func

    return lambda inputs: partial(flash_attn_varlen_func, **_unpaged(inputs))


def sdpa() -> Bind:
    """SDPA has no call for a ragged batch; tuner's backend of that name is the way to it."""
    from tuner.kernels import flash_attn_varlen_func

    return lambda inputs: partial(
        flash_attn_varlen_func, **_unpaged(inputs), config={"backend": "sdpa"}
    )


def _unpaged(inputs: Inputs) -> Inputs:
    """The same keys and values, packed, for peers that cannot read small pages."""
    if "block_table" not in inputs:
        return inputs
    packed = dict(inputs)
    table, lengths = packed.pop("block_table"), packed.pop("seqused_k")
    page = inputs["k"].shape[1]
    positions = torch.arange(table.shape[1] * page, device=table.device)
    seq, position = torch.where(positions < lengths[:, None])
    for name in "kv":
        packed[name] = inputs[name][table[seq, position // page], position % page]
    starts = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return packed | {"cu_seqlens_k": starts}
