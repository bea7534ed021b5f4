"""A case's inputs, as keywords of tuner's public kernels, and the least work that they take."""

from itertools import accumulate
from statistics import fmean
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from tuner.benchmark.suite import Case
from tuner.core import registry
from tuner.core.fields import cdiv
from tuner.core.tunable import Cost
from tuner.kernels.runtime.tensors import random_tensor
from tuner.worker.measure import cold_set_count

Inputs = dict[str, Any]


def input_sets(case: Case, device: str) -> list[Inputs]:
    """Enough of them to overflow the last-level cache."""
    # Under skewed routing, the sets have many of their experts in common.
    touched = _expected_cost(case).bytes / (2 if case.kernel == "moe" else 1)
    count = cold_set_count(touched, device)
    if case.batch:
        return [_paged_batch(case, device) for _ in range(count)]
    return registry.find(case.kernel).input_sets(case.shape, device, count)


def cost(case: Case, sets: list[Inputs]) -> Cost:
    expected = _expected_cost(case)
    if case.kernel != "moe":
        return expected
    routed = (inputs["topk_ids"] for inputs in sets)
    used = fmean(ids[ids >= 0].unique().numel() for ids in routed)
    all_used = registry.find("moe").cost({**case.shape, "experts": used, "top_k": used})
    return Cost(expected.flops, all_used.bytes)


def _expected_cost(case: Case) -> Cost:
    tunable = registry.find(case.kernel)
    if not case.batch:
        return tunable.cost(case.shape)
    flops = touched = 0.0
    for count, q_len, kv_len in case.batch:
        alone = {"seqs": 1, "q_len": q_len, "kv_len": kv_len, "q_tokens": None, "batch": None}
        one = tunable.cost(tunable.shape({**case.shape, **alone}))
        flops, touched = flops + count * one.flops, touched + count * one.bytes
    return Cost(flops, touched)


def _paged_batch(case: Case, device: str) -> Inputs:
    shape = case.shape
    queries = [q_len for count, q_len, _ in case.batch for _ in range(count)]
    keys = [kv_len for count, _, kv_len in case.batch for _ in range(count)]
    pages = [cdiv(kv_len, shape["page"]) for kv_len in keys]
    shuffled = torch.randperm(sum(pages), dtype=torch.int32).split(pages)

    def heads(*sizes: int) -> torch.Tensor:
        return random_tensor(shape["dtype"], *sizes, shape["head_dim"], device=device)

    return {
        "q": heads(sum(queries), shape["heads"]),
        "k": heads(sum(pages), shape["page"], shape["kv_heads"]),
        "v": heads(sum(pages), shape["page"], shape["kv_heads"]),
        "block_table": pad_sequence(list(shuffled), batch_first=True).to(device),
        "cu_seqlens_q": torch.tensor([0, *accumulate(queries)], dtype=torch.int32, device=device),
        "seqused_k": torch.tensor(keys, dtype=torch.int32, device=device),
        "max_seqlen_q": shape["q_len"],
        "max_seqlen_k": shape["kv_len"],
        "causal": shape["causal"],
        "window_size": (shape["window"] - 1, 0) if shape["window"] else (-1, -1),  # always causal
    }
