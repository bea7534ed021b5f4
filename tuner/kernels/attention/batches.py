"""The kinds of batch, their buckets, and the lengths that stand for a bucket in tuning."""

import random
from typing import Any, NamedTuple

from tuner.core.dtypes import nbytes
from tuner.core.errors import BadInput
from tuner.core.fields import Count, Shape, cdiv
from tuner.core.tunable import Cost
from tuner.kernels.attention.config import is_latent

SEQS = Count("seqs", top=1024)
Q_LEN = Count("q_len")
KV_LEN = Count("kv_len", bottom=256, top=32768)
Q_TOKENS = Count("q_tokens", derived=True, top=32768)

LONGEST_DECODE = 16  # tokens in a speculative block
_Q_LENS, _KV_LENS = (32, 128, 512, 2048, 8192), (256, 2048, 16384)
_SEQS = {"prefill": (1, 4, 32), "mixed": (4, 64)}
_MOST_TOKENS = 16384
_LONG_CONTEXT = 16384
_MOST_CACHE_BYTES = 2**30


class Lengths(NamedTuple):
    queries: list[int]
    keys: list[int]


def classify(shape: dict[str, Any]) -> None:
    """Fill in `q_tokens` and `batch`."""
    seqs, q_len = shape["seqs"], shape["q_len"]
    tokens = shape.setdefault("q_tokens", seqs * q_len)
    if not min(q_len, seqs * q_len) <= tokens <= seqs * q_len:
        raise BadInput(f"q_tokens must be from q_len to seqs x q_len, not {tokens}")
    even = is_even(seqs, q_len, tokens)
    batch = "decode" if q_len <= LONGEST_DECODE else "prefill" if even else "mixed"
    if shape.setdefault("batch", batch) != batch:
        raise BadInput(f"these lengths make a {batch} batch, not a {shape['batch']} one")


def is_even(seqs: int, q_len: int, tokens: int) -> bool:
    return 4 * tokens >= 3 * seqs * q_len


def bucket(shape: Shape) -> Shape:
    """Decodes are keyed by powers of two. Other batches hardly ever repeat, so by wider steps."""
    if shape["batch"] == "decode":
        counts = {count.name: count.bucket(shape[count.name]) for count in (SEQS, Q_LEN, KV_LEN)}
        return _with_tokens({**shape, **counts})
    q_len, seqs = _rung(_Q_LENS, shape["q_len"]), _rung(_SEQS[shape["batch"]], shape["seqs"])
    if shape["batch"] == "prefill":
        seqs = min(seqs, _MOST_TOKENS // q_len)
    fresh = max(q_len, _KV_LENS[0])
    kv_len = fresh if shape["kv_len"] <= fresh else _rung(_KV_LENS, shape["kv_len"])
    return _with_tokens({**shape, "seqs": seqs, "q_len": q_len, "kv_len": kv_len})


def low_end(top: Shape) -> Shape:
    if top["batch"] == "decode":
        counts = {count.name: count.low_end(top[count.name]) for count in (SEQS, Q_LEN, KV_LEN)}
        return _with_tokens({**top, **counts})
    q_len = _above_rung(_Q_LENS, top["q_len"], LONGEST_DECODE)
    seqs = _above_rung(_SEQS[top["batch"]], top["seqs"], top["batch"] == "mixed")
    kv_len = _above_rung((*_KV_LENS, top["q_len"]), top["kv_len"], 0)
    fresh = top["kv_len"] <= max(top["q_len"], _KV_LENS[0])
    return _with_tokens({**top, "seqs": seqs, "q_len": q_len, "kv_len": q_len if fresh else kv_len})


def _rung(ladder: tuple[int, ...], value: int) -> int:
    return next((rung for rung in ladder if rung >= value), ladder[-1])


def _above_rung(ladder: tuple[int, ...], value: int, floor: int) -> int:
    return max(floor, *(rung for rung in ladder if rung < value), 0) + 1


def _with_tokens(shape: dict[str, Any]) -> Shape:
    """A mixed batch stands as one prompt among decodes."""
    seqs, q_len = shape["seqs"], shape["q_len"]
    return {**shape, "q_tokens": q_len + seqs - 1 if shape["batch"] == "mixed" else seqs * q_len}


def lengths(shape: Shape) -> Lengths:
    """A ragged batch, always the same for one shape. Its first sequence is the longest."""
    draw = random.Random(0)
    queries = _query_lengths(shape, draw)
    longest = shape["kv_len"]
    keys = [longest, *(_key_length(shape, q_len, draw) for q_len in queries[1:])][: len(queries)]
    room = _MOST_CACHE_BYTES // _token_bytes(shape)
    if sum(keys[1:]) > room:
        shrink = room / sum(keys[1:])
        others = zip(keys[1:], queries[1:], strict=True)
        keys[1:] = (min(max(int(k_len * shrink), q_len), longest) for k_len, q_len in others)
    return Lengths(queries, keys)


def page_counts(shape: Shape, keys: list[int]) -> list[int]:
    return [cdiv(k_len, shape["page"] or 1) for k_len in keys]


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


def _query_lengths(shape: Shape, draw: random.Random) -> list[int]:
    seqs, q_len, tokens = shape["seqs"], shape["q_len"], shape["q_tokens"]
    if shape["batch"] == "decode":
        return [q_len] * seqs
    if shape["batch"] == "prefill":
        return [q_len - (i and draw.randrange(q_len // 8)) for i in range(seqs)]
    decodes = min(seqs - 1, tokens // 2)
    queries, left = [0] + [1] * decodes + [0] * (seqs - 1 - decodes), tokens - decodes
    for i, taken in enumerate(queries):
        queries[i] = min(taken + left, q_len)
        left -= queries[i] - taken
    return queries


def _key_length(shape: Shape, q_len: int, draw: random.Random) -> int:
    longest: int = shape["kv_len"]
    if q_len > LONGEST_DECODE and longest <= shape["q_len"]:
        return min(q_len, longest)  # a new prompt
    if longest >= _LONG_CONTEXT:
        # Graphs are captured with the model's limit here, and most requests are far below it.
        drawn = 256 * 8 ** draw.random()
    elif shape["batch"] == "mixed":
        drawn = longest / 16 ** draw.random()
    else:
        drawn = longest * draw.uniform(0.75, 1)
    return min(max(int(drawn), q_len, 1), longest)
