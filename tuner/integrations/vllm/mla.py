"""tuner's attention as vLLM's two backends for MLA.

Decodes read the compressed cache as one shared head. Prompts attend to whole heads, which vLLM
expands, and it merges the chunks of their context. The cache and the metadata stay vLLM's.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.triton_mla import (
    TritonMLABackend,
    TritonMLAImpl,
    TritonMLAMetadataBuilder,
)

from tuner.core.fields import cdiv, next_power_of_two
from tuner.integrations.engines.fallback import fall_back, problem_of
from tuner.integrations.engines.served import Served, call_of, declare
from tuner.integrations.vllm.attention import context_of
from tuner.kernels.attention.api import flash_attn_varlen_func
from tuner.kernels.attention.tunable import TUNABLE
from tuner.kernels.runtime.plan import Call, Operand
from tuner.kernels.runtime.tensors import dtype_name
from tuner.models.serving import Batch, keyed_lengths


class TunerMLAImpl(TritonMLAImpl):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._config = get_current_vllm_config()
        self._context = context_of(self._config)

    def register_decode_warmup(self, *_: Any) -> None:
        """vLLM's own kernel need not be compiled."""

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> Any:
        q = torch.cat(q, -1) if type(q) is tuple else q
        if not problem_of(self):
            try:
                return self._decode(layer, q, kv_c_and_k_pe_cache, attn_metadata), None
            except Exception as error:
                fall_back(self, error)
        return super().forward_mqa(q, kv_c_and_k_pe_cache, attn_metadata, layer)

    def _decode(self, layer: Any, q: Tensor, cache: Tensor, batch: Any) -> Any:
        lengths, tokens = batch.decode.seq_lens, len(q)
        q_len, spare = divmod(tokens, len(lengths))
        if spare:
            raise ValueError(f"{tokens} queries are not even over {len(lengths)} decodes")
        starts = torch.arange(0, tokens + 1, q_len, dtype=torch.int32, device=q.device)
        return flash_attn_varlen_func(
            q, cu_seqlens_q=starts, max_seqlen_q=q_len, max_seqlen_k=self._context,
            block_table=batch.decode.block_table, seqused_k=lengths, softmax_scale=self.scale,
            causal=getattr(batch, "causal", True), **self._cached(layer, cache, len(lengths)),
        )  # fmt: skip

    def _cached(self, layer: Any, cache: Tensor, seqs: int) -> dict[str, Any]:
        k, descales = cache.unsqueeze(2), {}
        if k.element_size() == 1:
            k = k.view(current_platform.fp8_dtype())
            descales = dict.fromkeys(("k_descale", "v_descale"), layer._k_scale.expand(seqs, 1))
        return {"k": k, "v": k[..., : self.kv_lora_rank], **descales}

    def calls_at(self, layer: Any, batch: Batch) -> list[Call]:
        seqs, dtype, cache = batch.seqs, self._config.model_config.dtype, layer.kv_cache
        if batch.q_len > self._longest_decode() or batch.q_tokens != seqs * batch.q_len:
            return []
        if not cache.numel():
            stored = torch.uint8 if self.kv_cache_dtype.startswith("fp8") else dtype
            page = self._config.cache_config.block_size
            cache = torch.empty(2, page, self.head_size, dtype=stored, device="meta")
        q = Operand.dense(dtype_name(dtype), batch.q_tokens, self.num_heads, self.head_size)
        call = call_of(
            TUNABLE, q=q,
            cu_seqlens_q=Operand.dense("i32", seqs + 1), seqused_k=Operand.dense("i32", seqs),
            block_table=Operand.dense("i32", seqs, cdiv(self._context, cache.shape[1])),
            max_seqlen_q=batch.q_len, max_seqlen_k=self._context, softmax_scale=self.scale,
            causal=not self._config.attention_config.use_non_causal, v_in_k=True,
            **self._cached(layer, cache, seqs),
        )  # fmt: skip
        return [call]

    def _longest_decode(self) -> int:
        """vLLM 0.24 verifies draft tokens as prompts."""
        draft = self._config.speculative_config
        if draft is None or TritonMLAMetadataBuilder.query_len_support.name == "SINGLE_ONLY":
            return 1
        return int(1 + draft.num_speculative_tokens + draft.max_num_new_slots_for_drafting)


class TunerMLABackend(TritonMLABackend):  # type: ignore[misc]
    @staticmethod
    def get_impl_cls() -> type[TunerMLAImpl]:
        return TunerMLAImpl


