"""Marlin, as vLLM calls it for 4-bit linear layers and experts."""

import inspect
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

from tuner.benchmark.peers import Bind, Call, require
from tuner.benchmark.workloads import FourBitWeights, Inputs

_MOE_BLOCKS_PER_SM = 4


def linear() -> Bind:
    _require_chip()

    def bind(inputs: Inputs) -> Call:
        x, w = inputs["x"], inputs["w"]
        n, k = w.shape
        workspace = marlin_utils.marlin_make_workspace_new(x.device)
        if w.scheme != "int4":
            layer = w.repacked(_fp4_layer, x.dtype)
            factor = getattr(layer, "weight_global_scale", None)
            apply = marlin_utils_fp4.apply_fp4_marlin_linear
            return partial(apply, x, layer.weight, layer.weight_scale, factor, workspace, n, k)
        none, apply = _no_indices(x), marlin_utils.apply_gptq_marlin_linear
        return partial(
            apply, x, *w.repacked(_int4_matrices), none, workspace=workspace,
            wtype=scalar_types.uint4b8, output_size_per_partition=n, input_size_per_partition=k,
            **_if_taken(apply, g_idx=none, g_idx_sort_indices=none, is_k_full=True),
        )  # fmt: skip

    return bind


def moe() -> Bind:
    _require_chip()
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe

    def bind(inputs: Inputs) -> Call:
        require(inputs["activation"] == "silu", "it is run with silu only")
        x, up, down = inputs["x"], inputs["w1"], inputs["w2"]
        if up.scheme == "int4":
            (w1, scales1), (w2, scales2) = (w.repacked(_int4_matrices) for w in (up, down))
            kind, factors = scalar_types.uint4b8, {}
        else:
            w1, scales1, first, w2, scales2, second = up.repacked(_nvfp4_experts, down, x.dtype)
            kind = scalar_types.float4_e2m1f
            factors = {"global_scale1": first, "global_scale2": second}
        return partial(
            fused_marlin_moe, x, w1, w2, None, None, scales1, scales2, inputs["topk_weights"],
            inputs["topk_ids"], kind.id, **factors,
            workspace=marlin_utils.marlin_make_workspace_new(x.device, _MOE_BLOCKS_PER_SM),
        )  # fmt: skip

    return bind


def _require_chip() -> None:
    is_able = current_platform.is_cuda() and current_platform.has_device_capability(80)
    require(is_able, "it is run only on NVIDIA chips from sm_80")


def _int4_matrices(w: FourBitWeights) -> tuple[Tensor, Tensor]:
    """Its words and scales, of one matrix or of each expert."""
    *experts, n, k = w.shape
    is_tiled = n % 64 == k % 64 == 0 and (n % 128 == 0 or k % 128 == 0)
    require(is_tiled, f"its tiles of 64 × 128 do not divide {n} × {k}")
    order = _if_taken(ops.gptq_marlin_repack, perm=_no_indices(w.codes))
    words = [
        ops.gptq_marlin_repack(each.T.contiguous(), size_k=k, size_n=n, num_bits=4, **order)
        for each in w.codes.view(torch.int32).view(-1, n, k // 8)
    ]
    scales = [
        marlin_utils.marlin_permute_scales(each.T.contiguous(), k, n, w.group)
        for each in w.scales.view(len(words), n, -1)
    ]
    return (torch.stack(words), torch.stack(scales)) if experts else (words[0], scales[0])


def _fp4_layer(w: FourBitWeights, dtype: torch.dtype) -> Any:
    layer: Any = torch.nn.Module()
    layer.output_size_per_partition, layer.input_size_per_partition = w.shape
    layer.params_dtype = dtype
    tensors = {"weight": w.codes, "weight_scale": w.scales}
    if w.global_scale is not None:
        tensors["weight_global_scale"] = torch.tensor([w.global_scale], device=w.device)
    for name, tensor in tensors.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
    return layer


def _nvfp4_experts(up: FourBitWeights, down: FourBitWeights, dtype: torch.dtype) -> Any:
    """The words, scales and factors of each."""
    experts, k, n = down.shape
    layer = SimpleNamespace(
        num_experts=experts, hidden_size=k, intermediate_size_per_partition=n, params_dtype=dtype
    )
    tensors: list[Tensor] = []
    for w in (up, down):
        assert w.global_scale is not None
        tensors += w.codes, w.scales, torch.full((experts,), w.global_scale, device=w.device)
    return marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(layer, *tensors, is_act_and_mul=True)


def _no_indices(beside: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.int32, device=beside.device)


def _if_taken(function: Callable[..., Any], **arguments: Any) -> dict[str, Any]:
    """vLLM 0.24 requires the arguments of activation reordering, and 0.35 has none."""
    taken = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in taken}
