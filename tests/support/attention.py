"""Batches for the attention tests, and an answer that shares no code with tuner's reference.

The answer comes from each sequence's own keys. The call gets them scattered through a cache in
which every other slot holds NaN.
"""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch

from support.kernels import DEVICE, TOLERANCE, relative_error
from tuner import kernels

FP8 = torch.float8_e4m3fn


def _padded(tensor):
    wider = torch.full((*tensor.shape[:-1], tensor.shape[-1] + 3), math.nan, device=DEVICE)
    return wider.to(tensor.dtype)[..., :-3].copy_(tensor)


def _interleaved(tensor):
    """As vLLM keeps K beside V in a page, or q in a fused projection."""
    both = torch.full((len(tensor), 2, *tensor.shape[1:]), math.nan, device=DEVICE)
    return both.to(tensor.dtype)[:, 1].copy_(tensor)


LAYOUTS = {
    "dense": lambda t: t,
    "heads_first": lambda t: t.transpose(-2, -3).contiguous().transpose(-2, -3),
    "interleaved": _interleaved,
    "padded": _padded,
    "columns_first": lambda t: t.transpose(-1, -2).contiguous().transpose(-1, -2),
}
ALIGNED_LAYOUTS = ("dense", "heads_first", "interleaved")


def indices(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@dataclass
class Batch:
    """`lengths` has (queries, keys) for each sequence. `page` is 0 for packed keys."""

    lengths: list
    heads: int = 4
    kv_heads: int = 2
    dim: int = 32
    v_dim: int = 0
    page: int = 16
    dtype: torch.dtype = torch.bfloat16
    causal: bool = True
    window: tuple = (-1, -1)
    scale: float | None = None
    softcap: float = 0.0
    sinks: bool = False
    alibi: bool = False
    fp8: bool = False
    latent: bool = False  # the values are a view of the keys' first columns
    layout: str = "dense"
    q_v: str = ""  # its layout, if a latent batch's queries come in two parts

    def __post_init__(self):
        self.v_dim = self.v_dim or self.dim
        stored, seqs = FP8 if self.fp8 else self.dtype, len(self.lengths)
        self.queries = [_random(self.dtype, n, self.heads, self.dim) for n, _ in self.lengths]
        self.keys = [_random(stored, n, self.kv_heads, self.dim) for _, n in self.lengths]
        self.values = [
            k[..., : self.v_dim] if self.latent else _random(stored, *k.shape[:2], self.v_dim)
            for k in self.keys
        ]
        self.call = {
            "q": LAYOUTS[self.layout](torch.cat(self.queries)),
            "cu_seqlens_q": indices([0, *accumulate(n for n, _ in self.lengths)]),
            "max_seqlen_q": max(n for n, _ in self.lengths),
            "max_seqlen_k": max(n for _, n in self.lengths),
            "causal": self.causal,
            "window_size": self.window,
            "softmax_scale": self.scale,
            "softcap": self.softcap,
            **self._cache(stored),
        }
        if self.q_v:
            q, k = self.call["q"], self.call["k"]
            self.call["q_v"] = LAYOUTS[self.q_v](q[..., : self.v_dim].clone())
            q[..., : self.v_dim] = math.nan
            self.call |= {"q": q[..., self.v_dim :], "k": k[..., self.v_dim :]}
        if self.sinks:
            self.call["s_aux"] = _random(self.dtype, self.heads)
        if self.alibi:
            self.call["alibi_slopes"] = torch.rand(seqs, self.heads, device=DEVICE) / 8
        if self.fp8:
            for name in ("k_descale", "v_descale"):
                self.call[name] = torch.rand(seqs, self.kv_heads, device=DEVICE) + 0.5

    def _cache(self, stored):
        counts, page = [n for _, n in self.lengths], self.page
        if page:
            pages = [-(-n // page) for n in counts]
            spare, *order = torch.randperm(sum(pages) + 1).tolist()
            table = torch.full((len(pages), max(pages) + 1), spare)
            for row, start, count in zip(table, accumulate([0, *pages]), pages, strict=False):
                row[:count] = torch.tensor(order[start : start + count])
            places = (table[:, :, None] * page + torch.arange(page)).flatten(1)
            slots = torch.cat([row[:n] for row, n in zip(places, counts, strict=True)])
            size = (sum(pages) + 1, page)
            cache = {"block_table": table.int().to(DEVICE), "seqused_k": indices(counts)}
        else:
            slots, size = torch.arange(sum(counts)), (sum(counts) + 1,)
            cache = {"cu_seqlens_k": indices([0, *accumulate(counts)])}
        for name, parts in (("k", self.keys), ("v", self.values)):
            flat = torch.full((math.prod(size), *parts[0].shape[1:]), math.nan, device=DEVICE)
            flat[slots] = torch.cat([part.float() for part in parts])
            cache[name] = LAYOUTS[self.layout](flat.to(stored).unflatten(0, size))
        if self.latent:
            cache["v"] = cache["k"][..., : self.v_dim]
        return cache

    def answer(self):
        """The result, and the log-sum-exp."""
        parts = [self._answer_of(seq) for seq in range(len(self.lengths))]
        return torch.cat([out for out, _ in parts]), torch.cat([lse for _, lse in parts], 1)

    def _answer_of(self, seq):
        q, k, v = (t[seq].float().transpose(0, 1) for t in (self.queries, self.keys, self.values))
        if self.fp8:
            k = k * self.call["k_descale"][seq, :, None, None]
            v = v * self.call["v_descale"][seq, :, None, None]
        k, v = (t.repeat_interleave(self.heads // self.kv_heads, 0) for t in (k, v))
        scores = q @ k.mT * (self.dim**-0.5 if self.scale is None else self.scale)
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        (q_len, k_len), (left, right) = self.lengths[seq], self.window
        ahead = (torch.arange(k_len) - torch.arange(k_len - q_len, k_len)[:, None]).to(DEVICE)
        if self.alibi:
            scores -= self.call["alibi_slopes"][seq, :, None, None] * ahead.abs()
        if self.causal or right >= 0:
            scores[:, ahead > (0 if self.causal else right)] = -math.inf
        if left >= 0:
            scores[:, ahead < -left] = -math.inf
        sink = self.call.get("s_aux", torch.full((self.heads,), -math.inf, device=DEVICE))
        scores = torch.cat([scores, sink.float()[:, None, None].expand(-1, q_len, 1)], 2)
        weights = scores.softmax(2).nan_to_num(0)[..., :-1]
        return (weights @ v).transpose(0, 1), scores.logsumexp(2)

    def run(self, config=None, **changes):
        return kernels.flash_attn_varlen_func(**{**self.call, **changes}, config=config)

    def check(self, config=None, with_lse=False, **changes):
        expected, expected_lse = self.answer()
        out = LAYOUTS[self.layout](torch.full_like(expected, math.nan, dtype=self.dtype))
        result = self.run(config, out=out, return_softmax_lse=with_lse, **changes)
        assert (result[0] if with_lse else result) is out
        assert_close(out, expected)
        if with_lse:
            torch.testing.assert_close(result[1], expected_lse, rtol=1e-4, atol=1e-3)
        return out


def assert_close(actual, expected):
    """Row by row too, since a few wrong rows vanish in the norm of a long batch."""
    tolerance = TOLERANCE[actual.dtype]
    assert relative_error(actual, expected) < tolerance
    rows = (actual.float() - expected).norm(dim=-1)
    floor = expected.norm() / max(rows.numel(), 1) ** 0.5
    assert (rows <= 4 * tolerance * (expected.norm(dim=-1) + floor)).all()


def _random(dtype, *shape):
    return torch.randn(shape, device=DEVICE).to(dtype)
