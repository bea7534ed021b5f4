"""`kernels.flash_attn_varlen_func`."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from tuner.core.errors import BadInput, quoted
from tuner.kernels.attention.arguments import NO_LIMIT
from tuner.kernels.attention.tunable import TUNABLE

# Keywords of flash-attn and vLLM that are not supported, with the value that switches each off.
_UNSUPPORTED = {
    "output_scale": None, "mask_mod": None, "aux_tensors": None, "dynamic_causal": None,
    "cp_world_size": 1, "cp_rank": 0, "cp_tot_seqused_k": None, "seqused_q": None,
    "leftpad_k": None,
}  # fmt: skip

_operator = TUNABLE.operator


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    softcap: float | None = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    out: Tensor | None = None,
    config: Mapping[str, Any] | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    s_aux: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    return_softmax_lse: bool = False,
    num_splits: int = 0,
    fa_version: int | None = None,
    scheduler_metadata: Tensor | None = None,
    **unsupported: Any,
) -> Any:
    """Attention of q [tokens, heads, dim], forward only, with the meaning that flash-attn gives it.

    k and v are [tokens, kv_heads, dim], or [pages, page, kv_heads, dim] with a `block_table`.
    Returns [tokens, heads, v's dim] and, with `return_softmax_lse`, also [heads, tokens].
    `config` is used in place of the lookup.

    `q_v` [tokens, heads, v's dim] adds q_v·v to the scores, as in FlashAttention-3. It is for MLA's
    cache: v must be its first columns, and k the rest.

    The result is always deterministic. `fa_version` and `scheduler_metadata` steer vLLM's own
    build and mean nothing for the result, so they are accepted. docs/attention.md has the rest.
    """
    if dropout_p or return_attn_probs or unsupported:
        _refuse(dropout_p, return_attn_probs, unsupported)
    tensors = (
        q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, block_table,
        s_aux, alibi_slopes, q_descale, k_descale, v_descale, q_v, out, None,
    )  # fmt: skip
    options = (
        _count("max_seqlen_q", max_seqlen_q), _count("max_seqlen_k", max_seqlen_k),
        None if softmax_scale is None else _number("softmax_scale", softmax_scale, -math.inf),
        bool(causal), _window(window_size), _number("softcap", softcap, 0) if softcap else 0.0,
        _count("num_splits", num_splits), bool(return_softmax_lse), False,
    )  # fmt: skip
    return _operator(tensors, options, config)


def _refuse(dropout_p: Any, return_attn_probs: Any, others: Mapping[str, Any]) -> None:
    if dropout_p:
        raise BadInput(f"dropout_p must be 0, not {quoted(dropout_p)}: dropout is not supported")
    if return_attn_probs:
        raise BadInput("return_attn_probs is not supported; return_softmax_lse is")
    for name, value in others.items():
        off = _UNSUPPORTED.get(name, ...)
        if type(value) is not type(off) or value != off:
            raise BadInput(f"the argument {name} is not supported")


def _count(name: str, value: Any) -> int:
    if type(value) is int and value >= 0:
        return value
    count = _whole_number(value)
    if count is None or count < 0:
        raise BadInput(f"{name} must be a whole number from 0 up, not {quoted(value)}")
    return count


def _window(window_size: Any) -> tuple[int, int]:
    if window_size is None:
        return -1, -1
    if isinstance(window_size, tuple | list) and len(window_size) == 2:
        left, right = (-1 if side is None else _whole_number(side) for side in window_size)
        if left is not None and right is not None:
            return left if 0 <= left < NO_LIMIT else -1, right if 0 <= right < NO_LIMIT else -1
    raise BadInput(f"window_size must be (left, right), -1 for no limit, not {quoted(window_size)}")


def _whole_number(value: Any) -> int | None:
    if isinstance(value, int):
        return value
    try:
        return operator.index(value)
    except TypeError:
        return None


def _number(name: str, value: Any, above: float) -> float:
    try:
        if above < value < math.inf:
            return float(value)
    except (TypeError, RuntimeError):
        pass
    kind = "a finite number" if above else "a finite number from 0 up"
    raise BadInput(f"{name} must be {kind}, not {quoted(value)}")
