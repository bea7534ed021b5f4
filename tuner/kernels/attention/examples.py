"""The call that stands for a shape in tuning, without data: its lengths, operands and cost."""

import random
from typing import NamedTuple

from tuner.core.dtypes import nbytes
from tuner.core.fields import Shape
from tuner.core.target import Target
from tuner.core.tunable import Cost
from tuner.kernels.attention.arguments import Options
from tuner.kernels.attention.batches import MAX_DECODE_QUERIES, page_counts
from tuner.kernels.attention.config import is_latent, slices
from tuner.kernels.runtime.plan import Call, Operand

_LONG_CONTEXT = 16384
_MAX_CACHE_BYTES = 2**30


class Lengths(NamedTuple):
    queries: list[int]
    keys: list[int]


def options_of(shape: Shape) -> Options:
    others = shape["window"] - 1  # keys beside a query's own
    right = -1 if others < 0 else 0 if shape["causal"] else others // 2
    return Options(
        shape["q_len"], shape["kv_len"], causal=shape["causal"],
        window_size=(others - max(right, 0), right), v_in_k=is_latent(shape),
    )  # fmt: skip


def example(shape: Shape, target: Target) -> Call:
    queries, keys = lengths(shape)
    seqs, pages = len(queries), page_counts(shape, keys)
    dtype = shape["kv_dtype"]
    dtype = "fp8_fnuz" if dtype == "fp8" and target.chip.fp8 == "fnuz" else dtype
    slots = (sum(pages), shape["page"]) if shape["page"] else (sum(pages),)
    k = Operand.dense(dtype, *slots, shape["kv_heads"], shape["head_dim"])
    v = Operand.dense(dtype, *slots, shape["kv_heads"], shape["v_dim"])
    operands = {
        "q": Operand.dense(shape["dtype"], sum(queries), shape["heads"], shape["head_dim"]),
        "k": k,
        "v": v._replace(strides=k.strides) if is_latent(shape) else v,
        "cu_seqlens_q": Operand.dense("i32", seqs + 1),
    }
    if shape["page"]:
        operands["seqused_k"] = Operand.dense("i32", seqs)
        operands["block_table"] = Operand.dense("i32", seqs, max(pages, default=0))
    else:
        operands["cu_seqlens_k"] = operands["cu_seqlens_q"]
    if shape["kv_dtype"] == "fp8":
        one = Operand("fp32", (seqs, shape["kv_heads"]), (0, 0))  # expanded, as vLLM passes it
        operands |= {"k_descale": one, "v_descale": one}
    return Call(operands, options_of(shape)._asdict())


def vllm_layouts(call: Call) -> list[Call]:
    """vLLM's releases keep keys and values in one cache: page by page, or else head by head.

    MLA's queries come in two parts.
    """
    k, v = call.operands["k"], call.operands["v"]
    if call.options["v_in_k"] and "block_table" in call.operands:
        return [in_parts(call)] * takes_q_v(k.shape[-1], v.shape[-1])
    if "block_table" not in call.operands or k.shape != v.shape:
        return []
    page, token, head, _ = k.strides
    layouts = ((2 * page, token, head, 1), (2 * page, 2 * token, 2 * head, 1))
    caches = (k._replace(strides=strides) for strides in layouts)
    return [Call({**call.operands, "k": cache, "v": cache}, call.options) for cache in caches]


def takes_q_v(head_dim: int, v_dim: int) -> bool:
    """Whether the two parts of such a query are the kernels' two slices of a head."""
    return v_dim < head_dim and slices(head_dim)[0] == v_dim


def joined(call: Call) -> Call:
    """The call without `q_v` that has the same shape."""
    operands = dict(call.operands)
    q, k, (tokens, heads, v_dim) = operands["q"], operands["k"], operands.pop("q_v").shape
    operands["q"] = Operand.dense(q.dtype, tokens, heads, v_dim + q.shape[-1])
    operands["k"] = _with_columns(k, v_dim + k.shape[-1])
    return Call(operands, call.options)


