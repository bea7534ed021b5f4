"""A case's inputs, as keywords of tuner's public kernels, and the least work that they take."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tuner.benchmark.suite import Case
from tuner.core import registry
from tuner.core.fields import cdiv
from tuner.core.tunable import Cost
from tuner.kernels.quant.api import PackedWeights, pack_weights
from tuner.kernels.quant.packing import PackedScheme
from tuner.kernels.quant.reference import random_checkpoint
from tuner.kernels.quant.scheme import scheme_of
from tuner.kernels.runtime.tensors import random_tensor
from tuner.worker.measure import cold_set_count

Inputs = dict[str, Any]


@dataclass(frozen=True, eq=False)
class FourBitWeights(PackedWeights):
    """With what they were packed from, since each peer has a layout of its own."""

    codes: Tensor
    scales: Tensor
    zeros: None = None  # no shape's scheme has them
    scheme: str = "int4"
    global_scale: float | None = None
    _layouts: dict[Any, Any] = field(default_factory=dict)

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    def repacked(self, repack: Callable[..., Any], *arguments: Any) -> Any:
        """Made once, so that sets which share weights do so for every implementation."""
        if repack not in self._layouts:
            self._layouts[repack] = repack(self, *arguments)
        return self._layouts[repack]


def input_sets(case: Case, device: str) -> list[Inputs]:
    """Enough of them to overflow the last-level cache."""
    # Under skewed routing, the sets have many of their experts in common.
    touched = _expected_cost(case).bytes / (2 if case.kernel == "moe" else 1)
    count = cold_set_count(touched, device)
    if case.batch:
        return [_paged_batch(case, device) for _ in range(count)]
    sets: list[Inputs] = registry.find(case.kernel).input_sets(case.shape, device, count)
    if "quant" in case.shape and isinstance(scheme := scheme_of(case.shape), PackedScheme):
        _redraw_with_codes(sets, scheme, case.shape["dtype"])
    if case.family == "mxfp4-moe" and case.shape["activation"] == "swigluoai":  # as in gpt-oss
        for name in ("w1", "w2"):
            bias = random_tensor("fp32", *sets[0][name].shape[:2], device=device, scale=0.1)
            sets = [inputs | {f"{name}_bias": bias} for inputs in sets]
    return sets


def _redraw_with_codes(sets: list[Inputs], scheme: PackedScheme, dtype: str) -> None:
    drawn: dict[int, FourBitWeights] = {}
    weights = [(s, name, w) for s in sets for name, w in s.items() if isinstance(w, PackedWeights)]
    for inputs, name, w in weights:
        if id(w) not in drawn:
            checkpoint = random_checkpoint(scheme, dtype, w.shape, str(w.device))
            packed = pack_weights(**checkpoint)
            drawn[id(w)] = FourBitWeights(packed.data, packed.packing, **checkpoint)
        inputs[name] = drawn[id(w)]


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

    def heads(*sizes: int) -> Tensor:
        return random_tensor(shape["dtype"], *sizes, shape["head_dim"], device=device)

    slots = sum(pages), shape["page"], shape["kv_heads"]
    q, k = heads(sum(queries), shape["heads"]), heads(*slots)
    return {
        "q": q,
        "k": k,
        "v": k[..., : shape["v_dim"]] if case.family == "mla" else heads(*slots),
        "block_table": pad_sequence(list(shuffled), batch_first=True).to(device),
        "cu_seqlens_q": torch.tensor([0, *accumulate(queries)], dtype=torch.int32, device=device),
        "seqused_k": torch.tensor(keys, dtype=torch.int32, device=device),
        "max_seqlen_q": shape["q_len"],
        "max_seqlen_k": shape["kv_len"],
        "causal": shape["causal"],
        "window_size": (shape["window"] - 1, 0) if shape["window"] else (-1, -1),  # always causal
    }
