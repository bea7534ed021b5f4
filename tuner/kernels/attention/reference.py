"""Attention in plain torch, in float32. It reads the lengths on the host."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from tuner.core.fields import cdiv
from tuner.kernels.attention.request import Options, Tensors

_MOST_SCORES = 2**26  # held at once


def reference(given: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp as [heads, tokens]. Tokens of no sequence get zeros."""
    q, kv_heads = given.q, given.k.shape[-2]
    tokens, heads, dim = q.shape
    out = q.new_zeros((tokens, heads, given.v.shape[-1]), dtype=torch.float32)
    lse = out.new_full((heads, tokens), -math.inf)
    starts = given.cu_seqlens_q.tolist()
    seqs = len(starts) - 1
    q_scale, k_scale, v_scale = (
        out.new_ones(seqs, kv_heads) if scales is None else scales.expand(seqs, kv_heads)
        for scales in (given.q_descale, given.k_descale, given.v_descale)
    )
    scale = q_scale * k_scale * (dim**-0.5 if options.scale is None else options.scale)
    for seq, ((start, end), keys) in enumerate(zip(pairwise(starts), _keys(given), strict=True)):
        k, v = (_gather(cache, given.block_table, seq, keys) for cache in (given.k, given.v))
        step = max(_MOST_SCORES // (heads * max(len(k), 1)), 1)
        for first in range(start, end, step):
            rows = slice(first, min(first + step, end))
            grouped = q[rows].float().unflatten(1, (kv_heads, -1)) * scale[seq, :, None, None]
            scores = torch.einsum("qhgd,khd->hgqk", grouped, k).flatten(0, 1)
            positions = torch.arange(rows.start, rows.stop, device=q.device) + len(k) - end
            behind = positions[:, None] - torch.arange(len(k), device=q.device)
            slopes = given.alibi_slopes
            slopes = None if slopes is None else slopes.expand(seqs, heads)[seq]
            weights, lse[:, rows] = _softmax(_adjust(scores, behind, slopes, options), given.s_aux)
            # A slot that no row sees may hold NaN.
            seen = torch.where(visible(behind, options).any(0)[:, None, None], v, 0)
            sums = torch.einsum("hgqk,khd->qhgd", weights.unflatten(0, (kv_heads, -1)), seen)
            out[rows] = (sums * v_scale[seq, :, None, None]).flatten(1, 2)
    return out, lse


def visible(behind: Tensor, options: Options) -> Tensor:
    """`behind` is the query's position minus the key's."""
    right = 0 if options.causal else options.right
    return ((behind <= options.left) | (options.left < 0)) & ((behind >= -right) | (right < 0))


def _keys(given: Tensors) -> list[range]:
    used = None if given.seqused_k is None else given.seqused_k.tolist()
    if given.cu_seqlens_k is None:
        return [range(length) for length in used or []]
    spans = [range(*span) for span in pairwise(given.cu_seqlens_k.tolist())]
    return spans if used is None else [span[:n] for span, n in zip(spans, used, strict=True)]


def _gather(cache: Tensor, table: Tensor | None, seq: int, keys: range) -> Tensor:
    if table is None:
        return cache[keys.start : keys.stop].float()
    # Entries of pages that have left the window may be anything.
    pages = table[seq, : cdiv(len(keys), cache.shape[1])].long().clamp(0, len(cache) - 1)
    return cache[pages].flatten(0, 1)[: len(keys)].float()


def _adjust(scores: Tensor, behind: Tensor, slopes: Tensor | None, options: Options) -> Tensor:
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    if slopes is not None:
        scores = scores - slopes.float()[:, None, None] * behind.abs()
    return scores.masked_fill(~visible(behind, options), -math.inf)


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.float()[:, None])
    return (scores - lse.masked_fill(lse == -math.inf, 0)[..., None]).exp(), lse
