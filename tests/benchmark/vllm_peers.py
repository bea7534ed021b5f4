"""Runs the peers through a real vLLM's Python, on the interpreter. Saves their errors as JSON.

Its Triton kernels are the real ones. Its CUDA operators are replaced by torch, under the
signatures that this release gives them, and with the layouts that they demand. So is matmul_ogs,
which builds its kernels from source text, past the interpreter.
"""

import inspect
import json
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import torch
from peer_standins import attend, read_pages
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as gpt_oss
from vllm.model_executor.layers.quantization.utils import marlin_utils, mxfp4_utils, w8a8_utils
from vllm.platforms import current_platform
from vllm.utils import deep_gemm
from vllm.v1.attention.ops import flashmla

from tuner.benchmark import suite
from tuner.benchmark.peers import peers_for
from tuner.benchmark.worker import BenchmarkWorker
from tuner.core.target import CPU
from tuner.kernels.moe.reference import reference

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def replaces(module):
    def replace(function):
        signature = inspect.signature(getattr(module, function.__name__))

        def call(*args, **kwargs):
            given = signature.bind(*args, **kwargs)
            given.apply_defaults()
            return function(SimpleNamespace(**given.arguments))

        call.__signature__ = signature
        setattr(module, function.__name__, call)

    return replace


def codes_of(words):
    """[k / 8, n] as [k, n]."""
    return (words[:, None] >> 4 * torch.arange(8)[:, None] & 15).flatten(0, 1)


