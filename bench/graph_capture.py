"""What it costs attention to be captured at a model's maximum length.

A server captures one graph with max_seqlen_k=131072 and replays it on any batch. This times such a
graph against one captured at the batch's own length. With a daemon up: run it with --report-only,
then `tuner wait`, then run it again. It fails if a result is wrong or over 15% slower.
"""

import argparse
from functools import partial
from typing import Any

import torch

from tuner import kernels
from tuner.worker.measure import cold_set_count, compare
from tuner.worker.verify import Gate

MODEL_LIMIT, PAGE, HEADS, KV_HEADS, DIM = 131072, 16, 32, 8, 128
MAX_RATIO, TOLERANCE = 1.15, 1e-2
BATCHES = {
    "1 x 200": [200],
    "1 x 2000": [2000],
    "8 x 500": [500] * 8,
    "32 x 250": [250] * 32,
    "32 x 2000": [2000] * 32,
    "8 from 100 to 12800": [100 << i for i in range(8)],
    "31 x 500, then 16000": [500] * 31 + [16000],
}


def inputs(lengths: list[int]) -> tuple[torch.Tensor, ...]:
    """The block table is as wide as a server's. A tight capture gets only its first columns."""
    pages = [-(-length // PAGE) for length in lengths]
    table = torch.zeros(len(lengths), MODEL_LIMIT // PAGE, dtype=torch.int32)
    for row, owned in zip(table, torch.randperm(sum(pages)).split(pages), strict=True):
        row[: len(owned)] = owned
    random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    k, v = (random(sum(pages), PAGE, KV_HEADS, DIM) for _ in "kv")
    return random(len(lengths), HEADS, DIM), k, v, table.cuda(), table[:, : max(pages)].cuda()


def variants(lengths: list[int]) -> dict[str, Any]:
    attend = partial(
        kernels.flash_attn_varlen_func,
        cu_seqlens_q=torch.arange(len(lengths) + 1, dtype=torch.int32, device="cuda"),
        seqused_k=torch.tensor(lengths, dtype=torch.int32, device="cuda"),
        max_seqlen_q=1,
        causal=True,
    )
    return {
        "tight": lambda q, k, v, _, t: attend(q, k, v, block_table=t, max_seqlen_k=max(lengths)),
        "limit": lambda q, k, v, t, _: attend(q, k, v, block_table=t, max_seqlen_k=MODEL_LIMIT),
    }


def replay_error(lengths: list[int], tensors: tuple[torch.Tensor, ...]) -> float:
    """Against SDPA, of a graph that was captured while every sequence had one key. Raises Wrong."""
    q, k, v, table, _ = tensors
    used = torch.ones(len(lengths), dtype=torch.int32, device="cuda")
    starts = torch.arange(len(lengths) + 1, dtype=torch.int32, device="cuda")
    call = partial(
        kernels.flash_attn_varlen_func, q, k, v, starts, None, 1, MODEL_LIMIT,
        causal=True, block_table=table, seqused_k=used,
    )  # fmt: skip
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    used.copy_(torch.tensor(lengths))
    graph.replay()
    rows = []
    for row, pages, length in zip(q, table, lengths, strict=True):
        own = (
            t[pages[: -(-length // PAGE)]].flatten(0, 1)[:length].transpose(0, 1) for t in (k, v)
        )
        operands = (t.float() for t in (row.view(KV_HEADS, -1, DIM), *own))
        rows.append(torch.nn.functional.scaled_dot_product_attention(*operands).flatten(0, 1))
    return Gate(torch.stack(rows), TOLERANCE).check(out, "when replayed on longer sequences")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report-only", action="store_true", help="only report the misses")
    arguments, failed = parser.parse_args(), False
    torch.manual_seed(0)
    for name, lengths in BATCHES.items():
        calls, first = variants(lengths), inputs(lengths)
        if arguments.report_only:
            for call in calls.values():
                call(*first)
            continue
        count = cold_set_count(2 * first[1].nbytes, "cuda")
        times = compare(calls, [first, *(inputs(lengths) for _ in range(count - 1))])
        ratio, error = times["limit"] / times["tight"], replay_error(lengths, first)
        failed |= ratio > MAX_RATIO
        print(
            f"{name:22} tight {times['tight']:6.1f} us   at {MODEL_LIMIT} {times['limit']:6.1f} us"
            f"   ratio {ratio:.2f}   error {error:.1e}"
        )
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
