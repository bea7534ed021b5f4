"""The call that stands for a shape in tuning: as a description, and with data."""

from itertools import accumulate
from typing import TYPE_CHECKING, Any

from tuner.core.fields import Shape
from tuner.core.target import Target
from tuner.kernels.attention import batches
from tuner.kernels.attention.config import is_latent
from tuner.kernels.attention.request import Options
from tuner.kernels.runtime.plan import Call, Operand

if TYPE_CHECKING:
    from torch import Tensor


def options_of(shape: Shape) -> Options:
    reach = shape["window"] - 1
    right = -1 if reach < 0 else 0 if shape["causal"] else reach // 2
    return Options(
        shape["q_len"], shape["kv_len"], causal=shape["causal"], left=reach - max(right, 0),
        right=right, v_in_k=is_latent(shape),
    )  # fmt: skip


def describe(shape: Shape, target: Target) -> Call:
    queries, keys = batches.lengths(shape)
    seqs, pages = len(queries), batches.page_counts(shape, keys)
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


def as_vllm_lays_out(call: Call) -> list[Call]:
    """Its releases keep keys and values in one cache: page by page, or else head by head."""
    k, v = call.operands["k"], call.operands["v"]
    if "block_table" not in call.operands or k.shape != v.shape:
        return []
    page, token, head, _ = k.strides
    layouts = ((2 * page, token, head, 1), (2 * page, 2 * token, 2 * head, 1))
    caches = (k._replace(strides=strides) for strides in layouts)
    return [Call({**call.operands, "k": cache, "v": cache}, call.options) for cache in caches]


def inputs(shape: Shape, device: str) -> dict[str, Any]:
    """Keywords of `flash_attn_varlen_func`. Pages are in random order."""
    import torch

    from tuner.kernels.runtime.tensors import random_tensor, torch_dtype

    def indices(values: list[int]) -> "Tensor":
        return torch.tensor(values, dtype=torch.int32, device=device)

    (queries, keys), options = batches.lengths(shape), options_of(shape)
    operands = describe(shape, _target_of(shape, device)).operands
    tensors = {
        name: random_tensor(shape["dtype"], *operands[name].shape, device=device)
        for name in ("qk" if is_latent(shape) else "qkv")
    }
    if shape["page"]:
        pages = batches.page_counts(shape, keys)
        table = torch.zeros(operands["block_table"].shape, dtype=torch.int32, device=device)
        owned = torch.arange(table.shape[1], device=device) < indices(pages)[:, None]
        table[owned] = torch.randperm(sum(pages), device=device).int()
        tensors |= {"block_table": table, "seqused_k": indices(keys)}
    else:
        tensors["cu_seqlens_k"] = indices([0, *accumulate(keys)])
    for name in tensors.keys() & {"k", "v"}:
        tensors[name] = tensors[name].to(torch_dtype(operands[name].dtype))
    tensors.setdefault("v", tensors["k"][..., : shape["v_dim"]])
    for name in operands.keys() & {"k_descale", "v_descale"}:
        tensors[name] = torch.full((1, 1), 0.75, device=device).expand(operands[name].shape)
    return {
        **tensors,
        "cu_seqlens_q": indices([0, *accumulate(queries)]),
        "max_seqlen_q": options.max_seqlen_q,
        "max_seqlen_k": options.max_seqlen_k,
        "causal": options.causal,
        "window_size": (options.left, options.right),
    }


def _target_of(shape: Shape, device: str) -> Target:
    """It decides only which flavour of fp8 the cache has."""
    import torch

    from tuner.core.target import CPU
    from tuner.devices.torch_probe import target_of

    if shape["kv_dtype"] != "fp8" or torch.device(device).type != "cuda":
        return CPU
    return target_of(torch.device(device).index or torch.cuda.current_device())
