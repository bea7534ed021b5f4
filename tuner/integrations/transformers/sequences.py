"""Reads a dense attention mask as the packed sequences that `flash_attn_varlen_func` takes.

Once keys that nobody sees are dropped, each query must see one unbroken run of keys. Padding on
either side or in the middle, caches, windows, chunks and packed documents all pass that test.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Sequences that overlap each get their own copy of the keys.
_MAX_COPIES, _FEW_KEYS = 8, 2**16


class Sequences(NamedTuple):
    """One launch. A position is a pair of index tensors: the batch's row, and the token in it."""

    queries: tuple[Tensor, Tensor]
    keys: tuple[Tensor, Tensor]
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    causal: bool
    window: int  # how many keys before the last a query sees; -1 for all


def sequences_of(mask: Tensor) -> list[Sequences] | None:
    """`mask` is [batch, queries, keys], true where a query sees a key. It is read on the host.

    Queries that see nothing are in no sequence. None if the kernel cannot express the mask.
    """
    as_bytes = mask.view(torch.uint8)
    seen_keys, counts = mask.any(1).cpu(), mask.sum(2).cpu()
    first, last = as_bytes.argmax(2).cpu(), mask.shape[2] - 1 - as_bytes.flip(2).argmax(2).cpu()
    ends = seen_keys.flatten().cumsum(0).view_as(seen_keys)  # among all rows' seen keys
    if not len(queries := counts.nonzero()):
        return []
    low, high = (ends.gather(1, first) - 1)[counts > 0], ends.gather(1, last)[counts > 0]
    if not torch.equal(high - low, counts[counts > 0]):
        return None
    repeats = _after((low[1:] == low[:-1]) & (high[1:] == high[:-1]))
    full = repeats | repeats.roll(-1)  # neighbours that see the same keys need no causal mask
    launches = []
    for causal, chosen in ((True, ~full), (False, full)):
        if chosen.any():
            runs = queries[chosen], low[chosen], high[chosen]
            launches.append(_pack(*runs, seen_keys.nonzero(), causal, mask.device))
    return None if None in launches else [launch for launch in launches if launch]


def _pack(
    queries: Tensor, low: Tensor, high: Tensor, keys: Tensor, causal: bool, device: torch.device
) -> Sequences | None:
    """Each query sees keys[low:high]."""
    widest = int((high - low).max())
    if causal:
        slid = torch.maximum(low[:-1], high[1:] - widest)
        continues = _after((high[1:] == high[:-1] + 1) & (low[1:] == slid))
    else:
        continues = _after((high[1:] == high[:-1]) & (low[1:] == low[:-1]))
    continues &= _after(queries[1:, 0] == queries[:-1, 0])
    cu_seqlens_q = torch.cat([(~continues).nonzero()[:, 0], torch.tensor([len(queries)])])
    starts, lengths = low[~continues], high[cu_seqlens_q[1:] - 1] - low[~continues]
    cu_seqlens_k = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    if (total := int(cu_seqlens_k[-1])) > max(_MAX_COPIES * len(keys), _FEW_KEYS):
        return None
    taken = torch.arange(total) + (starts - cu_seqlens_k[:-1]).repeat_interleave(lengths)
    longest = int(lengths.max())
    return Sequences(
        _positions(queries, device),
        _positions(keys[taken], device),
        cu_seqlens_q.to(device, torch.int32),
        cu_seqlens_k.to(device, torch.int32),
        int(cu_seqlens_q.diff().max()),
        longest,
        causal,
        widest - 1 if longest > widest else -1,
    )


def _after(flags: Tensor) -> Tensor:
    """Flags that compare each item with the one before, with a false one for the first."""
    return torch.cat([flags.new_zeros(1), flags])


def _positions(pairs: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    rows, tokens = pairs.T.contiguous().to(device)
    return rows, tokens
