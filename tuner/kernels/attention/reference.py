"""Attention in plain torch and float32, and inputs to tune it on."""

import math
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from tuner.core.fields import Shape, cdiv
from tuner.kernels.attention import examples
from tuner.kernels.attention.arguments import Options, Tensors
from tuner.kernels.attention.batches import page_counts
from tuner.kernels.attention.config import is_latent
from tuner.kernels.runtime.tensors import random_tensor, target_of, torch_dtype

_MAX_SCORES = 2**26  # held at once


def reference(**arguments: Any) -> Tensor | tuple[Tensor, Tensor]:
    """Takes the fields of `Tensors` and `Options`. It reads the lengths on the host."""
    given = Tensors(**{name: arguments.pop(name) for name in Tensors._fields if name in arguments})
    options = Options(**arguments)
    out, lse = attention(given, options)
    return (out, lse) if options.return_softmax_lse else out


def inputs(shape: Shape, device: str) -> dict[str, Any]:
    """Keywords of `flash_attn_varlen_func`. Pages are in random order."""

    def indices(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    (queries, keys), options = examples.lengths(shape), examples.options_of(shape)
    operands = examples.example(shape, target_of(device)).operands
    tensors = {
        name: random_tensor(shape["dtype"], *operands[name].shape, device=device)
        for name in ("qk" if is_latent(shape) else "qkv")
    }
    if shape["page"]:
        pages = page_counts(shape, keys)
        table = torch.zeros(operands["block_table"].shape, dtype=torch.int32, device=device)
        owned = torch.arange(table.shape[1], device=device) < indices(pages)[:, None]
        table[owned] = torch.randperm(sum(pages), device=device).int()
        tensors |= {"block_table": table, "seqused_k": indices(keys)}
    else:
        tensors["cu_seqlens_k"] = indices([0, *accumulate(keys)])
    for name in tensors.keys() & {"k", "v"}:
        tensors[name] = tensors[name].to(torch_dtype(operands[name].dtype))
    tensors.setdefault("v", tensors["k"][..., : shape["v_dim"]])
    for name in operands.keys() & {"k_descale", "v_descale"}:
        tensors[name] = torch.full((1, 1), 0.75, device=device).expand(operands[name].shape)
    return {
        **tensors,
        "cu_seqlens_q": indices([0, *accumulate(queries)]),
        "max_seqlen_q": options.max_seqlen_q,
        "max_seqlen_k": options.max_seqlen_k,
        "causal": options.causal,
        "window_size": options.window_size,
    }


def attention(given: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp as [heads, tokens]. Tokens of no sequence get zeros."""
    q = given.q if given.q_v is None else torch.cat([given.q_v, given.q], -1)
    kv_heads = given.k.shape[-2]
    tokens, heads, dim = q.shape
    out = q.new_zeros((tokens, heads, given.v.shape[-1]), dtype=torch.float32)
    lse = out.new_full((heads, tokens), -math.inf)
    starts = given.cu_seqlens_q.tolist()
    seqs = len(starts) - 1
    q_scale, k_scale, v_scale = (
        out.new_ones(seqs, kv_heads) if scales is None else scales.expand(seqs, kv_heads)
        for scales in (given.q_descale, given.k_descale, given.v_descale)
    )
    scale = q_scale * k_scale * options.scale(dim)
    for seq, ((start, end), keys) in enumerate(zip(pairwise(starts), _keys(given), strict=True)):
        k, v = (_gather(cache, given.block_table, seq, keys) for cache in (given.k, given.v))
        k = k if given.q_v is None else torch.cat([v, k], -1)
        step = max(_MAX_SCORES // (heads * max(len(k), 1)), 1)
        for first in range(start, end, step):
            rows = slice(first, min(first + step, end))
            grouped = q[rows].float().unflatten(1, (kv_heads, -1)) * scale[seq, :, None, None]
            scores = torch.einsum("qhgd,khd->hgqk", grouped, k).flatten(0, 1)
            positions = torch.arange(rows.start, rows.stop, device=q.device) + len(k) - end
            distance = positions[:, None] - torch.arange(len(k), device=q.device)
            slopes = given.alibi_slopes
            slopes = None if slopes is None else slopes.expand(seqs, heads)[seq]
            probs, lse[:, rows] = _softmax(_adjust(scores, distance, slopes, options), given.s_aux)
            # A slot that no row sees may hold NaN.
            seen = torch.where(visible(distance, options).any(0)[:, None, None], v, 0)
            acc = torch.einsum("hgqk,khd->qhgd", probs.unflatten(0, (kv_heads, -1)), seen)
            out[rows] = (acc * v_scale[seq, :, None, None]).flatten(1, 2)
    return out, lse


def visible(distance: Tensor, options: Options) -> Tensor:
    """`distance` is the query's position minus the key's."""
    left, right = options.left, options.right_limit
    return ((distance <= left) | (left < 0)) & ((distance >= -right) | (right < 0))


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


def _adjust(scores: Tensor, distance: Tensor, slopes: Tensor | None, options: Options) -> Tensor:
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    if slopes is not None:
        scores = scores - slopes.float()[:, None, None] * distance.abs()
    return scores.masked_fill(~visible(distance, options), -math.inf)


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.float()[:, None])
    return (scores - lse.masked_fill(lse == -math.inf, 0)[..., None]).exp(), lse
