"""Runs a call on torch's SDPA or on an installed flash-attn. None reads a length on the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner.kernels.attention.arguments import Options, Tensors
from tuner.kernels.attention.backend_rules import FLASH, SDPA, VLLM_FLASH
from tuner.kernels.attention.reference import attention, visible
from tuner.kernels.runtime.binding import REFERENCE, Backend


def _reference(tensors: Any, settings: tuple[Any, ...]) -> Any:
    """Unlike the runtime's own, this leaves the rows of `out` outside the sequences untouched."""
    given, options = Tensors(*tensors), Options(*settings)
    result, lse = attention(given, options)
    if given.out is None:
        out = result.to(given.q.dtype if given.q.element_size() > 1 else torch.bfloat16)
    else:
        out, rows = given.out, slice(int(given.cu_seqlens_q[0]), int(given.cu_seqlens_q[-1]))
        out[rows] = result[rows]
    return (out, lse) if options.return_softmax_lse else out


def _sdpa(given: Tensors, options: Options) -> Tensor:
    q, k, v = given[:3]
    packed = given.block_table is None and given.seqused_k is None
    if not (packed and q.is_cuda and _torch_has_flash(given)):
        return _padded_sdpa(given, options)
    left, right = _window(options)
    # The operator behind SDPA's flash backend, which takes packed sequences as they are.
    result: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, given.cu_seqlens_q.int(), _key_starts(given), options.max_seqlen_q,
        options.max_seqlen_k, 0.0, options.causal, False, scale=options.softmax_scale,
        window_size_left=left, window_size_right=right,
    )[0]  # fmt: skip
    return result


def _torch_has_flash(given: Tensors) -> bool:
    q, k, v = (tensor[None].transpose(1, 2) for tensor in given[:3])
    parameters = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, False, True)
    return q.shape[-1] % 8 == 0 and torch.backends.cuda.can_use_flash_attention(parameters)


def _padded_sdpa(given: Tensors, options: Options) -> Tensor:
    """Every sequence is padded to the longest, and the heads of a group become rows."""
    q, table, kv_heads = given.q, given.block_table, given.k.shape[-2]
    capacity = len(given.k) if table is None else table.shape[1] * given.k.shape[1]
    tokens = torch.arange(min(options.max_seqlen_q, len(q)), device=q.device)
    keys = torch.arange(min(options.max_seqlen_k, capacity), device=q.device)
    starts, q_lens, k_lens = (
        given.cu_seqlens_q.long(),
        given.cu_seqlens_q.diff(),
        _key_counts(given),
    )
    if not (len(tokens) and len(keys) and len(q_lens) and len(given.k)):
        return torch.zeros((*q.shape[:2], given.v.shape[-1]), dtype=q.dtype, device=q.device)

    distance = (k_lens - q_lens)[:, None, None] + tokens[:, None] - keys
    exists = (keys < k_lens[:, None, None]) & (tokens[:, None] < q_lens[:, None, None])
    mask = visible(distance, options) & exists
    seen, blind = mask.any(1), ~mask.any(2, keepdim=True)
    slots: tuple[Tensor, ...]
    if table is None:
        slots = ((_key_starts(given)[:-1, None] + keys) * seen,)
    else:
        slots = (table[: len(k_lens), keys // given.k.shape[1]] * seen, keys % given.k.shape[1])
    k, v = (t[slots].masked_fill(~seen[..., None, None], 0).transpose(1, 2) for t in given[1:3])
    padded = q[(starts[:-1, None] + tokens).clamp(max=len(q) - 1)].unflatten(2, (kv_heads, -1))
    group = padded.shape[3]
    result = functional.scaled_dot_product_attention(
        padded.transpose(1, 2).flatten(2, 3), k, v,
        (mask | blind).repeat_interleave(group, 1)[:, None], scale=options.softmax_scale,
    )  # fmt: skip
    result = result.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3)
    rows = torch.arange(len(q), device=q.device)
    seq = torch.searchsorted(starts[1:], rows, right=True).clamp(max=len(q_lens) - 1)
    token = (rows - starts[seq]).clamp(0, len(tokens) - 1)
    packed: Tensor = result.masked_fill(blind[..., None], 0)[seq, token]
    return packed


def _flash(given: Tensors, options: Options) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    result: Tensor = flash_attn_varlen_func(
        *given[:3], cu_seqlens_k=_key_starts(given), **_flash_keywords(given, options)
    )
    return result


def _vllm_flash(given: Tensors, options: Options) -> Tensor:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    if given.block_table is None:
        lengths = {"cu_seqlens_k": given.cu_seqlens_k}
    else:
        lengths = {"seqused_k": _key_counts(given)}
    hopper = torch.cuda.get_device_capability(given.q.device)[0] == 9
    result: Tensor = flash_attn_varlen_func(
        *given[:3], **lengths, **_flash_keywords(given, options), out=given.out,
        fa_version=3 if hopper else 2,
    )  # fmt: skip
    return result


def _flash_keywords(given: Tensors, options: Options) -> dict[str, Any]:
    table, seqs = given.block_table, len(given.cu_seqlens_q) - 1
    return {
        "cu_seqlens_q": given.cu_seqlens_q,
        "max_seqlen_q": options.max_seqlen_q,
        "max_seqlen_k": options.max_seqlen_k,
        "softmax_scale": options.softmax_scale,
        "causal": options.causal,
        "window_size": _window(options),
        "softcap": options.softcap,
        "block_table": None if table is None else table[:seqs],
    }


def _window(options: Options) -> tuple[int, int]:
    return options.left, options.right_limit if options.left >= 0 else options.right


def _key_counts(given: Tensors) -> Tensor:
    counts: Tensor = _key_starts(given).diff() if given.seqused_k is None else given.seqused_k
    return counts


def _key_starts(given: Tensors) -> Tensor:
    if given.cu_seqlens_k is not None and (given.block_table is None or given.seqused_k is None):
        starts: Tensor = given.cu_seqlens_k.int()
        return starts
    return functional.pad(_key_counts(given).cumsum(0, dtype=torch.int32), (1, 0))


def _backend(run: Callable[[Tensors, Options], Tensor]) -> Backend:
    def fill(tensors: Any, options: tuple[Any, ...]) -> Tensor:
        given = Tensors(*tensors)
        result = run(given, Options(*options))
        return result if given.out is None else given.out.copy_(result)

    return fill


BACKENDS = {
    REFERENCE: _reference,
    SDPA: _backend(_sdpa),
    FLASH: _backend(_flash),
    VLLM_FLASH: _backend(_vllm_flash),
}
