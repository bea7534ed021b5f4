"""Block-fp8 `kernels.linear` beside vLLM's Triton kernel as shipped.

    python bench/fp8_linear.py [--report-only]

Both sides start from bf16 activations, so both times include quantizing them. The error is
relative to a float32 product of the unquantized activations and the dequantized weights.
"""

import argparse
import statistics

import torch

from tuner import kernels
from tuner.worker.measure import cold_set_count, compare

LAYERS = {"Qwen3-30B-A3B qkv": (5120, 2048), "DeepSeek-V3 tp8 o": (7168, 2048)}
TOKENS = (1, 16, 128, 1024, 4096)
_BLOCK = 128


def ours(x: torch.Tensor, w: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return kernels.linear(x, w, w_scale=scale)


def vllm(x: torch.Tensor, w: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    from vllm.model_executor.layers.quantization.utils import fp8_utils

    x8, x_scale = fp8_utils.per_token_group_quant_fp8(x, _BLOCK, use_ue8m0=False)
    return fp8_utils.w8a8_triton_block_scaled_mm(x8, w, x_scale, scale, [_BLOCK] * 2, x.dtype)


def operands(m: int, n: int, k: int) -> tuple[torch.Tensor, ...]:
    w = (100 * torch.randn(n, k, device="cuda")).clamp(-448, 448).to(torch.float8_e4m3fn)
    scale = (0.5 + torch.rand(n // _BLOCK, k // _BLOCK, device="cuda")) / (100 * k**0.5)
    return torch.randn(m, k, device="cuda", dtype=torch.bfloat16), w, scale


def reference(x: torch.Tensor, w: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    spread = scale.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)
    return x.float() @ (w.float() * spread).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report-only", action="store_true", help="only report the misses")
    report_only = parser.parse_args().report_only
    torch.manual_seed(0)
    implementations, ratios = {"tuner": ours, "vllm": vllm}, []
    for name, (n, k) in LAYERS.items():
        for m in TOKENS:
            if report_only:
                ours(*operands(m, n, k))
                continue
            count = cold_set_count(n * k + 2 * m * (n + k), "cuda")
            input_sets = [operands(m, n, k) for _ in range(count)]
            expected, us = reference(*input_sets[0]), compare(implementations, input_sets)
            for label, call in implementations.items():
                error = (call(*input_sets[0]).float() - expected).norm() / expected.norm()
                print(f"{name} {m}: {label} {us[label]:.1f} us, error {error:.6f}")
            ratios.append(us["vllm"] / us["tuner"])
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"vllm / tuner geomean {mean:.2f}  min {min(ratios):.2f}  n={len(ratios)}")


if __name__ == "__main__":
    main()
