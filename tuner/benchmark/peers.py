"""The other implementations, each called as its own users call it.

Loading one imports it, and gives a function that binds it to one set of inputs. What that
function does before it returns its call is not timed.
"""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from tuner.benchmark.suite import Case
from tuner.core.errors import TunerError
from tuner.core.fields import next_power_of_two

if TYPE_CHECKING:
    from torch import Tensor

Call = Callable[[], "Tensor"]
Bind = Callable[[dict[str, Any]], Call]

# No usage statistics, no look for an outside route, and no plugin: tuner's would alter the peer.
_VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1", "VLLM_DO_NOT_TRACK": "1", "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_PLUGINS": "", "TUNER_VLLM": "off",
}  # fmt: skip
# How vLLM's Triton backend sizes its split-KV buffers.
_VLLM_MIN_GRID, _VLLM_SEGMENTS = 128, 16


class Peer(NamedTuple):
    kernel: str
    label: str
    load: Callable[[], Bind]
    is_fallback: bool = False  # timed only where no other peer is


def coverage_problem(case: Case) -> str | None:
    """Why the calls below do not cover a user's shape, or None."""
    if case.is_quantized or case.shape.get("kv_dtype") == "fp8":
        return "peers are not run in fp8 or 4 bits"
    if case.shape.get("activation", "silu") != "silu":
        return "peers are run with silu only"
    return None


def _blas() -> Bind:
    from torch.nn import functional

    return lambda inputs: partial(functional.linear, inputs["x"], inputs["w"])


def _keep_vllm_as_shipped() -> None:
    os.environ.update(_VLLM_ENVIRONMENT)
    os.environ.pop("VLLM_TUNED_CONFIG_FOLDER", None)


def _vllm_moe() -> Bind:
    _keep_vllm_as_shipped()
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    names = ("x", "w1", "w2", "topk_weights", "topk_ids")
    return lambda inputs: partial(fused_experts, *(inputs[name] for name in names))


def _vllm_fa3() -> Bind:
    _keep_vllm_as_shipped()
    from vllm.vllm_flash_attn import fa_version_unsupported_reason, flash_attn_varlen_func

    if problem := fa_version_unsupported_reason(3):
        raise TunerError(problem)
    return lambda inputs: partial(flash_attn_varlen_func, **inputs, fa_version=3)


def _vllm_attention() -> Bind:
    _keep_vllm_as_shipped()
    import torch
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    @cache
    def split_buffers(heads: int, kv_heads: int, dim: int, device: Any) -> dict[str, Any]:
        seqs = _VLLM_MIN_GRID // kv_heads
        sums = partial(torch.empty, seqs, heads, _VLLM_SEGMENTS, device=device)
        return {
            "seq_threshold_3D": seqs,
            "num_par_softmax_segments": _VLLM_SEGMENTS,
            "softmax_segm_output": sums(next_power_of_two(dim)),
            "softmax_segm_max": sums(),
            "softmax_segm_expsum": sums(),
        }

    def bind(inputs: dict[str, Any]) -> Call:
        q, k = inputs["q"], inputs["k"]
        if "block_table" not in inputs or inputs["v"].shape != k.shape:
            raise TunerError("it takes only paged keys and values of one size")
        _, heads, dim = q.shape
        rest = dict.fromkeys(("q_descale", "k_descale", "v_descale"))
        rest |= split_buffers(heads, k.shape[-2], dim, q.device)

        def call() -> "Tensor":
            out = torch.empty_like(q)
            unified_attention(**inputs, **rest, out=out, softmax_scale=dim**-0.5, softcap=0)
            return out

        return call

    return bind


def _flash_attn() -> Bind:
    from flash_attn import flash_attn_varlen_func

    return lambda inputs: partial(flash_attn_varlen_func, **_unpaged(inputs))


def _sdpa() -> Bind:
    """SDPA has no call for a ragged batch; tuner's backend of that name is the way to it."""
    from tuner.kernels import flash_attn_varlen_func

    return lambda inputs: partial(
        flash_attn_varlen_func, **_unpaged(inputs), config={"backend": "sdpa"}
    )


def _unpaged(inputs: dict[str, Any]) -> dict[str, Any]:
    """The same keys and values, packed, for peers that cannot read small pages."""
    import torch

    if "block_table" not in inputs:
        return inputs
    packed = dict(inputs)
    table, lengths = packed.pop("block_table"), packed.pop("seqused_k")
    page = inputs["k"].shape[1]
    positions = torch.arange(table.shape[1] * page, device=table.device)
    seq, position = torch.where(positions < lengths[:, None])
    for name in "kv":
        packed[name] = inputs[name][table[seq, position // page], position % page]
    starts = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return packed | {"cu_seqlens_k": starts}


# A group is summed up against the first of these that ran in it.
PEERS = {
    "blas": Peer("linear", "BLAS", _blas),
    "vllm_moe": Peer("moe", "vLLM's Triton MoE", _vllm_moe),
    "vllm_fa3": Peer("attention", "FlashAttention-3", _vllm_fa3),
    "flash_attn": Peer("attention", "flash-attn, unpaged", _flash_attn),
    "vllm_attention": Peer("attention", "vLLM's Triton attention", _vllm_attention),
    "sdpa": Peer("attention", "SDPA, unpaged", _sdpa, is_fallback=True),
}
