"""Times block-fp8 `fused_moe` beside vLLM's Triton kernel as shipped, and gives both errors.

    python bench/fp8_moe.py --report-only && tuner wait && python bench/fp8_moe.py

An error is relative to float32 arithmetic on the same weights, with activations not quantized.
A ratio above 1 means that tuner is faster.
"""

import argparse
import json
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tuner import kernels
from tuner.kernels.quant.reference import dequantize, random_weights
from tuner.kernels.quant.scheme import FP8_BLOCK
from tuner.worker.measure import cold_set_count, compare

Case = dict[str, Any]

_MODELS = {
    "Qwen3-30B-A3B-FP8": {"experts": 128, "n": 768, "k": 2048, "top_k": 8},
    "DeepSeek-V3 tp8": {"experts": 256, "n": 256, "k": 7168, "top_k": 8},
}
CASES: list[Case] = [
    {"op": "fp8_moe", "group": "fp8-moe", "name": name, "m": m, **sizes}
    for name, sizes in _MODELS.items()
    for m in (1, 16, 128, 1024, 4096)
]


@dataclass
class Workload:
    inputs: list[tuple[Tensor, ...]]
    reference: Callable[..., Tensor]  # activations are not quantized
    implementations: dict[str, Callable[..., Tensor]]


@lru_cache(maxsize=1)
def _weights(experts: int, n: int, k: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    first = random_weights(FP8_BLOCK, experts, 2 * n, k, device="cuda")
    return (*first, *random_weights(FP8_BLOCK, experts, k, n, device="cuda"))


def workload(case: Case) -> Workload:
    m, experts, n, k, top_k = (case[name] for name in ("m", "experts", "n", "k", "top_k"))
    w1, w1_scale, w2, w2_scale = _weights(experts, n, k)

    def routed() -> tuple[Tensor, ...]:
        popularity = 0.5 * torch.randn(experts, device="cuda")
        scores, ids = (torch.randn(m, experts, device="cuda") + popularity).topk(top_k)
        return torch.randn(m, k, device="cuda").bfloat16(), scores.softmax(-1), ids.int()

    def reference(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        rows, out = x.float(), torch.zeros(m, k, device="cuda")
        for expert in ids.unique().tolist():
            token, slot = torch.where(ids == expert)
            gate, up = (rows[token] @ dequantize(w1[expert], w1_scale[expert]).T).chunk(2, 1)
            result = (functional.silu(gate) * up) @ dequantize(w2[expert], w2_scale[expert]).T
            out.index_add_(0, token, result * weights[token, slot, None])
        return out

    def ours(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return kernels.fused_moe(x, w1, w2, weights, ids, w1_scale=w1_scale, w2_scale=w2_scale)

    def vllm(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
        from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

        scheme = fp8_w8a8_moe_quant_config(w1_scale, w2_scale, block_shape=[128, 128])
        result: Tensor = fused_experts(x, w1, w2, weights, ids, quant_config=scheme)
        return result

    # Under skewed routing, the sets have many of their experts in common.
    count = cold_set_count(min(experts, m * top_k) * 3 * n * k / 2, "cuda")
    return Workload(
        [routed() for _ in range(count)],
        reference,
        {"tuner": ours, "vllm": vllm} if find_spec("vllm") else {"tuner": ours},
    )


def measure(case: Case) -> Case:
    each = workload(case)
    # A few tokens say little about an error, so those cases use all their sets.
    samples = each.inputs[: math.ceil(16 / case["m"])]
    exact = torch.cat([each.reference(*inputs) for inputs in samples])
    errors = {
        name: float(
            (torch.cat([call(*inputs) for inputs in samples]) - exact).norm() / exact.norm()
        )
        for name, call in each.implementations.items()
    }
    return {**case, "us": compare(each.implementations, each.inputs), "errors": errors}


def summarize(rows: list[Case]) -> None:
    for what, pair in (("us", ("vllm", "tuner")), ("errors", ("tuner", "vllm"))):
        ratios = [row[what][pair[0]] / row[what][pair[1]] for row in rows]
        print(
            f"{what:6} {' / '.join(pair)}: geomean {statistics.geometric_mean(ratios):.3f}  "
            f"from {min(ratios):.3f} to {max(ratios):.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report-only", action="store_true", help="only launch each shape once")
    parser.add_argument("--out", type=Path, help="write the results there, as JSON")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.report_only:
        for each in map(workload, CASES):
            each.implementations["tuner"](*each.inputs[0])
        return
    rows = []
    for row in map(measure, CASES):
        rows.append(row)
        cells = (f"{n} {us:.1f} us, error {row['errors'][n]:.5f}" for n, us in row["us"].items())
        print(f"{row['name']} {row['m']}:", "  ".join(cells), flush=True)
    if "vllm" in rows[0]["us"]:
        summarize(rows)
    else:
        print("vLLM is not installed, so tuner was timed alone")
    if arguments.out:
        arguments.out.write_text(json.dumps({"device": torch.cuda.get_device_name(), "rows": rows}))


if __name__ == "__main__":
    main()
