"""The other implementations, each called as its own users call it.

Loading one imports it, and gives a function that binds it to one set of inputs. What that
function does before it returns its call, such as repacking weights, is not timed.
"""

import os
from collections.abc import Callable, Iterable
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from tuner.benchmark.offline import OFFLINE
from tuner.benchmark.suite import Case
from tuner.core.errors import TunerError

if TYPE_CHECKING:
    from torch import Tensor

Call = Callable[[], "Tensor"]
Bind = Callable[[dict[str, Any]], Call]

_NO_PLUGINS = {"VLLM_PLUGINS": "", "TUNER_VLLM": "off"}  # tuner's would alter the peer


class Peer(NamedTuple):
    label: str
    loader: str  # module:function in this package. Only the worker imports those, and torch
    families: tuple[str, ...]  # of the cases that it takes
    is_fallback: bool = False  # timed only where no other peer is

    def load(self) -> Bind:
        os.environ.update(OFFLINE | _NO_PLUGINS)
        os.environ.pop("VLLM_TUNED_CONFIG_FOLDER", None)
        bind: Bind = resolve_name(f"{__name__}.{self.loader}")()
        return bind


# A group is summed up against the first of these that ran in it.
PEERS = {
    "blas": Peer("BLAS", "linear:blas", ("linear",)),
    "deep_gemm": Peer("DeepGEMM", "linear:deep_gemm", ("fp8-linear",)),
    "cutlass": Peer("CUTLASS", "linear:cutlass", ("fp8-linear",)),
    "vllm_fp8": Peer("vLLM's Triton fp8", "linear:vllm_fp8", ("fp8-linear",)),
    "marlin": Peer("Marlin", "marlin:linear", ("int4-linear", "mxfp4-linear", "nvfp4-linear")),
    "machete": Peer("Machete", "linear:machete", ("int4-linear",)),
    "vllm_int4": Peer("vLLM's Triton int4", "linear:vllm_int4", ("int4-linear",)),
    "marlin_moe": Peer("Marlin MoE", "marlin:moe", ("int4-moe", "nvfp4-moe")),
    "matmul_ogs": Peer("matmul_ogs", "moe:matmul_ogs", ("mxfp4-moe",)),
    "vllm_moe": Peer("vLLM's Triton MoE", "moe:vllm_moe", ("moe", "fp8-moe", "int4-moe")),
    "flash_mla": Peer("FlashMLA", "attention:flash_mla", ("mla",)),
    "vllm_fa3": Peer("FlashAttention-3", "attention:vllm_fa3", ("attention", "mla")),
    "flash_attn": Peer("flash-attn, unpaged", "attention:flash_attn", ("attention",)),
    "vllm_attention": Peer("vLLM's Triton attention", "attention:vllm_attention", ("attention",)),
    "vllm_mla": Peer("vLLM's Triton MLA", "attention:vllm_mla", ("mla",)),
    "sdpa": Peer("SDPA, unpaged", "attention:sdpa", ("attention", "mla"), is_fallback=True),
}


def peers_for(cases: Iterable[Case]) -> list[str]:
    families = {case.family for case in cases}
    return [name for name, peer in PEERS.items() if families.intersection(peer.families)]


def coverage_problem(case: Case) -> str | None:
    """Why no peer is run on a user's shape, or None."""
    return "peers are not run on an fp8 cache" if case.shape.get("kv_dtype") == "fp8" else None


def require(condition: object, otherwise: str) -> None:
    """Leaves a peer out: of the run while it loads, and of the case while it binds."""
    if not condition:
        raise TunerError(otherwise)