class TunerMLAPrefill(MLAPrefillBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "TUNER"

    def run_prefill_new_tokens(
        self, q: Tensor, k: Tensor, v: Tensor, return_softmax_lse: bool, out: Tensor | None = None,
        output_scale: None = None,
    ) -> Any:  # fmt: skip
        starts, longest = (
            self._prefill_metadata.query_start_loc,
            self._prefill_metadata.max_query_len,
        )
        return self._attend(
            q, k, v, starts, starts, longest, longest, 0,
            causal=True, return_softmax_lse=return_softmax_lse, out=out,
        )  # fmt: skip

    def run_prefill_context_chunk(
        self, chunk: Any = None, *, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None,
        chunk_idx: int = 0,
    ) -> Any:  # fmt: skip
        if chunk is None:  # vLLM 0.24 gives each chunk all the prompts
            prompts, context = self._prefill_metadata, self._prefill_metadata.chunked_context
            k_starts, kv_len = context.cu_seq_lens[chunk_idx], context.max_seq_lens[chunk_idx]
            # It takes those with a context to come first, but its newer runner sorts by length.
            context.prefill_tokens_with_context = None
        else:
            prompts, k_starts, kv_len = chunk, chunk.cu_seq_lens, chunk.max_seq_len
        result, lse = self._attend(
            q, k, v, prompts.query_start_loc, k_starts, prompts.max_query_len, kv_len,
            context_of(self.vllm_config), return_softmax_lse=True, out=out,
        )  # fmt: skip
        # vLLM's Triton merge makes NaN of a prompt that has no keys in two chunks.
        return result, lse.clamp_(min=torch.finfo(lse.dtype).min)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor, k_starts: Tensor, q_len: int,
        kv_len: int, context: int, **keywords: Any,
    ) -> Any:  # fmt: skip
        # Prompts that are all of one token are rare, so they borrow the keys of two.
        q_len, kv_len = keyed_lengths(len(q_starts) - 1, len(q), max(q_len, 2), kv_len, context)
        return flash_attn_varlen_func(
            q, k, v, _aligned(q_starts), _aligned(k_starts), q_len, max(kv_len, q_len),
            softmax_scale=self.scale, **keywords,
        )  # fmt: skip

    def calls_at(self, layer: Any, batch: Batch) -> list[Call]:
        """The new tokens, alone or to be merged, and a chunk of their context."""
        # One token is a decode, except behind longer decodes that verify drafts.
        if batch.q_len == 1 and (batch.seqs > 1 or not self.vllm_config.speculative_config):
            return []
        dtype, heads = dtype_name(self.vllm_config.model_config.dtype), self.num_heads
        starts, calls = Operand.dense("i32", batch.seqs + 1), []
        new = batch.q_tokens, next_power_of_two(batch.q_len), True
        for keys, kv_len, causal, has_lse in (
            (*new, False), (*new, True), (batch.kv_len, batch.kv_len, False, True),
        ):  # fmt: skip
            dim = self.qk_nope_head_dim + self.qk_rope_head_dim
            expanded = Operand.dense(dtype, keys, heads, self.qk_nope_head_dim + self.v_head_dim)
            call = call_of(
                TUNABLE, q=Operand.dense(dtype, batch.q_tokens, heads, dim),
                k=Operand.dense(dtype, keys, heads, dim),
                v=expanded._replace(shape=(keys, heads, self.v_head_dim)),
                cu_seqlens_q=starts, cu_seqlens_k=starts, max_seqlen_q=batch.q_len,
                max_seqlen_k=kv_len, softmax_scale=self.scale, causal=causal,
                return_softmax_lse=has_lse,
            )  # fmt: skip
            calls.append(call)
        return calls


def _aligned(offsets: Tensor) -> Tensor:
    """Those of a later chunk are a row of a table, and Triton would compile for its alignment."""
    return offsets.clone() if offsets.data_ptr() % 16 else offsets


def declare_layer(layer: Any) -> None:
    parts = (layer.impl, layer.prefill_backend)
    if ours := [each for each in parts if isinstance(each, TunerMLAImpl | TunerMLAPrefill)]:

        def calls_at(batch: Batch) -> list[Call]:
            return [call for each in ours for call in each.calls_at(layer, batch)]

        declare(layer.impl, Served("attention", TUNABLE, calls_at))
