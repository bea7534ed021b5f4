"""The kinds of batch, and their buckets."""

from typing import Any

from tuner.core.errors import BadInput
from tuner.core.fields import Count, Shape, cdiv

SEQS = Count("seqs", top=1024)
Q_LEN = Count("q_len")
KV_LEN = Count("kv_len", bottom=256, top=32768)
Q_TOKENS = Count("q_tokens", derived=True, top=32768)

MAX_DECODE_QUERIES = 16  # tokens in a speculative block
_Q_LENS, _KV_LENS = (32, 128, 512, 2048, 8192), (256, 2048, 16384)
_SEQS = {"prefill": (1, 4, 32), "mixed": (4, 64)}
_MAX_TOKENS = 16384


def classify(shape: dict[str, Any]) -> None:
    """Fill in `q_tokens` and `batch`."""
    seqs, q_len = shape["seqs"], shape["q_len"]
    tokens = shape.setdefault("q_tokens", seqs * q_len)
    if not min(q_len, seqs * q_len) <= tokens <= seqs * q_len:
        raise BadInput(f"q_tokens must be from q_len to seqs x q_len, not {tokens}")
    even = is_even(seqs, q_len, tokens)
    batch = "decode" if q_len <= MAX_DECODE_QUERIES else "prefill" if even else "mixed"
    if shape.setdefault("batch", batch) != batch:
        raise BadInput(f"these lengths make a {batch} batch, not a {shape['batch']} one")


def is_even(seqs: int, q_len: int, tokens: int) -> bool:
    return 4 * tokens >= 3 * seqs * q_len


def bucket(shape: Shape) -> Shape:
    """Decodes are keyed by powers of two. Other batches hardly ever repeat, so by wider steps."""
    if shape["batch"] == "decode":
        counts = {count.name: count.bucket(shape[count.name]) for count in (SEQS, Q_LEN, KV_LEN)}
        return _with_tokens({**shape, **counts})
    q_len, seqs = (
        _round_up(_Q_LENS, shape["q_len"]),
        _round_up(_SEQS[shape["batch"]], shape["seqs"]),
    )
    if shape["batch"] == "prefill":
        seqs = min(seqs, _MAX_TOKENS // q_len)
    fresh = max(q_len, _KV_LENS[0])
    kv_len = fresh if shape["kv_len"] <= fresh else _round_up(_KV_LENS, shape["kv_len"])
    return _with_tokens({**shape, "seqs": seqs, "q_len": q_len, "kv_len": kv_len})


def low_end(bucket: Shape) -> Shape:
    if bucket["batch"] == "decode":
        counts = {count.name: count.low_end(bucket[count.name]) for count in (SEQS, Q_LEN, KV_LEN)}
        return _with_tokens({**bucket, **counts})
    q_len = _bucket_start(_Q_LENS, bucket["q_len"], MAX_DECODE_QUERIES)
    seqs = _bucket_start(_SEQS[bucket["batch"]], bucket["seqs"], bucket["batch"] == "mixed")
    kv_len = _bucket_start((*_KV_LENS, bucket["q_len"]), bucket["kv_len"], 0)
    fresh = bucket["kv_len"] <= max(bucket["q_len"], _KV_LENS[0])
    return _with_tokens(
        {**bucket, "seqs": seqs, "q_len": q_len, "kv_len": q_len if fresh else kv_len}
    )


def shapes_to_race(bucket: Shape) -> list[Shape]:
    """The low end, the middle, and the two corners where parallelism and work differ most.

    A mixed batch is also raced with several prompts, which fill the card where one does not.
    """
    low = low_end(bucket)
    middle = {name: cdiv(low[name] + bucket[name], 2) for name in ("seqs", "q_len", "kv_len")}
    corners = [{"seqs": low["seqs"]}, {"q_len": low["q_len"]}]
    shapes = [low, *(_with_tokens({**bucket, **sizes}) for sizes in (middle, *corners))]
    if bucket["batch"] == "mixed":
        tokens = min(bucket["q_tokens"] + 3 * bucket["q_len"] // 2, _MAX_TOKENS)
        shapes.append({**bucket, "q_tokens": tokens})
    return shapes


def _round_up(steps: tuple[int, ...], value: int) -> int:
    return next((step for step in steps if step >= value), steps[-1])


def _bucket_start(steps: tuple[int, ...], value: int, floor: int) -> int:
    return max(floor, *(step for step in steps if step < value), 0) + 1


def _with_tokens(shape: dict[str, Any]) -> Shape:
    """A mixed batch is tuned as one prompt among decodes."""
    seqs, q_len = shape["seqs"], shape["q_len"]
    return {**shape, "q_tokens": q_len + seqs - 1 if shape["batch"] == "mixed" else seqs * q_len}


def page_counts(shape: Shape, keys: list[int]) -> list[int]:
    return [cdiv(k_len, shape["page"] or 1) for k_len in keys]
