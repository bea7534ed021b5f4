"""The arguments of attention, the checks that they fit together, and the shape that they make."""

from typing import Any, NamedTuple

from tuner.core.dtypes import FLOATS, FP8, INDICES
from tuner.core.errors import BadInput
from tuner.core.fields import next_power_of_two
from tuner.kernels.runtime.plan import Call, Operand, Output

DESCALES = ("q_descale", "k_descale", "v_descale")
NO_LIMIT = 2**30  # more keys than any sequence has, and small enough to add to a length in int32


class Tensors(NamedTuple):
    q: Any
    k: Any
    v: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any = None
    seqused_k: Any = None
    block_table: Any = None
    s_aux: Any = None
    alibi_slopes: Any = None
    q_descale: Any = None
    k_descale: Any = None
    v_descale: Any = None
    q_v: Any = None
    out: Any = None
    lse: Any = None


class Options(NamedTuple):
    max_seqlen_q: int
    max_seqlen_k: int
    softmax_scale: float | None = None
    causal: bool = False
    window_size: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    num_splits: int = 0
    return_softmax_lse: bool = False
    # No keyword: whether v is a view of the keys' first columns. With q_v, k has only the others.
    v_in_k: bool = False

    @property
    def left(self) -> int:
        return self.window_size[0]

    @property
    def right(self) -> int:
        return self.window_size[1]

    @property
    def right_limit(self) -> int:
        """How many keys after its own a query sees, or -1 for all."""
        return 0 if self.causal else self.right

    def scale(self, head_dim: int) -> float:
        return float(head_dim**-0.5 if self.softmax_scale is None else self.softmax_scale)


_Q_V, _OUT = map(Tensors._fields.index, ("q_v", "out"))


def canonical_options(tensors: Any, options: Any) -> tuple[Any, ...]:
    """Sets `v_in_k`, and rounds `max_seqlen_k` up so that a growing batch keeps its binding."""
    k, v = tensors[1:3]
    if tensors[_Q_V] is None:
        v_in_k = k.data_ptr() == v.data_ptr() and k.stride() == v.stride()
    else:
        v_in_k = _are_one_cache(v, k, tensors[_OUT])
    return (options[0], min(next_power_of_two(options[1]), NO_LIMIT), *options[2:-1], v_in_k)


def _are_one_cache(v: Any, k: Any, out: Any) -> bool:
    """Kernels then read k through v's address. So v must not be copied, as it is under `out`."""
    strides = v.stride()
    if not strides or k.stride() != strides:
        return False
    if out is not None and out.untyped_storage().data_ptr() == v.untyped_storage().data_ptr():
        return False
    return bool(k.data_ptr() - v.data_ptr() == v.shape[-1] * strides[-1] * v.element_size())


def fields_of(call: Call) -> dict[str, Any]:
    q, k, v = (call.operands[name] for name in "qkv")
    paged = "block_table" in call.operands
    _check_heads(q, k, v, paged)
    if q_v := call.operands.get("q_v"):
        _require(q_v, "q_v", (q.dtype,), (*q.shape[:2], v.shape[-1]))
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
        "head_dim": q.shape[2] + (v.shape[-1] if q_v else 0),
        "dtype": result_dtype(call),
        "q_tokens": min(tokens, seqs * q_len),  # a server pads q
        "v_dim": v.shape[-1],
        "kv_dtype": "fp8" if k.dtype in FP8 else k.dtype,
        "page": k.shape[1] if paged else 0,
        "causal": call.options["causal"],
        "window": _window(Options(**call.options)),
    }


def outputs(call: Call) -> dict[str, Output]:
    (tokens, heads, _), v_dim = call.operands["q"].shape, call.operands["v"].shape[-1]
    returned = {"out": Output(result_dtype(call), (tokens, heads, v_dim))}
    if call.options["return_softmax_lse"]:
        returned["lse"] = Output("fp32", (heads, tokens))
    return returned


def takes_layout(name: str, operand: Operand) -> bool:
    """The kernels take no stride for these vectors."""
    vectors = ("cu_seqlens_q", "cu_seqlens_k", "seqused_k", "s_aux")
    return name not in vectors or operand.is_contiguous


def result_dtype(call: Call) -> str:
    q, out = call.operands["q"], call.operands.get("out")
    if q.dtype not in FP8:
        return q.dtype
    return out.dtype if out and out.dtype in FLOATS else "bf16"


def _window(options: Options) -> int:
    """How many keys a row sees at most, or 0 if there is no limit."""
    keys = options.left + options.right_limit + 1
    return keys if options.left >= 0 and options.right_limit >= 0 and keys < NO_LIMIT else 0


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
    if q.dtype not in (*FLOATS, *FP8):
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
        _require(given.get(name), name, INDICES, (size,))
    if table and (table.dtype not in INDICES or len(table.shape) != 2 or table.shape[0] < seqs):
        raise BadInput(
            f"block_table must be i32 or i64 [{seqs}, pages], not {table.dtype} {list(table.shape)}"
        )
    return seqs


def _check_extras(call: Call, seqs: int, heads: int, kv_heads: int) -> None:
    given = call.operands
    _require(given.get("s_aux"), "s_aux", FLOATS, (heads,))
    _require(given.get("alibi_slopes"), "alibi_slopes", FLOATS, (heads,), (seqs, heads))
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
