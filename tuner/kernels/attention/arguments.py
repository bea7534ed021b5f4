"""Checks that the arguments of attention fit together, and reads its shape from them."""

from typing import Any

from tuner.core.errors import BadInput
from tuner.kernels.runtime.plan import Call, Operand

DESCALES = ("q_descale", "k_descale", "v_descale")
FP8 = ("fp8", "fp8_fnuz")

_FLOATS = ("bf16", "fp16", "fp32")
_INDICES = ("i32", "i64")


def fields_of(call: Call) -> dict[str, Any]:
    for name in ("q", "k", "v", "cu_seqlens_q"):
        if name not in call.operands:
            raise BadInput(f"{name} must be a tensor, not None")
    q, k, v = (call.operands[name] for name in "qkv")
    paged = "block_table" in call.operands
    _check_heads(q, k, v, paged)
    seqs = _count_sequences(call)
    tokens, heads, kv_heads = q.shape[0], q.shape[1], k.shape[-2]
    _check_extras(call, seqs, heads, kv_heads)
    q_len = min(call.options["max_seqlen_q"], tokens)
    return {
        "seqs": seqs,
        "q_len": q_len,
        "kv_len": call.options["max_seqlen_k"],
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": q.shape[2],
        "dtype": result_dtype(call),
        "q_tokens": min(tokens, seqs * q_len),  # a server pads q
        "v_dim": v.shape[-1],
        "kv_dtype": "fp8" if k.dtype in FP8 else k.dtype,
        "page": k.shape[1] if paged else 0,
        "causal": call.options["causal"],
        "window": _window(call),
    }


def result_dtype(call: Call) -> str:
    q, out = call.operands["q"], call.operands.get("out")
    if q.dtype not in FP8:
        return q.dtype
    return out.dtype if out and out.dtype in _FLOATS else "bf16"


def per_sequence_strides(operand: Operand) -> tuple[int, ...]:
    """Its strides when it is broadcast to [sequences, heads]."""
    own = (step if size > 1 else 0 for size, step in zip(*operand[1:3], strict=True))
    return (0, 0, *own)[-2:]


def _window(call: Call) -> int:
    """How many keys a row sees at most, or 0 if there is no limit."""
    left, right = call.options["left"], 0 if call.options["causal"] else call.options["right"]
    keys: int = left + right + 1
    return keys if left >= 0 and right >= 0 and keys < 2**30 else 0


def _check_heads(q: Operand, k: Operand, v: Operand, paged: bool) -> None:
    if len(q.shape) != 3:
        raise BadInput(f"q must be [tokens, heads, dim], not {list(q.shape)}")
    layout = "[pages, page, kv_heads, dim] with" if paged else "[tokens, kv_heads, dim] without"
    for name, operand in (("k", k), ("v", v)):
        if len(operand.shape) != 3 + paged:
            raise BadInput(f"{name} must be {layout} a block_table, not {list(operand.shape)}")
    if k.shape[:-1] != v.shape[:-1]:
        raise BadInput(
            f"k and v may differ only in their last size, not {list(k.shape)} and {list(v.shape)}"
        )
    if paged and not k.shape[1]:
        raise BadInput("a page must hold at least one key")
    if q.shape[2] != k.shape[-1]:
        raise BadInput(f"q has head size {q.shape[2]}, but k has {k.shape[-1]}")
    if q.dtype not in (*_FLOATS, *FP8):
        raise BadInput(f"q must be bf16, fp16, fp32 or fp8 (e4m3), not {q.dtype}")
    if k.dtype != v.dtype:
        raise BadInput(f"k has dtype {k.dtype}, but v has {v.dtype}")
    if k.dtype != q.dtype and (k.dtype not in FP8 or q.dtype in FP8):
        raise BadInput(f"q has dtype {q.dtype}, but k has {k.dtype}")


def _count_sequences(call: Call) -> int:
    given = call.operands
    starts, table = given["cu_seqlens_q"], given.get("block_table")
    if len(starts.shape) != 1 or not starts.shape[0]:
        raise BadInput(f"cu_seqlens_q must be [sequences + 1], not {list(starts.shape)}")
    seqs = starts.shape[0] - 1
    if not table and "cu_seqlens_k" not in given:
        raise BadInput("keys without a block_table need cu_seqlens_k")
    if "cu_seqlens_k" not in given and "seqused_k" not in given:
        raise BadInput("a block_table needs seqused_k or cu_seqlens_k")
    for name, size in (("cu_seqlens_q", seqs + 1), ("cu_seqlens_k", seqs + 1), ("seqused_k", seqs)):
        _require(given.get(name), name, _INDICES, (size,))
    if table and (table.dtype not in _INDICES or len(table.shape) != 2 or table.shape[0] < seqs):
        raise BadInput(
            f"block_table must be i32 or i64 [{seqs}, pages], not {table.dtype} {list(table.shape)}"
        )
    return seqs


def _check_extras(call: Call, seqs: int, heads: int, kv_heads: int) -> None:
    given = call.operands
    _require(given.get("s_aux"), "s_aux", _FLOATS, (heads,))
    _require(given.get("alibi_slopes"), "alibi_slopes", _FLOATS, (heads,), (seqs, heads))
    broadcast = [(seqs, kv_heads), (kv_heads,), (), (1,), (1, 1), (seqs, 1), (1, kv_heads)]
    for name in DESCALES:
        _require(given.get(name), name, ("fp32",), *broadcast)


def _require(
    operand: Operand | None, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]
) -> None:
    if operand and (operand.dtype not in dtypes or operand.shape not in shapes):
        sizes = " or ".join(str(list(shape)) for shape in shapes[:3])
        raise BadInput(
            f"{name} must be {' or '.join(dtypes)} {sizes}, "
            f"not {operand.dtype} {list(operand.shape)}"
        )