def scaled(values, scales):
    """Each scale stands for an equal block of the matrix."""
    for axis in (0, 1):
        scales = scales.float().repeat_interleave(values.shape[axis] // scales.shape[axis], axis)
    return values.float() * scales


def marlin_weights(words, scales, factor, given):
    n, k = given.size_n, given.size_k
    codes = codes_of(words.view(k // 8, n))
    if is_fp4 := given.b_q_type.is_floating_point():  # nvfp4, in fp16
        scales = (scales.view(torch.uint8).short() << 7).view(torch.half) * (factor.item() / 2**14)
        scales = scales.view(-1, 4)[:, [0, 2, 1, 3]]
    order = torch.tensor(marlin_utils.get_scale_perms()[0]).argsort()
    scales = scales.reshape(-1, len(order))[:, order].view(-1, n)
    return scaled(E2M1[codes] if is_fp4 else codes - 8, scales)


@replaces(ops)
def gptq_marlin_repack(given):
    assert given.b_q_weight.shape == (given.size_k // 8, given.size_n)
    return given.b_q_weight.view(given.size_k // 16, -1)


@replaces(ops)
def marlin_gemm(given):
    w = marlin_weights(given.b_q_weight, given.b_scales, given.global_scale, given)
    return (given.a.float() @ w).to(given.a.dtype)


@replaces(ops)
def moe_wna16_marlin_gemm(given):
    blocks = given.sorted_token_ids[: given.num_tokens_past_padded].split(given.moe_block_size)
    for pairs, expert in zip(blocks, given.expert_ids, strict=False):
        pairs = pairs[pairs < given.topk_weights.numel()].long()
        factor = None if given.global_scale is None else given.global_scale[expert]
        w = marlin_weights(given.b_qweight[expert], given.b_scales[expert], factor, given)
        rows = given.input[pairs // given.top_k].float() @ w
        weights = given.topk_weights.view(-1, 1)[pairs] if given.mul_topk_weights else 1
        given.output[pairs] = (rows * weights).to(given.output.dtype)
    return given.output


def marlin_operator(a, c, words, bias, scales, factor, zeros, workspace, kind, m, n, k, *_):
    """0.35's linear layers go past `ops`."""
    given = SimpleNamespace(size_n=n, size_k=k, b_q_type=ops.ScalarType.from_id(kind))
    return (a.float() @ marlin_weights(words, scales, factor, given)).to(a.dtype)


@replaces(ops)
def machete_prepack_B(given):
    assert given.b_q_weight.T.is_contiguous()
    return given.b_q_weight


@replaces(ops)
def machete_mm(given):
    assert len(given.b_group_scales) * given.b_group_size == given.a.shape[1]
    w = scaled(codes_of(given.b_q) - 8, given.b_group_scales)
    return (given.a.float() @ w).to(given.a.dtype)


@replaces(mxfp4_utils)
def _swizzle_mxfp4(given):
    return given.quant_tensor, None, given.scale


@replaces(gpt_oss)
def make_routing_data(given):
    return given.topk_weights, given.topk_ids, given.num_local_experts


@replaces(gpt_oss)
def triton_kernel_fused_experts(given):
    config, ids = given.quant_config, given.gather_indx
    assert (given.topk, given.scatter_indx) == (ids.shape[1], len(given.w1))
    w1, w2 = (
        E2M1[torch.stack([w & 15, w >> 4], -1).flatten(-2).long()]
        * torch.exp2(precision.weight_scale - 127.0).repeat_interleave(32, -1)
        for w, precision in ((given.w1, config.w1_precision), (given.w2, config.w2_precision))
    )
    options = {"w1_bias": config.w1_bias, "w2_bias": config.w2_bias, "activation": "swigluoai"}
    return reference(given.hidden_states, w1, w2, given.routing_data, ids, **options)


def quantize(x, narrow, scales, *_):
    groups = x.float().view(scales.numel(), -1)
    found = groups.abs().amax(1, keepdim=True) / 448
    narrow.copy_((groups / found).view(x.shape))
    scales.copy_(found.view(scales.shape))


def cutlass(out, a, b, a_scales, b_scales, bias):
    assert b.T.is_contiguous() and a_scales.T.is_contiguous() and b_scales.T.is_contiguous()
    out.copy_(scaled(a, a_scales) @ scaled(b, b_scales))


def deep_gemm_nt(a, b, out, disable_ue8m0_cast):
    assert disable_ue8m0_cast and a[1].stride(0) == 1 and a[1].stride(1) % 4 == 0
    out.copy_(scaled(*a) @ scaled(*b).T)


def dense_decode(q, cache, v_dim, lengths, table, scale, causal, *_):
    keys, starts = read_pages(cache, table, lengths), torch.arange(len(q) + 1) * q.shape[1]
    values = [each[..., :v_dim] for each in keys]
    out = attend(q.flatten(0, 1), keys, values, starts, causal, (-1, -1), scale)
    return out.unflatten(0, q.shape[:2]), None, None, None


vars(torch.ops._C).update(
    marlin_gemm=marlin_operator,
    cutlass_scaled_mm=cutlass,
    per_token_group_fp8_quant=quantize,
    dynamic_scaled_fp8_quant=lambda narrow, x, scale: quantize(x, narrow, scale),
    dynamic_per_token_scaled_fp8_quant=lambda narrow, x, scales, _: quantize(x, narrow, scales),
)
marlin_utils.num_compute_units = lambda *_: 4
w8a8_utils.cutlass_fp8_supported = w8a8_utils.cutlass_block_fp8_supported = lambda: True
deep_gemm._fp8_gemm_nt_impl, deep_gemm.is_deep_gemm_supported = deep_gemm_nt, lambda: True
sys.modules["vllm._flashmla_C"] = SimpleNamespace()
flash_mla_interface = import_module("vllm.third_party.flashmla.flash_mla_interface")
flash_mla_interface.flash_mla_cuda = SimpleNamespace(dense_decode_fwd=dense_decode)
flashmla.is_flashmla_dense_supported = lambda: (True, None)
flashmla.flash_mla_with_kvcache = flash_mla_interface.flash_mla_with_kvcache
flashmla.get_mla_metadata = flash_mla_interface.get_mla_metadata

cases = [
    *(case for case in suite.tiny_suite() if case.group.endswith("-decode")),
    *(suite.linear_case(q, 3, 32, 64, "fp16", quant=q) for q in ("fp8_tensor", "fp8_channel")),
    *(suite.moe_case(q, 3, 2, 32, 64, 2, "fp16", quant=q) for q in ("fp8_tensor", "fp8_channel")),
]
worker = BenchmarkWorker(CPU, [])
for name in peers_for(cases):
    hopper = ("is_cuda", "is_device_capability", "has_device_capability")
    if name in ("marlin", "marlin_moe", "machete"):  # only while they ask
        vars(current_platform).update(dict.fromkeys(hopper, lambda *_: True))
    worker.load(name)
    for each in hopper:
        vars(current_platform).pop(each, None)
found = {"absent": worker.missing()["peers"]}
for case in cases:
    worker.prepare(case)
    errors = found.setdefault(f"{case.family} {case.shape.get('quant', 'none')}", {})
    for name in peers_for([case]):
        if name not in found["absent"]:
            try:
                errors[name] = worker.add_peer(name)["error"]
            except Exception as error:
                errors[name] = f"{type(error).__name__}: {error}"
Path(sys.argv[1]).write_text(json.dumps(found))
