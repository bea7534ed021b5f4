"""tuner's attention as vLLM's two backends for MLA.

Decodes and short prompts read the compressed cache as one shared head. Longer prompts attend to
whole heads, which vLLM expands, and it merges the chunks of their context. The cache stays vLLM's.
"""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    QueryLenSupport,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.triton_mla import (
    TritonMLABackend,
    TritonMLAImpl,
    TritonMLAMetadataBuilder,
)

from tuner.core.dtypes import nbytes
from tuner.core.fields import cdiv, next_power_of_two
from tuner.integrations.engines.fallback import fall_back, problem_of
from tuner.integrations.engines.served import Served, call_of, declare
from tuner.integrations.vllm.attention import context_of
from tuner.kernels.attention.api import flash_attn_varlen_func
from tuner.kernels.attention.examples import takes_q_v
from tuner.kernels.attention.tunable import TUNABLE
from tuner.kernels.runtime.plan import Call, Operand
from tuner.kernels.runtime.tensors import dtype_name, target_of
from tuner.models.serving import Batch, keyed_lengths

# Up to these many new tokens, a prompt reads the compressed cache as a decode does. That takes 3.4
# times the arithmetic for each query, but saves gathering and expanding its whole context. The
# portable kernel's short tiles break even much sooner than Hopper's kernel does.
_SHORT_PROMPT, _SHORT_PROMPT_ON_HOPPER = 32, 512


def longest_decode(config: Any, device: torch.device) -> int:
    """The most queries of a sequence that vLLM is to count as a decode."""
    has_fp8_cache = config.cache_config.cache_dtype.startswith("fp8")
    is_specialized = target_of(device).chip.matrix == "wgmma" and not has_fp8_cache
    return _SHORT_PROMPT_ON_HOPPER if is_specialized else _SHORT_PROMPT


@dataclass
class TunerMLADecodes(MLACommonDecodeMetadata):  # type: ignore[misc]
    query_start_loc: Tensor
    max_query_len: int


class TunerMLABuilder(TritonMLAMetadataBuilder):  # type: ignore[misc]
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Only now, or vLLM would reserve its own kernel's workspace for that many rows.
        longest = longest_decode(self.vllm_config, self.device)
        self.reorder_batch_threshold = max(self.reorder_batch_threshold, longest)

    def _build_decode(self, **given: Any) -> TunerMLADecodes:
        """The starts are the head of the runner's buffer, which it fills before each replay."""
        return TunerMLADecodes(
            **vars(super()._build_decode(**given)),
            query_start_loc=given["query_start_loc_device"],
            max_query_len=max(int(given["query_start_loc_cpu"].diff().max()), 1),
        )


class TunerMLAImpl(TritonMLAImpl):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._config = get_current_vllm_config()
        self._context = context_of(self._config)
        self._in_parts = takes_q_v(self.head_size, self.kv_lora_rank)
        self._widths = [self.kv_lora_rank, self.qk_rope_head_dim]

    def register_decode_warmup(self, *_: Any) -> None:
        """vLLM's own kernel need not be compiled."""

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> Any:
        if not problem_of(self):
            try:
                return self._decode(layer, q, kv_c_and_k_pe_cache, attn_metadata), None
            except Exception as error:
                fall_back(self, error)
        return self._decode_on_vllm(layer, _joined(q), kv_c_and_k_pe_cache, attn_metadata), None

    def _decode(self, layer: Any, q: Any, cache: Tensor, batch: Any) -> Any:
        if self._in_parts:
            q_v, q = q if type(q) is tuple else q.split_with_sizes(self._widths, -1)
        else:
            q_v, q = None, _joined(q)
        decodes, seqs = batch.decode, batch.num_decodes
        q_len, kv_len = keyed_lengths(
            seqs, q.shape[0], decodes.max_query_len, batch.max_seq_len, self._context
        )
        return flash_attn_varlen_func(
            q, q_v=q_v, cu_seqlens_q=decodes.query_start_loc, max_seqlen_q=q_len,
            max_seqlen_k=kv_len, block_table=decodes.block_table, seqused_k=decodes.seq_lens,
            softmax_scale=self.scale, causal=getattr(batch, "causal", True),
            **self._cached(layer, cache, seqs),
        )  # fmt: skip

    def _decode_on_vllm(self, layer: Any, q: Tensor, cache: Tensor, batch: Any) -> Tensor:
        """Its kernel takes one query for each sequence, and has workspace for a step of those."""
        decodes, tokens = batch.decode, torch.arange(len(q), device=q.device)
        ends = decodes.query_start_loc[1:]
        seq = torch.searchsorted(ends, tokens, right=True).clamp_(max=len(ends) - 1)
        unseen = (ends[seq] - 1 - tokens).clamp_(min=0) * getattr(batch, "causal", True)
        lengths = (decodes.seq_lens[seq] - unseen).clamp_(min=0).to(decodes.seq_lens.dtype)
        step, part, results = self._config.scheduler_config.max_num_seqs, copy(batch), []
        for rows in (slice(first, first + step) for first in range(0, len(q), step)):
            table = decodes.block_table[seq[rows]]
            part.decode = replace(decodes, block_table=table, seq_lens=lengths[rows])
            results.append(super().forward_mqa(q[rows], cache, part, layer)[0])
        return torch.cat(results)

    def _cached(self, layer: Any, cache: Tensor, seqs: int) -> dict[str, Any]:
        keys, descales = cache.unsqueeze(2), {}
        if keys.element_size() == 1:
            keys = keys.view(current_platform.fp8_dtype())
            descales = dict.fromkeys(("k_descale", "v_descale"), layer._k_scale.expand(seqs, 1))
        v, rotary = keys.split_with_sizes(self._widths, -1)
        return {"k": rotary if self._in_parts else keys, "v": v, **descales}

    def calls_at(self, layer: Any, batch: Batch) -> list[Call]:
        seqs, dtype, cache = batch.seqs, self._config.model_config.dtype, layer.kv_cache
        if next_power_of_two(batch.q_len) > next_power_of_two(self.longest_decode(layer)):
            return []
        if not cache.numel():
            stored = torch.uint8 if self.kv_cache_dtype.startswith("fp8") else dtype
            page = self._config.cache_config.block_size
            cache = torch.empty(2, page, self.head_size, dtype=stored, device="meta")
        q_len, kv_len = keyed_lengths(
            seqs, batch.q_tokens, batch.q_len, batch.kv_len, self._context
        )
        call = call_of(
            TUNABLE, **self._queries(dtype_name(dtype), batch.q_tokens),
            cu_seqlens_q=Operand.dense("i32", seqs + 1), seqused_k=Operand.dense("i32", seqs),
            block_table=Operand.dense("i32", seqs, cdiv(self._context, cache.shape[1])),
            max_seqlen_q=q_len, max_seqlen_k=kv_len, softmax_scale=self.scale,
            causal=not self._config.attention_config.use_non_causal, v_in_k=True,
            **self._cached(layer, cache, seqs),
        )  # fmt: skip
        return [call]

    def _queries(self, dtype: str, tokens: int) -> dict[str, Operand]:
        """vLLM 0.24 has q_v's heads outermost, which takes the same binary."""
        rows = tokens, self.num_heads
        if not self._in_parts:
            return {"q": Operand.dense(dtype, *rows, self.head_size)}
        rotary = Operand.dense(dtype, *rows, self.qk_head_dim)._replace(
            shape=(*rows, self.qk_rope_head_dim),
            aligned=nbytes(dtype, self.qk_nope_head_dim) % 16 == 0,
        )
        return {"q": rotary, "q_v": Operand.dense(dtype, *rows, self.kv_lora_rank)}

    def longest_decode(self, layer: Any) -> int:
        draft = self._config.speculative_config
        drafts = draft and draft.num_speculative_tokens + draft.max_num_new_slots_for_drafting
        return max(longest_decode(self._config, layer._k_scale.device), 1 + int(drafts or 0))