def in_parts(call: Call) -> Call:
    """With `q_v`, q and k as views of this call's q and k."""
    q, k, v = (call.operands[name] for name in "qkv")
    v_dim, rest = v.shape[-1], k.shape[-1] - v.shape[-1]
    parts = {"q_v": _with_columns(q, v_dim), "q": _with_columns(q, rest)}
    return Call({**call.operands, **parts, "k": _with_columns(k, rest)}, call.options)


def _with_columns(operand: Operand, columns: int) -> Operand:
    return operand._replace(shape=(*operand.shape[:-1], columns))


def lengths(shape: Shape) -> Lengths:
    """A ragged batch, always the same for one shape. Its first sequence is the longest."""
    rng = random.Random(0)
    queries = _query_lengths(shape, rng)
    longest = shape["kv_len"]
    keys = [longest, *(_key_length(shape, q_len, rng) for q_len in queries[1:])][: len(queries)]
    max_keys = _MAX_CACHE_BYTES // _token_bytes(shape)
    if sum(keys[1:]) > max_keys:
        shrink = max_keys / sum(keys[1:])
        others = zip(keys[1:], queries[1:], strict=True)
        keys[1:] = (min(max(int(k_len * shrink), q_len), longest) for k_len, q_len in others)
    return Lengths(queries, keys)


def cost(shape: Shape) -> Cost:
    queries, keys = lengths(shape)
    window, pairs, read = shape["window"] or shape["kv_len"], 0, 0
    for q_len, k_len in zip(queries, keys, strict=True):
        if shape["causal"]:
            pairs += _causal_pairs(k_len, window) - _causal_pairs(max(k_len - q_len, 0), window)
        else:
            pairs += q_len * min(k_len, window)
        read += min(k_len, window + q_len - 1) if q_len else 0
    columns = shape["heads"] * (shape["head_dim"] + shape["v_dim"])
    own = sum(queries) * columns * nbytes(shape["dtype"])
    held = sum(page_counts(shape, keys)) * (shape["page"] or 1)
    return Cost(
        2 * pairs * columns, own + read * _token_bytes(shape), own + held * _token_bytes(shape)
    )


def _causal_pairs(tokens: int, window: int) -> int:
    rising = min(tokens, window)
    return rising * (rising + 1) // 2 + (tokens - rising) * window


def _token_bytes(shape: Shape) -> int:
    columns = shape["head_dim"] + (not is_latent(shape)) * shape["v_dim"]
    size: int = shape["kv_heads"] * columns * nbytes(shape["kv_dtype"])
    return size


def _query_lengths(shape: Shape, rng: random.Random) -> list[int]:
    seqs, q_len, tokens = shape["seqs"], shape["q_len"], shape["q_tokens"]
    if shape["batch"] == "decode":
        return [q_len] * seqs
    if shape["batch"] == "prefill":
        return [q_len - (i and rng.randrange(q_len // 8)) for i in range(seqs)]
    decodes = min(seqs - 1, tokens // 2)
    queries, left = [0] + [1] * decodes + [0] * (seqs - 1 - decodes), tokens - decodes
    for i, taken in enumerate(queries):
        queries[i] = min(taken + left, q_len)
        left -= queries[i] - taken
    return queries


def _key_length(shape: Shape, q_len: int, rng: random.Random) -> int:
    longest: int = shape["kv_len"]
    if q_len > MAX_DECODE_QUERIES and longest <= shape["q_len"]:
        return min(q_len, longest)  # a new prompt
    is_top = longest.bit_count() == 1  # a bucket is searched there, and raced at other sizes too
    if is_top and longest >= _LONG_CONTEXT:
        # Graphs are captured with the model's limit here, and most requests are far below it.
        drawn = 256 * 8 ** rng.random()
    elif is_top and shape["batch"] != "mixed":
        drawn = longest * rng.uniform(0.75, 1)
    else:
        drawn = longest / 16 ** rng.random()
    return min(max(int(drawn), q_len, 1), longest)