def _joined(q: Any) -> Tensor:
    """Without a rotary part, the second of the two is empty."""
    joined: Tensor = q if type(q) is not tuple else torch.cat(q, -1) if q[1].numel() else q[0]
    return joined


class TunerMLABackend(TritonMLABackend):  # type: ignore[misc]
    @staticmethod
    def get_impl_cls() -> type[TunerMLAImpl]:
        return TunerMLAImpl

    @staticmethod
    def get_builder_cls() -> type[TunerMLABuilder]:
        return TunerMLABuilder


class TunerMLAPrefill(MLAPrefillBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "TUNER"

    def prepare_metadata(self, prefill_metadata: Any) -> None:
        super().prepare_metadata(prefill_metadata)
        self._copies: dict[tuple[int, int], Tensor] = {}  # of this step's offsets, for all layers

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
        if chunk is None and len(context.max_seq_lens) > 1 and k_starts.shape[0] > 2:
            lse.clamp_(min=torch.finfo(lse.dtype).min)
        return result, lse

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor, k_starts: Tensor, q_len: int,
        kv_len: int, context: int, **keywords: Any,
    ) -> Any:  # fmt: skip
        # Prompts that are all of one token are rare, so they borrow the keys of two.
        q_len, kv_len = keyed_lengths(len(q_starts) - 1, len(q), max(q_len, 2), kv_len, context)
        return flash_attn_varlen_func(
            q, k, v, self._aligned(q_starts), self._aligned(k_starts), q_len, max(kv_len, q_len),
            softmax_scale=self.scale, **keywords,
        )  # fmt: skip

    def _aligned(self, offsets: Tensor) -> Tensor:
        """Those of a later chunk are a row of a table, and Triton compiles for their alignment."""
        if not (address := offsets.data_ptr()) % 16:
            return offsets
        if (key := (address, offsets.shape[0])) not in self._copies:
            self._copies[key] = offsets.clone()
        return self._copies[key]

    def calls_at(self, layer: Any, batch: Batch) -> list[Call]:
        """The new tokens, alone or to be merged, and a chunk of their context."""
        # One token is a decode, except behind longer decodes that verify drafts.
        if batch.q_len == 1 and (batch.seqs > 1 or not self.vllm_config.speculative_config):
            return []
        dtype, heads = dtype_name(self.vllm_config.model_config.dtype), self.num_heads
        starts, calls = Operand.dense("i32", batch.seqs + 1), []
        new = batch.q_tokens, next_power_of_two(batch.q_len), True
        kinds = [(*new, False), (*new, True), (batch.kv_len, batch.kv_len, False, True)]
        # A step's first prompt is longer than any decode, but a chunk may hold only later ones.
        if isinstance(layer.impl, TunerMLAImpl) and new[1] <= layer.impl.longest_decode(layer):
            del kinds[:2]
        for keys, kv_len, causal, has_lse in kinds:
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


def declare_layer(layer: Any) -> None:
    parts = (layer.impl, layer.prefill_backend)
    if ours := [each for each in parts if isinstance(each, TunerMLAImpl | TunerMLAPrefill)]:

        def calls_at(batch: Batch) -> list[Call]:
            return [call for each in ours for call in each.calls_at(layer, batch)]

        declare(layer.impl, Served("attention", TUNABLE, calls_at))
